"""Running the jobs of a leaderboard, and writing its reports."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from recbole_h2o.experiment.run_directory import get_library_versions
from recbole_h2o.leaderboard.jobs import Executor, Job, JobOutcome, OutcomeCallback
from recbole_h2o.leaderboard.output import validate_output_directory, write_reports
from recbole_h2o.leaderboard.planning import ComparisonGroup
from recbole_h2o.leaderboard.process_executor import run_in_subprocesses
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.leaderboard.summary import summarize_group
from recbole_h2o.storage.files import lock_directory


def run_leaderboard(
    groups: Sequence[ComparisonGroup],
    output_directory: Path,
    executor: Executor = run_in_subprocesses,
    on_outcome: OutcomeCallback = lambda job, outcome: None,
    command: str = "",
    write: Callable[[Leaderboard, Path], None] = write_reports,
) -> Leaderboard:
    """Run the jobs of `groups`, as returned by `plan`, and write the reports to `output_directory`.

    executor: maps the jobs to (job, outcome) pairs, in any order.
    on_outcome: called after each job.
    command: the command line to show in the reports.
    write: writes the reports, while `output_directory` is locked.
    """
    with lock_directory(output_directory), ThreadPoolExecutor(1) as import_thread:
        validate_output_directory(output_directory)
        outcomes: dict[Job, JobOutcome] = {}
        for job, outcome in executor([job for group in groups for job in group.jobs]):
            if not outcomes:  # Import matplotlib while the other jobs run.
                import_thread.submit(import_module, "recbole_h2o.leaderboard.figures")
            outcomes[job] = outcome
            on_outcome(job, outcome)
        import_thread.shutdown()
        boards = [summarize_group(group, outcomes) for group in groups]
        leaderboard = Leaderboard(command=command, versions=get_library_versions(), boards=boards)
        write(leaderboard, output_directory)
    return leaderboard

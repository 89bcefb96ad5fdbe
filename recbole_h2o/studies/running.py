"""Running the jobs of a study, and writing its reports."""

from collections.abc import Sequence
from pathlib import Path

from recbole_h2o.leaderboard.jobs import Executor, JobRunner, OutcomeCallback, run_job
from recbole_h2o.leaderboard.output import write_reports
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.leaderboard.running import run_leaderboard
from recbole_h2o.studies.artifacts import build_artifacts
from recbole_h2o.studies.channels import run_job_with_snapshots
from recbole_h2o.studies.definition import Study
from recbole_h2o.studies.planning import StudyPlan


def get_job_runner(study: Study) -> JobRunner:
    """Return the function that the executor must call on each job of `study`."""
    return run_job_with_snapshots if study.record_channels else run_job


def run_study(
    plans: Sequence[StudyPlan],
    output_directory: Path,
    executor: Executor,
    on_outcome: OutcomeCallback = lambda job, outcome: None,
    command: str = "",
) -> Leaderboard:
    """Call `run_leaderboard` on `plans`, one for each dataset, and add the title, notes and artifacts."""
    study, groups = plans[0].study, [group for plan in plans for group in plan.groups]

    def write_study_reports(leaderboard: Leaderboard, directory: Path) -> None:
        notes = [study.description, *(note for plan in plans for note in plan.notes)]
        leaderboard.title, leaderboard.notes = study.title, list(dict.fromkeys(filter(None, notes)))
        write_reports(leaderboard, directory, build_artifacts(plans, leaderboard))

    return run_leaderboard(groups, output_directory, executor, on_outcome, command, write_study_reports)

import pytest

from recbole_h2o.leaderboard import running
from recbole_h2o.leaderboard.entries import Setup, parse_entry
from recbole_h2o.leaderboard.jobs import run_job
from recbole_h2o.leaderboard.planning import plan


@pytest.fixture(scope="session")
def run_comparison():
    """A function that returns an in-process leaderboard on `sample`, and its outcomes by (label, seed)."""

    def run_comparison(
        output_directory, entries, seeds=2, settings=None, runs=None, runner=run_job, **options
    ):
        entries = [parse_entry(entry) if isinstance(entry, str) else entry for entry in entries]
        setup = Setup(
            runs or output_directory / "runs", seeds, settings={"epochs": 2} | (settings or {}), **options
        )
        outcomes = {}
        leaderboard = running.run_leaderboard(
            plan("sample", entries, setup),
            output_directory,
            # Reversed, since an executor may finish jobs in any order.
            executor=lambda jobs: ((job, runner(job)) for job in reversed(jobs)),
            on_outcome=lambda job, outcome: outcomes.update({(job.label, job.seed): outcome}),
        )
        return leaderboard, outcomes

    return run_comparison

"""A leaderboard's progress messages."""

import itertools
from collections.abc import Callable, Sequence

from recbole_h2o.leaderboard.jobs import Job, JobOutcome, OutcomeCallback
from recbole_h2o.leaderboard.planning import ComparisonGroup
from recbole_h2o.reporting.text import escape_unprintable

Log = Callable[[str], None]


def log_dataset_notes(groups: Sequence[ComparisonGroup], log: Log) -> None:
    """Log each dataset's path, the notes from loading it, and the settings that had no effect."""
    for group in groups:
        loading_notes = group.data.notes if group.data else []
        for note in [f"read from {group.shared_settings['data_path']}", *loading_notes, *group.notes]:
            log(escape_unprintable(f"{group.dataset}: {note}"))


def make_outcome_logger(groups: Sequence[ComparisonGroup], log: Log) -> OutcomeCallback:
    """Return a callback that logs one numbered line for each job of `groups`."""
    job_count, job_numbers = sum(len(group.jobs) for group in groups), itertools.count(1)

    def log_outcome(job: Job, outcome: JobOutcome) -> None:
        summary = f"{outcome.status}. {outcome.reason}"
        if (result := outcome.result) and result.best_valid_score is not None:
            summary = f"valid {job.settings['valid_metric']} {result.best_valid_score:.4f}"
            summary += f" at epoch {result.best_epoch}{' (reused)' * outcome.was_reused}"
        name = f"{job.label} on {job.settings['dataset']}, seed {job.seed}"
        log(escape_unprintable(f"[{next(job_numbers)}/{job_count}] {name}: {summary}"))

    return log_outcome

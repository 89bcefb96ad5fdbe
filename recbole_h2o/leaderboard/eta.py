"""An estimate of a leaderboard's remaining time, from one epoch of each entry."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recbole.utils import ModelType

from recbole_h2o.leaderboard.jobs import Job
from recbole_h2o.reporting.text import escape_unprintable

# The assumed range of a run's best epoch. Early stopping adds `stopping_step` evaluations to it.
_MIN_BEST_EPOCH, _MAX_BEST_EPOCH = 10, 130


class JobTiming(NamedTuple):
    fixed_seconds: float  # startup and model construction, or the total of a run that was not paused
    epoch_seconds: float = 0


def group_resumable_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Group `jobs` by dataset and entry, without the --stock jobs, which cannot resume after an epoch."""
    groups = defaultdict(list)
    for job in jobs:
        if job.data is not None:
            groups[job.settings["dataset"], job.label].append(job)
    return list(groups.values())


def has_many_epochs(job: Job) -> bool:
    """Return whether `job` is long enough to be timed by its first epoch."""
    return job.settings["epochs"] > _MIN_BEST_EPOCH and job.model.recbole_class.type != ModelType.TRADITIONAL


def describe_remaining_time(timings: Mapping[Job, JobTiming]) -> str:
    """Return a message with the estimated range of the jobs' total time, and the slowest entry."""
    low, high = (_estimate_seconds_by_label(timings, epoch) for epoch in (_MIN_BEST_EPOCH, _MAX_BEST_EPOCH))
    slowest = max(high, key=high.__getitem__)
    bounds = dict.fromkeys(_format_duration(sum(estimate.values())) for estimate in (low, high))
    return (
        f"The rest will take about {' to '.join(bounds)}, judging by each model's first epoch; "
        f"{escape_unprintable(slowest)} takes {high[slowest] / sum(high.values()):.0%} of that. "
        "Fewer --seeds or --models take less."
    )


def _estimate_seconds_by_label(timings: Mapping[Job, JobTiming], best_epoch: int) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for job, timing in timings.items():
        early_stopping_epochs = job.settings["stopping_step"] * job.settings["eval_step"]
        epochs = min(job.settings["epochs"], best_epoch + early_stopping_epochs)
        retraining_epochs = min(epochs, best_epoch) if job.settings["retrain"] and job.test else 0
        seconds[job.label] += timing.fixed_seconds + timing.epoch_seconds * (epochs + retraining_epochs)
    return seconds


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

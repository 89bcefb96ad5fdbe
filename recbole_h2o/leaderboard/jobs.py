"""A job, which is one seeded run of an entry, and the interface of the executors that run jobs."""

import errno
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from recbole_h2o import experiment
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import PausedError, TooLargeError, UserError
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.leaderboard.records import Status
from recbole_h2o.settings.files import Settings
from recbole_h2o.storage.results import RANKINGS_FILE, Epoch, Rankings, RunResult


@dataclass(frozen=True, eq=False)
class Job:
    """All inputs of a run. Unless `data` is None, a worker needs no config file or dataset directory."""

    label: str
    model: ModelSpec
    settings: Settings  # resolved, with `dataset` and `checkpoint_dir`
    seed: int
    data: PreparedData | None  # None under --stock, where RecBole loads the dataset
    test: bool = True
    pause_after: int | None = None  # an epoch count; a paused job resumes when it is run again


@dataclass(frozen=True)
class JobOutcome:
    """All outputs of a run, so that the caller needs no access to the worker's disk."""

    status: Status
    result: RunResult | None = None
    rankings: Rankings | None = None
    was_reused: bool = False  # no epoch was trained, because a finished run existed
    reason: str = ""
    traceback: str = ""
    epoch_seconds: float | None = None  # set only if the job paused


EpochCallback = Callable[[Epoch], None]
OutcomeCallback = Callable[[Job, JobOutcome], None]
# `run_job`, or a function that wraps it.
JobRunner = Callable[[Job, EpochCallback], JobOutcome]
# Runs each job in a new process, so that peak memory is measured per job. It may yield in any order, and
# reports a worker's death as a failed JobOutcome.
Executor = Callable[[Sequence[Job]], Iterable[tuple[Job, JobOutcome]]]


def run_job(job: Job, on_epoch: EpochCallback = lambda epoch: None) -> JobOutcome:
    """Train `job` in this process, or reuse its finished run. Errors are returned, not raised."""
    was_reused = True

    def handle_epoch(epoch: Epoch) -> None:
        nonlocal was_reused
        was_reused = False
        on_epoch(epoch)

    try:
        settings = job.settings | {"seed": job.seed}
        config = experiment.configure_from_settings(job.model, settings, stock=job.data is None)
        result = experiment.run(
            config, job.data, test=job.test, reuse=True, on_epoch=handle_epoch, pause_after=job.pause_after
        )
        if not job.test:
            # A reused run may have been tested by another command.
            result = result.model_copy(update={"test_result": None})
        has_rankings = job.test and not result.stock
        rankings = Rankings.load(Path(result.run_dir) / RANKINGS_FILE) if has_rankings else None
        return JobOutcome("finished", result, rankings, was_reused)
    except PausedError as pause:
        return JobOutcome("skipped", epoch_seconds=pause.epoch_seconds)
    except TooLargeError as error:
        return JobOutcome("skipped", reason=str(error))
    except UserError as error:
        return JobOutcome("failed", reason=str(error))
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            reason += ". Free some space and run the same command again."
        return JobOutcome("failed", reason=reason, traceback=traceback.format_exc())

"""The default executor: one job at a time, each in a new process."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import ModuleType

import cloudpickle
import torch

from recbole_h2o.leaderboard import eta
from recbole_h2o.leaderboard.fork_server import get_process_context
from recbole_h2o.leaderboard.jobs import EpochCallback, Job, JobOutcome, JobRunner, run_job
from recbole_h2o.leaderboard.progress import Log
from recbole_h2o.leaderboard.worker import run_worker
from recbole_h2o.storage.results import Epoch

JobMonitor = Callable[[Job], AbstractContextManager[EpochCallback]]


def run_in_subprocesses(
    jobs: Sequence[Job],
    monitor: JobMonitor = lambda job: nullcontext(lambda epoch: None),
    runner: JobRunner = run_job,
    log: Log | None = None,
) -> Iterator[tuple[Job, JobOutcome]]:
    """Run each job in a new process, so that jobs share no memory and a killed job fails alone.

    monitor: returns a context manager that encloses a job, and yields its epoch callback.
    log: if given, each entry's first epoch runs first, and the estimated remaining time is logged.
    """
    pending_jobs = list(jobs)

    def run_monitored(job: Job) -> JobOutcome:
        with monitor(job) as on_epoch:
            return _run_in_subprocess(job, on_epoch, runner)

    if log:
        timings: dict[Job, eta.JobTiming] = {}
        for first, *others in eta.group_resumable_jobs(jobs):
            start_time = time.perf_counter()
            outcome = run_monitored(replace(first, pause_after=1) if eta.has_many_epochs(first) else first)
            seconds = time.perf_counter() - start_time
            if outcome.epoch_seconds is not None:
                timing = eta.JobTiming(max(0, seconds - outcome.epoch_seconds), outcome.epoch_seconds)
                timings |= dict.fromkeys([first, *others], timing)
                continue
            if not outcome.was_reused:
                timings |= dict.fromkeys(others, eta.JobTiming(seconds))
            pending_jobs.remove(first)
            yield first, outcome
        if timings:
            log(eta.describe_remaining_time(timings))
    for job in pending_jobs:
        yield job, run_monitored(job)


def _run_in_subprocess(job: Job, on_epoch: EpochCallback, runner: JobRunner) -> JobOutcome:
    context = get_process_context()
    receiver, sender = context.Pipe(duplex=False)
    payload = cloudpickle.dumps((job, runner))
    process = context.Process(target=run_worker, args=(payload, torch.get_num_threads(), sender))
    with sender, _replace_main_module():
        process.start()
    try:
        while isinstance(message := receiver.recv(), Epoch):
            on_epoch(message)
        return message
    except EOFError:
        process.join()
        return JobOutcome("failed", reason=_describe_exit_code(process.exitcode))
    finally:
        process.kill()
        process.join()
        receiver.close()


@contextmanager
def _replace_main_module() -> Iterator[None]:
    """Install an empty `__main__`, so that multiprocessing does not run the caller's script again."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"Its process ended with exit code {exit_code}."
    name = signal.Signals(-exit_code).name
    return f"Its process was ended by {name}{', as when memory runs out' if name == 'SIGKILL' else ''}."

"""The parallel executor. It is imported on demand, because it imports Ray."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.leaderboard.jobs import Job, JobOutcome, JobRunner, run_job
from recbole_h2o.tuning.cluster import ray_session
from recbole_h2o.tuning.nodes import allocate_resources
from recbole_h2o.tuning.options import Resources
from recbole_h2o.tuning.retries import RetryableFailure
from recbole_h2o.tuning.tasks import run_remote_tasks


def run_on_ray(
    jobs: Sequence[Job], resources: Resources, runs_directory: Path, runner: JobRunner = run_job
) -> Iterator[tuple[Job, JobOutcome]]:
    """Run `jobs` as Ray tasks, and yield each with its outcome in order of completion."""
    with ray_session(resources.address):
        allocation = allocate_resources(resources, use_gpu=any(job.settings["use_gpu"] for job in jobs))
        runs_directory.mkdir(parents=True, exist_ok=True)
        # Ray does not hide a node's GPUs from a task that has reserved none.
        is_cpu_only = resources.gpus_per_trial == 0 or (resources.address and not allocation.gpus)
        device_settings = {"gpu_id": None} | ({"use_gpu": False} if is_cpu_only else {})
        tasks = []
        for job in jobs:
            # The data is transferred separately, once for all the jobs that share it.
            job_without_data = replace(job, data=None, settings=job.settings | device_settings)
            tasks.append((partial(_run_task, runner, job_without_data), job.data))
        for index, outcome in run_remote_tasks(tasks, allocation, runs_directory, _is_possible_gpu_failure):
            if isinstance(outcome, RetryableFailure):
                outcome = JobOutcome("failed", reason=outcome.reason, traceback=outcome.detail)
            yield jobs[index], outcome


def _is_possible_gpu_failure(outcome: JobOutcome) -> bool:
    """Return True for insufficient memory or an unexpected error, and False for invalid settings."""
    return outcome.status == "skipped" or bool(outcome.traceback)


def _run_task(runner: JobRunner, job: Job, data: PreparedData | None) -> JobOutcome:
    return runner(replace(job, data=data), lambda epoch: None)

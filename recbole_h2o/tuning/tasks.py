"""Independent runs as Ray tasks."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.runtime.threads import limit_threads
from recbole_h2o.tuning.nodes import (
    NodeValidator,
    ResourceAllocation,
    compute_gpu_fractions,
    select_gpu_fraction,
)
from recbole_h2o.tuning.retries import RetryableFailure, RetryCounter, classify_ray_error
from recbole_h2o.tuning.worker import DatasetRef, bind_working_directory

TaskFunction = Callable[[PreparedData | None], Any]


def run_remote_tasks(
    tasks: Sequence[tuple[TaskFunction, PreparedData | None]],
    allocation: ResourceAllocation,
    shared_directory: Path,
    has_failed: Callable[[Any], bool],
) -> Iterator[tuple[int, Any]]:
    """Call each task's function on its data in a new process, and yield (index, result) as the tasks end.

    A task is retried if it raises, loses its process or node, or returns a result that `has_failed` on a GPU.
    If its last attempt returns nothing, its result is a RetryableFailure. Call this inside `ray_session`.
    """
    validate_nodes = NodeValidator(shared_directory)
    validate_nodes()
    datasets = {id(data): data for _, data in tasks if data is not None}
    dataset_refs = {key: ray.put(DatasetRef(data)) for key, data in datasets.items()}
    make_remote: Any = ray.remote(num_cpus=allocation.cpus, max_calls=1, max_retries=0)
    remote_task = make_remote(bind_working_directory(_run_task))
    pending, retry_counters = list(range(len(tasks))), [RetryCounter() for _ in tasks]
    index_by_future: dict[Any, int] = {}
    gpu_fractions = compute_gpu_fractions(allocation, min(allocation.worker_count, len(tasks)))
    fraction_by_task: dict[int, float] = {}
    while pending or index_by_future:
        while pending and len(index_by_future) < len(gpu_fractions):
            function, data = tasks[index := pending.pop(0)]
            reserved = (fraction_by_task[running_index] for running_index in index_by_future.values())
            fraction_by_task[index] = select_gpu_fraction(gpu_fractions, reserved)
            task = remote_task.options(
                num_gpus=retry_counters[index].get_gpu_fraction(fraction_by_task[index])
            )
            index_by_future[task.remote(function, dataset_refs.get(id(data)), allocation.cpus)] = index
        [future], _ = ray.wait(list(index_by_future))
        index = index_by_future.pop(future)
        validate_nodes()
        try:
            result = ray.get(future)
            failure = RetryableFailure("failed", "") if allocation.gpus and has_failed(result) else None
        except ray.exceptions.RayError as error:
            result = failure = classify_ray_error(error)
        if failure and retry_counters[index].record_failure(failure):
            pending.append(index)
        else:
            yield index, result


def _run_task(function: TaskFunction, dataset_ref: DatasetRef | None, thread_count: int) -> Any:
    with limit_threads(thread_count):
        return function(dataset_ref.load() if dataset_ref else None)

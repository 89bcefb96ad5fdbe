"""Chunked and multithreaded evaluation, with chunks that fit in the CPU cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any, TypeVar

import torch
from torch import Tensor

# The allocator requests each larger temporary from the operating system again.
MAX_UNCHUNKED_ELEMENTS = 2**23
_MAX_THREADS = 8  # Each thread holds the temporaries of one block.

Result = TypeVar("Result")


def get_chunk_size(device: torch.device, elements_per_row: int, min_size: int = 1) -> int:
    """Return the number of rows to process at a time on `device`, which is at least `min_size`."""
    return max(min_size, (2**20 if device.type == "cpu" else 2**27) // max(elements_per_row, 1))


def apply_row_wise(
    function: Callable[..., Tensor], *tensors: Tensor, parameters: Iterable[Tensor], elements_per_row: int
) -> Tensor:
    """Return `function(*tensors)`, computed in chunks of rows if its temporaries would be large on a CPU.

    function: must treat each row independently, and draw no random numbers.
    parameters: every tensor besides `tensors` that `function` reads and that needs a gradient.
    elements_per_row: the size of its largest temporary, per row.
    """
    if not tensors[0].is_cpu or len(tensors[0]) * elements_per_row <= MAX_UNCHUNKED_ELEMENTS:
        return function(*tensors)
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    chunk_size = get_chunk_size(tensors[0].device, 2 * elements_per_row)
    return _ChunkedFunction.apply(function, chunk_size, trainable, *tensors, *trainable)


def iter_slices(length: int, chunk_size: int) -> Iterator[slice]:
    """Yield consecutive slices of `chunk_size` that cover `range(length)`."""
    return (slice(start, start + chunk_size) for start in range(0, length, chunk_size))


def map_in_threads(function: Callable[[slice], Result], blocks: Sequence[slice]) -> list[Result]:
    """Return `function(block)` for each of `blocks`, in parallel. This suits single-threaded numpy and scipy.

    `function` must need no gradients and draw no random numbers.
    """
    thread_count = torch.get_num_threads()
    if (worker_count := min(thread_count, len(blocks), _MAX_THREADS)) < 2:
        return list(map(function, blocks))
    workers_started = Barrier(worker_count + 1, timeout=60)

    def initialize_worker() -> None:
        torch.get_num_threads()  # A thread's first torch call sets its count, which would undo the next line.
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        workers_started.wait()

    with ThreadPoolExecutor(worker_count, initializer=initialize_worker) as pool:
        results = pool.map(function, blocks)
        workers_started.wait()
        torch.set_num_threads(thread_count)  # Later threads inherit the last count that any thread has set.
        return list(results)


class _ChunkedFunction(torch.autograd.Function):
    """Gradient checkpointing by rows: the backward pass recomputes each chunk, so no temporary is saved."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], chunk_size: int, parameters: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        tensors = inputs[: len(inputs) - len(parameters)]
        ctx.function, ctx.chunk_size, ctx.parameters = function, chunk_size, parameters
        ctx.save_for_backward(*tensors)
        first_row = function(*(tensor[:1] for tensor in tensors))
        output = first_row.new_empty(len(tensors[0]), *first_row.shape[1:])
        for rows in iter_slices(len(output), chunk_size):
            output[rows] = function(*(tensor[rows] for tensor in tensors))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        input_grads = [torch.empty_like(tensor) for tensor in tensors]
        parameter_grads: list[Tensor | None] = [None] * len(ctx.parameters)
        for rows in iter_slices(len(grad), ctx.chunk_size):
            leaves = [tensor[rows].detach().requires_grad_() for tensor in tensors]
            with torch.enable_grad():
                output = ctx.function(*leaves)
            chunk_grads = torch.autograd.grad(
                output, [*leaves, *ctx.parameters], grad[rows], allow_unused=True
            )
            for input_grad, chunk_grad in zip(input_grads, chunk_grads, strict=False):
                input_grad[rows] = 0 if chunk_grad is None else chunk_grad
            parameter_grads = [
                chunk_grad if total is None else total + chunk_grad
                for total, chunk_grad in zip(parameter_grads, chunk_grads[len(leaves) :], strict=True)
            ]
        return None, None, None, *input_grads, *parameter_grads

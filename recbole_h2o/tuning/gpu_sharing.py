"""How many trials share a GPU, from the memory that they are measured to use."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from recbole_h2o.tuning.nodes import ResourceAllocation, compute_gpu_fractions, select_gpu_fraction

# A process's CUDA context and loaded kernels, which torch's statistics omit.
_CONTEXT_BYTES = 2**30
# Other trials may have larger settings than those measured so far.
_PEAK_MARGIN = 1.5


def measure_gpu_memory() -> tuple[int, int] | None:
    """Return this process's (peak, available) bytes of GPU memory, or None if it has not used CUDA."""
    if not torch.cuda.is_initialized():
        return None
    # Reserved rather than allocated memory, which omits the allocator's cache.
    return torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


class GpuSharing:
    """The GPU fractions of at most `max_concurrency` concurrent trials.

    If `allocation.is_gpu_fraction_measured`, the first trial runs alone until it reports its memory.
    """

    def __init__(self, allocation: ResourceAllocation, max_concurrency: int) -> None:
        self._allocation = allocation
        self._fractions = compute_gpu_fractions(allocation, max_concurrency)
        self.max_concurrency = len(self._fractions)
        self._is_adaptive = allocation.is_gpu_fraction_measured and min(self._fractions) < 1
        self._is_awaiting_report = self._is_adaptive
        self._available_bytes = 0

    @property
    def concurrency(self) -> int:
        return 1 if self._is_awaiting_report else len(self._fractions)

    def select_fraction(self, reserved: Iterable[float]) -> float:
        """Return the fraction for a new trial, beside running trials with the `reserved` fractions."""
        return select_gpu_fraction(self._fractions, reserved)

    def record_memory(self, memory: tuple[int, int] | None) -> None:
        """Lower the concurrency if a trial's result of `measure_gpu_memory` requires it."""
        self._is_awaiting_report = False
        if not self._is_adaptive or memory is None:
            return
        peak_bytes, available_bytes = memory
        # Only the first report is made with no other trial on the GPU.
        self._available_bytes = self._available_bytes or available_bytes
        trials_per_gpu = max(1, int(self._available_bytes / (_PEAK_MARGIN * peak_bytes + _CONTEXT_BYTES)))
        if 1 / trials_per_gpu > self._allocation.gpus:
            self._allocation = replace(self._allocation, gpus=1 / trials_per_gpu)
            self._fractions = compute_gpu_fractions(self._allocation, self.max_concurrency)

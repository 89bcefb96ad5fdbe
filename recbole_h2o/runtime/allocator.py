"""Keeping freed memory for the next step. glibc returns it to the system, which must clear it again."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import psutil
import torch

from recbole_h2o.runtime.memory import get_free_bytes
from recbole_h2o.runtime.peak_memory import LIBC, PeakMemory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAX_MMAP_THRESHOLD = 32 * 2**20  # glibc allows no higher threshold.
_TRIM_THRESHOLD_BYTES, _DEFAULT_MMAP_MAX = 256 * 2**20, 65_536

Step = TypeVar("Step")


def reuse_freed_memory() -> None:
    """For blocks of up to 32 MiB. Faulting them in again costs up to 30% of a step."""
    if LIBC:
        LIBC.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        LIBC.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


class LargeBlockReuse:
    """Reuses larger blocks too, within an epoch. It stops when fragmentation costs too much memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._is_enabled = any(
            parameter.is_cpu and parameter.nbytes > _MAX_MMAP_THRESHOLD for parameter in model.parameters()
        )
        self._baseline_peak_bytes = 0.0

    def wrap_steps(self, steps: Iterable[Step]) -> Iterator[Step]:
        if not (LIBC and self._is_enabled):
            yield from steps
            return
        reuse_freed_memory()
        try:
            for step in steps:
                if not self._baseline_peak_bytes:
                    with PeakMemory(torch.device("cpu")) as memory:
                        yield step
                    self._baseline_peak_bytes = memory.megabytes * 2**20
                    continue
                if self._is_enabled:
                    self._is_enabled = self._has_enough_memory()
                    _set_large_block_reuse(self._is_enabled)
                yield step
        finally:
            _set_large_block_reuse(False)

    def _has_enough_memory(self) -> bool:
        resident_bytes = psutil.Process().memory_info().rss
        free_bytes = min(
            get_free_bytes(torch.device("cpu")), psutil.virtual_memory().available
        )  # without swap
        return (
            resident_bytes < 2 * self._baseline_peak_bytes
            and resident_bytes + free_bytes > 3 * self._baseline_peak_bytes
        )


def _set_large_block_reuse(enabled: bool) -> None:
    assert LIBC
    LIBC.mallopt(_M_MMAP_MAX, 0 if enabled else _DEFAULT_MMAP_MAX)
    LIBC.mallopt(_M_TRIM_THRESHOLD, -1 if enabled else _TRIM_THRESHOLD_BYTES)
    if not enabled:
        LIBC.malloc_trim(0)

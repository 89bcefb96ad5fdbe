"""A run's peak memory, in a process that may do several."""

import ctypes
import platform
import threading
from types import TracebackType
from typing import Self

import psutil
import torch

LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class PeakMemory:
    """The process's resident memory, sampled 20 times a second, plus what torch allocated on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self._resident_bytes = 0
        self._private_bytes = 0
        self._initial_bytes = 0
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(self._device)
        if LIBC:
            LIBC.malloc_trim(0)  # Reusing heap that earlier work freed would not count as an increase.
        self._sample_memory()
        self._initial_bytes = self._private_bytes + self._get_gpu_peak_bytes()
        threading.Thread(target=self._sample_until_done, daemon=True).start()
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._done.set()

    def _sample_until_done(self) -> None:
        while not self._done.wait(0.05):
            self._sample_memory()

    def _sample_memory(self) -> None:
        usage = self._process.memory_info()
        self._resident_bytes = max(self._resident_bytes, usage.rss)
        # Only Linux reports `shared`: mapped libraries, which a forked process faults in again.
        self._private_bytes = max(self._private_bytes, usage.rss - getattr(usage, "shared", 0))

    def _get_gpu_peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0

    @property
    def megabytes(self) -> float:
        self._sample_memory()
        return (self._resident_bytes + self._get_gpu_peak_bytes()) / 2**20

    @property
    def increase_megabytes(self) -> float:
        """The peak above the usage at entry, so that a forked process, a Ray worker and a command agree."""
        self._sample_memory()
        return (self._private_bytes + self._get_gpu_peak_bytes() - self._initial_bytes) / 2**20

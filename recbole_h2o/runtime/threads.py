"""The number of CPU threads, which decides the order of float sums and so the last digits of a result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from recbole_h2o.runtime.cgroups import count_usable_cores


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Limit torch and BLAS to `count` threads. With None, only apply a container's CPU quota."""
    original_count = torch.get_num_threads()
    if count is None:
        count = count_usable_cores()
        if original_count <= count or "OMP_NUM_THREADS" in os.environ:
            yield
            return
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(original_count)

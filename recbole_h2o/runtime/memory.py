"""Free memory, and the check that a job fits in it."""

import psutil
import torch

from recbole_h2o.errors import TooLargeError
from recbole_h2o.runtime import cgroups


def get_free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available + psutil.swap_memory().free, cgroups.get_remaining_memory())


def require_memory(job_name: str, required_bytes: float, device: torch.device, advice: str) -> None:
    if required_bytes > (free_bytes := get_free_bytes(device)):
        memory_type = "GPU memory" if device.type == "cuda" else "memory"
        raise TooLargeError(
            f"{job_name} needs about {required_bytes / 2**30:,.1f} GiB of {memory_type}, "
            f"and {free_bytes / 2**30:,.1f} GiB is free. "
            f"{advice}"
        )

"""The limits that Docker, Kubernetes, Slurm and systemd set. The system still reports the whole machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROC_DIRECTORY = Path("/proc/self")


def get_remaining_memory() -> float:
    """Return the bytes below the tightest limit. The page cache is reclaimable, so it counts as free."""
    remaining_bytes = math.inf
    for group in _iter_cgroup_directories("memory"):
        words = _read_words(group, "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        # Each version of cgroups has its own names. Version 1 also reports unmounted parents.
        limits = [*_read_words(group, "memory.max"), stat.get("hierarchical_memory_limit", "max")]
        names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        used_bytes = sum(int(stat.get(name, 0)) for name in names)
        remaining_bytes = min(
            [remaining_bytes, *(max(0, int(limit) - used_bytes) for limit in limits if limit.isdigit())]
        )
    return remaining_bytes


def count_usable_cores() -> int:
    """Return the cores in the affinity mask, or the tightest CPU quota rounded up if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _iter_cgroup_directories("cpu"):
        words = _read_words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def limit_thread_pools() -> None:
    """For a command, before it imports torch, numpy or pyarrow. They would start a thread for each core."""
    if (cores := count_usable_cores()) < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its parents, whose limits all apply."""
    memberships = [line.split(":", 2) for line in _read_text(_PROC_DIRECTORY / "cgroup").splitlines()]
    group_paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for mount in _read_text(_PROC_DIRECTORY / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_ = mount.split(" ")
        filesystem_type, *_, options = mount.partition(" - ")[2].split(" ")
        if filesystem_type == "cgroup2" or (filesystem_type == "cgroup" and controller in options.split(",")):
            group = group_paths.get("" if filesystem_type == "cgroup2" else controller)
            if group and group.is_relative_to(root):
                relative_path = group.relative_to(root)
                yield from (mount_point / ancestor for ancestor in (relative_path, *relative_path.parents))


def _read_words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _read_text(group / name).split()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # Another system, another version of cgroups, or a group that is closed to us.
        return ""

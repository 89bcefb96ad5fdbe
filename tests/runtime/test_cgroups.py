"""Limits on memory and cores, in made-up copies of what Slurm and Docker show a process."""

import os
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_info

from recbole_h2o.cli import app
from recbole_h2o.runtime import cgroups, memory
from recbole_h2o.runtime.threads import limit_threads

SLURM = {
    "proc/cgroup": "0::/slurm/job/step/task\n",
    "proc/mountinfo": "21 1 8:1 / / rw - ext4  rw\n30 23 0:26 / v2 rw shared:4 - cgroup2 cgroup2 rw\n",
    "v2/slurm/memory.max": "9000\n",
    "v2/slurm/memory.stat": "anon 5000\n",
    "v2/slurm/cpu.max": "800000 100000\n",
    "v2/slurm/job/memory.max": "1000\n",
    "v2/slurm/job/memory.stat": "anon 200\nfile 700\nshmem 100\nanon_thp 0\n",
    "v2/slurm/job/cpu.max": "250000 100000\n",
    "v2/slurm/job/step/task/memory.max": "max\n",
    "v2/slurm/job/step/task/memory.stat": "anon 50\n",
    "v2/slurm/job/step/task/cpu.max": "max 100000\n",
}
DOCKER = {
    "proc/cgroup": "0::/\n",
    "proc/mountinfo": "30 23 0:26 / v2 ro - cgroup2 cgroup rw\n",
    "v2/memory.max": "1000\n",
    "v2/memory.stat": "anon 300\nfile 700\n",
    "v2/cpu.max": "150000 50000\n",
}
# The container's group is the root of each mount, and the process is in a group below it.
CGROUP_V1 = {
    "proc/cgroup": "4:memory:/docker/id/inner\n3:cpu,cpuacct:/docker/id/inner\n2:cpuset:/\n0::/\n",
    "proc/mountinfo": "31 23 0:27 /docker/id memory ro - cgroup cgroup rw,memory\n"
    "32 23 0:28 /docker/id cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "33 23 0:27 /docker/other other ro - cgroup cgroup rw,memory\n",
    "memory/memory.stat": f"hierarchical_memory_limit {2**63 - 4096}\ntotal_rss 300\n",
    "memory/inner/memory.stat": "shmem 9\nhierarchical_memory_limit 1000\ntotal_rss 200\ntotal_shmem 100\n",
    "other/memory.stat": "hierarchical_memory_limit 1\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/inner/cpu.cfs_quota_us": "300000\n",
    "cpu/inner/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def write_system_files(monkeypatch):
    """Puts the process among these files, on a machine with 64 cores."""
    monkeypatch.setattr(cgroups, "_PROC_DIRECTORY", Path("proc"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write_files


@pytest.mark.parametrize("files", [SLURM, DOCKER, CGROUP_V1])
def test_the_tightest_limit_of_a_group_and_its_parents_counts(files, write_system_files):
    write_system_files(files)
    assert (memory.get_free_bytes(torch.device("cpu")), cgroups.count_usable_cores()) == (700, 3)


def test_a_system_without_cgroups_has_no_limit(write_system_files):
    assert memory.get_free_bytes(torch.device("cpu")) > 2**20 and cgroups.count_usable_cores() == 64


@pytest.mark.parametrize(
    ("setting", "variables", "expected"), [(None, {}, 3), (5, {}, 5), (None, {"OMP_NUM_THREADS": "4"}, 4)]
)
def test_a_run_respects_the_cpu_quota_unless_threads_are_set(
    setting, variables, expected, write_system_files
):
    write_system_files(SLURM)
    os.environ.update(variables)
    with limit_threads(4), limit_threads(setting):
        blas_thread_counts = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        assert {torch.get_num_threads(), *blas_thread_counts} == {expected}


@pytest.mark.parametrize(("files", "expected"), [(SLURM, "3"), ({}, None)])
def test_commands_respect_the_cpu_quota(files, expected, write_system_files, monkeypatch):
    write_system_files(files)
    monkeypatch.setattr(app, "avoid_full_collections", lambda: None)
    monkeypatch.setattr(app, "app", lambda: None)
    app.main()
    assert os.environ.get("OMP_NUM_THREADS") == expected

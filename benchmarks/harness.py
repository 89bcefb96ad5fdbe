"""What the benchmarks share: timing, a description of the machine, and reporting.

Speed is compared only as ratios within one run, because a machine's speed drifts between runs.
"""

import json
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text

from recbole_h2o.storage.files import atomic_write

FORMAT_VERSION = 1
RESULTS = Path(__file__).resolve().parent / "results"


def measure_seconds(function: Callable[[], object]) -> float:
    """Work on a GPU must end by waiting for it, for example by reading a result back."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_seconds(
    functions: Mapping[str, Callable[[], object]], repeats: int = 5, warm_ups: int = 1
) -> dict[str, float]:
    """The functions run in alternation, so that a change in the machine's load falls on all of them."""
    rounds = [
        {name: measure_seconds(function) for name, function in functions.items()}
        for _ in range(warm_ups + repeats)
    ]
    return {name: statistics.median(times[name] for times in rounds[warm_ups:]) for name in functions}


class Usage(NamedTuple):
    seconds: float
    peak_mb: float | None
    cpu_seconds: float | None = None


def measure_call(function: Callable[[], object], scale: float = 1) -> Usage:
    """Measure `function` in this process. `scale` multiplies the times of a part of a job."""
    import torch  # Only now, so that a script which times other processes stays small.

    from recbole_h2o.runtime.peak_memory import PeakMemory

    with PeakMemory(torch.device("cuda" if torch.cuda.is_available() else "cpu")) as memory:
        cpu_start = time.process_time()
        seconds = measure_seconds(function)
        return Usage(seconds * scale, memory.megabytes, (time.process_time() - cpu_start) * scale)


def measure_command(*command: object, directory: Path | None = None) -> Usage:
    """From a new process's start to its exit. Memory is resident, summed over the process tree.

    That is an upper bound where there are several processes, since shared pages count in each.
    """
    with tempfile.TemporaryFile() as output:
        start, cpu_start, peak = time.perf_counter(), _get_child_cpu_seconds(), 0
        process = subprocess.Popen(
            [str(part) for part in command], cwd=directory, stdout=output, stderr=output
        )
        root = psutil.Process(process.pid)
        exit_time = ThreadPoolExecutor(1).submit(lambda: (process.wait(), time.perf_counter())[1])
        while not wait([exit_time], timeout=0.05).done:
            with suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in processes))
        if process.returncode:
            output.seek(0)
            sys.exit(f"This failed: {command}\n{output.read().decode()}")
    return Usage(exit_time.result() - start, peak / 2**20, _get_child_cpu_seconds() - cpu_start)


def _get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def find_executable(command: str) -> Path:
    return Path(sys.executable).with_name(command)


def make_comparison_row(
    case: str, reference: float, ours: float, target: float | None = None
) -> dict[str, Any]:
    """One row of a ratio table, from two timings in seconds. `target` is the speed-up hoped for."""
    return {
        "case": case,
        "reference_seconds": reference,
        "our_seconds": ours,
        "speed_up": reference / ours,
        "target": target,
    }


def print_ratios(rows: Sequence[Mapping[str, Any]], reference: str = "reference") -> None:
    table = Table("case", f"{reference} (s)", "ours (s)", "speed-up", "target", box=None)
    for row in rows:
        target = row["target"]
        status = f"{target:g}x {'met' if row['speed_up'] >= target else 'MISSED'}" if target else ""
        times = (f"{row[key]:.4g}" for key in ("reference_seconds", "our_seconds"))
        table.add_row(Text(row["case"]), *times, f"{row['speed_up']:.1f}x", status)
    Console().print(table)


def describe_machine() -> dict[str, Any]:
    import torch  # Only now, so that a script which times other processes stays small.

    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.is_file() else None
    packages = ("recbole-h2o", "recbole", "torch", "numpy", "scipy", "pandas", "pyarrow")
    return {
        "cpu": match[1] if match else platform.processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch_threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in packages},
    }


def write_results(name: str, results: Any, output: Path | None = None) -> Path:
    """To benchmarks/results/NAME.json, with the command and the machine. Give `output` for a trial run."""
    path = output or RESULTS / f"{name}.json"
    # Directories are left out, since results are committed and paths are private to a machine.
    arguments = [re.sub(r"(^|=)/.*", r"\1PATH", argument) for argument in sys.argv[1:]]
    command = shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *arguments])
    report = {
        "format_version": FORMAT_VERSION,
        "command": command,
        "machine": describe_machine(),
        "results": results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps(report, indent=2).encode() + b"\n")
    return path

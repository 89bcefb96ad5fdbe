"""How an epoch's time and a run's memory grow with ten times the users, items, rows and links.

    python benchmarks/scaling.py [--models A,B] [--output FILE]
    python benchmarks/scaling.py --whole_run ROWS [--users N] [--items N] [--output FILE]

The data is generated, with power-law degrees, one user of 100,000 items, and one item that half the users
have. Each figure is from a `run_recbole` command of one epoch, under the sampled protocol. The
time includes building the model, and so any closed-form fit. Memory grows from
the peak of the same command on the tiny `sample`, which stands for the libraries.

`--whole_run` instead times one `run_recbole --model=H2OPlus` with the default settings, on about ROWS rows.
It loads and splits them, fits, and ranks the whole catalogue for every user's validation and test.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from harness import find_executable, measure_command, write_results
from synthetic import write_synthetic

from recbole_h2o.settings.files import RESOURCE_DIRECTORY
from recbole_h2o.storage.results import RunResult

ROWS = (1_000_000, 10_000_000)
LONGEST_HISTORY = 100_000
MAX_GROWTH = 12


def measure_run(model: str, dataset: Path, *options: str) -> dict[str, Any]:
    command = [find_executable("run_recbole"), f"--model={model}", *options]
    command += [f"--dataset={dataset.name}", f"--data_path={dataset.parent}"]
    with tempfile.TemporaryDirectory() as directory:
        usage = measure_command(*command, directory=Path(directory))
        (run_dir,) = Path(directory, "saved").iterdir()
        return usage._asdict() | {"timings": RunResult.load(run_dir).timings}


def measure_epoch(model: str, dataset: Path) -> dict[str, Any]:
    run = measure_run(model, dataset, "--protocol=sampled", "--epochs=1")
    return run | {"epoch_seconds": run["timings"]["build"] + run["timings"]["train"]}


def count_rows(directory: Path) -> int:
    with (directory / f"{directory.name}.inter").open("rb") as lines:
        return sum(1 for _ in lines) - 1


def generate_dataset(directory: Path, rows: int) -> dict[str, int]:
    users = rows // 50
    write_synthetic(directory, users, rows // 8, rows - LONGEST_HISTORY, seed=9, longest=LONGEST_HISTORY)
    return {"users": users, "rows": count_rows(directory)}


def measure_whole_run(rows: int, users: int, items: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        dataset = Path(directory, "generated")
        with ProcessPoolExecutor(1) as pool:  # The generator's memory is free again before the run.
            pool.submit(write_synthetic, dataset, users, items, rows, seed=41).result()
        size = {"rows": count_rows(dataset), "users": users, "items": items}
        print(size, flush=True)
        return size | measure_run("H2OPlus", dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", default="H2OPlus,H2OGNN,CoHet4Rec")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--whole_run", type=int, metavar="ROWS")
    parser.add_argument("--users", type=int, help="With --whole_run. Default: ROWS / 50.")
    parser.add_argument("--items", type=int, help="With --whole_run. Default: ROWS / 100.")
    options = parser.parse_args()
    if rows := options.whole_run:
        print(run := measure_whole_run(rows, options.users or rows // 50, options.items or rows // 100))
        write_results("largest_run", run, options.output)
        return
    with tempfile.TemporaryDirectory() as directory:
        datasets = [Path(directory, f"rows-{rows}") for rows in ROWS]
        results: dict[str, Any] = {
            "data": [generate_dataset(*pair) for pair in zip(datasets, ROWS, strict=True)]
        }
        for model in options.models.split(","):
            small, large = (measure_epoch(model, dataset) for dataset in datasets)
            libraries = measure_epoch(model, RESOURCE_DIRECTORY / "atomic_data" / "sample")["peak_mb"]
            for run in (small, large):
                run["added_mb"] = run["peak_mb"] - libraries
            growth = {key: large[key] / small[key] for key in ("epoch_seconds", "added_mb")}
            for key, factor in growth.items():
                status = "met" if factor <= MAX_GROWTH else "MISSED"
                print(
                    f"{model} {key}: {small[key]:,.1f} to {large[key]:,.1f}, {factor:.1f}x "
                    f"(at most {MAX_GROWTH}x: {status})",
                    flush=True,
                )
            results[model] = {"small": small, "large": large, "growth": growth}
            write_results("scaling", results, options.output)


if __name__ == "__main__":
    main()

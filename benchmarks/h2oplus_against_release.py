"""H2OPlus in this checkout against another: the whole run, and every user's top 20 with and without a filter.

    git worktree add /tmp/reference 15c4a5a
    python benchmarks/h2oplus_against_release.py /tmp/reference --dataset gowalla retail [--data_path DIR]

Each side trains its own run and recommends from the run directory, which stores no lists. The whole run is
a `run_recbole` command, from its start to its exit. Lists are timed in Python up to the finished DataFrame,
after loading and one request. The filter allows every second item.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import find_executable, make_comparison_row, measure_command, print_ratios, write_results

# It runs under each side's source, so it uses only the public API.
LIST_TIMER = """
import json, pathlib, sys, time
import recbole_h2o
recommender, seconds = recbole_h2o.load(sys.argv[1]), {}
recommender.recommend(recommender.users[0])
for case, items in {"all users": None, "all users, half of the items": recommender.items[::2]}.items():
    start = time.perf_counter()
    recommender.recommend(all_users=True, k=20, items=items)
    seconds[case] = time.perf_counter() - start
pathlib.Path("seconds.json").write_text(json.dumps(seconds))
"""


def measure_checkout(source: Path, dataset: str, data_path: Path | None) -> tuple[dict[str, float], Any]:
    """Return the seconds of each case, and the validation metrics."""
    environment = ("env", f"PYTHONPATH={source}")
    arguments = ["--model=H2OPlus", f"--dataset={dataset}", *[f"--data_path={data_path}"] * bool(data_path)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run = measure_command(*environment, find_executable("run_recbole"), *arguments, directory=directory)
        (run_directory,) = (directory / "saved").iterdir()
        measure_command(*environment, sys.executable, "-c", LIST_TIMER, run_directory, directory=directory)
        seconds = {"the whole run": run.seconds} | json.loads((directory / "seconds.json").read_text())
        return seconds, json.loads((run_directory / "result.json").read_text())["best_valid_result"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference", type=Path, help="the root of the other checkout")
    parser.add_argument("--dataset", nargs="+", default=["ml-100k"])
    parser.add_argument("--data_path", type=lambda path: Path(path).resolve())
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    rows = []
    for dataset in options.dataset:
        (reference, reference_metrics), (ours, our_metrics) = (
            measure_checkout(source, dataset, options.data_path)
            for source in (options.reference.resolve(), Path(__file__).resolve().parents[1])
        )
        metrics = {"reference_valid": reference_metrics, "our_valid": our_metrics}
        print(dataset, metrics)
        for case, seconds in ours.items():
            is_run = case == "the whole run"
            row = make_comparison_row(f"{dataset}, {case}", reference[case], seconds, 2 if is_run else 3)
            rows.append(row | metrics if is_run else row)
    print_ratios(rows)
    write_results("h2oplus_against_release", rows, options.output)


if __name__ == "__main__":
    main()

"""H2OPlus's whole run against LightGCN's epochs, its quick preset against `implicit`, and one user's list.

    pip install implicit
    python benchmarks/h2oplus_speed.py --dataset gowalla [--data_path DIR]

The whole run is a `run_recbole` command, from its start to its exit. LightGCN is 64 wide, which is
cheaper than its default, and its epoch is scaled up from some batches. The bare product is of one
vector with the items' 128-wide vectors, followed by `topk`. No user's list is asked for twice.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from against_implicit import K, compare_with_implicit
from harness import (
    find_executable,
    make_comparison_row,
    measure_command,
    measure_median_seconds,
    measure_seconds,
    print_ratios,
    write_results,
)
from training_setup import FirstBatches, Setup

import recbole_h2o
from recbole_h2o.settings.files import find_config_file, read_yaml
from recbole_h2o.storage.results import RunResult

BATCH_COUNT, REQUEST_COUNT = 30, 200


def measure_lightgcn_epoch(dataset: str, data_path: Path | None, work_directory: Path) -> float:
    settings = read_yaml(find_config_file("presets/lightgcn-quick.yaml")) | {"data_path": data_path}
    setup = Setup("LightGCN", dataset, settings, work_directory)
    batches = FirstBatches(setup.train, min(BATCH_COUNT, len(setup.train)))
    return measure_seconds(lambda: setup.trainer._train_epoch(batches, 0)) * len(setup.train) / len(batches)


def compare_single_request(bundle: Path) -> dict[str, Any]:
    recommender = recbole_h2o.load(bundle)
    users = iter(recommender.users[:: max(1, len(recommender.users) // REQUEST_COUNT)])
    items, query = torch.randn(len(recommender.items), 128), torch.randn(128)
    sides = {"ours": lambda: recommender.recommend(next(users), k=K), "bare": lambda: (items @ query).topk(K)}
    times = measure_median_seconds(sides, repeats=min(REQUEST_COUNT, len(recommender.users)) - 1)
    return make_comparison_row(
        "one user's list, against a bare product", times["bare"], times["ours"], 1 / 20
    )


def compare_on_small_data(work_directory: Path) -> dict[str, Any]:
    without_ranker, with_ranker = (
        measure_command(
            find_executable("run_recbole"), "--model=H2OPlus", *more, directory=work_directory
        ).seconds
        for more in (["--config_files=presets/h2oplus-embeddings-only.yaml"], [])
    )
    return make_comparison_row(
        "a run on ml-100k, against one with no ranker", without_ranker, with_ranker, 1 / 2
    )


def measure_full_run(
    dataset: str, data_path: Path | None, work_directory: Path
) -> tuple[Path, dict[str, Any]]:
    command = [find_executable("run_recbole"), "--model=H2OPlus", f"--dataset={dataset}"]
    usage = measure_command(
        *command, *[f"--data_path={data_path}"] * bool(data_path), directory=work_directory
    )
    (run_dir,) = (work_directory / "saved").iterdir()
    result = RunResult.load(run_dir)
    return run_dir, usage._asdict() | {"valid": result.best_valid_result, "test": result.test_result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", default="ml-100k")
    parser.add_argument("--data_path", type=lambda path: Path(path).resolve())
    parser.add_argument("--also", nargs="*", default=[], help="datasets on which only the whole run is timed")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    dataset, data_path = options.dataset, options.data_path
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        run_dir, run = measure_full_run(dataset, data_path, work_directory)
        epoch = measure_lightgcn_epoch(dataset, data_path, work_directory)
        whole = (
            make_comparison_row("the whole run, against an epoch of LightGCN", epoch, run["seconds"], 1 / 30)
            | run
        )
        recbole_h2o.load(run_dir).export(work_directory / "bundle")
        rows = [
            whole,
            compare_single_request(work_directory / "bundle"),
            compare_on_small_data(work_directory),
        ]
    rows.append(
        compare_with_implicit("H2OPlus", dataset, data_path, ["presets/h2oplus-quick.yaml"], target=2)
    )
    print_ratios(rows)
    for name in options.also:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(
                {"case": f"the whole run on {name}", **measure_full_run(name, data_path, Path(directory))[1]}
            )
        print(rows[-1])
    write_results("h2oplus_speed", rows, options.output)


if __name__ == "__main__":
    main()

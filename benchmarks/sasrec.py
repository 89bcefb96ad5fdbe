"""Time a training epoch of SASRec against stock RecBole's, with the same data and settings.

    python benchmarks/sasrec.py [--dataset beauty --data_path DIR] [--stock_steps 8]

Ours runs a whole epoch. Stock runs `--stock_steps` steps, and its time is scaled to an epoch, since all its
batches have one shape. Stock first warms up, and so does ours on a GPU.
Loading and validation are not timed.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import make_comparison_row, measure_seconds, print_ratios, write_results
from training_setup import FirstBatches, Setup

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import TEST

SPLIT_BY_TIME = {"eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO"}}
OPTIMIZER_KEYS = ("learner", "learning_rate", "weight_decay", "train_batch_size")


def write_unsplit_dataset(data: PreparedData, directory: Path) -> None:
    """Write all sequences of `data` to one file, from which RecBole makes the same leave-one-out split."""
    sequences = data.get_sequences(TEST)
    columns = {
        "user_id:token": sequences.rows,
        "item_id:token": sequences.items,
        "timestamp:float": np.arange(len(sequences.items)) - sequences.row_starts[sequences.rows],
    }
    directory.mkdir()
    pd.DataFrame(columns).to_csv(directory / f"{directory.name}.inter", sep="\t", index=False)


def measure_wall_and_cpu_seconds(function: Callable[[], Any]) -> np.ndarray:
    cpu_start = time.process_time()
    return np.array([measure_seconds(function), time.process_time() - cpu_start])


def compare_epochs(dataset: str, data_path: Path | None, stock_steps: int, directory: Path) -> list[Any]:
    ours = Setup("SASRec", dataset, SPLIT_BY_TIME | {"data_path": data_path}, directory)
    write_unsplit_dataset(ours.train.dataset.prepared, directory / "unsplit")
    settings = {key: ours.config[key] for key in (*OPTIMIZER_KEYS, *ours.model.Settings.model_fields)}
    settings |= {"data_path": directory, "load_col": None, "train_neg_sample_args": None}
    stock = Setup("SASRec", "unsplit", settings, directory, stock=True)
    assert len(stock.train.dataset) == len(ours.train.dataset), "The dataset's split is not leave-one-out."
    stock_steps = min(stock_steps, len(stock.train))

    stock.trainer._train_epoch(FirstBatches(stock.train, 1), 0)
    stock_times = measure_wall_and_cpu_seconds(
        lambda: stock.trainer._train_epoch(FirstBatches(stock.train, stock_steps), 0)
    )
    stock_times *= len(stock.train.dataset) / min(stock_steps * stock.train.step, len(stock.train.dataset))
    if ours.config["device"].type != "cpu":
        ours.trainer._train_epoch(ours.train, 0)
    our_times = measure_wall_and_cpu_seconds(lambda: ours.trainer._train_epoch(ours.train, 0))
    return [
        make_comparison_row(f"SASRec epoch, {dataset}, {clock}", stock_seconds, our_seconds, 4)
        | {"stock_steps_timed": stock_steps, "stock_steps_per_epoch": len(stock.train)}
        for clock, stock_seconds, our_seconds in zip(("wall", "CPU"), stock_times, our_times, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", default="ml-100k")
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--stock_steps", type=int, default=8)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = compare_epochs(arguments.dataset, arguments.data_path, arguments.stock_steps, Path(directory))
    print_ratios(rows, "stock")
    write_results("sasrec", rows, arguments.output)


if __name__ == "__main__":
    main()

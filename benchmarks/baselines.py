"""Time our LightGCN, NGCF and SGL, and sampled evaluation, against stock RecBole with equal settings.

    python benchmarks/baselines.py [--dataset NAME] [--data_path DIR] [--repeats N] [--output FILE]

Each side runs its own loaders, trainer and evaluation, over splits of the same proportions.
Stock's sampled evaluation propagates the graph again for each small batch, so only its first
--sampled_batches are timed and the time is scaled up; the row then says so. 0 times them all.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from training_setup import FirstBatches, Setup

from recbole_h2o.settings.layers import read_model_defaults

TARGETS = {"LightGCN": 5, "NGCF": 2.5, "SGL": 3}
SAMPLED_TARGET = 10
REPORTED_SETTINGS = ("embedding_size", "n_layers", "hidden_size_list", "train_batch_size", "eval_batch_size")


def build_setups(
    name: str, arguments: argparse.Namespace, protocol: str, work_directory: Path
) -> dict[str, Setup]:
    """Stock gets RecBole's defaults for the model, and ours is set to match."""
    shared = {"data_path": arguments.data_path, "protocol": protocol, "metrics": ["Recall", "NDCG", "Hit"]}
    shared |= {"topk": [5, 10, 20], "valid_metric": "NDCG@10"}
    stock = Setup(name, arguments.dataset, shared, work_directory, stock=True)
    matched = {key: stock.config[key] for key in read_model_defaults(name)}
    matched["weight_averaging"] = 0.0  # Stock has no such setting.
    return {"stock": stock, "ours": Setup(name, arguments.dataset, matched | shared, work_directory)}


def run_validation(setup: Setup, loader: Any) -> None:
    # As after an epoch: nothing cached may be reused.
    setup.model.train()
    setup.trainer.evaluate(loader, load_best_model=False)


def run_epoch(setup: Setup) -> None:
    setup.trainer._train_epoch(setup.train, 0)
    setup.trainer.evaluate(setup.valid, load_best_model=False)


def compare_epochs(name: str, arguments: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    setups = build_setups(name, arguments, "full", work_directory)
    functions = {side: partial(run_epoch, setup) for side, setup in setups.items()}
    times = measure_median_seconds(functions, arguments.repeats, warm_ups=0)
    case = f"{name}, {arguments.dataset}: an epoch and validation"
    return make_comparison_row(case, times["stock"], times["ours"], TARGETS[name]) | {
        "training_rows": {side: len(setup.train.dataset) for side, setup in setups.items()},
        "steps": {side: len(setup.train) for side, setup in setups.items()},
        "settings": {
            side: {key: setup.config[key] for key in REPORTED_SETTINGS} for side, setup in setups.items()
        },
    }


def compare_sampled(arguments: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    stock, ours = build_setups("LightGCN", arguments, "sampled", work_directory).values()
    batches = len(stock.valid)
    timed = min(arguments.sampled_batches or batches, batches)
    functions = {
        "stock": partial(run_validation, stock, FirstBatches(stock.valid, timed)),
        "ours": partial(run_validation, ours, ours.valid),
    }
    times = measure_median_seconds(functions, arguments.repeats, warm_ups=0)
    case = f"LightGCN, {arguments.dataset}: sampled evaluation"
    if timed < batches:
        case += f" (stock scaled up from {timed} of {batches} batches)"
    return make_comparison_row(case, times["stock"] * batches / timed, times["ours"], SAMPLED_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", default="ml-100k")
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--models", nargs="*", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sampled_batches", type=int, default=200)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = [compare_epochs(name, arguments, Path(directory)) for name in arguments.models]
        rows.append(compare_sampled(arguments, Path(directory)))
    print_ratios(rows, "stock")
    write_results("baselines", rows, arguments.output)


if __name__ == "__main__":
    main()

"""One side of commands.py's comparison with stock RecBole: a model's phases, in a process of their own.

Stock LightGCN gets our settings for it, and our eval_batch_size, which is far kinder to it than its own.
LightGCN's epoch and stock's sampled evaluation are timed on their first batches, and scaled up.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import Usage, measure_call
from recbole.data import data_preparation
from training_setup import FirstBatches, Setup, load_dataset

from recbole_h2o.experiment import configure
from recbole_h2o.settings.layers import read_model_defaults

STOCK_BATCHES = {"epoch": 10, "sampled evaluation": 10}
OUR_LIGHTGCN_BATCHES = {"epoch": 40}


def measure_phases(
    model: str, dataset: str, data_path: str, side: str, work_directory: Path
) -> dict[str, Usage]:
    stock = side == "stock"
    settings = read_model_defaults(model) | {"data_path": data_path, "metrics": ["Recall", "NDCG", "Hit"]}
    settings |= {"topk": [5, 10, 20], "valid_metric": "NDCG@10", "eval_batch_size": 2**21}
    batch_limits = STOCK_BATCHES if stock else OUR_LIGHTGCN_BATCHES if model == "LightGCN" else {}

    def measure_loop(phase: str, loader: Any, function: Callable[[Any], object]) -> None:
        timed = min(batch_limits.get(phase, len(loader)), len(loader))
        batches = FirstBatches(loader, timed) if timed < len(loader) else loader
        usage_by_phase[phase] = measure_call(lambda: function(batches), len(loader) / timed)

    def evaluate(batches: Any) -> None:
        setup.trainer.evaluate(batches, load_best_model=False)

    config = configure(model, dataset, overrides=settings, stock=stock)
    usage_by_phase = {"load": measure_call(lambda: data_preparation(config, load_dataset(config)))}
    setup = Setup(model, dataset, settings, work_directory, stock)
    if setup.trainer.epochs == 1:  # A closed form has only its fit.
        usage_by_phase["epoch"] = measure_call(setup.model.network.fit)
    else:
        measure_loop("epoch", setup.train, lambda batches: setup.trainer._train_epoch(batches, 0))
    if side == "epoch only":
        return usage_by_phase
    measure_loop("full evaluation", setup.valid, evaluate)
    setup = Setup(model, dataset, settings | {"protocol": "sampled"}, work_directory, stock)
    measure_loop("sampled evaluation", setup.valid, evaluate)
    return usage_by_phase


if __name__ == "__main__":
    model, name, parent, side, output = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        Path(output).write_text(json.dumps(measure_phases(model, name, parent, side, Path(directory))))

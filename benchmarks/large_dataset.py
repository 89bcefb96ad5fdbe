"""Train our three models to their early stop on a large dataset, and test each under both protocols.

    python benchmarks/large_dataset.py epinions

A full ranking after every epoch would cost more than the epoch. So the epoch is selected under the sampled
protocol, and the selected model then ranks the whole catalogue once.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from harness import write_results

from recbole_h2o import experiment
from recbole_h2o.evaluation.evaluator import compute_rankings, compute_recbole_metrics
from recbole_h2o.evaluation.loaders import FullRankingLoader
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.runtime.peak_memory import PeakMemory


def measure_model(name: str, dataset: str, settings: dict[str, Any]) -> dict[str, Any]:
    config = experiment.configure(name, dataset, overrides=settings | {"protocol": "sampled"})
    with PeakMemory(config["device"]) as memory:
        result = experiment.run(config, reuse=True, on_epoch=lambda epoch: print(name, epoch, flush=True))
        model, data, _ = experiment.open_run(Path(result.run_dir))
        model.to(config["device"])
        started = time.perf_counter()
        loader = FullRankingLoader(config, GraphDataset(config, data), "test")
        full = compute_recbole_metrics(compute_rankings(model, loader, config), data, config)
        full_seconds = time.perf_counter() - started
    return {
        "epochs": len(result.history),
        "best_epoch": result.best_epoch,
        "train_seconds": result.timings["train"],
        "sampled_test_seconds": result.timings["test"],
        "full_test_seconds": full_seconds,
        "peak_memory_mb": max(result.peak_memory_mb, memory.megabytes),
        "sampled_valid": result.best_valid_result,
        "sampled_test": result.test_result,
        "full_test": full,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--data_path")
    parser.add_argument("--models", default="H2OPlus,CoHet4Rec,H2OGNN,Pop")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/large_dataset.json")
    options = parser.parse_args()
    results = {}
    for name in options.models.split(","):
        results[name] = measure_model(name, options.dataset, {"data_path": options.data_path})
        print(name, results[name], flush=True)
        write_results("large_dataset", results, options.output)


if __name__ == "__main__":
    main()

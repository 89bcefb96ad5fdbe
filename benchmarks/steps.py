"""Time a training step of H2OGNN and of CoHet4Rec against the same model written per edge.

    python benchmarks/steps.py [--dataset NAME ...] [--data_path DIR] [--repeats N] [--output FILE]

A step is the loss, its gradient and the optimiser's update, at the model's default settings.
The dataset `generated` is synthetic, with about the size and shape of ml-1m.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from per_edge import rewrite_per_edge
from synthetic import write_synthetic
from training_setup import Setup

TARGETS = {"H2OGNN": 10, "CoHet4Rec": 5}


def run_step(setup: Setup, batch: Any) -> float:
    setup.trainer.optimizer.zero_grad()
    loss = setup.model.calculate_loss(batch)
    loss.backward()
    setup.trainer.optimizer.step()
    return loss.item()


def compare_step(
    name: str, dataset: str, data_path: Path | None, work_directory: Path, repeats: int
) -> dict[str, Any]:
    setups = {
        side: Setup(name, dataset, {"data_path": data_path}, work_directory) for side in ("per edge", "ours")
    }
    rewrite_per_edge(setups["per edge"].model)
    ours = setups["ours"]
    batch = next(iter(ours.train)).to(ours.config["device"])
    outcomes = []
    for setup in setups.values():
        setup.set_seed()
        loss = torch.tensor(run_step(setup, batch))
        outcomes.append([loss, *(weights.grad for weights in setup.model.parameters())])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)

    times = measure_median_seconds(
        {side: partial(run_step, setup, batch) for side, setup in setups.items()}, repeats
    )
    row = make_comparison_row(f"{name}, {dataset}", times["per edge"], times["ours"], TARGETS[name])
    return row | {
        "training_rows": len(ours.train.dataset),
        "batch": len(batch),
        "device": str(ours.config["device"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", nargs="+", default=["ml-100k", "generated"])
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        for dataset in arguments.dataset:
            if dataset == "generated":
                write_synthetic(work_directory / dataset, users=6000, items=3600, rows=1_000_000)
            data_path = work_directory if dataset == "generated" else arguments.data_path
            rows += [
                compare_step(name, dataset, data_path, work_directory, arguments.repeats) for name in TARGETS
            ]
    print_ratios(rows, "per edge")
    write_results("steps", rows, arguments.output)


if __name__ == "__main__":
    main()

"""Time the baselines' steps against PyG and torch's CSR products, and IALS against `implicit`.

    pip install torch_geometric implicit
    python benchmarks/baseline_steps.py [--xsimgcl NAME] [--mhcn NAME] [--ials NAME] [--data_path DIR]

Each NAME is that model's dataset. A step is the loss, its gradient and the optimiser's update, at the
model's default settings. IALS is fitted and ranks every user, and is scored on the validation rows.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from against_implicit import compare_with_implicit
from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from reference_baselines import PlainMHCN, PlainXSimGCL, PyGOperator, to_torch_csr
from training_setup import Setup

from recbole_h2o.models import Batch

PLAIN = {"XSimGCL": PlainXSimGCL, "MHCN": PlainMHCN}


def run_step(setup: Setup, compute_loss: Any, batch: Batch) -> float:
    setup.trainer.optimizer.zero_grad()
    loss = compute_loss(batch)
    loss.backward()
    setup.trainer.optimizer.step()
    return loss.item()


def compare_steps(name: str, dataset: str, data_path: Path | None, work_directory: Path) -> dict[str, Any]:
    steps, outcomes = {}, []
    for side, operator in {"ours": None, "CSR": to_torch_csr, "PyG": PyGOperator}.items():
        setup = Setup(name, dataset, {"data_path": data_path}, work_directory)
        network = setup.model.network.train()
        setup.set_seed()
        batch = Batch(*next(iter(setup.train)).to(setup.config["device"]).interaction.values())
        steps[side] = partial(
            run_step, setup, (PLAIN[name](network, operator) if operator else network).loss, batch
        )
        setup.set_seed()
        outcomes.append([torch.tensor(steps[side]()), *(weights.grad for weights in network.parameters())])
        torch.testing.assert_close(outcomes[-1], outcomes[0], rtol=1e-3, atol=1e-5)
    times = measure_median_seconds(steps, repeats=9)
    peer = min(("CSR", "PyG"), key=times.__getitem__)
    row = make_comparison_row(f"{name} step, {dataset}, against {peer}", times[peer], times["ours"], 2)
    return row | {"seconds": times, "batch": len(batch.users)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--xsimgcl", default="ml-100k")
    parser.add_argument("--mhcn", default="sample")
    parser.add_argument("--ials", default="ml-100k")
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        rows = [
            compare_steps(name, getattr(arguments, name.lower()), arguments.data_path, Path(work_directory))
            for name in PLAIN
        ]
    rows.append(compare_with_implicit("IALS", arguments.ials, arguments.data_path))
    print_ratios(rows, "peer")
    write_results("baseline_steps", rows, arguments.output)


if __name__ == "__main__":
    main()

"""Time the built-in models on a CUDA GPU, against stock RecBole and PyG, and run a small sweep.

    python benchmarks/gpu.py [--dataset NAME] [--data_path DIR] [--models NAME ...] [--no-sweep]

The default dataset is generated, and has the size of gowalla. Each model has our default settings. Stock
RecBole gets the same values for all the settings that it has, including --eval_batch_size. PyG's LightGCN
is timed if torch_geometric is installed. Epochs and validations are timed after a warm-up. A model with no
epochs does its work in the build and the validation.
"""

import argparse
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import scipy.sparse as sp
import torch
from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from synthetic import write_synthetic

from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.experiment import configure, run
from recbole_h2o.models.registry import GRAPH_MODELS
from recbole_h2o.settings.layers import read_model_defaults
from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.sweep import sweep

UPSTREAM_MODELS = ("LightGCN", "NGCF", "SGL")
MODELS = (*UPSTREAM_MODELS, *GRAPH_MODELS)
GENERATED_SIZE = {"users": 29_858, "items": 40_981, "rows": 1_030_000}
SWEEP_MODEL, SWEEP_TRIALS, SWEEP_EPOCHS = "H2OGNN", 8, 10
# The first epochs set up CUDA and its libraries. Stock's epochs are long, so only one is timed.
WARM_UP_EPOCHS, TIMED_EPOCHS = {"ours": 2, "stock": 1}, {"ours": 3, "stock": 1}
PLUGIN_ONLY_KEYS = ("weight_averaging", "max_steps_per_epoch")

Settings = dict[str, Any]


def measure_run(side: str, config: Any, data: PreparedData | None = None) -> dict[str, Any]:
    result = run(config, data, test=False)
    has_epochs = len(result.history) > 1
    epochs = result.history[WARM_UP_EPOCHS[side] :] if has_epochs else result.history
    return {
        "device": result.device,
        "build_seconds": result.timings["build"] + (0 if has_epochs else result.timings["train"]),
        "epoch_seconds": statistics.median(epoch.train_seconds for epoch in epochs) if has_epochs else None,
        "valid_seconds": statistics.median(epoch.valid_seconds for epoch in epochs),
        "valid_scores": [epoch.valid_result[config["valid_metric"].lower()] for epoch in result.history],
    }


def configure_side(side: str, model: str, dataset: str, settings: Settings) -> Any:
    epochs = {"epochs": WARM_UP_EPOCHS[side] + TIMED_EPOCHS[side]}
    return configure(model, dataset, overrides=settings | epochs, stock=side == "stock")


def measure_stock(config: Any, settings: Settings) -> dict[str, Any]:
    """Time stock RecBole with the values that our `config` has for the model's settings."""
    model, dataset = config["model"], config["dataset"]
    stock_keys = configure_side("stock", model, dataset, settings).final_config_dict.keys()
    keys = [*read_model_defaults(model), "train_batch_size", "metrics", "topk", "valid_metric"]
    matched = {key: config[key] for key in keys if key in stock_keys and key not in PLUGIN_ONLY_KEYS}
    stock_config = configure_side("stock", model, dataset, settings | matched)
    return measure_run("stock", stock_config) | {"settings": matched}


def measure_pyg(config: Any, data: PreparedData) -> dict[str, Any]:
    """Time PyG's LightGCN on a CSR adjacency that is normalised once, with batches drawn on the device."""
    from torch_geometric.nn import LightGCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import to_torch_csr_tensor

    device, interactions = config["device"], sp.coo_array(data.splits["train"])
    user_count, node_count = interactions.shape[0], sum(interactions.shape)
    edges = torch.stack([torch.from_numpy(interactions.row), torch.from_numpy(interactions.col + user_count)])
    edges = edges.long().to(device)
    normalized = gcn_norm(torch.cat([edges, edges.flip(0)], 1), None, node_count, add_self_loops=False)
    adjacency = to_torch_csr_tensor(*normalized, size=(node_count, node_count))
    model = LightGCN(node_count, config["embedding_size"], config["n_layers"], normalize=False).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["learning_rate"], fused=True)

    def train_epoch() -> float:
        for indices in torch.randperm(edges.shape[1], device=device).split(config["train_batch_size"]):
            positives = edges[:, indices]
            negatives = torch.stack([positives[0], torch.randint_like(indices, user_count, node_count)])
            pairs = torch.cat([positives, negatives], 1)
            scores = model(adjacency, pairs).chunk(2)
            loss = model.recommendation_loss(*scores, pairs.flatten(), lambda_reg=config["reg_weight"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    seconds = measure_median_seconds({"epoch_seconds": train_epoch}, repeats=2)
    return seconds | {"version": version("torch_geometric")}


def measure_sweep(dataset: str, settings: Settings, directory: Path) -> dict[str, Any]:
    config = configure(SWEEP_MODEL, dataset, overrides=settings | {"epochs": SWEEP_EPOCHS})
    start_time = time.perf_counter()
    result = sweep(config, directory, Plan(trials=SWEEP_TRIALS), test=False)
    return {
        "device": result.best_trial.device,
        "seconds": time.perf_counter() - start_time,
        "statuses": dict(Counter(trial.status for trial in result.state.trials)),
        "epochs": sum(trial.epochs for trial in result.state.trials),
        "version": version("ray"),
    }


def measure_case(label: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Print and return the result of `measure`, or its error, so that one failure loses no other result."""
    try:
        result = measure()
    except UserError as error:  # Such as a model that needs timestamps, or more memory.
        result = {"skipped": str(error)}
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    torch.cuda.empty_cache()
    times = [f"{key} {value:.3f}" for key, value in result.items() if key.endswith("seconds") and value]
    print(f"{label}: {result.get('error') or result.get('skipped') or ', '.join(times)}", flush=True)
    return result


def measure_model(model: str, dataset: str, settings: Settings) -> dict[str, dict[str, Any]]:
    config = configure_side("ours", model, dataset, settings)
    data = load_data(config.final_config_dict)
    cases = {"ours": partial(measure_run, "ours", config, data)}
    if model == "LightGCN" and find_spec("torch_geometric"):
        cases["PyG"] = partial(measure_pyg, config, data)
    if model in UPSTREAM_MODELS:
        cases["stock"] = partial(measure_stock, config, settings)
    return {side: measure_case(f"{model}, {side}", measure) for side, measure in cases.items()}


def build_comparisons(models: dict[str, dict[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    comparisons = [
        ("PyG", "epoch", ["epoch_seconds"]),
        ("stock", "epoch", ["epoch_seconds"]),
        ("stock", "epoch and validation", ["epoch_seconds", "valid_seconds"]),
    ]
    return [
        make_comparison_row(
            f"{model} against {reference}: {label}",
            *(sum(sides[side][key] for key in keys) for side in (reference, "ours")),
        )
        for model, sides in models.items()
        for reference, label, keys in comparisons
        if all("epoch_seconds" in sides.get(side, {}) for side in (reference, "ours"))
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset")
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--eval_batch_size", type=int, default=200_000_000)
    parser.add_argument("--sweep", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/gpu.json")
    arguments = parser.parse_args(argv)
    if configure("LightGCN", "sample")["device"].type == "cpu":
        parser.error("This needs a CUDA device.")
    if arguments.data_path and not arguments.dataset:
        parser.error("--data_path needs --dataset.")
    with tempfile.TemporaryDirectory() as name:
        directory, dataset, data_path = Path(name), arguments.dataset or "generated", arguments.data_path
        if not arguments.dataset:
            data_path = directory
            write_synthetic(directory / dataset, **GENERATED_SIZE)
        settings = {"data_path": data_path, "checkpoint_dir": name}
        model_settings = settings | {"eval_batch_size": arguments.eval_batch_size}
        models = {model: measure_model(model, dataset, model_settings) for model in arguments.models}
        results: dict[str, Any] = {"dataset": dataset, "eval_batch_size": arguments.eval_batch_size}
        results |= {"cuda": torch.version.cuda, "models": models, "comparisons": build_comparisons(models)}
        if arguments.sweep:
            label = f"{SWEEP_MODEL}, a sweep of {SWEEP_TRIALS} trials of at most {SWEEP_EPOCHS} epochs"
            measure = partial(measure_sweep, dataset, settings, directory / "sweep")
            results["sweep"] = measure_case(label, measure)
    print_ratios(results["comparisons"])
    print(f"Wrote {write_results('gpu', results, arguments.output)}.")
    cases = [results.get("sweep", {}), *(case for sides in models.values() for case in sides.values())]
    return int(any("error" in case for case in cases))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

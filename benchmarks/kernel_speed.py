"""Time short whole runs with each hand-written kernel, and with plain torch in its place.

    python benchmarks/kernel_speed.py [--data_path DIR] [--kernel NAME ...] [--gpu] [--output FILE]

DIR holds ciao-dgnn. Each kernel gets a model and data on which it should gain most. The two sides take turns,
each run in a new process with one thread, and the time is the process's CPU time. With --gpu the runs train
on a GPU, and the time is the clock's.

`embedding_bag` is compared with a sparse product on the data where it should gain least. A GPU always uses
the sparse product, so --gpu skips that kernel.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from harness import make_comparison_row, print_ratios, write_results
from synthetic import write_synthetic
from torch import Tensor
from torch.nn import functional

from recbole_h2o.data.loading import load_data
from recbole_h2o.experiment import configure, run
from recbole_h2o.ops import chunks, dense, layers, losses, scoring, selection, sparse


def sparse_product(
    columns: Tensor, vectors: Tensor, row_starts: Tensor, per_sample_weights: Tensor, **options: Any
) -> Tensor:
    shape = len(row_starts) - 1, len(vectors)
    matrix = torch.sparse_csr_tensor(row_starts, columns, per_sample_weights, shape, check_invariants=False)
    return torch.sparse.mm(matrix, vectors)


def compute_log_partition(negative_scores: Tensor, target_scores: Tensor, users: Tensor) -> Tensor:
    negative_log_mass = negative_scores.logsumexp(dim=1)
    maxima = negative_log_mass.detach().scatter_reduce(0, users, target_scores.detach(), "amax")
    mass = (negative_log_mass - maxima).exp().index_add(0, users, (target_scores - maxima[users]).exp())
    return maxima + mass.log()


GENERATED = {
    "many-users": {"users": 25_000, "items": 6_000, "rows": 200_000},
    "many-items": {"users": 3_000, "items": 150_000, "rows": 400_000},
    "long-rows": {"users": 20_000, "items": 50_000, "rows": 400_000, "longest": 40_000},
}
# The kernel, its plain form, and the run: model, dataset, epochs and repeats.
CASES: dict[str, tuple[Any, ...]] = {
    "embedding_bag": (sparse.embedding_bag, sparse_product, "LightGCN", "long-rows", 2, 4),
    "largest": (selection.select_largest, torch.topk, "LightGCN", "ciao-dgnn", 4, 16),
    "log_sum_exp_products": (
        losses.compute_weighted_logsumexp,
        lambda weights, queries, keys: (
            weights * dense.compute_inner_products(queries, keys).logsumexp(dim=1)
        ).sum(),
        *("SGL", "ciao-dgnn", 1, 4),
    ),
    "inner_products": (dense.compute_inner_products, functional.linear, "SGL", "ciao-dgnn", 1, 2),
    "unit_rows": (dense.l2_normalize, functional.normalize, "NGCF", "ciao-dgnn", 1, 11),
    "_two_interest_scores": (
        scoring._score_two_interests,
        scoring.score_all_items,
        "H2OGNN",
        "ciao-dgnn",
        1,
        8,
    ),
    "dropout": (layers.dropout, functional.dropout, "NGCF", "ciao-dgnn", 1, 10),
    "_LogPartition": (
        losses._LogPartition,
        SimpleNamespace(apply=compute_log_partition),
        *("H2OPlus", "ml-100k", 6, 18),
    ),
    "_EagerGradient": (
        losses._EagerGradient,
        SimpleNamespace(apply=lambda function, *inputs: function(*inputs)),
        *("H2OGNN", "many-users", 1, 2),
    ),
    "row_wise": (
        chunks.apply_row_wise,
        lambda function, *tensors, **_: function(*tensors),
        *("CoHet4Rec", "many-items", 1, 3),
    ),
}


def measure_run(
    kernel: str, is_plain: bool, options: argparse.Namespace, work_directory: Path
) -> tuple[float, float]:
    torch.set_num_threads(1)
    ours, plain, model, dataset, epochs, _ = CASES[kernel]
    settings = {
        "epochs": epochs,
        "threads": 1,
        "use_gpu": options.gpu,
        "checkpoint_dir": tempfile.mkdtemp(dir=work_directory),
    }
    # So that the timed run pays for no imports, and not for starting CUDA.
    run(configure("LightGCN", "sample", overrides=settings | {"epochs": 1}))
    if model == "H2OPlus":  # The kernels are its embeddings'.
        settings |= {"candidates": 0, "spectral_rank": 0, "embeddings_below": None}
    if kernel == "embedding_bag":  # Ranking every item would take most of the run.
        settings |= {"protocol": "sampled"}
    if dataset in GENERATED:  # Few steps, each as large as on four times the data.
        settings |= {"data_path": work_directory, "max_steps_per_epoch": 4}
    elif dataset != "ml-100k":
        settings |= {"data_path": options.data_path}
    config = configure(model, dataset, overrides=settings)
    data = load_data(config.final_config_dict)
    for module in [module for name, module in sys.modules.items() if is_plain and "recbole_h2o" in name]:
        vars(module).update({name: plain for name, value in vars(module).items() if value is ours})
    clock = time.perf_counter if options.gpu else time.process_time
    start = clock()
    result = run(config, data, test=False)
    return clock() - start, result.peak_memory_mb


def compare_kernel(kernel: str, options: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    model, dataset, epochs, repeats = CASES[kernel][2:]
    if dataset in GENERATED:
        write_synthetic(work_directory / dataset, **GENERATED[dataset])
    runs: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for run_index in range(2 * repeats):
        is_plain = run_index % 4 in (0, 3)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            runs[is_plain].append(
                process.submit(measure_run, kernel, is_plain, options, work_directory).result()
            )
    plain, ours = (
        [statistics.median(column) for column in zip(*side, strict=True)] for side in runs.values()
    )
    ratios = [without[0] / within[0] for without, within in zip(*runs.values(), strict=True)]
    return make_comparison_row(f"{kernel}: {model}, {dataset}", plain[0], ours[0]) | {
        "speed_up": statistics.geometric_mean(ratios),  # Neighbouring runs share the machine's load.
        "each_speed_up": [round(ratio, 3) for ratio in ratios],
        "epochs": epochs,
        "peak_mb": {"plain": plain[1], "ours": ours[1]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--kernel", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device.")
    if arguments.gpu:
        arguments.kernel = [kernel for kernel in arguments.kernel if kernel != "embedding_bag"]
    if not arguments.data_path and any("ciao-dgnn" in CASES[kernel] for kernel in arguments.kernel):
        parser.error("These kernels need --data_path, the directory that holds ciao-dgnn.")
    # A server that has not touched CUDA, since a process that has cannot be forked.
    multiprocessing.set_forkserver_preload(["recbole_h2o.experiment", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as directory:
        rows = [compare_kernel(kernel, arguments, Path(directory)) for kernel in arguments.kernel]
    print_ratios(rows, "plain torch")
    write_results("kernels_gpu" if arguments.gpu else "kernels", rows, arguments.output)


if __name__ == "__main__":
    main()

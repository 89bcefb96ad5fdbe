"""Time CoHet4Rec's training and evaluation against DGNN's, as its paper does (RQ5).

    python benchmarks/against_dgnn.py --dataset ciao-dgnn [--data_path DIR]

Both have the paper's width, depth and batches, and 8 attention or memory units. Both run on our sparse
products, which spare DGNN the work on each edge that its authors' code does. The evaluation ranks the
validation split against 100 negatives. The paper finds the two models' test times nearly equal.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from training_setup import Setup

from recbole_h2o.settings.files import find_config_file, read_yaml

CLAIMED_SPEED_UP = 1 / (1 - 0.2174)


def evaluate_model(setup: Setup) -> None:
    setup.model.train()  # This clears the cached scorer, so that the time includes the propagation.
    setup.trainer.evaluate(setup.valid, load_best_model=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", default="sample")
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    paper = read_yaml(find_config_file("papers/cohet4rec.yaml"))
    shared = ("embedding_size", "n_layers", "train_batch_size", "max_steps_per_epoch", "weight_averaging")
    dgnn_settings = {key: paper[key] for key in shared} | {"memory_units": paper["attention_size"]}
    with tempfile.TemporaryDirectory() as work_directory:
        epochs, evaluations = {}, {}
        for name, settings in {"CoHet4Rec": paper, "DGNN": dgnn_settings}.items():
            data_settings = {"data_path": arguments.data_path, "protocol": "sampled"}
            setup = Setup(name, arguments.dataset, settings | data_settings, Path(work_directory))
            evaluations[name] = partial(evaluate_model, setup)
            epochs[name] = partial(setup.trainer._train_epoch, setup.train, 0)
        cases = {"an epoch": (epochs, round(CLAIMED_SPEED_UP, 2)), "an evaluation": (evaluations, None)}
        rows = []
        for name, (functions, target) in cases.items():
            seconds = measure_median_seconds(functions, repeats=15)
            case = f"{name} on {arguments.dataset}"
            rows.append(make_comparison_row(case, seconds["DGNN"], seconds["CoHet4Rec"], target))
    print_ratios(rows, "DGNN")
    write_results("against_dgnn", rows, arguments.output)


if __name__ == "__main__":
    main()

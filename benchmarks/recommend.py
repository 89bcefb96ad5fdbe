"""Time every user's top 20 against RecBole's full_sort_topk, user by user, and against a bare product.

    python benchmarks/recommend.py [--dataset NAME ...] [--data_path DIR] [--repeats N] [--output FILE]

Ours is `recommend(all_users=True, k=20)`, up to the finished DataFrame of ids and titles.
RecBole's function gets RecBole's own loader and, for LightGCN, RecBole's own class with the same weights.
The graph is already encoded for it, it looks up no ids, and it skips users with no test rows.
The bare product is `@` and `topk` in the same batches, with one product for each of H2OGNN's interests
and no gates, no seen items and no ids. Loading is not timed for any of the three.
The dataset `generated` is synthetic, with 6,000 users and 15,000 items.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import make_comparison_row, measure_median_seconds, print_ratios, write_results
from synthetic import write_synthetic

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.models.registry import PROJECT_MODELS
from recbole_h2o.serving.tables import get_serving_batch_size

# H2OPlus is no product of vectors. h2oplus_speed.py times it.
MODELS = ("H2OGNN", "LightGCN")
K = 20


def build_recbole_inputs(config: Any, model: Any, data: PreparedData) -> tuple[Any, Any]:
    """The model and the test loader that a user of RecBole would give to `full_sort_topk`."""
    from recbole.data.dataloader import FullSortEvalDataLoader
    from recbole.sampler import Sampler
    from recbole.utils import get_model

    parts = GraphDataset(config, data).build()
    sampler = Sampler(["train", "valid", "test"], parts).set_phase("test")
    if config["model"] not in PROJECT_MODELS:
        weights, model = model.state_dict(), get_model(config["model"]).__bases__[-1](config, parts[0])
        model.load_state_dict(weights)
    return model, FullSortEvalDataLoader(config, parts[2], sampler)


def compare_model(
    name: str, dataset: str, data_path: Path | None, work_directory: Path, repeats: int
) -> dict[str, Any]:
    from recbole.utils.case_study import full_sort_topk

    settings = {"data_path": data_path, "epochs": 2, "use_gpu": False, "checkpoint_dir": str(work_directory)}
    config = experiment.configure(name, dataset, overrides=settings)
    run_dir = Path(experiment.run(config, test=False).run_dir)
    model, data, _ = experiment.open_run(run_dir)
    reference, loader = build_recbole_inputs(config, model, data)
    tested = loader.uid_list.tolist()
    recommender = recbole_h2o.load(run_dir)
    encoded = model.get_scorer()
    interests = encoded.queries[1:, : max(1, encoded.queries.shape[1] // 2)].detach().contiguous()
    items = encoded.items.detach()

    def run_ours() -> Any:
        return recommender.recommend(all_users=True, k=K, as_evaluated="test")

    def run_recbole() -> list[torch.Tensor]:
        return [full_sort_topk([user], reference, loader, K, "cpu")[0] for user in tested]

    def run_bare_product() -> None:
        for batch in interests.split(get_serving_batch_size(len(items))):
            (batch.flatten(0, 1) @ items.T)[: len(batch)].topk(K)

    expected = torch.cat(run_recbole()).numpy()
    actual = run_ours().set_index("user_id").loc[[data.users[user] for user in tested], "score"]
    np.testing.assert_allclose(actual, expected[np.isfinite(expected)], rtol=1e-3, atol=1e-4)
    times = measure_median_seconds(
        {"ours": run_ours, "recbole": run_recbole, "bare": run_bare_product}, repeats
    )
    case = f"{name}, {dataset}"
    return {
        "users": len(data.users) - 1,
        "items": len(data.items) - 1,
        "products": interests.shape[1],
        "full_sort_topk": make_comparison_row(case, times["recbole"], times["ours"], target=10),
        "bare product": make_comparison_row(case, times["bare"], times["ours"], target=0.5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", nargs="+", default=["ml-100k", "generated"])
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        for dataset in arguments.dataset:
            if dataset == "generated":
                write_synthetic(work_directory / dataset, users=6000, items=15_000, rows=200_000)
            data_path = {"generated": work_directory, "ml-100k": None}.get(dataset, arguments.data_path)
            rows += [
                compare_model(name, dataset, data_path, work_directory, arguments.repeats) for name in MODELS
            ]
    for reference in ("full_sort_topk", "bare product"):
        print_ratios([row[reference] for row in rows], reference)
    write_results("recommend", rows, arguments.output)


if __name__ == "__main__":
    main()

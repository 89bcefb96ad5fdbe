"""Recall@20 of users who are held out of training entirely and then give 5 items, against popularity.

    python benchmarks/cold_start.py --dataset NAME ... [--data_path DIR] [--epochs N] [--output FILE]

A fifth of the users with at least 10 items, at most 2,000, are removed with all their rows and links.
Each gives 5 of their items at random, and the rest are to be found. Imputations of their embedding
are compared on one half of them. The product's own is reported on the other half.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
from harness import write_results

from recbole_h2o import experiment
from recbole_h2o.data.graphs import get_row_degrees, row_means
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.inference.profiles import compute_neighbour_weights, get_item_users
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.serving.recommender import Recommender

HISTORY_LENGTH, K, MAX_USERS = 5, 20, 2000


@dataclass(frozen=True)
class ColdStartUser:
    history: list[str]
    friends: list[str]
    targets: set[str]


def average_item_users(data: PreparedData, history: sp.csr_array) -> sp.csr_array:
    """Each item has the same weight, divided among its users."""
    weights = history @ data.graphs.get_or_compute("audience means", lambda: row_means(get_item_users(data)))
    return sp.csr_array(weights / (weights.sum() or 1))


def average_nearest_users(data: PreparedData, history: sp.csr_array) -> sp.csr_array:
    """The 10 users whose items are nearest by cosine."""
    shared = sp.csr_array(history @ get_item_users(data))
    cosines = shared.data / np.sqrt(get_row_degrees(data.splits["train"])[shared.indices])
    shared.data[np.argsort(-cosines, kind="stable")[10:]] = 0
    shared.eliminate_zeros()
    return row_means(shared)


def average_no_users(data: PreparedData, history: sp.csr_array) -> sp.csr_array:
    """An embedding of zeros."""
    return sp.csr_array((1, len(data.users)), dtype=np.float32)


IMPUTATIONS = (compute_neighbour_weights, average_item_users, average_nearest_users, average_no_users)


def hold_out_users(data: PreparedData) -> tuple[PreparedData, list[ColdStartUser]]:
    random, rows = np.random.RandomState(0), data.get_all_interactions()
    eligible = np.flatnonzero(get_row_degrees(rows) >= 2 * HISTORY_LENGTH)
    removed = random.permutation(eligible)[: min(len(eligible) // 5, MAX_USERS)]
    kept = np.setdiff1d(np.arange(len(data.users)), removed)
    links = sp.csr_array(data.links + data.links.T)
    cold_users = []
    for user in removed:
        items = [data.items[item] for item in random.permutation(np.sort(rows[[user]].indices))]
        friends = [data.users[friend] for friend in np.setdiff1d(links[[user]].indices, removed)]
        cold_users.append(ColdStartUser(items[:HISTORY_LENGTH], friends, set(items[HISTORY_LENGTH:])))
    return data.select_users(kept[1:]), cold_users


def compute_recalls(recommender: Recommender, cold_users: list[ColdStartUser], using: str) -> np.ndarray:
    def recall(cold_user: ColdStartUser) -> float:
        known: dict[str, Any] = {
            "popularity": {"history": [], "exclude_items": cold_user.history},
            "history": {"history": cold_user.history},
            "history and friends": {"history": cold_user.history, "friends": cold_user.friends},
        }
        recommended = recommender.recommend(k=K, **known[using])["item_id"]
        return len(cold_user.targets.intersection(recommended)) / len(cold_user.targets)

    return np.array([recall(cold_user) for cold_user in cold_users])


def measure_run(run_dir: Path, cold_users: list[ColdStartUser]) -> dict[str, Any]:
    snapshot = load_snapshot(run_dir)
    model, validation_users, test_users = snapshot.description.model, cold_users[::2], cold_users[1::2]
    recommender, validation = Recommender(snapshot), {}
    for imputation in () if model == "H2OPlus" else IMPUTATIONS:
        with patch("recbole_h2o.inference.profiles.compute_neighbour_weights", imputation):
            validation[imputation.__name__] = compute_recalls(recommender, validation_users, "history").mean()
    popular = compute_recalls(recommender, test_users, "popularity")
    test: dict[str, Any] = {"popularity": {"recall@20": popular.mean()}}
    has_friends = snapshot.data.links.nnz and model in ("CoHet4Rec", "H2OPlus")
    for using in ["history", *(["history and friends"] if has_friends else [])]:
        user_recalls = compute_recalls(recommender, test_users, using)
        error = (user_recalls - popular).std(ddof=1) / len(user_recalls) ** 0.5
        test[using] = {"recall@20": user_recalls.mean(), "standard_error_of_gain": error}
    return {
        "epoch": snapshot.description.epoch,
        "users": len(test_users),
        "validation": validation,
        "test": test,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", nargs="+", default=["ml-100k"])
    parser.add_argument("--model", nargs="+", default=["H2OGNN", "CoHet4Rec", "H2OPlus"])
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--epochs", type=int, help="at most; by default, each model's own limit")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        for dataset in arguments.dataset:
            data_path = None if dataset == "ml-100k" else arguments.data_path
            data, cold_users = hold_out_users(open_dataset(dataset, data_path, protocol="full"))
            settings = {"data_path": data_path, "protocol": "full", "checkpoint_dir": work_directory}
            settings |= {"epochs": arguments.epochs} if arguments.epochs else {}
            for model in arguments.model:
                result = experiment.run(experiment.configure(model, dataset, [], settings), data, test=False)
                row = {"dataset": dataset, "model": model} | measure_run(Path(result.run_dir), cold_users)
                rows.append(row)
                print(f"{model} on {dataset}, epoch {row['epoch']}, {row['users']} users in the test half")
                for name, recall in row["validation"].items():
                    print(f"  validation  {name:<20} {recall:.4f}")
                for name, measured in row["test"].items():
                    print(f"  test        {name:<20} {measured['recall@20']:.4f}", flush=True)
    write_results("cold_start", rows, arguments.output)


if __name__ == "__main__":
    main()

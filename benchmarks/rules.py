"""What business rules cost, in validation accuracy and in time, for one trained model.

    python benchmarks/rules.py RUN_DIR [--users N] [--repeats N] [--output FILE]

The run needs categories, and must not have learned from the validation split: of a run that was trained
again, give RUN_DIR/selection. The boosted column is random, so its accuracy is that of an unrelated margin.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import measure_median_seconds, write_results

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.serving.recommender import Recommender

K = 10
DISCOUNTS = 1 / np.log2(np.arange(2, K + 2))
CASES = {
    "none": {},
    "2 per category": {"max_per": {"category": 2}},
    "diversity 0.5": {"diversity": 0.5},
    "boost 1": {"boost": {"random": 1}},
    "all three": {"max_per": {"category": 2}, "diversity": 0.5, "boost": {"random": 1}},
}


def evaluate_rules(recommender: Recommender, data: PreparedData, rules: dict) -> dict[str, float]:
    targets = data.get_targets("valid")
    users = np.flatnonzero(target_counts := np.diff(targets.indptr))
    user_ids = np.array(data.users)[users]
    frame = recommender.recommend(user_ids, k=K, as_evaluated="valid", rules=rules, columns="category")
    rows = pd.Index(data.users).get_indexer(frame["user_id"])
    hits = targets[rows, pd.Index(data.items).get_indexer(frame["item_id"])]
    ideal_gains = DISCOUNTS.cumsum()[target_counts[rows].clip(max=K) - 1]
    values = frame.assign(category=frame["category"].str.split("|")).explode("category")
    largest_counts = values.groupby(["user_id", "category"]).size().groupby("user_id").max()
    return {
        "recall@10": (hits / target_counts[rows]).sum() / len(users),
        "ndcg@10": (hits * DISCOUNTS[frame["rank"] - 1] / ideal_gains).sum() / len(users),
        "lists_over_2_per_category": (largest_counts > 2).sum() / len(users),
        "mean_length": len(frame) / len(users),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--users", type=int, default=2000, help="The size of the timed batch.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    snapshot = load_snapshot(arguments.run)
    data, rng = snapshot.data, np.random.default_rng(0)
    data.product_columns["random"] = rng.random(len(data.served_items)).tolist()
    recommender = Recommender(snapshot)
    trained_users = np.array(data.users)[np.diff(data.splits["train"].indptr) > 0]
    batch = rng.permutation(trained_users)[: arguments.users].tolist()
    results = pd.DataFrame(
        {name: evaluate_rules(recommender, data, rules) for name, rules in CASES.items()}
    ).T
    for column, users, factor in (("batch_seconds", batch, 1), ("one_user_seconds", batch[:1], 10)):
        calls = {
            name: partial(recommender.recommend, users, k=K, rules=rules) for name, rules in CASES.items()
        }
        results[column] = measure_median_seconds(calls, factor * arguments.repeats)
    print(results.round(4).to_string())
    description = {"model": snapshot.description.model, "dataset": data.name, "batch_size": len(batch)}
    write_results("rules", description | {"cases": results.to_dict("index")}, arguments.output)


if __name__ == "__main__":
    main()

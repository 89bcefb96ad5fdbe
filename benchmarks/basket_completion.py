"""How well held-out invoices of Online Retail are completed, against a cosine over invoices.

The split is by time, and the model learns from the training window only. Each held-out invoice of a returning
customer is shuffled. Its first half, or its first item, is the basket, and the rest are the targets.
The method's constants were chosen with --split valid.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import write_results

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Reading, convert_frames
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import get_column_degrees
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.serving.recommender import Recommender

K = 10
DISCOUNTS = 1 / np.log2(np.arange(2, K + 2))


def list_invoices(data: PreparedData, events: EventTable) -> pd.DataFrame:
    """Return the customer and the shuffled items of each returning customer's invoice with several items."""
    lines = pd.DataFrame({"invoice": events.order_indices, "user": events.users, "item": events.items})
    lines = lines[lines["user"].isin(data.splits["train"].nonzero()[0])].drop_duplicates()
    invoices = lines.sample(frac=1, random_state=2020).groupby("invoice").agg({"user": "first", "item": list})
    return invoices[invoices["item"].map(len) > 1].reset_index(drop=True)


def complete_by_cosine(data: PreparedData, baskets: pd.Series) -> list[list[int]]:
    orders = data.graphs.order_items
    normalized = orders * get_column_degrees(orders).clip(min=1) ** -0.5
    cosines = (normalized.T @ normalized).toarray()
    np.fill_diagonal(cosines, -np.inf)
    return [np.argsort(-cosines[basket].sum(axis=0))[:K].tolist() for basket in baskets]


def complete_by_model(
    model: Recommender, data: PreparedData, user_ids: pd.Series, baskets: pd.Series
) -> list[list[int]]:
    item_indices, lists = {item: index for index, item in enumerate(data.items)}, {}
    # A call takes one basket for each user.
    for _, call_ids in user_ids.groupby(user_ids.groupby(user_ids).cumcount()):
        call_baskets = {user: [data.items[item] for item in baskets[row]] for row, user in call_ids.items()}
        frame = model.recommend(baskets=call_baskets, k=K, seen="include")
        items = frame["item_id"].map(item_indices).groupby(frame["user_id"]).agg(list)
        lists |= {row: items[user] for row, user in call_ids.items()}
    return [lists[row] for row in user_ids.index]


def compute_ndcg(lists: list[list[int]], targets: list[list[int]]) -> np.ndarray:
    pairs = zip(lists, targets, strict=True)
    return np.array([np.isin(top, items) @ DISCOUNTS / DISCOUNTS[: len(items)].sum() for top, items in pairs])


def measure_model(model: Recommender, data: PreparedData, invoices: pd.DataFrame) -> dict[str, dict]:
    user_ids = {
        "anonymous": "visitor " + invoices.index.to_series().astype(str),
        "known": invoices["user"].map(data.users.__getitem__),
    }
    results = {}
    for name, get_size in {"half": lambda items: len(items) // 2, "one item": lambda items: 1}.items():
        baskets = pd.Series([items[: get_size(items)] for items in invoices["item"]])
        targets = [items[get_size(items) :] for items in invoices["item"]]
        lists = {"cosine": complete_by_cosine(data, baskets)}
        lists |= {method: complete_by_model(model, data, ids, baskets) for method, ids in user_ids.items()}
        values = pd.DataFrame({method: compute_ndcg(top, targets) for method, top in lists.items()})
        values["anonymous - cosine"] = values["anonymous"] - values["cosine"]
        values["known - anonymous"] = values["known"] - values["anonymous"]
        results[name] = {"ndcg@10": values.mean().round(4).to_dict(), "sem": values.sem().round(4).to_dict()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", help="Online Retail, as Parquet")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--models", default="H2OPlus,RecentPop")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/basket_completion.json")
    options = parser.parse_args()
    orders = pd.read_parquet(options.orders).dropna(subset="CustomerID").query("Quantity > 0")
    with tempfile.TemporaryDirectory() as directory:
        convert_frames(orders, "retail", directory, reading=Reading(columns={"order": "InvoiceNo"}))
        data = open_dataset("retail", directory, exclude_seen=False)
        invoices = list_invoices(data, data.event_table.targets_by_split[options.split])
        results: dict[str, object] = {"invoices": len(invoices)}
        settings = {
            "data_path": directory,
            "checkpoint_dir": directory,
            "exclude_seen": False,
            "retrain": False,
        }
        for name in options.models.split(","):
            result = experiment.run(experiment.configure(name, "retail", overrides=settings), test=False)
            results[name] = measure_model(recbole_h2o.load(result.run_dir), data, invoices)
            print(name, results[name], flush=True)
    write_results("basket_completion", results, options.output)


if __name__ == "__main__":
    main()

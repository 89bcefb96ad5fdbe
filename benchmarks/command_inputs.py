"""The generated files of commands.py, and the datasets, runs and bundles that its cases share.

Each is made on first use, with its usage, so any group of cases can run alone.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import Usage, find_executable, measure_command
from synthetic import write_synthetic

from recbole_h2o.storage.results import RunResult

SEED = 41
ORDER_SIZE, REPEAT_RATIO = 5, 0.3
FEATURE_COUNT = 32
QUERY_COUNT = 1000  # of baskets, and of the users in pairs.csv
MAX_SEQUENCE_ROWS = 100_000

SIDE_TABLES = "--products listed.csv --links friends.csv"
CONVERSIONS = {
    "ratio": "shop.csv --categories products.csv --links friends.csv --split ratio",
    "by-time": f"shop.csv {SIDE_TABLES} --product-columns brand,margin",
    "features": f"shop.csv {SIDE_TABLES} --item-features features.csv",
    "next-order": f"orders.csv {SIDE_TABLES} --order-column order_id --split last-order",
    "next-item": f"shop.csv {SIDE_TABLES} --split leave-one-out",
    "sequences": "sequences.csv --split leave-one-out",
}


class Size(NamedTuple):
    users: int
    items: int
    rows: int
    leaderboard_models: str
    epochs: int  # at most, in the leaderboard
    trials: int


def group_into_orders(rows: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """Return each user's consecutive `rows` as orders, in which some items repeat the user's earlier ones."""
    rows = rows.sort_values(["user_id", "timestamp"], ignore_index=True)
    positions = rows.groupby("user_id").cumcount().to_numpy()
    order_starts = rows.index - positions % ORDER_SIZE
    earlier_rows = rows.index - (random.random(len(rows)) * (positions + 1)).astype(int)
    item_rows = np.where(random.random(len(rows)) < REPEAT_RATIO, earlier_rows, rows.index)
    return rows.assign(
        order_id=order_starts,
        timestamp=rows["timestamp"].to_numpy()[order_starts],
        item_id=rows["item_id"].to_numpy()[item_rows],
    )


def write_csv_files(directory: Path, size: Size) -> None:
    """listed.csv has 100 products that nobody has ordered, and stock.csv has half of its products."""
    write_synthetic(directory / "raw", size.users, size.items, size.rows, SEED)
    rows, friends, products = (
        pd.read_csv(directory / "raw" / f"raw.{suffix}", sep="\t").rename(
            columns=lambda name: name.split(":")[0]
        )
        for suffix in ("inter", "net", "item")
    )
    random = np.random.default_rng(SEED)
    listed = pd.concat([products, products[:100].assign(item_id=lambda new: "new " + new["item_id"])])
    features = pd.DataFrame(random.normal(size=(len(listed), FEATURE_COUNT)).round(4)).add_prefix("feature_")
    is_sampled = rows["user_id"].isin(rows["user_id"].unique()[:: max(size.rows // MAX_SEQUENCE_ROWS, 1)])
    pair_users = random.choice(rows["user_id"].unique(), QUERY_COUNT, replace=False).repeat(20)
    tables = {
        "shop": rows,
        "friends": friends,
        "products": products,
        "listed": listed.assign(margin=random.random(len(listed)).round(2)),
        "stock": listed[::2],
        "features": features.assign(item_id=listed["item_id"].to_numpy()),
        "orders": group_into_orders(rows, random),
        "sequences": rows[is_sampled],
        "baskets": rows[: 5 * QUERY_COUNT].assign(
            user_id=lambda new: "visitor " + (new.index // 5).astype(str)
        ),
        "pairs": pd.DataFrame(
            {"user_id": pair_users, "item_id": random.choice(products["item_id"], len(pair_users))}
        ),
    }
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)


class Workspace:
    """Runs commands in `directory`. A command that has already run returns its earlier usage."""

    def __init__(self, directory: Path, size: Size) -> None:
        self.directory, self.size = directory, size
        self._usage_by_command: dict[tuple[object, ...], Usage] = {}

    def measure_once(self, *command: object) -> Usage:
        if command not in self._usage_by_command:
            self._usage_by_command[command] = measure_command(*command, directory=self.directory)
        return self._usage_by_command[command]

    def measure_cli(self, arguments: str) -> Usage:
        return self.measure_once(find_executable("recbole-h2o"), *arguments.split())

    def measure_python(self, code: str, *arguments: object) -> Usage:
        return self.measure_once(sys.executable, "-c", code, *arguments)

    def measure_conversion(self, dataset: str) -> Usage:
        return self.measure_cli(f"convert table {CONVERSIONS[dataset]} --name {dataset}")

    def get_dataset_directory(self, dataset: str) -> Path:
        self.measure_conversion(dataset)
        return self.directory / "atomic_data" / dataset

    def measure_run(self, model: str, dataset: str) -> Usage:
        """Train once and test, without the retraining that some splits have by default."""
        self.measure_conversion(dataset)
        options = f"--model={model} --dataset={dataset} --retrain=false --checkpoint_dir={model}-{dataset}"
        repeat_options = ["--exclude_seen=false"] if dataset == "next-order" else []
        return self.measure_once(find_executable("run_recbole"), *options.split(), *repeat_options)

    def get_run_directory(self, model: str, dataset: str) -> Path:
        self.measure_run(model, dataset)
        (result_path,) = self.directory.glob(f"{model}-{dataset}/*/result.json")
        return result_path.parent.relative_to(self.directory)

    def measure_export(self, dataset: str) -> Usage:
        return self.measure_cli(f"export {self.get_run_directory('H2OPlus', dataset)} --out bundle-{dataset}")

    def get_bundle(self, dataset: str) -> str:
        self.measure_export(dataset)
        return f"bundle-{dataset}"

    def load_results(self, directory: object) -> list[RunResult]:
        return [RunResult.load(path.parent) for path in self.directory.glob(f"{directory}/**/result.json")]

"""Synthetic shop data for the manual's examples. It describes no real people or products."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_h2o.errors import UserError

_COLORS = ("Red", "Blue", "Green", "White", "Black")
_PRODUCTS_BY_CATEGORY = {
    "Kitchen": ("mug", "teapot", "apron", "tray", "jug", "bowl"),
    "Garden": ("planter", "watering can", "trowel", "bird house", "lantern", "hose"),
    "Toys": ("kite", "puzzle", "robot", "drum", "yo-yo", "train"),
    "Office": ("notebook", "pen", "folder", "lamp", "stapler", "calendar"),
}
_BRANDS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Maple", "Rowan")
_CUSTOMER_COUNT, _ORDER_COUNT, _DAY_COUNT = 300, 1500, 183
_FIRST_DAY, _LAST_MONTH = pd.Timestamp("2026-01-01"), "2026-06"
_NEW_PRODUCT = {"sku": "P200", "title": "Yellow teapot", "category": "Kitchen"}


def write_demo_files(output_directory: Path) -> None:
    """Write orders, products, stock, friends and baskets as CSV files to an empty `output_directory`."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} already exists. Choose a new directory.")
    rng = np.random.RandomState(0)
    product_types = [(category, name) for category, names in _PRODUCTS_BY_CATEGORY.items() for name in names]
    products = pd.DataFrame(
        {"sku": f"P{number:03}", "title": f"{color} {name}", "category": category}
        for number, ((category, name), color) in enumerate(product(product_types, _COLORS), start=1)
    )
    orders = _generate_orders(products, rng)
    catalog = pd.concat([products, pd.DataFrame([_NEW_PRODUCT])])
    catalog["brand"] = np.resize(_BRANDS, len(catalog))
    catalog["margin"] = 1 + np.arange(len(catalog)) * 11 % 37 / 4
    stock = pd.DataFrame(
        {"sku": [*catalog["sku"], "GIFT-CARD"], "stock": [*rng.randint(4, size=len(products)), 9, 9]}
    )
    customers = np.arange(1, _CUSTOMER_COUNT + 1)
    friends = (
        customers - 1 + len(_PRODUCTS_BY_CATEGORY) * rng.randint(1, 9, _CUSTOMER_COUNT)
    ) % _CUSTOMER_COUNT + 1
    files = {
        "products.csv": catalog,
        "stock.csv": stock,
        "friends.csv": pd.DataFrame(
            {"customer_id": _format_customer_ids(customers), "friend_id": _format_customer_ids(friends)}
        ),
        "baskets.csv": pd.DataFrame(
            {"customer_id": ["C7", "web-1", "web-1"], "sku": ["P006", "P061", "P066"]}
        ),
    }
    days = orders["order_date"].str[:10]
    is_incoming = days.str[:7] > _LAST_MONTH
    files |= dict(
        iter(orders.groupby(np.where(is_incoming, "incoming/" + days, "orders/" + days.str[:7]) + ".csv"))
    )
    for name, table in files.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(output_directory / name, index=False, lineterminator="\n")


def _generate_orders(products: pd.DataFrame, rng: np.random.RandomState) -> pd.DataFrame:
    """Return order lines. Each customer prefers one category and color, and each product has a peak day."""
    indices = np.arange(len(products))
    categories, colors = pd.factorize(products["category"])[0], indices % len(_COLORS)
    peak_days, rows = rng.uniform(0, _DAY_COUNT, len(products)), []
    for day in np.sort(rng.uniform(0, _DAY_COUNT, _ORDER_COUNT)):
        # The number of customers grows over time.
        customer = rng.randint(1, 1 + int(_CUSTOMER_COUNT * (0.6 + 0.4 * day / _DAY_COUNT)))
        weights = 0.1 + np.exp(-(((day - peak_days) / 30) ** 2))
        weights *= (1 + 6 * (categories == customer % len(_PRODUCTS_BY_CATEGORY))) * (
            1 + 3 * (colors == customer % len(_COLORS))
        )
        skus = list(rng.choice(products["sku"], rng.randint(1, 5), False, weights / weights.sum()))
        skus += [_NEW_PRODUCT["sku"]] * bool(day > _DAY_COUNT - 1 and customer % 2 == 0)
        order_date = f"{_FIRST_DAY + pd.Timedelta(days=day):%Y-%m-%d %H:%M}"
        customer_id = "" if rng.random() < 0.03 else f"C{customer}"  # a guest checkout
        rows += [
            (order_date, customer_id, sku, -1 if rng.random() < 0.04 else rng.randint(1, 4)) for sku in skus
        ]
    return pd.DataFrame(rows, columns=["order_date", "customer_id", "sku", "quantity"])


def _format_customer_ids(customers: np.ndarray) -> list[str]:
    return [f"C{number}" for number in customers]

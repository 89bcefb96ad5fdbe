"""Product columns, such as brand or margin: fields of NAME.item that rules and outputs read, not models."""

import re

import numpy as np
import pandas as pd

from recbole_h2o.data.atomic_files import AtomicFile
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.rules import CATEGORY_COLUMN, parse_rules

VALUE_SEPARATOR = "|"  # between the values of a text cell
_SETTING = "product_columns"


def format_field_name(name: str) -> str:
    """Return the stored name of the column `name`: `Unit Price` gives `unit_price`."""
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def load_product_columns(file: AtomicFile | None, settings: Settings, item_ids: list[str]) -> dict[str, list]:
    """Return the fields that `product_columns` or `rules` names, each with one cell for each of `item_ids`.

    A cell is a float, or a non-empty list of strings, or None if it is empty.
    """
    names = [*(settings[_SETTING] or ()), *parse_rules(settings["rules"]).columns]
    fields = [field for field in dict.fromkeys(map(format_field_name, names)) if field != CATEGORY_COLUMN]
    if not fields:
        return {}
    if file is None:
        raise UserError(f"The product column {fields[0]!r} needs an .item file, and the dataset has none.")
    columns, ids = {}, file.get_ids("item", settings)
    for field in fields:
        cells: dict[str, float | list[str]]
        if file.types.get(field) == "float":
            numbers = file.parse_numbers(field, _SETTING).astype(float)
            numbers = numbers[np.isfinite(numbers)]
            cells = dict(zip(ids[numbers.index], numbers.tolist(), strict=True))
        else:
            tokens = file.parse_tokens(field, f"{_SETTING}, rules").str.split(VALUE_SEPARATOR).explode()
            cells = _group_values(ids[tokens.index].tolist(), tokens.tolist())
        columns[field] = [cells.get(item_id) for item_id in item_ids]
    return columns


def _group_values(item_ids: list[str], values: list[str]) -> dict[str, float | list[str]]:
    groups: dict = {}
    for item_id, value in dict.fromkeys(zip(item_ids, map(str.strip, values), strict=True)):
        if value:
            groups.setdefault(item_id, []).append(value)
    return groups


def list_product_columns(data: PreparedData) -> list[str]:
    has_categories = data.graphs.categories.nnz or (data.cold_items and any(data.cold_items.categories))
    return [*[CATEGORY_COLUMN] * bool(has_categories), *data.product_columns]


def get_product_column(data: PreparedData, name: str) -> pd.Series:
    """Return a cell for each served item: floats with NaN, or lists of strings with None, for empty cells."""
    field = format_field_name(name)
    if field not in (fields := list_product_columns(data)):
        error = make_unknown_name_error("product column", name, fields)
        raise UserError(f"{error} `convert table` keeps those of --categories and --product-columns.")
    if field == CATEGORY_COLUMN:
        return pd.Series([names or None for names in data.served_categories], dtype=object, name=field)
    return pd.Series(data.product_columns[field], name=field)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind == "f"


def validate_rule_columns(data: PreparedData) -> None:
    """Raise UserError if `data.rules` reads a column that `data` lacks, or boosts by a text column."""
    rules = parse_rules(data.rules)
    for name in rules.columns:
        (get_numeric_column if name in rules.boost else get_product_column)(data, name)


def get_numeric_column(data: PreparedData, name: str) -> pd.Series:
    """Return `get_product_column`'s result. Raise UserError unless it is numeric."""
    if not is_numeric(column := get_product_column(data, name)):
        values = column.explode().dropna()
        examples = values[pd.to_numeric(values, errors="coerce").isna()]
        detail = f"has the value {examples.iloc[0]!r}" if len(examples) else "is not of the type float"
        raise UserError(f"boost needs a numeric product column, and {name!r} {detail}.")
    return column

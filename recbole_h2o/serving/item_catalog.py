"""The items that can be recommended, cold items included, with their filters and product columns."""

from copy import copy
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o import errors
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.product_columns import (
    VALUE_SEPARATOR,
    format_field_name,
    get_product_column,
    is_numeric,
    list_product_columns,
)
from recbole_h2o.errors import UserError
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.serving.ids import IdMap, Ids, UnknownIds, normalize_ids
from recbole_h2o.settings.rules import Rules

_RESERVED_COLUMNS = (
    *("user_id", "similar_to", "rank", "item_id", "score", "title", "basis"),
    *("source", "via", "contribution"),
)

_ARRAY_TAKE = pc.get_function("array_take")


def take_values(values: pa.Array, indices: pa.Array) -> pa.Array:
    """Return `values.take(indices)`, without the dispatch that dominates for a short list."""
    return _ARRAY_TAKE.call([values, indices])


class ItemCatalog(IdMap):
    def __init__(self, data: PreparedData) -> None:
        super().__init__("item", data.served_items)
        # Titles and filters change no score, so they may use what is dated in the held-out windows.
        self._data = data = data.with_side_information_of()
        self._output_columns: dict[str, pa.Array] = {}
        if data.titles:
            titles = [title or None for title in data.served_titles]
            self._output_columns["title"] = pa.array(titles, pa.large_string())

    @property
    def product_columns(self) -> list[str]:
        return list_product_columns(self._data)

    def build_product_table(self) -> pa.Table:
        """Return a row for each item, with its id, its title and its product columns."""
        columns = {name: self._get_product_array(name) for name in self.product_columns}
        return pa.table({"item_id": self.ids} | self._output_columns | columns)[1:]

    def with_output_columns(self, columns: Ids) -> "ItemCatalog":
        """Return a catalog whose `build_columns` also returns the product columns `columns`."""
        if not (names := list(map(format_field_name, normalize_ids(columns, "columns")))):
            return self
        for name in set(names).intersection(_RESERVED_COLUMNS):
            raise UserError(f"columns cannot include {name!r}: the output has its own column of that name.")
        catalog = copy(self)
        catalog._output_columns = self._output_columns | {
            name: self._get_product_array(name) for name in names
        }
        return catalog

    def build_reranker(self, rules: Rules) -> Reranker | None:
        return Reranker(rules, self._data) if rules else None

    def build_filter(
        self, categories: Ids | None, items: Ids | None, exclude_items: Ids, unknown: UnknownIds
    ) -> np.ndarray:
        """Return the (served items,) mask of the items in `categories` and `items`, less `exclude_items`."""
        is_allowed = np.ones(len(self.ids), dtype=bool)
        if categories is not None:
            if not self._items_by_category:
                raise UserError(f"The dataset {self._data.name} has no categories to filter by.")
            category_names = normalize_ids(categories, "categories", self._items_by_category)
            for name in category_names:
                if name not in self._items_by_category:
                    raise errors.make_unknown_name_error("category", name, self._items_by_category)
            is_allowed &= self._build_mask(
                [item for name in category_names for item in self._items_by_category[name]]
            )
        if items is not None:
            is_allowed &= self._build_mask(self.resolve_ids(items, "items", unknown))
        if excluded_ids := normalize_ids(exclude_items, "exclude_items", self):
            is_allowed[self.get_indices(excluded_ids, "exclude_items", unknown)] = False
        is_allowed[0] = False
        if unknown.is_strict and not is_allowed.any():
            raise UserError("No item passes the category and item filters.")
        return is_allowed

    def build_columns(self, ranks: np.ndarray, items: np.ndarray, scores: np.ndarray) -> dict[str, object]:
        """Return the output columns for the item indices `items`."""
        indices = pa.array(items)  # Arrow's implicit conversions take ten times as long.
        columns = {
            "rank": pa.array(ranks),
            "item_id": take_values(self.ids, indices),
            "score": pa.array(scores),
        }
        return columns | {name: take_values(values, indices) for name, values in self._output_columns.items()}

    def _get_product_array(self, name: str) -> pa.Array:
        def build_array() -> pa.Array:
            if is_numeric(column := get_product_column(self._data, name)):
                return pa.array(column)
            return pa.array([cell and VALUE_SEPARATOR.join(cell) for cell in column], pa.large_string())

        return self._data.graphs.get_or_compute(("product array", name), build_array)

    @cached_property
    def _items_by_category(self) -> dict[str, list[int]]:
        items_by_category: dict[str, list[int]] = {}
        for item, names in enumerate(self._data.served_categories):
            for name in names:
                items_by_category.setdefault(name, []).append(item)
        return items_by_category

    def _build_mask(self, items: np.ndarray | list[int]) -> np.ndarray:
        mask = np.zeros(len(self.ids), dtype=bool)
        mask[items] = True
        return mask

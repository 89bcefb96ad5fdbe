"""Mapping between the dataset's ids and indices, and a record of unknown ids."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from pandas.api.types import is_list_like

from recbole_h2o.convert.reading.cells import format_cell
from recbole_h2o.errors import UserError

Ids = str | int | float | Iterable[Any]
_MAX_LISTED_IDS = 5


def normalize_ids(ids: Ids | None, argument: str, known_ids: Container[str] = ()) -> list[str]:
    """Return the distinct results of `normalize_sequence`."""
    return list(dict.fromkeys(normalize_sequence(ids, argument, known_ids)))


def normalize_sequence(ids: Ids | None, argument: str, known_ids: Container[str] = ()) -> list[str]:
    """Return the non-missing `ids` in order, as `convert` stores them. `known_ids` stay unchanged."""
    if ids is None or (isinstance(ids, tuple | list) and not ids):  # the defaults of most arguments
        return []
    id_strings = (_format_id(value, argument, known_ids) for value in _list_values(ids, argument))
    return list(filter(None, id_strings))


def normalize_pairs(
    pairs: Any, users: Container[str], items: Container[str], argument: str = "pairs"
) -> tuple[list[str], list[str]]:
    """Return the user ids and the item ids of `pairs`, in order and with duplicates."""
    shape: tuple[int, ...] = getattr(pairs, "shape", ())
    if shape[1:] == (2,):
        names = list(getattr(pairs, "column_names", getattr(pairs, "columns", ())))
        indices = (1, 0) if names == ["item_id", "user_id"] else (0, 1)
        pairs = zip(*(_list_values(_get_column(pairs, index), argument) for index in indices), strict=True)
    elif shape[1:] or isinstance(pairs, Mapping) or not is_list_like(pairs):
        raise UserError(f"{argument} must be (user, item) tuples, or a table with only these two columns.")
    user_ids, item_ids = [], []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError(f"{argument} contains {pair!r}. Give a list of (user, item) tuples.")
        user_ids.append(_format_id(pair[0], argument, users))
        item_ids.append(_format_id(pair[1], argument, items))
        if not (user_ids[-1] and item_ids[-1]):
            raise UserError(f"Pair {len(user_ids):,} lacks its user or its item: {tuple(pair)!r}.")
    return user_ids, item_ids


def _format_id(value: Any, argument: str, known_ids: Container[str]) -> str:
    if not isinstance(value, str) and is_list_like(value):
        raise UserError(f"{argument} contains a {type(value).__name__}. Give a flat list of ids.")
    return str(value) if isinstance(value, str) and value in known_ids else format_cell(value)


def _get_column(table: Any, index: int) -> Any:
    # Polars' `columns` are names and Arrow's are arrays, so index by position.
    is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
    return table.column(index) if is_arrow else getattr(table, "iloc", table)[:, index]


def _list_values(ids: Any, argument: str) -> list[Any]:
    """Return the values of a scalar, an iterable, or a one-column table of pandas, Polars, Arrow or NumPy."""
    if isinstance(ids, str):
        return [ids]
    if isinstance(ids, Mapping):
        raise UserError(f"{argument} cannot be a dict. Give its keys or its values as a list.")
    shape: tuple[int, ...] = getattr(ids, "shape", ())
    if len(shape) == 2:
        if shape[1] != 1:
            raise UserError(f"{argument} has {shape[1]} columns. Give only the column of ids.")
        ids = _get_column(ids, 0)
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        return ids.to_pylist()
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(values) if is_list_like(values) else [values]


@dataclass
class UnknownIds:
    """The ids of one request that were not found, by the argument that gave them."""

    is_strict: bool
    ids: dict[str, list[str]] = field(default_factory=dict)

    @property
    def counts(self) -> dict[str, int]:
        return {argument: len(ids) for argument, ids in self.ids.items()}

    @property
    def notes(self) -> list[str]:
        return [
            f"{len(ids):,} unknown user(s) served as cold-start users: {_format_ids(ids)}."
            if argument == "users"
            else f"Skipped {len(ids):,} unknown id(s) in {argument}: {_format_ids(ids)}."
            for argument, ids in self.ids.items()
        ]


class IdMap:
    def __init__(self, entity_type: str, ids: list[str]) -> None:
        self.entity_type = entity_type
        self.ids = pa.array([None, *ids[1:]], pa.large_string())  # The padding has no id.
        self._indices = {id_string: index for index, id_string in enumerate(ids[1:], start=1)}

    def __contains__(self, id_string: object) -> bool:
        return id_string in self._indices

    def resolve_ids(self, ids: Ids | None, argument: str, unknown: UnknownIds) -> np.ndarray:
        """Normalize `ids` and return their indices. `argument` names them in messages."""
        return self.get_indices(normalize_ids(ids, argument, self), argument, unknown)

    def lookup(self, id_strings: Sequence[str]) -> np.ndarray:
        """Return the index of each id, or 0 if there is no exact match."""
        return np.array([self._indices.get(id_string, 0) for id_string in id_strings], dtype=np.int64)

    def get_indices(self, id_strings: Sequence[str], argument: str, unknown: UnknownIds) -> np.ndarray:
        """Look up `id_strings`, and record the unknown ones in `unknown` or, if it is strict, raise."""
        indices = self.lookup(id_strings)
        if np.count_nonzero(indices) < len(indices):
            missing_ids = list(
                dict.fromkeys(id_strings[index] for index in np.flatnonzero(indices == 0).tolist())
            )
            if unknown.is_strict:
                advice = " For a new user, give their history or friends." * (argument == "users")
                subject = f"{self.entity_type} {_format_ids(missing_ids)}"
                raise UserError(f"Unknown {subject}: not in the model's dataset.{advice}")
            unknown.ids[argument] = missing_ids
        return indices


def _format_ids(ids: list[str]) -> str:
    suffix = f" and {len(ids) - _MAX_LISTED_IDS:,} more" if len(ids) > _MAX_LISTED_IDS else ""
    return ", ".join(map(repr, ids[:_MAX_LISTED_IDS])) + suffix

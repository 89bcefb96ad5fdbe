"""Table columns with their source file, line numbers and labels, for error messages that locate a cell."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from recbole_h2o.convert.reading.columns import FEATURE_ROLE_PREFIX
from recbole_h2o.errors import UserError

_LIST_TYPES = (list, tuple, set, np.ndarray)


@dataclass(frozen=True)
class Cells:
    """The columns of one file, indexed by role, such as `user` or `time`."""

    file: str
    table: pa.Table  # one column for each role, as returned by `convert_column`
    row_numbers: pd.Index  # 1-based; line numbers if the index is named "line"
    labels: dict[str, str | int]  # each role's column: its name, or its number where there is no header
    unused_columns: dict[str | int, pd.Series]  # the first cells of each other column
    separator: str | None = None

    def __contains__(self, role: str) -> bool:
        return role in self.table.column_names

    def __getitem__(self, role: str) -> pa.ChunkedArray:
        return self.table[role]

    def get_non_empty_mask(self, role: str) -> np.ndarray:
        column = self[role]
        return np.asarray(pc.not_equal(column, "") if column.type == pa.string() else column.is_valid())

    def get_missing_mask(self, role: str, missing_values: Sequence[str]) -> np.ndarray:
        """Return which cells of column `role` hold one of `missing_values`."""
        if not missing_values:
            return np.zeros(len(self.table), dtype=bool)
        return np.asarray(pc.is_in(format_column(self[role]), pa.array(missing_values)))

    def filter(self, mask: np.ndarray) -> "Cells":
        return (
            self
            if mask.all()
            else replace(self, table=self.table.filter(mask), row_numbers=self.row_numbers[mask])
        )

    def reject_invalid(self, role: str, is_invalid: np.ndarray, problem: str) -> None:
        """Raise a UserError for the first cell of column `role` where `is_invalid`, if there is one."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            location = (
                f"{self.row_numbers.name or 'row'} {self.row_numbers[row]}, column {self.labels[role]!r}"
            )
            raise UserError(
                f"{self.file}, {location}: {format_cell(self[role][row].as_py())[:80]!r} {problem}"
            )


def match_pattern(strings: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a boolean mask of the `strings` that contain the regular expression `pattern`."""
    return np.asarray(pc.match_substring_regex(strings, pattern))


def convert_column(column: pd.Series, role: str = "") -> pa.Array:
    """Convert `column` to Arrow strings. Numeric ratings, timestamps, features and lists keep their types."""
    if role.startswith(FEATURE_ROLE_PREFIX):
        with suppress(pa.ArrowException):  # Cells of mixed types are parsed as text.
            values = pa.array(column, from_pandas=True)
            if pa.types.is_nested(values.type) and not pa.types.is_struct(values.type):
                return values.cast(pa.large_list(pa.float64()), safe=False)
            if column.dtype.kind in "iuf":
                return values.cast(pa.float64(), safe=False)
    if role == "time" and infer_dtype(column) in ("date", "datetime", "datetime64"):
        return pa.array(pd.to_datetime(column, utc=True))
    is_flat_arrow = isinstance(column.dtype, pd.ArrowDtype) and not column.dtype.pyarrow_dtype.num_fields
    if is_flat_arrow or column.dtype.kind != "O" or infer_dtype(column) == "string":
        values = pa.array(column, from_pandas=True)
        return values if role in ("rating", "time") and column.dtype.kind in "iuf" else format_column(values)
    if role in ("category", "target") and any(isinstance(value, _LIST_TYPES) for value in column):
        return pa.array([list(_flatten_list(value)) for value in column], pa.list_(pa.string()))
    return pa.array(map(format_cell, column), pa.string())


def format_column(values: pa.Array) -> pa.Array:
    """Return `values` as trimmed strings, with "" for a null and no fraction on integral numbers."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        # One missing value turns integer ids into floats. Those too long to be exact are rejected later.
        is_exact = pc.less(pc.abs(values), 1e15 if values.type == pa.float64() else 2.0**24)
        if pc.all(pc.and_(is_exact, pc.equal(pc.floor(values), values))).as_py():
            values = values.cast(pa.int64())
    elif pa.types.is_decimal(values.type):
        encoded = values.cast(pa.string()).dictionary_encode()
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        distinct = [format_cell(Decimal(value)) for value in encoded.dictionary.to_pylist()]
        values = pa.array(distinct, pa.string()).take(encoded.indices)
    return pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")


def format_cell(value: Any) -> str:
    """Return `value` as a string: 1, 1.0 and Decimal("1.00") give "1", and a null gives ""."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, np.floating):
        value = float(str(value))  # Widened directly, a float32 of 4.1 gains digits.
    if isinstance(value, Decimal) and value.is_finite():
        integer, _, fraction = f"{value:f}".partition(".")
        return f"{integer}.{fraction.rstrip('0')}".removesuffix(".")
    if isinstance(value, _LIST_TYPES):
        return str(list(_flatten_list(value)))
    return "" if pd.isna(value) else f"{value:.15g}" if isinstance(value, float) else str(value).strip()


def _flatten_list(value: Any) -> Iterator[str]:
    for element in value if isinstance(value, _LIST_TYPES) else [value]:
        yield from (
            _flatten_list(element)
            if isinstance(element, _LIST_TYPES)
            else filter(None, [format_cell(element)])
        )

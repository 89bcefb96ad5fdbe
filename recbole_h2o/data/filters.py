"""RecBole's filter settings: `val_interval` and the two count intervals."""

import re
from typing import Any

import numpy as np
import pandas as pd

from recbole_h2o.data.atomic_files import AtomicFile
from recbole_h2o.data.preprocessing import Predicate
from recbole_h2o.errors import UserError

_INTERVAL_PATTERN = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


def parse_intervals(setting: str, intervals: Any) -> Predicate:
    """Return a membership test for `intervals`, the value of `setting`, such as `[1,5);(7,inf)`."""
    bounds = []
    for interval in str("(-inf,inf)" if intervals is None else intervals).split(";"):
        match = _INTERVAL_PATTERN.fullmatch(interval)
        try:
            opening, low, high, closing = match.groups() if match else ()
            bounds.append((opening == "[", float(low), float(high), closing == "]"))
        except ValueError:
            raise UserError(
                f'{setting} cannot be {intervals!r}: write it like "[5,inf)", in quotes.'
            ) from None

    def contains(values: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce(
            [
                (values >= low if includes_low else values > low)
                & (values <= high if includes_high else values < high)
                for includes_low, low, high, includes_high in bounds
            ]
        )

    return contains


def match_val_interval(file: AtomicFile, val_interval: dict[str, Any] | None) -> pd.Series:
    """Return whether each line of `file` passes the filters on the fields that `file` has."""
    passes = pd.Series(True, index=file.cells.index)
    for field, allowed in (val_interval or {}).items():
        if field not in file:
            continue
        if isinstance(allowed, list) and file.types[field.lower()] != "float":
            passes &= file.get_text(field, "val_interval").isin(map(str, allowed))
        else:
            contains = parse_intervals(f"val_interval.{field}", allowed)
            passes &= contains(file.parse_numbers(field, "val_interval"))
    return passes

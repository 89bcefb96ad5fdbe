"""A query's time, as the caller gives it."""

import math
import time
from contextlib import suppress
from datetime import date, datetime
from numbers import Real

import numpy as np
import pandas as pd

from recbole_h2o.convert.reading.timestamps import MAX_UNIX_SECONDS
from recbole_h2o.errors import UserError

Timestamp = str | float | date | np.datetime64


def parse_timestamp(value: Timestamp, default_timestamp: float) -> float:
    """Return Unix seconds for "now", an ISO date and time, or a number. The default time zone is UTC."""
    if isinstance(value, str) and value == "now":
        return time.time()
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        if value >= MAX_UNIX_SECONDS > default_timestamp:  # Custom atomic files may have another unit.
            raise UserError(f"at cannot be {value!r}: give Unix seconds, and not milliseconds.")
        return float(value)
    if isinstance(value, str | date | np.datetime64):
        with suppress(ValueError):
            return pd.Timestamp(
                datetime.fromisoformat(value) if isinstance(value, str) else value
            ).timestamp()
    raise UserError(f"at cannot be {value!r}: give 'now', or a time such as 2026-01-31 or 2026-01-31T18:00.")

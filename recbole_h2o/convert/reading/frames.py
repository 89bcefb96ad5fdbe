"""In-memory tables of pandas, Polars, Arrow and any other library that exports an Arrow stream."""

from typing import Any

import pandas as pd
import pyarrow as pa

from recbole_h2o.errors import UserError


def is_frame(value: object) -> bool:
    """Whether `convert_to_pandas` accepts `value`. A column exports a stream too, but has no schema."""
    exports_stream = hasattr(type(value), "__arrow_c_stream__")
    return isinstance(value, pd.DataFrame) or (
        exports_stream and any(hasattr(type(value), name) for name in ("schema", "columns"))
    )


def convert_to_pandas(frame: Any) -> pd.DataFrame:
    """Return `frame` as a pandas DataFrame. A pandas DataFrame is returned unchanged."""
    if isinstance(frame, pd.DataFrame):
        return frame
    if not is_frame(frame):
        advice = " Call its collect() first." if hasattr(type(frame), "collect") else ""
        raise UserError(
            f"Expected a pandas, Polars or Arrow table, and got a {type(frame).__name__}.{advice}"
        )
    return pa.table(frame).to_pandas(types_mapper=_map_dtype, ignore_metadata=True)


def _map_dtype(dtype: pa.DataType) -> pd.ArrowDtype | None:
    # In NumPy a null turns integers into floats, which round long ids, and Polars' lists do not convert.
    return pd.ArrowDtype(dtype) if pa.types.is_integer(dtype) or pa.types.is_nested(dtype) else None

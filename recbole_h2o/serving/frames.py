"""Arrow tables as DataFrames. `Table.to_pandas` takes as long as the rest of a cached request."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import call
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

_IS_PANDAS_2 = pd.__version__.startswith("2.")  # It has no public constructor from blocks.
if not _IS_PANDAS_2:
    from pandas.api.internals import create_dataframe_from_blocks


def convert_to_frame(table: pa.Table) -> pd.DataFrame:
    """Return the equivalent of `table.to_pandas()`."""
    if _IS_PANDAS_2:
        return table.to_pandas(use_threads=False)
    names, converters, placements = _infer_columns(tuple(table.column_names), tuple(table.schema.types))
    blocks = [*zip(map(call, converters, table.columns), placements.copy(), strict=True)]
    return create_dataframe_from_blocks(blocks, pd.RangeIndex.from_range(range(len(table))), names.view())


def _build_converter(dtype: Any) -> Callable[[pa.ChunkedArray], Any]:
    if isinstance(dtype, np.dtype):
        return lambda column: column.to_numpy()[None].copy()
    if dtype.storage == "pyarrow":  # `__from_arrow__` runs an import statement in each call.
        return partial(pd.arrays.ArrowStringArray, dtype=dtype)
    return dtype.__from_arrow__


@lru_cache(64)
def _infer_columns(
    names: tuple[str, ...], types: tuple[pa.DataType, ...]
) -> tuple[pd.Index, list[Any], np.ndarray]:
    frame = pa.schema(zip(names, types, strict=True)).empty_table().to_pandas()
    return frame.columns, [*map(_build_converter, frame.dtypes)], np.arange(len(names))[:, None]

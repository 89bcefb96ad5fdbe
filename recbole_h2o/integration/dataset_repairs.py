"""Repairs of RecBole's Dataset: for pandas 3, header-only files and repeated `data_preparation` calls."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import pandas as pd
import recbole.data.dataset.dataset
from recbole.data.dataset import Dataset, SequentialDataset

from recbole_h2o.integration.module_proxy import make_module_proxy
from recbole_h2o.settings.datasets import require_dataset


def apply_repairs() -> None:
    recbole.data.dataset.dataset.pd = make_module_proxy(pd, read_csv=_read_table)
    Dataset._data_processing = _with_table_conversion(Dataset._data_processing)
    Dataset._fill_nan = _with_table_conversion(Dataset._fill_nan)
    SequentialDataset._benchmark_presets = _with_table_conversion(SequentialDataset._benchmark_presets)
    Dataset._download = _require_local_dataset
    Dataset._reset_index = _reset_index
    Dataset._change_feat_format = _change_feat_format


class _Pandas2Series(pd.Series):
    """As in pandas 2, `agg(len)` works on each cell, and `table[field].fillna` can change the table."""

    _table: Any = None

    def agg(self, func: Any = None, *args: Any, **options: Any) -> Any:
        return self.map(len) if func is len else super().agg(func, *args, **options)

    def fillna(self, value: Any = None, *, inplace: bool = False, **options: Any) -> Any:
        if not inplace:
            return super().fillna(value, **options)
        super().fillna(value, inplace=True, **options)
        self._table[self.name] = self


class _Pandas2Frame(pd.DataFrame):
    @property
    def _constructor(self) -> type:
        return _Pandas2Frame

    def __getitem__(self, key: Any) -> Any:
        selection = super().__getitem__(key)
        if isinstance(selection, pd.Series):
            selection = _Pandas2Series(selection)
            selection._table = self
        return selection


def _read_table(*args: Any, **options: Any) -> _Pandas2Frame:
    return _Pandas2Frame(pd.read_csv(*args, **options))


def _with_table_conversion(method: Callable[[Dataset], None]) -> Callable[[Dataset], None]:
    """Wrap `method` to first convert plain DataFrames (merged, or a subclass's) to `_Pandas2Frame`."""

    @wraps(method)
    def wrapper(dataset: Dataset) -> None:
        for name, value in vars(dataset).items():
            if type(value) is pd.DataFrame:
                setattr(dataset, name, _Pandas2Frame(value))
        method(dataset)

    return wrapper


def _require_local_dataset(dataset: Dataset) -> None:
    require_dataset(Path(dataset.dataset_path))


def _reset_index(dataset: Dataset) -> None:
    """Reset each table's index. Only `inter_feat` must be non-empty: a header-only .net means no links."""
    if dataset.inter_feat.empty:
        raise ValueError("No interactions are left. Check the filter settings.")
    for name in dataset.feat_name_list:
        setattr(dataset, name, getattr(dataset, name).reset_index(drop=True))


def _change_feat_format(dataset: Dataset) -> None:
    """Convert the tables that are still DataFrames, so that `data_preparation` can run twice."""
    for name in dataset.feat_name_list:
        if isinstance(table := getattr(dataset, name), pd.DataFrame):
            setattr(dataset, name, dataset._dataframe_to_interaction(table))

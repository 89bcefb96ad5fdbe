"""Restores the names that RecBole uses and that numpy and scipy have removed."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from recbole.config import Config


def apply_repairs() -> None:
    # For the whole process: RecBole's metrics read these aliases even if no Config was built.
    vars(np).update(float=np.float64, int=np.int_)
    Config.compatibility_settings = lambda self: None  # It reads np.float_, which numpy 2 removed.
    sp.dok_matrix._update = _update_entries
    warnings.filterwarnings(
        "ignore", r"`torch\.cuda\.amp\.|torch\.sparse\.SparseTensor|Sparse invariant checks"
    )
    warnings.filterwarnings("ignore", "The given NumPy array is not writable", module="recbole")


def _update_entries(matrix: Any, entries: dict[tuple[int, int], float]) -> None:
    # scipy stores the entries in `_dict`, so `dict.update(matrix, entries)` would leave the matrix empty.
    matrix._dict.update(entries)

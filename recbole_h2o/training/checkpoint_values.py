"""Non-tensor values in checkpoints, stored so that `torch.load` restores them with `weights_only` on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

_SPARSE_CLASS_NAMES = {
    f"{layout}_{base}" for layout in ("csr", "csc", "coo", "lil") for base in ("matrix", "array")
}


def _restore_array(values: torch.Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _restore_sparse(class_name: str, shape: tuple[int, int], *csr_arrays: np.ndarray) -> Any:
    if class_name not in _SPARSE_CLASS_NAMES:
        return None
    return getattr(sp, class_name)(sp.csr_array(csr_arrays, shape=shape))


# By value type. The integration layer adds "config".
RESTORE_FUNCTIONS: dict[str, Callable[..., Any]] = {"array": _restore_array, "sparse": _restore_sparse}


def restore_checkpoint_value(value_type: str, *arguments: Any) -> Any:
    """Build the value that `StoredValue(value_type, *arguments)` was saved for."""
    return RESTORE_FUNCTIONS[value_type](*arguments)


# The only name of this package in a checkpoint. The root exports it, so it does not depend on the layout.
restore_checkpoint_value.__module__ = "recbole_h2o"


class StoredValue:
    """Unpickles as `restore_checkpoint_value(value_type, *arguments)`."""

    def __init__(self, value_type: str, *arguments: Any) -> None:
        self.arguments = (value_type, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_checkpoint_value, self.arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredValue":
        return self  # Its arguments are already copies, and `__reduce__` would restore the value.


def to_checkpoint_value(value: Any) -> Any:
    """Return `value` in a form that loads with `weights_only` on. Raise TypeError if there is none."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | int | float | str | None):
        return value
    if isinstance(value, np.ndarray):
        return StoredValue("array", torch.from_numpy(np.array(value, order="C")))
    if type(value).__name__ in _SPARSE_CLASS_NAMES:
        matrix = sp.csr_array(value)
        csr_arrays = map(to_checkpoint_value, (matrix.data, matrix.indices, matrix.indptr))
        return StoredValue("sparse", type(value).__name__, tuple(map(int, matrix.shape)), *csr_arrays)
    if type(value) in (list, tuple, set):
        return type(value)(map(to_checkpoint_value, value))
    if type(value) is dict:
        return dict(map(to_checkpoint_value, value.items()))
    raise TypeError(type(value))

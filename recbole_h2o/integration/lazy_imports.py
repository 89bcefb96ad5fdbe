"""Stubs for two packages that RecBole imports at module level and that few runs use.

scikit-learn takes about a quarter of the start-up time. kmeans_pytorch is an undeclared dependency of
LDiffRec, and without it no general model can be imported.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from recbole_h2o.errors import UserError

_SKLEARN_CALLABLES = {
    "sklearn.metrics": ("auc", "mean_absolute_error", "mean_squared_error"),
    "sklearn.linear_model": ("ElasticNet",),
    "sklearn.utils.extmath": ("randomized_svd",),
}


@contextmanager
def defer_optional_imports() -> Iterator[None]:
    """Put the stubs in `sys.modules` inside the block. Import only RecBole's modules there."""
    stubs: dict[str, dict[str, Any]] = {}
    if "sklearn" not in sys.modules:
        for module_name, names in _SKLEARN_CALLABLES.items():
            stubs[module_name] = {name: partial(_import_and_call, module_name, name) for name in names}
        stubs["sklearn.exceptions"] = {"ConvergenceWarning": UserWarning}  # RecBole only filters it out.
    if find_spec("kmeans_pytorch") is None:
        stubs["kmeans_pytorch"] = {"kmeans": _raise_kmeans_missing}
    for module_name, attributes in stubs.items():
        sys.modules[module_name] = ModuleType(module_name)
        vars(sys.modules[module_name]).update(attributes)
    try:
        yield
    finally:
        for module_name in stubs:
            del sys.modules[module_name]


def _import_and_call(module_name: str, name: str, /, *args: Any, **options: Any) -> Any:
    if module_name not in sys.modules:
        # The run has set its seed by now, and rich, which scikit-learn imports, draws a random number.
        rng_state = random.getstate()
        import_module(module_name)
        random.setstate(rng_state)
    return getattr(import_module(module_name), name)(*args, **options)


def _raise_kmeans_missing(*args: Any, **options: Any) -> NoReturn:
    raise UserError("LDiffRec needs another package: pip install kmeans-pytorch")

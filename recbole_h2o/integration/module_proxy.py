"""Overriding the names that RecBole's modules have imported."""

import sys
from types import ModuleType
from typing import Any


def make_module_proxy(module: ModuleType, **overrides: Any) -> ModuleType:
    """Return a module that has the attributes `overrides`, and forwards all other lookups to `module`."""
    proxy = ModuleType(module.__name__)
    vars(proxy).update(overrides, __getattr__=lambda name: getattr(module, name))
    return proxy


def replace_recbole_utility(name: str, function: Any) -> None:
    """Replace `recbole.utils.<name>` by `function`, also in `quick_start` if that is already imported."""
    for module_name in ("recbole.utils", "recbole.quick_start.quick_start"):
        if module_name in sys.modules:
            setattr(sys.modules[module_name], name, function)

"""Migrations of stored state_dict keys. They rename in place, as torch's `_load_from_state_dict` requires."""

from collections.abc import Collection, Iterable
from typing import Any


def migrate_training_only_keys(state: dict[str, Any], prefix: str, module_names: Collection[str]) -> None:
    """Move the submodules in `module_names` under `network`. Checkpoint format 1 stored them beside it."""
    for key in list(state):
        name = key.removeprefix(prefix)
        if name.partition(".")[0] in module_names:
            state[f"{prefix}network.{name}"] = state.pop(key)


def migrate_h2oplus_keys(state: dict[str, Any], prefix: str, parameter_names: Iterable[str]) -> None:
    """Move `parameter_names` under `catalogue`. Until release 0.3, H2OPlus stored them at its top level."""
    for name in parameter_names:
        if prefix + name in state:
            state[f"{prefix}catalogue.{name}"] = state.pop(prefix + name)

"""Graph recommenders for RecBole. Importing this package loads neither torch nor RecBole."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbole_h2o.leaderboard.api import compare as compare
    from recbole_h2o.serving.recommender import Recommender
    from recbole_h2o.serving.refreshing import refresh as refresh

# With ordinary pages, faulting in each step's large tensors takes longer than computing them.
# torch reads this once, when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def register() -> None:
    """Repair RecBole for current library versions, and add the plugin's models to it. It is idempotent."""
    from recbole_h2o import integration

    integration.register()


def load(path: str | Path, model: str | type | None = None) -> "Recommender":
    """Load a trained model from a run or bundle directory. A bundle imports neither RecBole nor Ray.

    model: for a custom model, its class or `FILE.py:Class`.
    """
    from recbole_h2o.serving.loader import load_snapshot
    from recbole_h2o.serving.recommender import Recommender

    return Recommender(load_snapshot(Path(path).expanduser(), model))


def __getattr__(name: str) -> Any:
    """Import the functions that need pandas or torch on first use, to keep start-up quick."""
    if name == "restore_checkpoint_value":  # The name in checkpoints, which pickle looks up here.
        register()
        return import_module(f"{__name__}.training.checkpoint_values").restore_checkpoint_value
    modules = {"compare": "leaderboard.api", "refresh": "serving.refreshing"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{modules[name]}"), name)

"""The model contract, the registry, and one module per built-in model, which imports no RecBole.

`__all__` lists everything that a custom model needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbole_h2o.data.graphs import Graphs, row_means
    from recbole_h2o.data.sequences import Sequences
    from recbole_h2o.models.base import Batch, GraphModel, Part, Sizes
    from recbole_h2o.ops.losses import bpr
    from recbole_h2o.ops.propagation import normalised_adjacency
    from recbole_h2o.ops.scoring import Encoded, ItemToItem, Profile, Scorer
    from recbole_h2o.ops.sequence_scoring import SequenceScorer
    from recbole_h2o.ops.sparse import Edges
    from recbole_h2o.settings.schema import Count, Positive, Schema, Share, Switch, Weight, Whole

__all__ = [
    "Batch",
    "Count",
    "Edges",
    "Encoded",
    "GraphModel",
    "Graphs",
    "ItemToItem",
    "Part",
    "Positive",
    "Profile",
    "Schema",
    "Scorer",
    "SequenceScorer",
    "Sequences",
    "Share",
    "Sizes",
    "Switch",
    "Weight",
    "Whole",
    "bpr",
    "normalised_adjacency",
    "row_means",
]
_MODULES = (
    "data.graphs",
    "models.base",
    "ops.losses",
    "ops.propagation",
    "ops.scoring",
    "ops.sequence_scoring",
    "ops.sparse",
    "settings.schema",
)


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `registry` loads without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"recbole_h2o.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))

"""The default of `uses_friends`: whether a model's constructor reads the links."""

from dataclasses import replace
from typing import Any

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import GraphModel


class _TrackedGraphs(Graphs):
    are_links_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "links":  # `friends` is built from it.
            object.__setattr__(self, "are_links_read", True)
        return super().__getattribute__(name)


def build_with_link_tracking(
    model_class: type[GraphModel], settings: Any, graphs: Graphs
) -> tuple[GraphModel, bool]:
    """Return the model, and whether its constructor read `graphs.links` or `graphs.friends`.

    Only the constructor is tracked, because it alone runs both in training and when a run is reopened.
    """
    # The cache starts empty, since an entry from an earlier run would hide a read.
    tracked = _TrackedGraphs(**vars(replace(graphs, _cache={})))
    model = model_class(settings, tracked)
    if model.graphs is tracked:
        model.graphs = graphs
    return model, tracked.are_links_read

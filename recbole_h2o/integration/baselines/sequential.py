"""Dispatch from the name SASRec to RecBole's class or to the fast model.

It is imported on demand, because it imports all of RecBole's sequential models.
"""

from typing import Any

from recbole.model.sequential_recommender import sasrec as upstream

from recbole_h2o.integration.adapter import get_adapter_class
from recbole_h2o.integration.config import uses_plugin_pipeline
from recbole_h2o.models import sasrec as fast


class SASRec(upstream.SASRec):
    """Calling it builds the fast model. A stock run, loss_type=BPR and a subclass run RecBole's code."""

    Settings = fast.SASRec.Settings
    memory = staticmethod(fast.SASRec.memory)

    def __new__(cls, config: Any = None, dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is not SASRec:
            return object.__new__(cls)
        is_fast = uses_plugin_pipeline(config) and config["loss_type"] == "CE"
        return (get_adapter_class(fast.SASRec) if is_fast else upstream.SASRec)(config, dataset)

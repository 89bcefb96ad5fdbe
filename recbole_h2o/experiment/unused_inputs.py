"""Which of a dataset's inputs a model does not read, according to the model's `uses_*` attributes."""

from typing import Any

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.integration.adapter import Adapter


def find_unused_inputs(data: PreparedData, model: Any) -> list[str]:
    """Return those of `data.available_inputs` that `model` does not declare."""
    declarations = model.network if isinstance(model, Adapter) else model
    return [
        name
        for name in data.available_inputs
        if not getattr(declarations, "uses_friends" if name == "links" else f"uses_{name}", False)
    ]

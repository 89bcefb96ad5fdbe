"""A trained model with its data, and the arrays that a bundle stores for it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from pydantic import BaseModel

from recbole_h2o.data.graphs import POPULARITY_KEY, Graphs
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.models.base import GraphModel
from recbole_h2o.ops.scoring import Encoded, GatedInterests, ItemToItem, Scorer
from recbole_h2o.settings.schema import validate_schema

Weights = dict[str, np.ndarray]
_NETWORK_PREFIX = "network."
STORED_LIST_KEYS = ("stored_lists.items", "stored_lists.scores")
_CSR_ARRAYS = ("data", "indices", "indptr")


class ModelDescription(BaseModel):
    model: str
    dataset: str
    epoch: int
    refit: bool
    test_result: dict[str, float] | None
    protocol: str
    settings: dict[str, Any]  # the model's hyperparameters only, so no local paths
    versions: dict[str, str]
    model_digest: str | None  # of a custom model's code; None for a built-in model
    uses_friends: bool
    training: dict[str, Any] | None  # for a refresh: all settings but names, paths and gpu_id


class FrozenModel(GraphModel):
    """A GraphModel that only wraps a scorer."""

    uses_sequences = True  # The scorer may be that of a SequentialRecommender.

    def __init__(self, scorer: Scorer, graphs: Graphs, uses_friends: bool) -> None:
        super().__init__(None, graphs)
        self._scorer, self.uses_friends = scorer, uses_friends

    def encode(self) -> Scorer:
        return self._scorer


class StoredLists(NamedTuple):
    """The top items of each user index, as `ListCache` computes them."""

    items: np.ndarray  # (users, length); 0 after the last candidate
    scores: np.ndarray  # (users, length)

    def to_weights(self) -> Weights:
        return dict(zip(STORED_LIST_KEYS, self, strict=True))


def pop_stored_lists(weights: Weights) -> StoredLists | None:
    return StoredLists(*map(weights.pop, STORED_LIST_KEYS)) if STORED_LIST_KEYS[0] in weights else None


@dataclass(frozen=True)
class Snapshot:
    description: ModelDescription
    data: PreparedData
    model: GraphModel
    stored_lists: StoredLists | None = None

    @cached_property
    def scorer(self) -> Scorer:
        with torch.no_grad():
            return self.model.encode()

    def collect_weights(self) -> tuple[Weights, bool]:
        """Return the arrays to store, and whether loading them needs the model's class."""
        model = self.model
        needs_class = (
            any(map(model.overrides_method, ("newcomer_scores", "explain", "incoming_neighbours")))
            or POPULARITY_KEY in model.fitted
        )
        if not needs_class and (arrays := _serialize_scorer(self.scorer)):
            return arrays, False
        if isinstance(model, FrozenModel):
            raise UserError(
                f"{self.description.model} needs RecBole to score, so it cannot be exported. Recommend from "
                "its run directory, or write it to the smaller contract (see docs/own-model.md)."
            )
        state = {
            _NETWORK_PREFIX + name: tensor
            for name, tensor in model.state_dict().items()
            if name.partition(".")[0] not in model.training_only
        }
        return {name: tensor.cpu().numpy() for name, tensor in (state | model.fitted).items()}, True


def _serialize_scorer(scorer: Scorer) -> Weights | None:
    """Return the arrays of a built-in type of scorer, or None for any other."""
    if type(scorer) is Encoded or type(scorer) is GatedInterests:
        tensors = {"users": scorer.queries.squeeze(1), "items": scorer.items, "is_unseen": scorer.is_unseen}
        return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    if type(scorer) is not ItemToItem:
        return None
    if torch.is_tensor(scorer.matrix):
        return {"item_to_item": scorer.matrix.cpu().numpy()}
    return {f"item_to_item.{name}": getattr(sp.csr_array(scorer.matrix), name) for name in _CSR_ARRAYS}


def build_frozen_model(weights: Weights, description: ModelDescription, data: PreparedData) -> FrozenModel:
    """Return the model for `weights` that `_serialize_scorer` produced."""
    scorer: Scorer
    if "users" in weights:
        tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
        scorer_class = GatedInterests if tensors["users"].dim() == 3 else Encoded
        scorer = scorer_class(tensors["users"], tensors["items"], is_unseen=tensors.get("is_unseen"))
    elif "item_to_item" in weights:
        scorer = ItemToItem(data.graphs, torch.from_numpy(weights["item_to_item"]))
    else:
        arrays = tuple(weights[f"item_to_item.{name}"] for name in _CSR_ARRAYS)
        scorer = ItemToItem(data.graphs, sp.csr_array(arrays, shape=(len(data.items),) * 2))
    return FrozenModel(scorer, data.graphs, description.uses_friends)


def rebuild_model(
    model_class: type[GraphModel], weights: Weights, description: ModelDescription, data: PreparedData
) -> GraphModel:
    """Construct `model_class` and load `weights` into it."""
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    with torch.random.fork_rng(devices=[]):  # Initialisation must not advance the caller's random state.
        model = model_class(validate_schema(model_class.Settings, description.settings), data.graphs)
        model.set_fitted(
            {name: tensor for name, tensor in tensors.items() if not name.startswith(_NETWORK_PREFIX)}
        )
    if model.uses_friends is None:  # Until release 0.4, the setting use_links declared it.
        model.uses_friends = description.uses_friends
    training_only_state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name.partition(".")[0] in model.training_only
    }
    stored_state = {
        name.removeprefix(_NETWORK_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(_NETWORK_PREFIX)
    }
    try:
        model.load_state_dict(training_only_state | stored_state)
    except RuntimeError:
        release = description.versions["recbole-h2o"]
        advice = (
            "Give the class that trained them" if description.model_digest else f"Use recbole-h2o {release}"
        )
        raise UserError(f"These weights do not fit this {description.model}. {advice}.") from None
    return model.eval().requires_grad_(False)

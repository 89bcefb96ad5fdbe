"""H2OPlus's embeddings as a ranker's input: trained for a fixed number of steps, without the regression."""

import math

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees, spawn_rng
from recbole_h2o.models.base import Batch, Part
from recbole_h2o.models.h2oplus.embeddings import Embeddings, Gates, Propagated
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.ops.optimizers import Adam
from recbole_h2o.ops.regression import EncodedWithRegression, ItemRegression
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.ops.sparse import to_index_tensor

_KEY_PREFIX = "embeddings."
_LEARNING_RATE = 0.025
_MIN_BATCH_SIZE, _MAX_BATCHES = 64, 8  # in users, and per pass
_BASE_WEIGHT = 0.1  # small, so that the ranker decides the order of the candidates


def train_embeddings(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
    """Train `Embeddings`, and return its parameters for `FittedEmbeddings.set_fitted`."""
    model = Embeddings(settings.model_copy(update={"embedding_loss_weight": 0.0}), graphs).to(device)
    model.set_fitted(_build_empty_regression(device))
    users, rng = np.flatnonzero(get_row_degrees(graphs.interactions)), spawn_rng()
    batch_count = min(math.ceil(len(users) / _MIN_BATCH_SIZE), _MAX_BATCHES)
    step_count = settings.embedding_passes * batch_count
    optimizer = Adam(model.parameters(), fused=True)
    with torch.enable_grad():
        for step in range(step_count):
            if not step % batch_count:
                batches = np.array_split(rng.permutation(users), batch_count)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * step / step_count)
            batch_users = to_index_tensor(batches[step % batch_count], device)
            optimizer.zero_grad()
            model.loss(Batch(batch_users, batch_users[:0], batch_users[:0])).backward()
            optimizer.step()
    return {_KEY_PREFIX + name: parameter.detach() for name, parameter in model.named_parameters()}


def _build_empty_regression(device: torch.device) -> dict[str, Tensor]:
    return ItemRegression(np.zeros(0, dtype=int), torch.zeros(0, 0, device=device), 0).to_tensors()


class FittedEmbeddings(Embeddings):
    """`Embeddings` with the result of `train_embeddings` as buffers, so that a run has no epochs."""

    def __init__(self, settings: H2OPlusSettings, graphs: Graphs, score_weight: float = _BASE_WEIGHT) -> None:
        with torch.random.fork_rng(devices=[]):  # The initial weights are discarded.
            super().__init__(settings, graphs)
        self._score_weight = score_weight
        self._weight_names = [name for name, _ in self.named_parameters()]
        for name in self._weight_names:
            delattr(self, name)
            self.register_buffer(name, None, persistent=False)

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        for name in self._weight_names:
            setattr(self, name, fitted[_KEY_PREFIX + name])
        super().set_fitted(_build_empty_regression(self.gate.device))

    def build_queries(self, users: Tensor, gates: Gates) -> Tensor:
        return self._score_weight * super().build_queries(users, gates)

    def explain(self, encoded: EncodedWithRegression, profile: Profile, items: Tensor) -> list[Part]:
        return [
            part for part in super().explain(encoded, profile, items) if part.source != "history regression"
        ]

    def _explain_embeddings(self, propagated: Propagated, profile: Profile, keys: Tensor) -> list[Part]:
        return super()._explain_embeddings(propagated, profile, self._score_weight * keys)

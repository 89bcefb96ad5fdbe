"""The scores of a LightGCN that is trained with a cosine softmax loss. It proposes no candidates."""

import math

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees, get_row_degrees, spawn_rng
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.embedding_base import EmbeddingSource
from recbole_h2o.ops.dense import l2_normalize
from recbole_h2o.ops.losses import compute_weighted_logsumexp
from recbole_h2o.ops.optimizers import Adam
from recbole_h2o.ops.sparse import Edges, to_tensor_like
from recbole_h2o.ops.spectrum import NormalizedGraph
from recbole_h2o.ops.transfer import move_to_device

_TEMPERATURE = 0.125
_LEARNING_RATE, _INITIAL_STD = 0.03, 0.1
_MIN_BATCH_SIZE, _MAX_BATCHES = 256, 6  # in users, and per pass
_TARGET_WEIGHT_POWER = 0.5
_INPUTS_KEY, _KEYS_KEY = "lightgcn.inputs", "lightgcn.keys"


def propagate_embeddings(graph: NormalizedGraph, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of the items' layers 0 to 2, and of their layers 1 to 3.

    The sum of a user's layers 1 to 3 is `graph` times the first result, so any history can be encoded.
    """
    first_layer = graph.sum_by_column(users)
    lower_layers = first_layer + graph.sum_by_column(graph @ items)
    return items + lower_layers, lower_layers + graph.sum_by_column(graph @ first_layer)


class SoftmaxLightGCN(EmbeddingSource):
    name = "graph embeddings"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return settings.lightgcn_steps > 0

    @staticmethod
    @torch.enable_grad()
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        interactions = graphs.interactions
        graph, item_degrees = NormalizedGraph(interactions).to(device), get_column_degrees(interactions)
        tables = [
            (_INITIAL_STD * torch.randn(count, settings.embedding_size, device=device)).requires_grad_()
            for count in graph.shape
        ]
        item_scales = to_tensor_like(item_degrees.clip(min=1)[:, None] ** -0.5, tables[0])
        users = spawn_rng().permutation(graph.shape[0])
        batches = []
        for batch_users in np.array_split(users, min(math.ceil(len(users) / _MIN_BATCH_SIZE), _MAX_BATCHES)):
            histories = interactions[batch_users]
            degrees = get_row_degrees(histories).astype(np.float32)
            weights = degrees.clip(min=1) ** -_TARGET_WEIGHT_POWER / len(degrees)
            batches.append(
                move_to_device(
                    (Edges(histories), torch.from_numpy(weights), torch.from_numpy(degrees)), device
                )
            )

        optimizer = Adam(tables, fused=True)
        for step in range(settings.lightgcn_steps):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * step / settings.lightgcn_steps)
            edges, target_weights, target_counts = batches[step % len(batches)]
            inputs, outputs = propagate_embeddings(graph, *tables)
            queries = l2_normalize(edges.sum_by_row(inputs, item_scales[edges.columns, 0])) / _TEMPERATURE
            keys = l2_normalize(outputs)
            log_partitions = compute_weighted_logsumexp(target_weights * target_counts, queries, keys)
            optimizer.zero_grad()
            (log_partitions - target_weights @ (queries * (edges @ keys)).sum(dim=1)).backward()
            optimizer.step()
        inputs, outputs = propagate_embeddings(graph, *(table.detach() for table in tables))
        return {_INPUTS_KEY: inputs * item_scales, _KEYS_KEY: l2_normalize(outputs)}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._inputs, self.keys = fitted[_INPUTS_KEY], fitted[_KEYS_KEY]
        self.embedding_dim = settings.embedding_size

    def build_queries(self, users: UserBatch) -> Tensor:
        histories = move_to_device(Edges(users.histories), self.keys.device)
        return l2_normalize(histories @ self._inputs) / _TEMPERATURE

"""LightGCN, NGCF and SGL on CSR operators, with one propagation per evaluation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
import torch
from recbole.data.interaction import Interaction
from recbole.model import general_recommender as upstream
from torch import Tensor
from torch.nn.functional import leaky_relu

from recbole_h2o.errors import UserError
from recbole_h2o.integration.baselines.base import FastMixin, RepairedMixin
from recbole_h2o.models.base import DATA_SIZE_LABEL, MemoryEstimate, Sizes
from recbole_h2o.ops.cosine_softmax import CosineSoftmax, CosineSoftmaxSettings, freeze_temperature
from recbole_h2o.ops.dense import compute_inner_products, l2_normalize
from recbole_h2o.ops.layers import NEGATIVE_SLOPE, dropout
from recbole_h2o.ops.losses import bpr, compute_weighted_logsumexp
from recbole_h2o.ops.propagation import normalised_adjacency, propagate_and_sum
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.ops.sparse import Edges
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.runtime.overrides import override_attribute
from recbole_h2o.settings.schema import Count, Positive, Schema, Share, Weight, Whole, validate_schema


def _propagate_and_average(graphs: Sequence[Edges], nodes: Tensor, indices: Tensor | None = None) -> Tensor:
    """Return LightGCN's mean of layers 0 to L, for `indices` (default: all nodes)."""
    return _select_rows(propagate_and_sum(graphs, nodes), indices) / (len(graphs) + 1)


def _select_rows(vectors: Tensor, indices: Tensor | None) -> Tensor:
    return vectors if indices is None else vectors.index_select(0, indices)


def _get_batch_nodes(model: Any, interaction: Interaction) -> Tensor:
    """Concatenate the users', positives' and negatives' node indices, so one dense gradient serves all."""
    items = [model.n_users + interaction[field] for field in (model.ITEM_ID, model.NEG_ITEM_ID)]
    return torch.cat([interaction[model.USER_ID], *items])


def _score_pairs(batch_vectors: Tensor) -> tuple[Tensor, Tensor]:
    users, positives, negatives = batch_vectors.chunk(3)
    return (users * positives).sum(dim=1), (users * negatives).sum(dim=1)


def _embedding_loss(batch_vectors: Tensor, squared: bool = False) -> Tensor:
    """Compute RecBole's EmbLoss without its host-to-device copy, which synchronises."""
    norms = torch.linalg.vector_norm(batch_vectors.reshape(3, -1), dim=1)
    return (norms.square() / 2 if squared else norms).sum(dim=0, keepdim=True) / (len(batch_vectors) // 3)


def _count_nodes(nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct `nodes` and their counts. A GPU keeps duplicates, since `unique` synchronises."""
    return nodes.unique(return_counts=True) if nodes.is_cpu else (nodes, torch.ones_like(nodes))


class FastGraphMixin(FastMixin):
    """Declares the types of attributes that RecBole's untyped classes define."""

    n_layers: int
    reg_weight: float
    norm_adj_matrix: Edges
    get_ego_embeddings: Callable[[], Tensor]
    mf_loss: Callable[..., Tensor]


class _PropagationSettings(Schema):
    embedding_size: Count
    """The dimension of the embeddings."""
    n_layers: Whole
    """The number of propagation layers."""
    reg_weight: Weight
    """The weight of the L2 penalty."""


class LightGCN(RepairedMixin, upstream.LightGCN):
    settled = staticmethod(freeze_temperature)

    class Settings(CosineSoftmaxSettings, _PropagationSettings):
        pass

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls, config, *args, **kwargs)
        if config is not None and config["cosine_softmax"] and not isinstance(model, FastLightGCN):
            raise UserError("cosine_softmax must be false for a stock run or a subclass of LightGCN.")
        return model

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim = settings["embedding_size"]
        return sizes.estimate_batch_memory(dim) | {
            "embedding_size": 8 * sizes.nodes * dim,
            DATA_SIZE_LABEL: 24 * sizes.rows,
        }


class FastLightGCN(FastGraphMixin, LightGCN):
    require_pow: bool

    def __init__(self, config: Any, dataset: Any) -> None:
        super().__init__(config, dataset)
        settings = validate_schema(CosineSoftmaxSettings, config.final_config_dict)
        self.softmax = None
        if settings.cosine_softmax:
            self.softmax = CosineSoftmax(settings, sp.csr_array(self.interaction_matrix))

    def get_norm_adj_mat(self) -> Edges:
        return normalised_adjacency(self.interaction_matrix)

    def forward(self) -> tuple[Tensor, ...]:
        nodes = _propagate_and_average([self.norm_adj_matrix] * self.n_layers, self.get_ego_embeddings())
        return nodes.split([self.n_users, self.n_items])

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        self._cached_scorer = None
        nodes, batch = self.get_ego_embeddings(), _get_batch_nodes(self, interaction)
        embed_nodes = partial(_propagate_and_average, [self.norm_adj_matrix] * self.n_layers, nodes)
        if self.softmax:
            ranking_loss = self.softmax(embed_nodes, interaction[self.USER_ID], interaction[self.ITEM_ID])
        else:
            ranking_loss = self.mf_loss(*_score_pairs(embed_nodes(batch)))
        return ranking_loss + self.reg_weight * _embedding_loss(_select_rows(nodes, batch), self.require_pow)

    def encode(self) -> Encoded:
        users, items = self.forward()
        return self.softmax.encode(users, items) if self.softmax else Encoded(users, items)


class NGCF(RepairedMixin, upstream.NGCF):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        hidden_size_list: list[Count]
        """The output dimension of each layer."""
        node_dropout: Share
        """The dropout rate of the adjacency matrix's entries."""
        message_dropout: Share
        """The dropout rate of each layer's output."""
        reg_weight: Weight
        """The weight of the L2 penalty."""

    def forward(self) -> tuple[Tensor, ...]:
        """Disable message dropout in eval mode, which RecBole 1.2.0 does not."""
        with override_attribute(self, "message_dropout", self.message_dropout * self.training):
            return super().forward()

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        hidden_sizes = settings["hidden_size_list"]
        layers = sum(7 * sizes.nodes * dim + 8 * dim**2 for dim in hidden_sizes)
        pairs = sizes.estimate_batch_memory(settings["embedding_size"] + sum(hidden_sizes))
        return LightGCN.memory(settings, sizes) | pairs | {"hidden_size_list": layers}


class FastNGCF(FastGraphMixin, NGCF):
    node_dropout: float
    message_dropout: float
    GNNlayers: Any

    def get_norm_adj_mat(self) -> Edges:
        return normalised_adjacency(self.interaction_matrix)

    def get_eye_mat(self) -> Tensor:
        return torch.empty(0)  # RecBole passes it to a layer that never reads it.

    def forward(self) -> tuple[Tensor, ...]:
        return self._propagate().split([self.n_users, self.n_items])

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        self._cached_scorer = None
        batch = _get_batch_nodes(self, interaction)
        # A repeated node needs one dropout mask. A GPU computes all nodes, since `unique` synchronises.
        indices, inverse = batch.unique(return_inverse=True) if batch.is_cpu else (None, batch)
        outputs = _select_rows(self._propagate(indices), inverse)
        return self.mf_loss(*_score_pairs(outputs)) + self.reg_weight * _embedding_loss(outputs)

    def _propagate(self, indices: Tensor | None = None) -> Tensor:
        """Concatenate the layers' outputs for `indices` (default: all nodes)."""
        graph = self.norm_adj_matrix
        weights = dropout(graph.weights, self.node_dropout, self.training) if self.node_dropout else None
        nodes = self.get_ego_embeddings()
        outputs = [_select_rows(nodes, indices)]
        for layer in self.GNNlayers[:-1]:
            nodes = self._apply_layer(layer, nodes, graph.sum_by_row(nodes, weights))
            outputs.append(_select_rows(nodes, indices))
        for layer in self.GNNlayers[-1:]:
            outputs.append(
                self._apply_layer(layer, outputs[-1], _select_rows(graph.sum_by_row(nodes, weights), indices))
            )
        return torch.cat(outputs, dim=1)

    def _apply_layer(self, layer: Any, nodes: Tensor, neighbours: Tensor) -> Tensor:
        sum_linear, product_linear = layer.linear, layer.interActTransform
        mixed = compute_inner_products(nodes + neighbours, sum_linear.weight)
        mixed += compute_inner_products(nodes * neighbours, product_linear.weight)
        activated = leaky_relu(
            mixed.add_(sum_linear.bias + product_linear.bias), NEGATIVE_SLOPE, inplace=True
        )
        return l2_normalize(dropout(activated, self.message_dropout, self.training))

    def encode(self) -> Encoded:
        users, items = self.forward()
        return Encoded(users, items)


class SGL(RepairedMixin, upstream.SGL):
    class Settings(_PropagationSettings):
        type: Literal["ND", "ED", "RW"]
        """The augmentation: node dropout (ND), edge dropout (ED), or edge dropout for each layer (RW)."""
        ssl_tau: Positive
        """The temperature of the contrastive loss."""
        ssl_weight: Weight
        """The weight of the contrastive loss."""
        drop_ratio: Share
        """The fraction of the nodes or edges that an augmented graph lacks."""

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        graph_count = 1 + 2 * (settings["n_layers"] if settings["type"] == "RW" else 1)
        dim = settings["embedding_size"]
        views = {"embedding_size": 10 * sizes.nodes * dim, DATA_SIZE_LABEL: 16 * graph_count * sizes.rows}
        return LightGCN.memory(settings, sizes) | views


class FastSGL(FastGraphMixin, SGL):
    device: torch.device
    user_embedding: torch.nn.Embedding
    item_embedding: torch.nn.Embedding
    ssl_tau: float
    ssl_weight: float
    train_graph: Edges
    sub_graph1: Edges | list[Edges]
    sub_graph2: Edges | list[Edges]

    def csr2tensor(self, matrix: sp.spmatrix) -> Edges:
        return move_to_device(Edges(sp.csr_array(matrix, dtype=np.float32)), self.device)

    def __setattr__(self, name: str, value: Any) -> None:
        # RecBole resets each view to a list before it assigns a graph, which torch forbids for a module.
        if name.startswith("sub_graph"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, graph: Edges | list[Edges]) -> tuple[Tensor, ...]:
        return _propagate_and_average(self._get_layer_graphs(graph), self._concat_embeddings()).split(
            [self.n_users, self.n_items]
        )

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        self._cached_scorer = None
        nodes, batch = self._concat_embeddings(), _get_batch_nodes(self, interaction)
        outputs = _propagate_and_average(self._get_layer_graphs(self.train_graph), nodes, batch)
        ranking_loss = len(interaction) * bpr(*_score_pairs(outputs))
        penalty = _embedding_loss(_select_rows(nodes, batch))
        return (
            ranking_loss + self.reg_weight * penalty + self.ssl_weight * self._contrastive_loss(nodes, batch)
        )

    def _concat_embeddings(self) -> Tensor:
        return torch.cat([self.user_embedding.weight, self.item_embedding.weight])

    def _get_layer_graphs(self, graph: Edges | list[Edges]) -> list[Edges]:
        return graph if isinstance(graph, list) else [graph] * self.n_layers

    def _contrastive_loss(self, nodes: Tensor, batch: Tensor) -> Tensor:
        """Return InfoNCE of the batch's users against all users, plus that of its items against all items."""
        users, positives, _ = batch.chunk(3)
        sides = [_count_nodes(side) for side in (users, positives)]
        anchors, counts = (torch.cat(tensors) for tensors in zip(*sides, strict=True))
        # Cosines ignore scale, so the sum of the layers serves for their mean.
        queries = (
            l2_normalize(
                _select_rows(propagate_and_sum(self._get_layer_graphs(self.sub_graph1), nodes), anchors)
            )
            / self.ssl_tau
        )
        keys = l2_normalize(propagate_and_sum(self._get_layer_graphs(self.sub_graph2), nodes))
        loss = -(counts * (queries * _select_rows(keys, anchors)).sum(dim=1)).sum()
        sizes = [len(distinct) for distinct, _ in sides]
        for side in zip(
            counts.split(sizes), queries.split(sizes), keys.split([self.n_users, self.n_items]), strict=True
        ):
            loss = loss + compute_weighted_logsumexp(*side)
        return loss

    def encode(self) -> Encoded:
        users, items = self.forward(self.train_graph)
        return Encoded(users, items)

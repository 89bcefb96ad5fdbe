"""SHT: Xia, Huang and Zhang, "Self-Supervised Hypergraph Transformer for Recommender Systems" (KDD 2022).

Local embeddings come from a graph convolution. A transformer passes them through learned hyperedges, and
also labels each edge's solidity (its reliability), which the local embeddings learn to predict.

In each layer and head, hyperedges aggregate the nodes by linear attention, pass twice through sigma(HZ + Z),
and return to the nodes in the same way. Scores are inner products of the summed layers, and both losses are
hinge losses. Differences from the TensorFlow release in github.com/akaxlh/SHT:
- The attention averages over nodes. The authors' sum trained much worse here.
- Each side has its own key and value maps, and there are three graph layers where the authors have two.
- Embeddings learn ten times as fast as the other weights, which have their own, stronger L2 penalty. On
  lastfm-adagcl, the transformer then adds little to the graph layers.

The authors' later PyTorch release has neither the transformer nor the solidity labels. It is not known which
release gave the published figures.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, relu

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.propagation import normalised_adjacency, propagate_and_sum
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.settings.schema import Count, Schema, Weight, Whole

_NEGATIVE_SLOPE = 0.5
# Embeddings are stored divided by this factor, which multiplies their effective learning rate. At a
# global learning rate that high, the transformer would diverge.
EMBEDDING_SCALE = 10


def _sample_xavier(row_count: int, column_count: int) -> Tensor:
    return nn.init.xavier_uniform_(torch.empty(row_count, column_count))


class HypergraphTransformer(nn.Module):
    """The learned hyperedges of the users or of the items, and the meta network conditioned on them."""

    same_head: Tensor

    def __init__(self, dim: int, hyperedge_count: int, head_count: int, layer_count: int) -> None:
        super().__init__()
        self.layer_count = layer_count
        self.hyperedges = nn.Parameter(_sample_xavier(hyperedge_count, dim))
        self.key, self.value = nn.Parameter(_sample_xavier(dim, dim)), nn.Parameter(_sample_xavier(dim, dim))
        self.mixings = nn.Parameter(
            torch.stack([_sample_xavier(hyperedge_count, hyperedge_count) for _ in range(2)])
        )
        self.meta_weight, self.meta_bias = nn.Linear(dim, dim * dim), nn.Linear(dim, dim)
        head = torch.arange(dim) * head_count // dim
        self.register_buffer("same_head", head[:, None] == head, persistent=False)

    def forward(self, nodes: Tensor) -> Tensor:
        """Return the (d, d) matrix M for which `nodes @ M` is the sum of the layers' outputs.

        The attention has no softmax, so each layer is `nodes` times a small matrix, and the sum over nodes
        needs only their Gram matrix.
        """
        keyed_gram = self.key.T @ compute_inner_products(nodes.T, nodes.T) / (len(nodes) - 1)
        total = layer = torch.eye(nodes.shape[1], dtype=nodes.dtype, device=nodes.device)
        for _ in range(self.layer_count):
            messages = self.hyperedges @ (self.same_head * (keyed_gram @ layer @ self.value))
            for mixing in self.mixings:
                messages = leaky_relu(mixing @ messages + messages, _NEGATIVE_SLOPE)
            layer = self.key @ (self.same_head * (self.hyperedges.T @ messages @ self.value))
            total = total + layer
        return total

    def adapt_keys(self, nodes: Tensor) -> Tensor:
        """Return the keys of `nodes` after the meta network, whose weights come from the mean hyperedge."""
        summary = self.hyperedges.mean(dim=0)
        weight = self.key @ self.meta_weight(summary).view_as(self.key)
        return leaky_relu(compute_inner_products(nodes, weight.T) + self.meta_bias(summary), _NEGATIVE_SLOPE)


class SHT(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        n_layers: Whole
        """The number of graph convolution layers."""
        transformer_layers: Count
        """The number of hypergraph transformer layers."""
        n_hyperedges: Count
        """The number of learned hyperedges on each side."""
        n_heads: Count
        """The number of attention heads, which must divide embedding_size."""
        ssl_weight: Weight
        """The weight of the solidity loss."""
        ssl_pairs: Count
        """The number of edge pairs that the solidity loss compares in a step."""
        reg_weight: Weight
        """The weight of the L2 penalty on the embeddings."""
        transformer_reg_weight: Weight
        """The weight of the L2 penalty on the other weights."""

        @model_validator(mode="after")
        def _validate_head_count(self) -> Self:
            if self.embedding_size % self.n_heads:
                raise ValueError(f"The setting n_heads must divide embedding_size ({self.embedding_size}).")
            return self

    settings: Settings

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        dim = settings.embedding_size
        self.graph = normalised_adjacency(graphs.interactions)
        sides = [_sample_xavier(count, dim) for count in (self.user_count, self.item_count)]
        for side in sides:
            side[0] = 0  # The padding must send no message to the hyperedges.
        self.nodes = nn.Parameter(torch.cat(sides) / EMBEDDING_SCALE)
        shape = (dim, settings.n_hyperedges, settings.n_heads, settings.transformer_layers)
        self.user_side, self.item_side = HypergraphTransformer(*shape), HypergraphTransformer(*shape)
        self.pair, self.solidity = nn.Linear(2 * dim, dim), nn.Linear(dim, 1, bias=False)

    def encode(self) -> Encoded:
        users, items = self._propagate().split([self.user_count, self.item_count])
        users = compute_inner_products(users, self.user_side(users).T)
        return Encoded(users, compute_inner_products(items, self.item_side(items).T))

    def loss(self, batch: Batch) -> Tensor:
        local = self._propagate()
        all_users, all_items = local.split([self.user_count, self.item_count])
        bilinear_form = self.item_side(all_items) @ self.user_side(all_users).T
        node_indices = torch.cat(
            [batch.users, self.user_count + batch.positives, self.user_count + batch.negatives]
        )
        users, positives, negatives = local.index_select(0, node_indices).chunk(3)
        ranking_loss = relu(
            1 - (compute_inner_products(users, bilinear_form) * (positives - negatives)).sum(dim=1)
        ).mean()
        return (
            ranking_loss
            + self.settings.ssl_weight * self._solidity_loss(users, positives)
            + self._regularization_loss()
        )

    def _propagate(self) -> Tensor:
        """Return the local embeddings of all nodes, from the graph convolution."""
        return propagate_and_sum([self.graph] * self.settings.n_layers, EMBEDDING_SCALE * self.nodes)

    def _solidity_loss(self, users: Tensor, items: Tensor) -> Tensor:
        """Return a pairwise hinge loss: local scores must order edges as the solidity labels do."""
        pair_count = min(self.settings.ssl_pairs, len(users) // 2)
        users, items = users[: 2 * pair_count], items[: 2 * pair_count]
        endpoints = [self.user_side.adapt_keys(users), self.item_side.adapt_keys(items)]
        hidden = leaky_relu(
            self.pair(torch.cat(endpoints, dim=1)) + endpoints[0] + endpoints[1], _NEGATIVE_SLOPE
        )
        labels, predictions = self.solidity(hidden)[:, 0].sigmoid(), (users * items).sum(dim=1)
        agreement = (predictions[:pair_count] - predictions[pair_count:]) * (
            labels[:pair_count] - labels[pair_count:]
        )
        return relu(1 - agreement).sum() / max(pair_count, 1)

    def _regularization_loss(self) -> Tensor:
        """Return the L2 penalty per interaction, because the paper sums the loss and this is a mean."""
        settings = self.settings
        embedding_penalty = settings.reg_weight * EMBEDDING_SCALE**2 * self.nodes.square().sum()
        squared_norms = sum(
            parameter.square().sum() for parameter in self.parameters() if parameter is not self.nodes
        )
        return (
            embedding_penalty + settings.transformer_reg_weight * squared_norms
        ) / self.graphs.interactions.nnz

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, hyperedge_count = settings["embedding_size"], settings["n_hyperedges"]
        return sizes.estimate_batch_memory(dim) | {
            "embedding_size": 13 * sizes.nodes * dim + 12 * dim**3,
            "n_hyperedges": 24 * hyperedge_count**2
            + 20 * settings["transformer_layers"] * hyperedge_count * dim,
            "ssl_pairs": 24 * min(settings["ssl_pairs"], sizes.batch_rows) * dim,
            DATA_SIZE_LABEL: 24 * sizes.rows,
        }

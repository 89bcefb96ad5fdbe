"""XSimGCL: Yu et al., "Towards Extremely Simple Graph Contrastive Learning for Recommendation" (2023).

LightGCN with noise added to each layer, and a contrast between its output and one of those layers.

In training, a layer is e' = Ae + epsilon sign(Ae) u / |u|, with A the symmetrically normalised graph and u
uniform noise. The loss is BPR, plus InfoNCE over the batch's distinct users and its distinct positive items,
plus L2 on the batch's input embeddings. Differences from github.com/Coder-Yu/SELFRec and RecBole-GNN:
- Only the first `contrast_nodes` distinct nodes of each side are contrasted, because the cost is quadratic.
- The default noise, temperature and loss weights differ from the published ones, which suit ten times as many
  steps in an epoch.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.dense import l2_normalize
from recbole_h2o.ops.losses import bpr, compute_weighted_logsumexp
from recbole_h2o.ops.propagation import normalised_adjacency
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.settings.schema import Count, Positive, Schema, Weight


class XSimGCL(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        n_layers: Count
        """The number of propagation layers."""
        noise: Weight
        """The length of the noise that training adds to each layer, the paper's epsilon."""
        contrast_layer: Count
        """The layer that is contrasted with the output."""
        contrast_weight: Weight
        """The weight of the contrastive loss."""
        contrast_nodes: Count
        """The maximum number of distinct users, and of items, that a step contrasts."""
        temperature: Positive
        """The temperature of the contrastive loss."""
        reg_weight: Weight
        """The weight of the L2 penalty."""

        @model_validator(mode="after")
        def _validate_contrast_layer(self) -> Self:
            if self.contrast_layer > self.n_layers:
                raise ValueError(f"The setting contrast_layer cannot be above n_layers ({self.n_layers}).")
            return self

    settings: Settings

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self.graph = normalised_adjacency(graphs.interactions)
        self.nodes = nn.Parameter(torch.empty(self.user_count + self.item_count, settings.embedding_size))
        for side in self.nodes.detach().split([self.user_count, self.item_count]):
            nn.init.xavier_uniform_(side)

    def encode(self) -> Encoded:
        users, items = self._propagate(noise=0)[0].split([self.user_count, self.item_count])
        return Encoded(users, items)

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        outputs, contrasted = self._propagate(settings.noise)
        sides = [batch.users, self.user_count + batch.positives, self.user_count + batch.negatives]
        node_indices = torch.cat(sides)
        users, positives, negatives = outputs.index_select(0, node_indices).chunk(3)
        ranking_loss = bpr((users * positives).sum(dim=1), (users * negatives).sum(dim=1))
        occurrences = outputs.new_zeros(len(outputs)).index_add_(
            0, node_indices, outputs.new_ones(len(node_indices))
        )
        penalty = occurrences @ self.nodes.square().sum(dim=1) / (2 * len(users))
        contrastive_loss = sum(self._contrastive_loss(outputs, contrasted, side) for side in sides[:2])
        return ranking_loss + settings.contrast_weight * contrastive_loss + settings.reg_weight * penalty

    def _propagate(self, noise: float) -> tuple[Tensor, Tensor]:
        """Return the mean of layers 1 to L, and layer `contrast_layer`. `noise` is the paper's epsilon."""
        layers: list[Tensor] = [self.nodes]
        for _ in range(self.settings.n_layers):
            layer = self.graph @ layers[-1]
            if noise:
                layer.addcmul_(layer.detach().sign(), l2_normalize(torch.rand_like(layer)), value=noise)
            layers.append(layer)
        return sum(layers[2:], layers[1]) / self.settings.n_layers, layers[self.settings.contrast_layer]

    def _contrastive_loss(self, outputs: Tensor, contrasted: Tensor, side: Tensor) -> Tensor:
        """Return InfoNCE over the distinct nodes in `side`, the batch's users or its positive items."""
        temperature = self.settings.temperature
        nodes, is_valid = select_first_distinct(side, len(outputs), self.settings.contrast_nodes)
        queries = l2_normalize(outputs.index_select(0, nodes)) / temperature
        keys = l2_normalize(contrasted.index_select(0, nodes))
        weights = (is_valid / is_valid.sum()).to(keys.dtype)
        # An extra feature gives the padding entries a negligible term in every denominator.
        padding_bias = keys.new_zeros(len(keys), 1).masked_fill_(~is_valid[:, None], -2 / temperature - 40)
        augmented = (
            torch.cat([queries, torch.ones_like(padding_bias)], dim=1),
            torch.cat([keys, padding_bias], dim=1),
        )
        return compute_weighted_logsumexp(weights, *augmented) - weights @ (queries * keys).sum(dim=1)

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, contrast_nodes = settings["embedding_size"], min(settings["contrast_nodes"], sizes.batch_rows)
        return sizes.estimate_batch_memory(dim) | {
            "embedding_size or n_layers": (9 + settings["n_layers"]) * sizes.nodes * dim,
            "contrast_nodes": contrast_nodes * (10 * dim + min(contrast_nodes, 1024)),
            DATA_SIZE_LABEL: 24 * sizes.rows,
        }


def select_first_distinct(nodes: Tensor, node_count: int, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the first `max_count` distinct values of `nodes`, padded, and a mask that is false for padding.

    Values are below `node_count`. The output size is fixed, so a GPU need not synchronise as for `unique`.
    """
    positions = torch.arange(len(nodes), device=nodes.device)
    first_positions = nodes.new_full((node_count,), len(nodes)).scatter_reduce_(0, nodes, positions, "amin")
    first_positions, distinct = first_positions.topk(min(max_count, len(nodes), node_count), largest=False)
    return distinct, first_positions < len(nodes)

"""DGNN (Xia et al., ICDE 2023): users, items and categories, with a memory encoder for each relation.

A layer normalises the mean of a node's messages over five relations, and adds a message from the node itself.
All layers are concatenated and normalised, and a user then adds the mean over themself and their friends.
Differences from github.com/HKUDS/DGNN:
- Embeddings start at a scale of 0.01, not 1.
- The L2 weight is multiplied by nodes / interactions, because a fixed weight stalls training on denser data.
- A user receives messages from the users that they link to. The authors' code sends them the other way, which
  is the same on Ciao, whose links are all mutual.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from recbole_h2o.data.graphs import Graphs, get_row_degrees, row_means
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.chunks import MAX_UNCHUNKED_ELEMENTS, apply_row_wise
from recbole_h2o.ops.layers import NEGATIVE_SLOPE, RelationAttention
from recbole_h2o.ops.losses import bpr
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.ops.sparse import Edges
from recbole_h2o.settings.schema import Count, Schema, Weight, Whole

_SCORED_NODE_TYPES = ("user", "item")


def build_mean_operators(**relations: sp.csr_array) -> nn.ModuleDict:
    """Return one operator per source node type. Their products sum to the mean over all neighbours."""
    degrees = np.sum([get_row_degrees(matrix) for matrix in relations.values()], axis=0)
    inverse_degrees = sp.diags_array(1 / degrees.clip(min=1))
    return nn.ModuleDict(
        {
            source: Edges(sp.csr_array(inverse_degrees @ matrix))
            for source, matrix in relations.items()
            if matrix.nnz
        }
    )


class MemoryLayer(nn.Module):
    """A message is W(target) @ source, where W mixes the matrices of its relation's memory units."""

    def __init__(self, dim: int, unit_count: int, sources: Mapping[str, Iterable[str]]) -> None:
        super().__init__()
        self.elements_per_node = dim * unit_count
        relations = [f"{source}_to_{target}" for target in sources for source in sources[target]]
        self.encoders = nn.ModuleDict({name: RelationAttention(dim, unit_count) for name in relations})
        self.self_encoder = RelationAttention(dim, unit_count)
        self.norm = nn.LayerNorm(dim)

    def forward(self, target: str, nodes: Tensor, neighbours: Mapping[str, Tensor]) -> Tensor:
        """Update `nodes` of the type `target`, given each source type's term of their neighbour mean."""
        encoders = [self.encoders[f"{source}_to_{target}"] for source in neighbours]

        def update_nodes(nodes: Tensor, *partial_means: Tensor) -> Tensor:
            # W depends on the target alone, so it commutes with the mean and costs nothing per edge.
            messages = (
                encoder(nodes, source) for encoder, source in zip(encoders, partial_means, strict=True)
            )
            mean = sum(messages, torch.zeros_like(nodes))
            return leaky_relu(self.norm(mean) + self.self_encoder(nodes, nodes), NEGATIVE_SLOPE)

        tensors = (nodes, *neighbours.values())
        return apply_row_wise(
            update_nodes, *tensors, parameters=self.parameters(), elements_per_row=self.elements_per_node
        )


class DGNN(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        memory_units: Count
        """The number of matrices that each relation's encoder mixes."""
        n_layers: Whole
        """The number of propagation layers."""
        reg_weight: Weight
        """The weight of the L2 penalty, which is multiplied by nodes / interactions."""

    uses_friends = uses_categories = True

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        interactions, links, categories = graphs.interactions, graphs.links, graphs.categories
        node_counts = {"user": self.user_count, "item": self.item_count}
        self.neighbours = nn.ModuleDict()
        self.neighbours["user"] = build_mean_operators(user=links, item=interactions)
        self.neighbours["item"] = build_mean_operators(user=sp.csr_array(interactions.T), category=categories)
        if categories.nnz and settings.n_layers:
            node_counts["category"] = categories.shape[1]
            self.neighbours["category"] = build_mean_operators(item=sp.csr_array(categories.T))
        self.self_and_friends = Edges(row_means(sp.csr_array(links + sp.eye_array(self.user_count))))

        dim = settings.embedding_size
        self.embeddings = nn.ParameterDict(
            {node_type: 0.01 * torch.randn(count, dim) for node_type, count in node_counts.items()}
        )
        self.layers = nn.ModuleList()
        for depth in range(1, settings.n_layers + 1):
            targets = _SCORED_NODE_TYPES if depth == settings.n_layers else node_counts
            sources: Any = {target: self.neighbours[target] for target in targets}
            self.layers.append(MemoryLayer(dim, settings.memory_units, sources))
        self.output_dim = dim * (settings.n_layers + 1)
        self.norm = nn.LayerNorm(self.output_dim)

    def forward(self, item_indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs of all users and of `item_indices` (default: all items)."""

        def select_nodes(node_type: str, vectors: Tensor) -> Tensor:
            return (
                vectors.index_select(0, item_indices)
                if node_type == "item" and item_indices is not None
                else vectors
            )

        nodes = dict(self.embeddings)
        states = {node_type: [select_nodes(node_type, nodes[node_type])] for node_type in _SCORED_NODE_TYPES}
        for layer in self.layers[:-1]:
            nodes = {
                node_type: layer(node_type, nodes[node_type], self._aggregate_neighbours(node_type, nodes))
                for node_type in nodes
            }
            for node_type in _SCORED_NODE_TYPES:
                states[node_type].append(select_nodes(node_type, nodes[node_type]))
        for layer in self.layers[-1:]:  # Only the selected nodes need the last layer.
            for node_type in _SCORED_NODE_TYPES:
                neighbours = {
                    source: select_nodes(node_type, term)
                    for source, term in self._aggregate_neighbours(node_type, nodes).items()
                }
                states[node_type].append(layer(node_type, states[node_type][-1], neighbours))
        users, items = (self.norm(torch.cat(states[node_type], dim=1)) for node_type in _SCORED_NODE_TYPES)
        return users + self.self_and_friends @ users, items

    def _aggregate_neighbours(self, target: str, nodes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        relations: Any = self.neighbours[target]
        return {source: edges @ nodes[source] for source, edges in relations.items()}

    def encode(self) -> Encoded:
        users, items = self()
        return Encoded(users / self.output_dim, items)

    def loss(self, batch: Batch) -> Tensor:
        item_indices = torch.cat([batch.positives, batch.negatives])
        if len(item_indices) < self.item_count:
            users, items = self(item_indices)
        else:
            users, items = self()
            items = items.index_select(0, item_indices)
        users = users.index_select(0, batch.users)
        scores = (users * items.unflatten(0, (2, -1))).sum(dim=2) / self.output_dim
        penalty = (users.square().sum() + items.square().sum()) / len(users)
        # A node is penalised once per interaction, so a fixed weight would over-regularise denser data.
        nodes_per_interaction = (self.user_count + self.item_count) / self.graphs.interactions.nnz
        return bpr(*scores) + self.settings.reg_weight * nodes_per_interaction * penalty

    @property
    def incoming_neighbours(self) -> sp.csr_array:
        return self.graphs.links

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, layer_count = settings["embedding_size"], settings["n_layers"]
        per_node = settings["memory_units"] * dim
        # In chunks, `apply_row_wise` saves no (nodes, units, d) tensor.
        unchunked_nodes = sum(
            count for count in (sizes.users, sizes.items) if count * per_node <= MAX_UNCHUNKED_ELEMENTS
        )
        mixing = per_node * ((2 + 4 * layer_count) * unchunked_nodes + 24 * layer_count * dim)
        return sizes.estimate_batch_memory(dim * (layer_count + 1)) | {
            "embedding_size or n_layers": (7 + 10 * layer_count) * sizes.nodes * dim,
            "memory_units, embedding_size or n_layers": mixing,
            DATA_SIZE_LABEL: 24 * (sizes.rows + sizes.links),
        }

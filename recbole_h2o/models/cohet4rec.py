"""CoHet4Rec: one graph of users, items and categories, under one shared relation attention.

Equation numbers are the paper's. docs/cohet4rec.md gives the equations, the gaps filled and the departures.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from recbole_h2o.data.graphs import CATEGORIES, Graphs, build_binary_matrix, get_row_degrees, row_means
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.chunks import apply_row_wise
from recbole_h2o.ops.cosine_softmax import CosineSoftmax, CosineSoftmaxSettings, freeze_temperature
from recbole_h2o.ops.layers import NEGATIVE_SLOPE, RelationAttention
from recbole_h2o.ops.losses import bpr
from recbole_h2o.ops.scoring import Encoded, Profile
from recbole_h2o.ops.sparse import Edges
from recbole_h2o.settings.schema import Count, Positive, Switch, Weight, Whole

_MIN_REG_FRACTION = 0.15  # of reg_weight. With less, the model overfits dense data.


class CoHet4Rec(GraphModel):
    settled = staticmethod(freeze_temperature)

    class Settings(CosineSoftmaxSettings):
        embedding_size: Count
        """The paper's d."""
        attention_size: Count
        """The paper's H, the hidden size of the relation attention."""
        n_layers: Whole
        """The paper's L. 0 is its ablation w/o-GNN."""
        reg_weight: Weight
        """The paper's lambda. Only BPR has the penalty."""
        use_attention: Switch
        """If false, W and W' are the identity, which is the ablation w/o-Attention."""
        use_layer_norm: Switch
        """Whether each layer is normalised. False is the ablation w/o-LN."""
        use_output_norm: Switch | None = None
        """Whether Eq. 8 is normalised. With null, it follows use_layer_norm."""
        use_self_loop: Switch
        """Whether a layer adds a node's message to itself."""
        concat_layers: Switch
        """Whether the output concatenates all layers, or is only the last."""
        use_links: Switch
        """Whether the graph has links. False is the ablation w/o-S."""
        use_categories: Switch
        """Whether the graph has categories. False is the ablation w/o-T."""
        scale_scores: Switch
        """For BPR: whether training divides scores by the output's dimension."""
        regularise_outputs: Switch
        """For BPR: whether the penalty is on the batch's outputs, or else on all weights."""
        short_history: Positive | None = None
        """For BPR: the mean history length above which the penalty falls and negatives get harder."""
        hardest_of: Count = 1
        """For BPR: the maximum number of in-batch negatives from which the hardest is taken."""

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self.mean_of_neighbours = Edges(row_means(build_joint_graph(settings, graphs)))
        node_count = self.mean_of_neighbours.shape[0]
        self.embedding = nn.Parameter(0.01 * torch.randn(node_count, settings.embedding_size))
        self.layers = nn.ModuleList(CoHetLayer(settings) for _ in range(settings.n_layers))
        self.output_dim = settings.embedding_size * (settings.n_layers + 1 if settings.concat_layers else 1)
        has_norm = settings.use_layer_norm if settings.use_output_norm is None else settings.use_output_norm
        self.norm = nn.LayerNorm(self.output_dim) if has_norm else nn.Identity()
        self.softmax = CosineSoftmax(settings, graphs.interactions) if settings.cosine_softmax else None
        self.score_scale = 1 / self.output_dim if settings.scale_scores else 1.0
        # Short histories need a strong penalty and easy negatives, with which long histories underfit.
        ratio = compute_history_ratio(graphs.interactions, settings.short_history)
        self.reg_weight = settings.reg_weight * max(ratio**-2, _MIN_REG_FRACTION)
        self.hardest_of = min(round(ratio), settings.hardest_of)

    def forward(self, node_indices: Tensor) -> Tensor:
        """Return z (Eq. 8) for `node_indices`. The last layer is computed only for them."""
        states = self._compute_layer_inputs()
        outputs = [inputs.index_select(0, node_indices) for inputs in states]
        for layer in self.layers[-1:]:
            outputs.append(
                layer(outputs[-1], (self.mean_of_neighbours @ states[-1]).index_select(0, node_indices))
            )
        return apply_row_wise(
            self._combine_layers,
            *outputs,
            parameters=self.norm.parameters(),
            elements_per_row=self.output_dim,
        )

    def _compute_layer_inputs(self) -> list[Tensor]:
        """Return each layer's input for all nodes, starting with the embeddings."""
        states: list[Tensor] = [self.embedding]
        for layer in self.layers[:-1]:
            states.append(layer(states[-1], self.mean_of_neighbours @ states[-1]))
        return states

    def _combine_layers(self, *states: Tensor) -> Tensor:
        return self.norm(torch.cat(states, dim=1) if self.settings.concat_layers else states[-1])

    def encode(self) -> Encoded:
        node_indices = torch.arange(self.user_count + self.item_count, device=self.embedding.device)
        users, items = self(node_indices).split([self.user_count, self.item_count])
        if self.softmax:
            return self.softmax.encode(users, items)
        return Encoded(self.score_scale * users, items, is_unseen=self.is_unseen)

    def loss(self, batch: Batch) -> Tensor:
        if self.softmax:
            return self.softmax(self, batch.users, batch.positives)
        return self._compute_bpr_loss(batch)

    def _compute_bpr_loss(self, batch: Batch) -> Tensor:
        """Eq. 9 and 10."""
        users, positives, negatives = batch
        nodes = torch.cat([users, self.user_count + positives, self.user_count + negatives])
        if len(nodes) < len(self.embedding):
            outputs = self(nodes)
        else:
            outputs = self(torch.arange(len(self.embedding), device=nodes.device)).index_select(0, nodes)
        user_outputs, positive_outputs, negative_outputs = outputs.chunk(3)
        if self.hardest_of > 1:
            negative_outputs = negative_outputs.index_select(
                0, select_hardest_negatives(user_outputs, negative_outputs, self.hardest_of)
            )
        terms = apply_row_wise(
            self._compute_loss_terms,
            user_outputs,
            positive_outputs,
            negative_outputs,
            parameters=(),
            elements_per_row=3 * self.output_dim,
        )
        *scores, squared_norms = terms.unbind(dim=1)
        if self.settings.regularise_outputs:
            penalty = squared_norms.sum() / len(users)
        else:
            penalty = torch.stack([parameter.square().sum() for parameter in self.parameters()]).sum()
        return bpr(*scores) + self.reg_weight * penalty

    def _compute_loss_terms(self, users: Tensor, *items: Tensor) -> Tensor:
        """Return (n, 3): each triple's positive score, negative score and sum of squared norms."""
        squared_norms = torch.stack([vectors.square().sum(dim=1) for vectors in (users, *items)]).sum(dim=0)
        scores = [self.score_scale * (users * vectors).sum(dim=1) for vectors in items]
        return torch.stack([*scores, squared_norms], dim=1)

    def newcomer_scores(self, encoded: Encoded, profile: Profile) -> Tensor:
        """Treat the user as an extra node that receives messages from its neighbours and sends none."""
        neighbours = Edges(row_means(sp.hstack([profile.friends, profile.history], format="csr")))
        states = [Edges(profile.identity) @ self.embedding[: self.user_count]]
        for layer, nodes in zip(
            self.layers, encoded.get_or_compute(self._compute_layer_inputs), strict=False
        ):
            states.append(layer(states[-1], neighbours @ nodes[: neighbours.shape[1]]))
        outputs = self._combine_layers(*states)
        queries = self.softmax.build_queries(outputs) if self.softmax else self.score_scale * outputs
        return encoded.score_queries(queries)

    @cached_property
    def uses_friends(self) -> bool:  # type: ignore[override]
        return self.settings.use_links

    @cached_property
    def uses_categories(self) -> bool:  # type: ignore[override]
        return self.settings.use_categories

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, layer_count = settings["embedding_size"], settings["n_layers"]
        attention_size = settings["use_attention"] * settings["attention_size"]
        return sizes.estimate_batch_memory(dim * (layer_count + 1)) | {
            "embedding_size or n_layers": (4 + 8 * layer_count) * sizes.nodes * dim,
            "attention_size, embedding_size or n_layers": (
                attention_size * dim * ((1 + 2 * layer_count) * sizes.nodes + 8 * layer_count * dim)
            ),
            DATA_SIZE_LABEL: 24 * (sizes.rows + sizes.links),
        }


def compute_history_ratio(interactions: sp.csr_array, short_history: float | None) -> float:
    """Return the mean history length divided by `short_history`, and at least 1."""
    user_count = max(int(np.count_nonzero(get_row_degrees(interactions))), 1)
    return max(1.0, interactions.nnz / user_count / short_history) if short_history else 1.0


@torch.no_grad()
def select_hardest_negatives(users: Tensor, negatives: Tensor, candidate_count: int) -> Tensor:
    """Return for each row i the index, among i to i + candidate_count - 1, of its top-scoring negative."""
    scores = torch.stack(
        [(users * negatives.roll(-shift, 0)).sum(dim=1) for shift in range(candidate_count)], dim=1
    )
    return (torch.arange(len(users), device=users.device) + scores.argmax(dim=1)) % len(users)


def build_joint_graph(settings: CoHet4Rec.Settings, graphs: Graphs) -> sp.csr_array:
    """Return the symmetric adjacency (Eq. 1) of the users, the items, then each relation's labels."""
    user_count, item_count = graphs.interactions.shape
    offsets = {"user": 0, "item": user_count}
    blocks = [(graphs.interactions, 0, user_count)]  # (matrix, row offset, column offset)
    if settings.use_links:
        blocks.append((graphs.links, 0, 0))
    node_count = user_count + item_count
    for name, relation in graphs.relations.items():
        if name != CATEGORIES or settings.use_categories:
            blocks.append((relation.members, offsets[relation.side], node_count))
            node_count += len(relation.labels)
    sources = np.concatenate([block.tocoo().row + offset for block, offset, _ in blocks])
    targets = np.concatenate([block.tocoo().col + offset for block, _, offset in blocks])
    return build_binary_matrix(np.r_[sources, targets], np.r_[targets, sources], (node_count, node_count))


class CoHetLayer(nn.Module):
    """Eq. 2-7."""

    def __init__(self, settings: CoHet4Rec.Settings) -> None:
        super().__init__()
        self.settings = settings
        self.neighbour_attention = RelationAttention(settings.embedding_size, settings.attention_size)
        self.self_attention = RelationAttention(settings.embedding_size, settings.attention_size)
        self.norm = nn.LayerNorm(settings.embedding_size) if settings.use_layer_norm else nn.Identity()

    def forward(self, nodes: Tensor, neighbour_means: Tensor) -> Tensor:
        elements_per_row = self.settings.embedding_size * self.settings.attention_size
        return apply_row_wise(
            self._update_nodes,
            nodes,
            neighbour_means,
            parameters=self.parameters(),
            elements_per_row=elements_per_row,
        )

    def _update_nodes(self, nodes: Tensor, neighbour_means: Tensor) -> Tensor:
        # W depends on the target alone, so it commutes with the mean and costs nothing per edge.
        use_attention = self.settings.use_attention
        output = self.norm(
            self.neighbour_attention(nodes, neighbour_means) if use_attention else neighbour_means
        )
        if self.settings.use_self_loop:
            output = output + (self.self_attention(nodes, nodes) if use_attention else nodes)
        return leaky_relu(output, NEGATIVE_SLOPE)

"""MHCN (Yu et al., WWW 2021): convolutions over three hypergraphs of users, made from triangular motifs.

With F the undirected links, R the interactions and * the element-wise product, the channels are social (FF *
F), joint (RR' * F) and purchase (the rest of RR'). They equal the sums of the paper's ten motifs. Each
channel convolves its own gated copy of the users, an attention mixes the channels, and the mix exchanges
messages with the items. Compared with github.com/Coder-Yu/SELFRec and RecBole-GNN:
- Layers are summed as unit vectors, as in both, and the user-item graph is normalised symmetrically, as in
  RecBole-GNN.
- As in both, the purchase channel keeps its diagonal and only pairs with `min_shared_items` in common. That
  is still nearly dense, so a user keeps only their `max_co_buyers` largest entries here.
- The self-supervised loss is a mean over users, so its weight does not depend on their number. Its third term
  is left out.

Without links, only the purchase channel exists. Counting the motifs takes time in proportion to the sum of
the items' squared degrees.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from recbole_h2o.data.graphs import Graphs, build_binary_matrix, get_row_degrees, get_row_indices
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.dense import compute_inner_products, l2_normalize
from recbole_h2o.ops.losses import bpr
from recbole_h2o.ops.neighbours import keep_top_k, split_row_blocks
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.ops.sparse import Edges, to_index_tensor
from recbole_h2o.settings.schema import Count, Schema, Weight, Whole


def count_motifs(graphs: Graphs, min_shared_items: int, max_co_buyers: int) -> list[sp.csr_array]:
    """Return the social, joint and purchase channels: the number of motifs that contain each user pair.

    Whatever its links' directions, a triangle is exactly one of motifs 1 to 7, and a linked pair with an item
    is one of motifs 8 and 9. A channel sums its motifs, so directions drop out and two products give all ten.
    """
    interactions, friends = graphs.interactions, sp.csr_array(graphs.links.maximum(graphs.links.T))
    item_users = sp.csr_array(interactions.T)
    # The (users, users) product is nearly dense, so it is computed in blocks of rows.
    blocks = []
    for users in split_row_blocks(
        interactions @ get_row_degrees(item_users) + friends @ get_row_degrees(friends)
    ):
        linked, shared = friends[users], interactions[users] @ item_users
        joint = shared * linked
        purchase = shared - joint
        purchase = keep_top_k(purchase, max_co_buyers, purchase.data * (purchase.data >= min_shared_items))
        blocks.append(((linked @ friends) * linked, joint, purchase))
    return [sp.vstack(channel, format="csr") for channel in zip(*blocks, strict=True)]


class SelfGates(nn.Linear):
    """Computes p * sigmoid(W p + b), with one W and b per gate. Shapes: (users, d) -> (users, gates, d)."""

    def __init__(self, dim: int, gate_count: int) -> None:
        super().__init__(dim, gate_count * dim)

    def forward(self, users: Tensor) -> Tensor:
        gates = (compute_inner_products(users, self.weight) + self.bias).sigmoid_()
        return users[:, None] * gates.unflatten(1, (-1, self.in_features))


class MHCN(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        n_layers: Whole
        """The number of propagation layers."""
        min_shared_items: Count
        """The number of items that two users must share to be joined in the purchase channel."""
        max_co_buyers: Count
        """The number of entries that a user keeps in the purchase channel."""
        ssl_weight: Weight
        """The weight of the self-supervised loss."""
        reg_weight: Weight
        """The weight of the L2 penalty."""

    uses_friends = True

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        dim, interactions = settings.embedding_size, graphs.interactions
        # Without links only the purchase channel has motifs.
        self.channel_count = 3 if graphs.links.nnz else 1
        self.user_embedding = nn.Parameter(0.03 * torch.randn(self.user_count, dim))
        self.item_embedding = nn.Parameter(0.01 * torch.randn(self.item_count, dim))
        self.channel_gates = SelfGates(dim, self.channel_count)
        self.interaction_gate = SelfGates(dim, 1)
        self.ssl_gates = SelfGates(dim, self.channel_count)
        self.attention_matrix = nn.Parameter(torch.randn(dim, dim))
        self.attention_vector = nn.Parameter(torch.randn(dim))
        user_scales, item_scales = (
            sp.diags_array(interactions.sum(axis=axis).clip(min=1) ** -0.5) for axis in (1, 0)
        )
        self.interactions = Edges(sp.csr_array(user_scales @ interactions @ item_scales))

    def fit(self) -> dict[str, Tensor]:
        """Return all channels' D^-1 A as a COO matrix. User u of channel c is u * channel_count + c."""
        channels = count_motifs(self.graphs, self.settings.min_shared_items, self.settings.max_co_buyers)
        pairs, weights = [], []
        for channel, motifs in enumerate(channels[-self.channel_count :]):
            users = get_row_indices(motifs)
            pairs.append(self.channel_count * np.stack([users, motifs.indices]) + channel)
            weights.append(motifs.data / motifs.sum(axis=1)[users])
        return {"pairs": to_index_tensor(np.hstack(pairs)), "weights": torch.from_numpy(np.hstack(weights))}

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        super().set_fitted(fitted)
        pairs, weights = (fitted[name].cpu().numpy() for name in ("pairs", "weights"))
        matrix = sp.csr_array((weights, tuple(pairs)), shape=(self.channel_count * self.user_count,) * 2)
        self.hypergraphs = Edges(matrix).to(self.user_embedding.device)

    def convolve(self, channels: Tensor) -> Tensor:
        """Return each channel's D^-1 A P, for `channels` of shape (users, channels, d)."""
        return (self.hypergraphs @ channels.flatten(0, 1)).view_as(channels)

    def mix_channels(self, channels: Tensor, from_items: Tensor) -> Tensor:
        """Return the attention-weighted sum of `channels`, plus half of `from_items` (users, d)."""
        attention = (channels @ (self.attention_vector @ self.attention_matrix)).softmax(dim=1)
        return (attention[:, :, None] * channels).sum(dim=1).add(from_items, alpha=0.5)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the final embeddings of all users and all items."""
        items: Tensor = self.item_embedding
        channels = self.channel_gates(self.user_embedding)
        users = self.interaction_gate(self.user_embedding).squeeze(1)
        channel_sum, user_sum, item_sum = channels, users, items
        for _ in range(self.settings.n_layers):
            mixed = self.mix_channels(channels, users)
            channels = self.convolve(channels)
            users, items = self.interactions.sum_by_row(items), self.interactions.sum_by_column(mixed)
            channel_sum = channel_sum + l2_normalize(channels.flatten(0, 1)).view_as(channels)
            user_sum, item_sum = user_sum + l2_normalize(users), item_sum + l2_normalize(items)
        return self.mix_channels(channel_sum, user_sum), item_sum

    def encode(self) -> Encoded:
        users, items = self()
        return Encoded(users, items)

    def self_supervised_loss(self, users: Tensor) -> Tensor:
        """Rank each user's sub-hypergraph above a shuffled one, against the user and the hypergraph mean."""
        nodes = self.ssl_gates(users)
        subgraphs = self.convolve(nodes)
        rows, columns = (torch.randperm(size, device=users.device) for size in users.shape)
        differences = subgraphs - subgraphs.index_select(0, rows).gather(2, columns.expand_as(subgraphs))
        margins = torch.stack([(differences * other).sum(dim=2) for other in (nodes, subgraphs.mean(dim=0))])
        return -logsigmoid(margins).sum() / len(users)

    def loss(self, batch: Batch) -> Tensor:
        users, items = self()
        pairs = items.index_select(0, torch.cat([batch.positives, batch.negatives])).unflatten(0, (2, -1))
        loss = bpr(*(users.index_select(0, batch.users) * pairs).sum(dim=2))
        if self.settings.ssl_weight:
            loss = loss + self.settings.ssl_weight * self.self_supervised_loss(users)
        if self.settings.reg_weight:
            # The paper sums BPR over the interactions. This is a mean, so the penalty is divided alike.
            penalty = self.user_embedding.square().sum() + self.item_embedding.square().sum()
            loss = loss + self.settings.reg_weight / self.graphs.interactions.nnz * penalty
        return loss

    @property
    def incoming_neighbours(self) -> sp.csr_array:
        """A link that is in no motif carries no message."""
        users, others = self.fitted["pairs"].cpu().numpy() // self.channel_count
        return build_binary_matrix(users, others, (self.user_count, self.user_count))

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, layer_count, channel_count = (
            settings["embedding_size"],
            settings["n_layers"],
            3 if sizes.links else 1,
        )
        per_user = 6 + 3 * layer_count + channel_count * (10 + 2 * layer_count)
        vectors = per_user * sizes.users + (7 + layer_count) * sizes.items + 32 * dim
        # Half, since the batch's vectors are freed before the layers' gradients are made.
        return sizes.estimate_batch_memory(dim // 2) | {
            "embedding_size or n_layers": vectors * dim,
            "max_co_buyers": 20 * sizes.users * min(settings["max_co_buyers"], sizes.users),
            DATA_SIZE_LABEL: 14 * sizes.rows + 40 * sizes.links,
        }

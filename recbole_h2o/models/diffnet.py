"""DiffNet (Wu et al., SIGIR 2019): user embeddings diffuse along links, plus the mean of the user's items.

A layer adds to each user the mean of the users that they link to. The loss is BPR with L2 on all embeddings.
As in github.com/PeiJieSun/diffnet and RecBole-GNN, layers have no weights and no ReLU by default. There are
no text features, and therefore no fusion layers. Batch normalisation is left out.
"""

from collections.abc import Mapping
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, row_means
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.losses import bpr
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.ops.sparse import Edges
from recbole_h2o.settings.schema import Count, Schema, Switch, Weight, Whole


class DiffNet(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        n_layers: Whole
        """The number of propagation layers."""
        transform_layers: Switch
        """Whether each layer has weights and a ReLU."""
        reg_weight: Weight
        """The weight of the L2 penalty."""

    uses_friends = True

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        dim = settings.embedding_size
        self.user_embedding = nn.Parameter(0.01 * torch.randn(self.user_count, dim))
        self.item_embedding = nn.Parameter(0.01 * torch.randn(self.item_count, dim))
        self.transforms = nn.ModuleList(
            nn.Linear(2 * dim, dim, bias=False) for _ in range(settings.n_layers * settings.transform_layers)
        )
        self.mean_of_linked_users = Edges(row_means(graphs.links))
        self.mean_of_items = Edges(row_means(graphs.interactions))

    def forward(self) -> Tensor:
        """Return the final embeddings of all users."""
        users: Tensor = self.user_embedding
        for layer in range(self.settings.n_layers):
            influence = self.mean_of_linked_users @ users
            if self.settings.transform_layers:
                users = self.transforms[layer](torch.cat([influence, users], dim=1)).relu()
            else:
                users = influence + users
        return users + self.mean_of_items @ self.item_embedding

    def encode(self) -> Encoded:
        return Encoded(self(), self.item_embedding.detach())

    def loss(self, batch: Batch) -> Tensor:
        items = self.item_embedding.index_select(0, torch.cat([batch.positives, batch.negatives]))
        scores = (self().index_select(0, batch.users) * items.unflatten(0, (2, -1))).sum(dim=2)
        # The paper sums BPR over the interactions. This is a mean, so the penalty is divided by their count.
        penalty = self.user_embedding.square().sum() + self.item_embedding.square().sum()
        return bpr(*scores) + self.settings.reg_weight / self.graphs.interactions.nnz * penalty

    @property
    def incoming_neighbours(self) -> sp.csr_array:
        return self.graphs.links

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, transform_count = settings["embedding_size"], settings["n_layers"] * settings["transform_layers"]
        return sizes.estimate_batch_memory(dim) | {
            "embedding_size": (7 * sizes.nodes + transform_count * (3 * sizes.users + 8 * dim)) * dim,
            DATA_SIZE_LABEL: 14 * (sizes.rows + sizes.links),
        }

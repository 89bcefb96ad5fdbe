"""BPR, Pop, EASE and ItemKNN."""

from typing import Any, Literal

import numpy as np
import recbole
import scipy.sparse as sp
import torch
from pydantic import Field
from recbole.config import Config
from recbole.data.interaction import Interaction
from recbole.model import general_recommender as upstream
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.model.general_recommender.itemknn import ComputeSimilarity
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.integration.baselines.base import FastMixin, RepairedMixin
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.scoring import Encoded, ItemToItem
from recbole_h2o.runtime.memory import require_memory
from recbole_h2o.settings.schema import Count, Positive, Schema, Weight


class BPR(RepairedMixin, upstream.BPR):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""


class FastBPR(FastMixin, BPR):
    user_embedding: torch.nn.Embedding
    item_embedding: torch.nn.Embedding

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        self._cached_scorer = None
        return super().calculate_loss(interaction)

    def encode(self) -> Encoded:
        return Encoded(self.user_embedding.weight, self.item_embedding.weight)


class Pop(RepairedMixin, upstream.Pop):
    """Counts training interactions. RecBole counts an item once per batch, sampled negatives included."""

    is_deterministic = True
    fake_loss: Tensor

    def __init__(self, config: Config, dataset: Any) -> None:
        super().__init__(config, dataset)
        counts = dataset.inter_feat[self.ITEM_ID].bincount(minlength=self.n_items)
        self.item_cnt = counts[:, None].to(self.device)
        self.max_cnt = self.item_cnt.amax(dim=0)

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        return 0 * self.fake_loss.sum()


class FastPop(FastMixin, Pop):
    n_users: int

    def encode(self) -> Encoded:
        return Encoded(torch.ones(self.n_users, 1, device=self.item_cnt.device), self.item_cnt / self.max_cnt)


class EASE(RepairedMixin, upstream.EASE):
    class Settings(Schema):
        reg_weight: Positive
        """The ridge penalty."""

    is_deterministic = True


class FastEASE(FastMixin, EASE):
    """Checks the free memory itself, because its matrix is solved again whenever a run is loaded."""

    def __init__(self, config: Config, dataset: Any) -> None:
        GeneralRecommender.__init__(self, config, dataset)
        self.dummy_param = torch.nn.Parameter(torch.zeros(1))
        self.interaction_matrix = dataset.inter_matrix(form="csr").astype(np.float32)
        self.item_similarity = _solve_ease(self.interaction_matrix, config["reg_weight"]).numpy()

    def encode(self) -> ItemToItem:
        return ItemToItem(_build_graphs(self.interaction_matrix), torch.from_numpy(self.item_similarity))


def _build_graphs(interactions: Any) -> Graphs:
    return Graphs(sp.csr_array(interactions), sp.csr_array((interactions.shape[0],) * 2), {})


def _solve_ease(interactions: Any, reg_weight: float) -> Tensor:
    """Return EASE's (items, items) matrix B, through the smaller of the two Gram matrices."""
    user_count, item_count = interactions.shape
    # The inverse and its factor in float64, as numpy's `inv` computes it, and the result.
    required_bytes = 4 * item_count**2 + 24 * min(user_count, item_count) * item_count
    advice = "Use fewer items (item_inter_num_interval), or another model."
    require_memory(f"EASE on {item_count - 1:,} items", required_bytes, torch.device("cpu"), advice)
    if user_count < item_count:
        # Woodbury: lambda (X'X + lambda I)^-1 = I - X'(XX' + lambda I)^-1 X, and B ignores the scale.
        dense = torch.from_numpy(interactions.toarray()).double()
        whitened = torch.linalg.solve_triangular(
            _factorize_gram(interactions.T, reg_weight), dense, upper=False
        ).float()
        precision = compute_inner_products(whitened.T, whitened.T).neg_()
        precision.diagonal().add_(1)
    else:
        precision = torch.cholesky_inverse(_factorize_gram(interactions, reg_weight)).float().contiguous()
    return precision.div_(-precision.diagonal().clone()).fill_diagonal_(0)


def _factorize_gram(matrix: Any, reg_weight: float) -> Tensor:
    """Return the Cholesky factor of matrix.T @ matrix + reg_weight * I, in float64."""
    gram = torch.from_numpy((matrix.T @ matrix).toarray()).double()
    gram.diagonal().add_(reg_weight)
    return torch.linalg.cholesky(gram)


class ItemKNN(RepairedMixin, upstream.ItemKNN):
    class Settings(Schema):
        k: Count
        """The number of neighbours that an item keeps."""
        shrink: Weight
        """Added to the denominator of the cosine, which lowers the similarities of rare items."""
        knn_method: Literal["item"] = Field("item", exclude=True)  # only RecBole 1.2.1 has this key

    is_deterministic = True


class FastItemKNN(FastMixin, ItemKNN):
    def __init__(self, config: Config, dataset: Any) -> None:
        """Skip RecBole's matrix of all users' scores, which it stores as lists of Python floats."""
        GeneralRecommender.__init__(self, config, dataset)
        self.fake_loss = torch.nn.Parameter(torch.zeros(1))
        self.interaction_matrix = dataset.inter_matrix(form="csr").astype(np.float32)
        similarity = ComputeSimilarity(self.interaction_matrix, topk=config["k"], shrink=config["shrink"])
        # RecBole 1.2.1 moved this argument to the constructor, where it defaults to "item".
        method = ["item"] if recbole.__version__ == "1.2.0" else []
        self.w = similarity.compute_similarity(*method)[1].tocsr()
        self.other_parameter_name = ["w"]

    def encode(self) -> ItemToItem:
        return ItemToItem(_build_graphs(self.interaction_matrix), self.w)

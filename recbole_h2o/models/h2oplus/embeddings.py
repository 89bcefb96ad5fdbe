"""H2O GNN's masked training over CoHet4Rec's links and categories, plus a regression."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, get_row_degrees, row_means
from recbole_h2o.models.base import Batch, GraphModel, Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.ops.dense import l2_normalize
from recbole_h2o.ops.layers import dropout, shrink_embeddings
from recbole_h2o.ops.losses import (
    AdditiveScoreTerm,
    sampled_softmax_loss,
)
from recbole_h2o.ops.masking import InteractionMasker, MaskedBatch, build_target_matrix, spawn_generator
from recbole_h2o.ops.regression import (
    EncodedWithRegression,
    ItemRegression,
    build_design_matrix,
    compute_user_weights,
)
from recbole_h2o.ops.scoring import FIRST_USER, Profile
from recbole_h2o.ops.sparse import Edges, to_tensor_like

# Multiplies the gate parameters, which must change more than the embeddings at the same learning rate.
_GATE_SCALE = 3.0


class Gates(NamedTuple):
    """Each user's learned weights, as (users, 1) columns."""

    friends: Tensor
    popularity: Tensor
    regression: Tensor


class Propagated(NamedTuple):
    """The result of one pass over the training graph."""

    inputs: Tensor  # (items, d): embedding plus categories
    history_means: Tensor  # (users, d): the mean of their items' inputs
    users: Tensor  # (users, d): plus their friends' history means
    gates: Gates
    items: Tensor  # (items, d): plus the mean of their users' vectors
    item_counts: Tensor  # (items,)


class MaskedStep(NamedTuple):
    """The result of `Embeddings.plan` for one step."""

    softmax_batch: MaskedBatch
    regression_inputs: list[tuple[Edges, tuple[Edges, Tensor]]]  # for each chunk of users


class Embeddings(GraphModel):
    """H2OPlus's base scorer for sparse data."""

    def __init__(self, settings: H2OPlusSettings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self.histories, self.friends = graphs.interactions, graphs.friends
        self.masker = InteractionMasker(
            self.histories, settings.hide_ratio, True, settings.softmax_items, settings.target_weight_power
        )
        self.edges = Edges(self.histories)
        self.mean_of_friends = Edges(row_means(self.friends))
        self.mean_of_categories = Edges(row_means(graphs.categories))
        self.design_matrix = build_design_matrix(graphs)
        self.user_weights = compute_user_weights(self.histories)
        self.mean_log_sizes = [
            float(np.log1p(get_row_degrees(matrix)).mean()) for matrix in (self.histories, self.friends)
        ]
        item_count, category_count = graphs.categories.shape
        self.item_embedding = nn.Parameter(0.1 * torch.randn(item_count, settings.embedding_size))
        self.category_embedding = nn.Parameter(0.1 * torch.randn(category_count, settings.embedding_size))
        self.gate = nn.Parameter(torch.zeros(3, len(Gates._fields)))
        self.rarity_weights = nn.Parameter(torch.zeros(2))

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        self.regression = ItemRegression.from_tensors(fitted, self.item_count)

    def compute_item_inputs(self, item_counts: Tensor) -> Tensor:
        """Return each item's embedding, shrunk if `item_counts` is low, plus its categories' mean."""
        inputs: Tensor = self.item_embedding
        if self.settings.shrinkage:
            inputs = shrink_embeddings(inputs, item_counts, self.settings.shrinkage)
        if self.settings.use_categories and len(self.category_embedding):
            inputs = inputs + self.mean_of_categories @ self.category_embedding
        return inputs

    def compute_gates(self, history_sizes: Tensor, friends: Edges) -> Gates:
        """Return the gates as a learned function of the logs of the history sizes and the friend counts."""
        sizes = [history_sizes, friends.row_starts.diff().to(history_sizes.dtype)]
        centred = [
            (size.log1p() - mean_log_size) / 2
            for size, mean_log_size in zip(sizes, self.mean_log_sizes, strict=True)
        ]
        logits = _GATE_SCALE * torch.stack([torch.ones_like(history_sizes), *centred], dim=1) @ self.gate
        return Gates(logits[:, :1].exp(), *(0.5 + logits[:, 1:]).chunk(2, dim=1))

    def add_friends(
        self, history_means: Tensor, gates: Gates, friends: Edges, all_history_means: Tensor
    ) -> Tensor:
        if not self.settings.use_links or not self.friends.nnz:
            return history_means
        return history_means + gates.friends * (friends @ all_history_means)

    def build_queries(self, users: Tensor, gates: Gates) -> Tensor:
        """Map (users, d) vectors to (users, 1, d + 3) queries, with weights for a key's popularity terms."""
        users = l2_normalize(dropout(users, self.settings.query_dropout, self.training))
        rarity = (_GATE_SCALE * self.rarity_weights).expand(len(users), -1)
        return torch.cat([users / self.settings.temperature, gates.popularity, rarity], dim=1)[:, None]

    def forward(self, edge_mask: Tensor | None = None) -> Propagated:
        edges = self.edges
        unmasked = edges.get_unmasked_weights(edge_mask)
        history_sizes = unmasked.new_zeros(edges.shape[0]).scatter_add_(0, edges.rows, unmasked)
        item_counts = edges.compute_column_sums(unmasked)
        gates = self.compute_gates(history_sizes, self.mean_of_friends)

        inputs = items = self.compute_item_inputs(item_counts)
        # Dividing the edge weights is cheaper than dividing the sums.
        history_weights = unmasked / history_sizes.clamp(min=1).index_select(0, edges.rows)
        history_means = edges.sum_by_row(
            dropout(inputs, self.settings.dropout, self.training), history_weights
        )
        users = self.add_friends(history_means, gates, self.mean_of_friends, history_means)
        if self.settings.use_item_audience:
            user_weights = unmasked / item_counts.clamp(min=1).index_select(0, edges.columns)
            items = items + edges.sum_by_column(users, user_weights)
        return Propagated(inputs, history_means, users, gates, items, item_counts)

    def plan(self, batch: Batch, random: np.random.Generator) -> MaskedStep:
        """Sample on the host, because the regression's inputs are scipy matrices."""
        masked = self.masker.sample_batch(batch.users.unique(), 1, spawn_generator(random), self.gate.device)
        regression_inputs = []
        for chunk in masked.chunks:
            users = masked.users[chunk.users].numpy()
            unmasked = self.histories[users] - build_target_matrix(chunk, (len(users), self.item_count))
            remainder = self.regression.build_edges(self.design_matrix[users] - unmasked)
            left_out = remainder, torch.from_numpy(self.user_weights[users])
            regression_inputs.append((self.regression.build_edges(unmasked), left_out))
        return MaskedStep(masked, regression_inputs)

    def loss(self, batch: Batch) -> Tensor:
        softmax_batch, regression_inputs = self.plan_of(batch)
        users, propagated = softmax_batch.users, self(self.edges.build_edge_mask(softmax_batch.masked_edges))
        gates = Gates(*(gate.index_select(0, users) for gate in propagated.gates))
        queries = self.build_queries(propagated.users.index_select(0, users), gates)

        def score_regression(chunk_index: int) -> tuple[Tensor, Tensor]:
            chunk, columns = softmax_batch.chunks[chunk_index], self.regression.item_columns
            scores = self.regression.compute_log_scores(*regression_inputs[chunk_index])
            negative_scores = scores.gather(1, columns[softmax_batch.negatives].expand(len(scores), -1))
            return negative_scores, scores[chunk.target_users, columns[chunk.targets]]

        regression_term = AdditiveScoreTerm(
            gates.regression, score_regression, self.settings.embedding_loss_weight
        )
        return sampled_softmax_loss(
            queries,
            build_item_keys(propagated.items, propagated.item_counts),
            softmax_batch,
            additive_term=regression_term,
        )

    def encode(self) -> EncodedWithRegression:
        propagated = self()
        return self._build_scorer(propagated, propagated.users, propagated.gates, self.histories)

    def encode_fold_in_users(
        self, propagated: Propagated, histories: sp.csr_array, friends: sp.csr_array
    ) -> EncodedWithRegression:
        """Encode fold-in users from binary (batch, items) `histories` and (batch, users) `friends`."""
        device = propagated.inputs.device
        mean_of_friends = Edges(row_means(friends)).to(device)
        gates = self.compute_gates(
            to_tensor_like(get_row_degrees(histories), propagated.inputs), mean_of_friends
        )
        history_means = Edges(row_means(histories)).to(device) @ propagated.inputs
        users = self.add_friends(history_means, gates, mean_of_friends, propagated.history_means)
        return self._build_scorer(propagated, users, gates, histories)

    def _build_scorer(
        self, propagated: Propagated, users: Tensor, gates: Gates, histories: sp.csr_array
    ) -> EncodedWithRegression:
        # The embeddings overfit the interactions that they predict in training, so the regression's learned
        # weight is too low for held-out ones.
        weights = self.settings.regression_boost * gates.regression
        keys = build_item_keys(propagated.items, propagated.item_counts)
        queries, is_unseen = self.build_queries(users, gates), propagated.item_counts == 0
        return EncodedWithRegression(queries, keys, self.regression, weights, histories, is_unseen=is_unseen)

    def newcomer_scores(self, encoded: EncodedWithRegression, profile: Profile) -> Tensor:
        """Score fold-in users exactly as training users are scored, since no parameter belongs to a user."""
        user_scorer = self.encode_fold_in_users(
            encoded.get_or_compute(self), profile.history, profile.friends
        )
        return user_scorer.scores(torch.arange(len(user_scorer.queries)))

    def explain(self, encoded: EncodedWithRegression, profile: Profile, items: Tensor) -> list[Part]:
        propagated, embedding_size = encoded.get_or_compute(self), self.settings.embedding_size
        user_scorer = self.encode_fold_in_users(propagated, profile.history, profile.friends)
        keys = user_scorer.items[items]
        return [
            *self._explain_embeddings(propagated, profile, keys[:, :embedding_size]),
            self._explain_regression(user_scorer, profile, items),
            Part(
                "popularity",
                "item",
                np.zeros(1, dtype=int),
                keys[:, embedding_size:] @ user_scorer.queries[0, :, embedding_size:].T,
            ),
        ]

    def _explain_embeddings(self, propagated: Propagated, profile: Profile, keys: Tensor) -> list[Part]:
        """Split the cosine term by history item and by friend: the user's vector is their normalised sum."""
        history = profile.history.indices
        friends = profile.friends.indices if self.settings.use_links else history[:0]
        gates = self.compute_gates(torch.tensor([float(len(history))]), Edges(profile.friends))
        item_terms = propagated.inputs[history] / len(history)
        friend_terms = gates.friends * propagated.history_means[friends] / len(friends)
        norm = (item_terms.sum(dim=0) + friend_terms.sum(dim=0)).norm().clamp(min=1e-12)
        keys = keys / (norm * self.settings.temperature)
        return [
            Part("history embeddings", "item", history, keys @ item_terms.T),
            Part("friend embeddings", "user", friends, keys @ friend_terms.T),
        ]

    def _explain_regression(
        self, user_scorer: EncodedWithRegression, profile: Profile, items: Tensor
    ) -> Part:
        """Split the regression term, the logarithm of a sum, in proportion to each history item's summand."""
        regression = self.regression
        columns = regression.item_columns[items]
        history = np.intersect1d(profile.history.indices, regression.items)
        is_regressed = columns < len(regression.items)
        terms = torch.zeros(len(items), len(history))
        terms[is_regressed] = regression.precision[
            columns[is_regressed, None], regression.item_columns[history]
        ]
        totals, sums = (
            user_scorer.compute_regression_term(FIRST_USER)[0, columns, None],
            terms.sum(dim=1, keepdim=True),
        )
        return Part("history regression", "item", history, torch.where(sums == 0, 0, totals * terms / sums))


def build_item_keys(items: Tensor, counts: Tensor) -> Tensor:
    """Map (items, d) vectors to (items, d + 3) keys: a unit vector, log popularity and two rarity terms.

    `counts == 0` acts only in training, where it absorbs the targets whose last edge is masked.
    """
    popularity = torch.stack([counts.log1p(), (counts == 0).to(counts.dtype), 1 / (1 + counts)], dim=1)
    return torch.cat([l2_normalize(items), popularity], dim=1)

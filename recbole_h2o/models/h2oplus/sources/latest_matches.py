"""The users and the categories that match the latest items of a sequence."""

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees, get_row_indices
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.categories import Categories
from recbole_h2o.models.h2oplus.sources.sequence_base import (
    DECAYS,
    SHORT_DECAY,
    SequenceSource,
    compute_decay_weights,
)
from recbole_h2o.models.h2oplus.sources.similar_users import SimilarUsers
from recbole_h2o.ops.neighbours import keep_top_k, normalize_row_sums, replace_values
from recbole_h2o.ops.paths import multiply_top_k
from recbole_h2o.ops.row_products import compute_norms

_USER_DECAY = 0.85
_CATEGORY_VOTE_TOTAL = 4.0  # where the similar users' is 1


class LatestItemUsers(SimilarUsers):
    """Replaces `SimilarUsers` for the next item: a history's older items count for less."""

    supports_next_item = True
    is_supported = staticmethod(SequenceSource.is_supported)

    def find_neighbours(self, users: UserBatch) -> sp.csr_array:
        if self.name not in users.cache:
            histories = users.recency
            weights = self.statistics.item_degrees[histories.indices] ** -0.25
            weighted = replace_values(histories, weights * compute_decay_weights(histories, _USER_DECAY))
            users.cache[self.name] = multiply_top_k(weighted, self._item_users, self.settings.user_neighbours)
        return users.cache[self.name]


class LatestCategories(SequenceSource):
    """An item is the unit vector of its categories' inverse document frequencies."""

    name = "latest categories"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return SequenceSource.is_supported(graphs, settings) and Categories.is_supported(graphs, settings)

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        categories = statistics.graphs.categories
        frequencies = get_column_degrees(categories)[categories.indices] / categories.shape[0]
        squares = normalize_row_sums(replace_values(categories, np.log(frequencies) ** 2))
        self._vectors = replace_values(squares, squares.data**0.5)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return len(DECAYS) * self._vectors.shape[1]

    def build_vote_matrix(self) -> sp.csr_array:
        """Each category divides a vote among its most popular items."""
        members = self._vectors.T.tocsr()
        votes = replace_values(members, self.statistics.item_popularity[members.indices] ** 0.5)
        return normalize_row_sums(keep_top_k(votes, self.settings.candidates))

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        weights = self._sum_vectors(users.recency, SHORT_DECAY)
        return normalize_row_sums(weights, weights @ vote_totals / _CATEGORY_VOTE_TOTAL)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        items, cosines = candidates.items, []
        vectors = self._vectors[items.ravel()]
        pair_indices = get_row_indices(vectors)
        indices = pair_indices // items.shape[1] * vectors.shape[1] + vectors.indices
        for decay in DECAYS:
            queries = self._sum_vectors(users.recency, decay).toarray()
            products = np.bincount(pair_indices, vectors.data * queries.take(indices), items.size)
            cosines.append(products.reshape(items.shape) / compute_norms(queries)[:, None])
        return Features(trend=cosines)

    def _sum_vectors(self, histories: sp.csr_array, decay: float) -> sp.csr_array:
        return replace_values(histories, compute_decay_weights(histories, decay)) @ self._vectors

    def compute_similarities(self, history: np.ndarray, items: np.ndarray) -> np.ndarray:
        return (self._vectors[history] @ self._vectors[items].T).toarray()

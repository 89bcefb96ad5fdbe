"""User-based co-occurrence: the items of the users whose histories are most similar."""

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import normalize_row_sums, replace_values, sum_by_row
from recbole_h2o.ops.paths import multiply_top_k

_FRIEND_WEIGHT = 0.1  # the total weight of a user's friends as voters, where the similar users' is 1


class SimilarUsers(Source):
    """Friends vote through this source too, because their votes and the similar users' are scaled together.

    Explanations do not name the similar users, who are strangers to the user.
    """

    name = "similar users"
    supports_next_item = False

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        item_users = statistics.item_users
        norms = np.sqrt(statistics.item_degrees**-0.5 @ item_users)
        self._item_users = replace_values(item_users, 1 / norms[item_users.indices])
        # Exclude a neighbour whose items are a subset of the history, which excludes the user too.
        self._overlap_limits = 0.9999 * norms[None]
        self._users_per_item = get_row_degrees(statistics.item_users)

    def build_vote_matrix(self) -> sp.csr_array:
        statistics, user_items = self.statistics, self.statistics.user_items
        votes = statistics.user_degrees[get_row_indices(user_items)] ** -0.5
        votes *= (statistics.item_degrees**-0.1)[user_items.indices]
        if statistics.has_timestamps:
            votes *= (
                statistics.compute_trend_weights()[user_items.indices] * user_items.data.clip(max=1) ** 0.3
            )
        return replace_values(user_items, votes)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> np.ndarray:
        voter_counts, user_items = friend_counts + self.settings.user_neighbours, self.statistics.user_items
        return histories @ self._users_per_item + voter_counts * user_items.nnz / user_items.shape[0]

    def find_neighbours(self, users: UserBatch) -> sp.csr_array:
        """Return each user's largest cosines as (batch, users). An item has weight 1 / sqrt(its degree)."""
        if self.name not in users.cache:
            weights = self.statistics.item_degrees[users.histories.indices] ** -0.5
            weighted, k = replace_values(users.histories, weights), self.settings.user_neighbours
            overlaps = multiply_top_k(weighted, self._item_users, k, limits=self._overlap_limits)
            users.cache[self.name] = normalize_row_sums(overlaps, sum_by_row(weighted, weights) ** 0.5)
        return users.cache[self.name]

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        neighbours = self.find_neighbours(users)
        weights = normalize_row_sums(replace_values(neighbours, neighbours.data**1.5))
        if users.friends.nnz:
            weights = weights + _FRIEND_WEIGHT * users.friends
        return normalize_row_sums(weights, weights @ vote_totals)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        neighbours = self.find_neighbours(users)
        paths = candidates.targets.find_paths(neighbours, self.statistics.user_items)
        cosines, squares = neighbours.data, neighbours.data**2
        pair = {
            "count": paths.sum(),
            "sum": paths.sum(factors=cosines / self.statistics.user_degrees[neighbours.indices] ** 0.5),
            "squares": paths.sum(factors=squares),
            "fourth powers": paths.sum(factors=squares**2) ** 0.5,
            "max": paths.max(factors=cosines),
        }
        if not self.statistics.has_timestamps:
            return Features(pair)
        recency_pair = {
            "recent": paths.sum(paths.second_weights, squares),
            "latest": paths.sum((np.minimum(paths.second_weights, 1) ** 2) ** 2, squares),
        }
        return Features(pair, recency_pair)

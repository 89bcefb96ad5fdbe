"""The most popular items as candidates, and the degrees of users and items as features."""

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees, row_means
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import keep_top_k, normalize_row_sums
from recbole_h2o.ops.slicing import wrap_csr

# Vote totals, where the similar users' is 1. Without timestamps, popular items only pad candidate sets.
_STATIC_VOTE_TOTAL, _RECENT_VOTE_TOTAL = 1e-6, 0.3


class Popularity(Source):
    name = "popularity"

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._log_item_degrees = np.log(statistics.item_degrees)
        self._user_activity_by_item = row_means(statistics.item_users) @ np.log(statistics.user_degrees)

    def build_vote_matrix(self) -> sp.csr_array:
        popularity = sp.csr_array(self.statistics.item_popularity[None])
        return normalize_row_sums(keep_top_k(popularity, 2 * self.settings.candidates))

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        # With no other votes and no timestamps, the ranker would have no feature to order popular items by.
        weights = np.where(self.statistics.has_timestamps, _RECENT_VOTE_TOTAL, _STATIC_VOTE_TOTAL * has_votes)
        row_starts = np.arange(len(weights) + 1, dtype=np.int32)
        return wrap_csr(weights.astype(np.float32), 0 * row_starts[1:], row_starts, (len(weights), 1))

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        return Features(
            user=[
                np.log1p(get_row_degrees(users.histories)),
                np.log1p(get_row_degrees(users.friends)),
                users.average(self._log_item_degrees),
            ],
            item=[self._log_item_degrees[candidates.items], self._user_activity_by_item[candidates.items]],
        )

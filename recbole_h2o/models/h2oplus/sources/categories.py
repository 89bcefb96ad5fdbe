"""Categories: how frequent a candidate's categories are in the history, relative to all interactions."""

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees, get_row_degrees, get_row_indices, row_means
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch

_PRIOR_WEIGHT = 3  # in interactions; shrinks the lifts of a short history towards 1


class Categories(Source):
    name = "categories"
    supports_last_order_folds = True

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return settings.use_categories and graphs.categories.nnz > 0

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        interactions = statistics.graphs.interactions
        self._memberships = row_means(statistics.graphs.categories)
        category_counts = get_column_degrees(interactions) @ self._memberships
        self._frequencies = (category_counts + 1) / max(interactions.nnz, 1)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return len(self._frequencies)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        items = candidates.items
        scaled_counts = (users.histories @ self._memberships).toarray() / self._frequencies
        lifts = (scaled_counts + _PRIOR_WEIGHT) / (get_row_degrees(users.histories)[:, None] + _PRIOR_WEIGHT)
        memberships = self._memberships[items.ravel()]
        pair_indices = get_row_indices(memberships)
        terms = memberships.data * lifts[pair_indices // items.shape[1], memberships.indices]
        mean_lifts = np.bincount(pair_indices, terms, items.size).astype(np.float32)
        return Features(pair={"lift": mean_lifts.reshape(items.shape)})

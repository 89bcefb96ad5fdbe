"""Item-based co-occurrence: the items that share most users with those of the history."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.chunks import iter_slices, map_in_threads
from recbole_h2o.ops.neighbours import ItemCosines, normalize_row_sums, replace_values
from recbole_h2o.ops.scoring import Profile

_VOTE_TOTAL = 0.7  # where the similar users' is 1
_ITEMS_PER_BLOCK = 1024
_CSR_ARRAYS = ("data", "indices", "indptr")


def load_item_similarities(fitted: dict[str, Tensor]) -> sp.csr_array:
    """Return the (items, items) cosines that `SimilarItems.fit` put in `fitted`."""
    values, columns, row_starts = (fitted[f"similar_items.{name}"].cpu().numpy() for name in _CSR_ARRAYS)
    return sp.csr_array((values, columns, row_starts), (len(row_starts) - 1,) * 2)


class SimilarItems(Source):
    name = "similar items"

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return the CSR arrays of each item's `item_neighbours` largest cosines to other items."""
        item_cosines = ItemCosines(graphs.interactions)
        blocks = map_in_threads(
            lambda items: item_cosines.find_top_k(items, settings.item_neighbours),
            list(iter_slices(graphs.interactions.shape[1], _ITEMS_PER_BLOCK)),
        )
        cosines = sp.vstack(blocks, format="csr")
        return {f"similar_items.{name}": torch.from_numpy(getattr(cosines, name)) for name in _CSR_ARRAYS}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._similarities = load_item_similarities(fitted)
        self._neighbour_counts = get_row_degrees(self._similarities)

    def build_vote_matrix(self) -> sp.csr_array:
        statistics, similarities = self.statistics, self._similarities
        votes = similarities.data * (statistics.item_degrees**0.2)[similarities.indices]
        if statistics.has_timestamps:
            votes *= statistics.compute_trend_weights()[similarities.indices]
        return replace_values(similarities, votes)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> np.ndarray:
        return histories @ self._neighbour_counts

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        weights = replace_values(users.recency, users.recency.data**0.5)
        return normalize_row_sums(weights, weights @ vote_totals / _VOTE_TOTAL)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        paths = candidates.targets.find_paths(users.recency, self._similarities)
        recency, cosines = users.recency.data, paths.second_weights
        squares, degree_roots = cosines**2, self.statistics.item_degrees[users.recency.indices] ** 0.5
        pair = {
            "count": paths.sum(),
            "sum": paths.sum(cosines),
            "squares": paths.sum(squares) ** 0.5,
            "max": paths.max(cosines),
            # Conditional probabilities of one item given the other, up to a factor of the candidate's degree.
            "probability sum": paths.sum(cosines, 1 / degree_roots),
            "max probability": paths.max(cosines, 1 / degree_roots),
            "max reverse probability": paths.max(cosines, degree_roots),
        }
        if not self.statistics.has_history_recency:
            return Features(pair)
        recency_pair = {
            "recent": paths.sum(squares, recency),
            "max recent": paths.max(cosines, recency**0.5),
        }
        return Features(pair, recency_pair)

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Divide `contributions` among the history's items, in proportion to their cosines."""
        history = profile.history.indices
        cosines = torch.from_numpy(self._similarities[history][:, items.numpy()].toarray().T)
        return Part(self.name, "item", history, contributions * normalize(cosines, p=1))

"""EASE over all items, pruned to each item's largest weights."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import normalize_row_sums
from recbole_h2o.ops.regression import fit_sparse_regression
from recbole_h2o.ops.scoring import Profile

_CSR_ARRAYS = ("data", "indices", "indptr")


class FullRegression(Source):
    name = "full regression"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return settings.regression_neighbours > 0

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        weights = fit_sparse_regression(graphs.interactions, settings.regression_neighbours, device)
        return {f"full_regression.{name}": torch.from_numpy(getattr(weights, name)) for name in _CSR_ARRAYS}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        arrays = tuple(fitted[f"full_regression.{name}"].cpu().numpy() for name in _CSR_ARRAYS)
        self._weights = sp.csr_array(arrays, (len(statistics.item_degrees),) * 2)
        self._weight_counts = get_row_degrees(self._weights)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> np.ndarray:
        return histories @ self._weight_counts

    def build_vote_matrix(self) -> sp.csr_array:
        return self._weights.maximum(0)

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        return normalize_row_sums(users.histories, users.histories @ vote_totals)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        paths = candidates.targets.find_paths(users.histories, self._weights)
        weights = paths.second_weights
        positive_weights = weights.clip(min=0)
        return Features(
            pair={
                "sum": paths.sum(weights),
                "positive sum": paths.sum(positive_weights),
                "squares": paths.sum(positive_weights**2) ** 0.5,
                "max": paths.max(positive_weights),
            }
        )

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Divide `contributions` among the history's items, in proportion to their positive weights.

        An item with only negative weights has its contribution divided by their magnitudes.
        """
        history = profile.history.indices
        weights = torch.from_numpy(self._weights[history][:, items.numpy()].toarray().T)
        weights = torch.where((weights > 0).any(dim=1, keepdim=True), weights.relu(), -weights)
        return Part(self.name, "item", history, contributions * normalize(weights, p=1))

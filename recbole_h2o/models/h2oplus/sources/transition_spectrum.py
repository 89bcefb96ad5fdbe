"""Item vectors from the transitions, which also relate items that have never been adjacent."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.features import normalize_rows
from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.sequence_base import DECAYS, SequenceSource, compute_decay_weights
from recbole_h2o.models.h2oplus.sources.transitions import compute_transitions, load_transitions
from recbole_h2o.ops.row_products import score_rows, sum_rows

_VECTORS_KEY = "transitions.vectors"
_SELF_WEIGHT = 0.5  # shifts the spectrum, so that the iteration finds the largest positive eigenvalues
_POWER_ITERATIONS = 3


class TransitionSpectrum(SequenceSource):
    name = "transition spectrum"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return SequenceSource.is_supported(graphs, settings) and settings.spectral_rank > 0

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return unit vectors in the leading eigenvectors of the transitions in both directions."""
        transitions = compute_transitions(graphs)
        matrix = transitions + transitions.T
        matrix += sp.diags_array(np.float32(_SELF_WEIGHT) * (matrix.sum(axis=1) > 0))
        rank = max(min(settings.spectral_rank, matrix.shape[0] // 4), 1)
        basis = torch.randn(matrix.shape[0], rank)
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(torch.from_numpy(matrix @ (matrix @ basis.numpy()))).Q.contiguous()
        return {_VECTORS_KEY: torch.from_numpy(normalize_rows(matrix @ (matrix @ basis.numpy()))).to(device)}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._vectors = fitted[_VECTORS_KEY].cpu().numpy()
        # An item's own vector, and the mean vectors of its successors and of its predecessors.
        means = (normalize_rows(matrix @ self._vectors) for matrix in load_transitions(fitted))
        self._query_vectors = np.hstack([self._vectors, *means])

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return len(DECAYS) * self._query_vectors.shape[1]

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        histories = users.recency
        weights = np.stack([compute_decay_weights(histories, decay) for decay in DECAYS])
        sums = sum_rows(histories.indptr, histories.indices, weights, self._query_vectors).swapaxes(0, 1)
        queries = normalize_rows(sums.reshape(-1, 3 * len(DECAYS), self._vectors.shape[1]))
        return Features(trend=list(score_rows(queries, self._vectors, candidates.items)))

    def compute_similarities(self, history: np.ndarray, items: np.ndarray) -> np.ndarray:
        return (self._vectors[history] @ self._vectors[items].T).clip(min=0)

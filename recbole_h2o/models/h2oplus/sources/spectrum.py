"""The projection of a history on the leading eigenvectors of the normalised item graph."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.row_products import compute_norms, score_rows, sum_rows
from recbole_h2o.ops.sparse import to_tensor_like
from recbole_h2o.ops.spectrum import NormalizedGraph

DEGREE_POWER = 0.4
BASIS_KEY, _EIGENVALUES_KEY = "spectrum.basis", "spectrum.values"
_SUBSPACE_ITERATIONS = 1


def project_histories(histories: sp.csr_array, item_degrees: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the (batch, rank) coordinates of degree-weighted `histories` in the (items, rank) `basis`."""
    weights = item_degrees[None, histories.indices] ** -DEGREE_POWER
    return sum_rows(histories.indptr, histories.indices, weights, basis)[0]


class Spectrum(Source):
    name = "spectrum"
    supports_next_item = False

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return the eigenvalues in descending order, and their eigenvectors."""
        # With most of the eigenvectors, a history would only reconstruct itself.
        rank = min(settings.spectral_rank, min(graphs.interactions.shape) // 4)
        graph = NormalizedGraph(graphs.interactions).to(device)
        eigenvalues, basis = graph.compute_eigenpairs(rank, _SUBSPACE_ITERATIONS)
        return {
            _EIGENVALUES_KEY: to_tensor_like(eigenvalues, basis).flip(0),
            BASIS_KEY: basis.flip(1).contiguous(),
        }

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._basis, eigenvalues = (fitted[key].cpu().numpy() for key in (BASIS_KEY, _EIGENVALUES_KEY))
        rank = len(eigenvalues)
        self._gains = np.stack([*(np.arange(rank) < rank // divisor for divisor in (16, 4, 1)), eigenvalues])
        self._norms, self._item_weights = compute_norms(self._basis), statistics.item_degrees**DEGREE_POWER

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        if not self._basis.shape[1]:
            return Features()
        item_degrees = self.statistics.item_degrees
        queries = project_histories(users.histories, item_degrees, self._basis)[:, None] * self._gains
        products = score_rows(queries, self._basis, candidates.items)
        scores = products * self._item_weights[candidates.items]
        pair = dict(zip(("low rank", "middle rank", "full rank", "weighted"), scores, strict=True))
        return Features(pair | {"cosine": products[2] / self._norms[candidates.items]})

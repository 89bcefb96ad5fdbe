"""Polynomials and leading eigenvectors of P = A'A, where A = D_U^-1/2 R D_I^-1/2."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.ops.chunks import get_chunk_size
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.sparse import Edges

MIN_SIGNALS_PER_CHUNK = 32
_MAX_GAIN = 1e4  # of one eigenvector over another in an iteration, so that float32 represents both


class NormalizedGraph(Edges):
    """The symmetrically normalised (users, items) matrix A."""

    def __init__(self, interactions: sp.csr_array) -> None:
        item_degrees = get_column_degrees(interactions).astype(float)
        weights = (
            get_row_degrees(interactions)[get_row_indices(interactions)] * item_degrees[interactions.indices]
        ) ** -0.5
        super().__init__(
            sp.csr_array((weights, interactions.indices, interactions.indptr), interactions.shape)
        )

    def apply_chebyshev_filter(self, signals: Tensor, coefficients: Sequence[float], span: float) -> Tensor:
        """Return sum_k c_k T_k(x) times the (items, n) `signals`.

        Here x = I - 2P / `span`, c holds the `coefficients`, and T_k+1 = 2x T_k - T_k-1.
        """
        previous_term, term, total = None, signals, coefficients[0] * signals
        for coefficient in coefficients[1:]:
            product = self.sum_by_column(self @ term)
            torch.add(term, product, alpha=-2 / span, out=product)
            previous_term, term = term, product if previous_term is None else product.lerp_(previous_term, -1)
            total.add_(term, alpha=coefficient)
        return total

    def get_signal_chunk_size(self) -> int:
        return get_chunk_size(self.weights.device, sum(self.shape), MIN_SIGNALS_PER_CHUNK)

    def compute_eigenpairs(self, rank: int, iterations: int) -> tuple[np.ndarray, Tensor]:
        """Return P's `rank` largest non-zero eigenvalues in ascending order, and their vectors as columns.

        This is subspace iteration, with a T_k that is bounded by 1 below the current Ritz values.
        """
        empty, (user_count, item_count) = self.weights.new_empty, self.shape
        if not rank:
            return np.empty(0), empty(item_count, 0)
        subspace_size = min(oversample_rank(rank), user_count, item_count)
        basis, eigenvalues, rotation = self._apply_rayleigh_ritz(
            self.sum_by_column(empty(user_count, subspace_size).normal_())
        )
        for _ in range(iterations):
            span = float(eigenvalues[0].clamp(1 / _MAX_GAIN, 0.5))
            degree = max(1, int(math.acosh(_MAX_GAIN) / math.acosh(2 / span - 1)))
            for columns in basis.split(self.get_signal_chunk_size(), dim=1):
                columns.copy_(self.apply_chebyshev_filter(columns.contiguous(), [0] * degree + [1], span))
            basis, eigenvalues, rotation = self._apply_rayleigh_ritz(basis)
        start = subspace_size - min(rank, int((eigenvalues > 1e-5).sum()))
        return eigenvalues[start:].double().cpu().numpy(), compute_inner_products(
            basis, rotation[:, start:].T
        )

    def _apply_rayleigh_ritz(self, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return an orthonormal basis of the span of `basis`, and P's ascending eigenpairs within it."""
        basis = torch.linalg.qr(basis).Q.contiguous()
        projected = (self @ basis).T
        eigenvalues, vectors = torch.linalg.eigh(compute_inner_products(projected, projected))
        return basis, eigenvalues, vectors


def oversample_rank(rank: int) -> int:
    """Return the subspace size for `rank` eigenvectors. The extra vectors speed up convergence."""
    return rank + rank // 4 + 8

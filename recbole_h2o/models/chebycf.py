"""ChebyCF: Kim et al., "Graph Spectral Filtering with Chebyshev Interpolation for Recommendation" (2025).

With A = D_U^-1/2 R D_I^-1/2, P = A'A and V the leading eigenvectors of P, a history r scores
r D_I^-beta [sum_k c_k T_k(I - 2P) + alpha VV'] D_I^beta.

The c_k interpolate (1 - sign(x) |x|^phi) / 2 at the Chebyshev nodes. Differences from the authors' code
(github.com/chanwoo0806/ChebyCF):
- That code samples the function at the extrema and treats them as the nodes.
- V comes from three rounds of subspace iteration from a random start, so its last vectors are approximate and
  seeds differ slightly.
- Outside V, a shorter polynomial approximates the sum, unless the filter is so steep that this would magnify
  the error in V.
- With at most 8,192 items, and no fewer users, the filter is stored as an item-to-item matrix.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.polynomial import Chebyshev
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.models.base import DATA_SIZE_LABEL, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.scoring import HistoryScorer, ItemToItem, Scorer
from recbole_h2o.ops.sparse import Edges, to_tensor_like
from recbole_h2o.ops.spectrum import MIN_SIGNALS_PER_CHUNK, NormalizedGraph, oversample_rank
from recbole_h2o.settings.schema import Count, Positive, Schema, Weight, Whole

_MAX_TABULATED_ITEMS = 8192  # 256 MiB
_SUBSPACE_ITERATIONS = 3
_MAX_CORRECTION = 50  # A larger gain would magnify the error in V.
_COEFFICIENT_TOLERANCE = 1e-4  # in a transfer function, which runs from 0 to 1


def build_transfer_function(order: int, flatness: float) -> Chebyshev:
    """Return the polynomial in x = 1 - 2 lambda that equals the plateau function at the Chebyshev nodes."""
    return Chebyshev.interpolate(lambda x: (1 - np.sign(x) * np.abs(x) ** flatness) / 2, order)


class ChebyCF(GraphModel):
    class Settings(Schema):
        order: Count
        """The degree of the Chebyshev polynomial, the paper's K."""
        flatness: Positive
        """The exponent phi of the plateau function that the polynomial interpolates."""
        ideal_rank: Whole
        """The number of eigenvectors in V, the paper's eta."""
        ideal_weight: Weight
        """The weight alpha of the projection on V."""
        degree_power: Weight
        """The exponent beta of the item degrees."""

    settings: Settings
    degree_scales: Tensor

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        item_degrees = get_column_degrees(graphs.interactions).clip(min=1).astype(float)
        self.graph = NormalizedGraph(graphs.interactions)
        scales = torch.tensor(item_degrees**settings.degree_power, dtype=torch.float32)
        self.register_buffer("degree_scales", scales, persistent=False)

    def fit(self) -> dict[str, Tensor]:
        """Split the filter into a gain for each vector of V, and a polynomial for the other eigenvectors.

        Their eigenvalues span only part of [0, 1], where fewer terms give the same function.
        """
        settings = self.settings
        eigenvalues, basis = self.graph.compute_eigenpairs(settings.ideal_rank, _SUBSPACE_ITERATIONS)
        span = eigenvalues.min(initial=1)
        transfer = build_transfer_function(settings.order, settings.flatness)
        truncated = transfer.convert(domain=[1 - 2 * span, 1]).trim(_COEFFICIENT_TOLERANCE)
        corrections = transfer(1 - 2 * eigenvalues) - truncated(1 - 2 * eigenvalues)
        if np.abs(corrections).max(initial=0) > _MAX_CORRECTION:
            truncated, span, corrections = transfer, 1.0, 0 * corrections
        gains = settings.ideal_weight + corrections
        arrays = {"gains": gains, "coefficients": truncated.coef, "span": np.array([span])}
        fitted = {"basis": basis} | {name: to_tensor_like(array, basis) for name, array in arrays.items()}
        if _is_tabulated(self.user_count, self.item_count):
            return {
                "item_to_item": self._filter_histories(sp.eye_array(self.item_count, format="csr"), **fitted)
            }
        return fitted

    def encode(self) -> Scorer:
        if "item_to_item" in self.fitted:
            return ItemToItem(self.graphs, self.fitted["item_to_item"])
        return _GraphFilterScorer(self.graphs, partial(self._filter_histories, **self.fitted))

    def _filter_histories(
        self, histories: sp.csr_array, basis: Tensor, gains: Tensor, coefficients: Tensor, span: Tensor
    ) -> Tensor:
        """Return the (n, items) scores of (n, items) `histories`."""
        scales, polynomial = self.degree_scales, (coefficients.tolist(), span.item())
        edges = Edges(histories).to(scales.device)
        if len(gains):
            scores = compute_inner_products(edges.sum_by_row(basis, 1 / scales[edges.columns]) * gains, basis)
        else:
            scores = scales.new_zeros(histories.shape)
        for chunk in iter_slices(len(scores), self.graph.get_signal_chunk_size()):
            edges = Edges(histories[chunk]).to(scales.device)
            signals = scales.new_zeros(edges.shape[::-1])
            signals[edges.columns, edges.rows] = 1 / scales[edges.columns]
            scores[chunk].add_(self.graph.apply_chebyshev_filter(signals, *polynomial).T).mul_(scales)
        return scores

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        subspace_size = min(oversample_rank(settings["ideal_rank"]), sizes.users, sizes.items)
        table_size = _is_tabulated(sizes.users, sizes.items) * sizes.items**2
        return {
            "ideal_rank": (3 * sizes.items + sizes.users + 4 * subspace_size) * subspace_size,
            "the number of items": table_size + 6 * MIN_SIGNALS_PER_CHUNK * sizes.nodes,
            DATA_SIZE_LABEL: 16 * sizes.rows,
        }


def _is_tabulated(user_count: int, item_count: int) -> bool:
    """Return whether to store the filter as an item-to-item table, in place of filtering each history."""
    return item_count <= min(user_count, _MAX_TABULATED_ITEMS)


@dataclass(frozen=True)
class _GraphFilterScorer(HistoryScorer):
    filter_histories: Callable[[sp.csr_array], Tensor]

    def score_histories(self, histories: sp.csr_array) -> Tensor:
        return self.filter_histories(histories)

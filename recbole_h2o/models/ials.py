"""IALS: Hu, Koren and Volinsky, "Collaborative Filtering for Implicit Feedback Datasets" (ICDM 2008).

It minimises sum c (p - x.y)^2 + reg_weight (|X|^2 + |Y|^2) over all pairs. The preference p is 1 for a pair
with an event, and the confidence is c = 1 + alpha log2(1 + r), where r is the sum of its events' weights.

Warm-started conjugate-gradient steps, in the basis that whitens the Gram matrix, replace each exact solve.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import DATA_SIZE_LABEL, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.neighbours import replace_values
from recbole_h2o.ops.scoring import Encoded, Profile
from recbole_h2o.ops.sparse import Edges, to_index_tensor, to_tensor_like
from recbole_h2o.settings.schema import Count, Positive, Schema, Weight

# Each block's Edges has an index with one entry per column, so the number of blocks is bounded.
_MAX_BLOCKS = 32


class IALS(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The dimension of the embeddings."""
        reg_weight: Positive
        """The weight of the L2 penalty."""
        alpha: Weight
        """Scales the confidence of an interaction. The implicit library's alpha is this plus 1. The
        default suits sparse data, and dense data gains from a lower value."""
        sweeps: Count
        """How often the items and then the users are solved."""
        solver_steps: Count
        """The conjugate-gradient steps in each solve."""

    settings: Settings
    penalty: Tensor
    uses_weights = uses_event_types = True

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        penalty = settings.reg_weight * torch.eye(settings.embedding_size)
        self.register_buffer("penalty", penalty, persistent=False)

    def fit(self) -> dict[str, Tensor]:
        weights = _compress_weights(self.graphs.weighted_interactions)
        user_blocks = self._split_into_blocks(weights)
        item_blocks = self._split_into_blocks(sp.csr_array(weights.T))
        embedding_size = self.settings.embedding_size
        users = self.penalty.new_empty(self.user_count, embedding_size).normal_(std=0.01)
        items = self.penalty.new_zeros(self.item_count, embedding_size)
        for _ in range(self.settings.sweeps):
            self._update_factors(items, users, item_blocks)
            self._update_factors(users, items, user_blocks)
        return {"users": users, "items": items, "gram": self._compute_gram(items)}

    def encode(self) -> Encoded:
        return Encoded(self.fitted["users"], self.fitted["items"])

    def newcomer_scores(self, encoded: Encoded, profile: Profile) -> Tensor:
        """Fold the user in: solve their least-squares problem exactly, with the item factors fixed."""
        history, items = profile.history, encoded.items
        if profile.users is not None:
            weights = self.graphs.weighted_interactions[profile.users]
            history = weights + (history > weights.sign())  # An item that only the basket has gets weight 1.
        if not history.nnz:
            return super().newcomer_scores(encoded, profile)
        alphas = self.settings.alpha * to_tensor_like(_compress_weights(history).data, items)
        history_factors = items[to_index_tensor(history.indices, items.device)]
        system = self.fitted["gram"] + alphas * history_factors.T @ history_factors
        return encoded.score_queries(torch.linalg.solve(system, (1 + alphas) @ history_factors)[None])

    def _split_into_blocks(self, matrix: sp.csr_array) -> list[Edges]:
        """Split the rows of `matrix` into blocks whose temporary tensors fit in the CPU cache."""
        device, row_count = self.penalty.device, matrix.shape[0]
        block_size = get_chunk_size(
            device, 4 * self.settings.embedding_size, min_size=row_count // _MAX_BLOCKS + 1
        )
        return [Edges(matrix[block]).to(device) for block in iter_slices(row_count, block_size)]

    def _compute_gram(self, factors: Tensor) -> Tensor:
        return compute_inner_products(factors.T, factors.T) + self.penalty

    def _update_factors(self, factors: Tensor, fixed: Tensor, blocks: list[Edges]) -> None:
        """Move each row x of `factors` towards the solution of (G + sum a y y') x = sum (1 + a) y.

        G is the Gram matrix of `fixed`, the sums are over the row's edges, and a is alpha times an edge's
        weight. In the basis where G is the identity, a step needs no dense product, and few steps are enough.
        """
        root, inverse = compute_whitening(self._compute_gram(fixed))
        alpha, steps = self.settings.alpha, self.settings.solver_steps
        whitened = compute_inner_products(fixed, inverse)
        for edges, block in zip(blocks, factors.split([edges.shape[0] for edges in blocks]), strict=True):
            solved = solve_conjugate_gradients(
                edges, compute_inner_products(block, root.T), whitened, alpha, steps
            )
            block.copy_(compute_inner_products(solved, inverse.T))

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        embedding_size = settings["embedding_size"]
        return {
            "embedding_size": (sizes.nodes + 2 * max(sizes.users, sizes.items) + 12 * embedding_size)
            * embedding_size,
            DATA_SIZE_LABEL: 24 * sizes.rows + 2 * _MAX_BLOCKS * sizes.nodes,
        }


def _compress_weights(weights: sp.csr_array) -> sp.csr_array:
    """Return log2(1 + weight), which leaves a weight of 1 unchanged and limits that of a bulk order."""
    return replace_values(weights, np.log2(1 + weights.data))


def compute_whitening(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factor of `gram`, and its inverse."""
    root = torch.linalg.cholesky(gram.double())
    return root.to(gram.dtype), root.inverse().to(gram.dtype)


def solve_conjugate_gradients(
    edges: Edges, factors: Tensor, fixed: Tensor, alpha: float, steps: int
) -> Tensor:
    """Update `factors` in place by `steps` iterations, and return them. They and `fixed` are whitened."""
    tiny = torch.finfo(factors.dtype).tiny
    alphas = alpha * edges.weights
    residual = edges.sum_by_row(fixed, 1 + alphas - alphas * edges.dot(factors, fixed)).sub_(factors)
    direction, error = residual.clone(), _compute_squared_norms(residual)
    for steps_left in reversed(range(steps)):
        edge_products = edges.dot(direction, fixed)
        curvature = _compute_squared_norms(direction)
        curvature[:, 0].index_add_(0, edges.rows, edges.weights * edge_products.square(), alpha=alpha)
        step_size = error / (curvature + tiny)
        factors.addcmul_(step_size, direction)
        if steps_left:
            residual.addcmul_(
                step_size, edges.sum_by_row(fixed, alphas * edge_products).add_(direction), value=-1
            )
            previous_error, error = error, _compute_squared_norms(residual)
            direction = torch.addcmul(residual, error / (previous_error + tiny), direction)
    return factors


def _compute_squared_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).square_()

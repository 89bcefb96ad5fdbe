"""H2OPlus's item-to-item regression, which captures pairwise detail that low-rank embeddings lose."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices, map_in_threads
from recbole_h2o.ops.neighbours import replace_values
from recbole_h2o.ops.row_products import sum_rows
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.ops.sparse import Edges, to_index_tensor
from recbole_h2o.ops.transfer import move_to_device

# Added to the norm of a user's scores, so that normalising scores near 0 does not amplify noise.
_NORM_FLOOR = 0.02
# In `fit_sparse_regression`, an item's penalty is the first plus the second times its weighted count.
_SPARSE_PENALTY, _SPARSE_RELATIVE_PENALTY = 25.0, 0.6
_SOLVER_STEPS = 6
_SOLVER_COLUMNS = 32


def compute_user_weights(interactions: sp.csr_array) -> np.ndarray:
    """Return 1 / sqrt(degree) for each user, scaled to a mean of 1 over the interactions."""
    degrees = get_row_degrees(interactions)
    weights = degrees.clip(min=1) ** -0.5
    return (weights * max(degrees.sum(), 1) / max(weights @ degrees, 1)).astype(np.float32)


def build_design_matrix(graphs: Graphs) -> sp.csr_array:
    """Return the (users, items) matrix that the regression is fitted on. It is binary without timestamps."""
    return replace_values(graphs.interactions, graphs.recency.data**0.5)


class ItemRegression(nn.Module):
    """EASE's closed form on the most popular items only, so that its cost is bounded."""

    precision: Tensor
    item_columns: Tensor  # (items,): each item's column in `precision`, or len(items) if it has none

    def __init__(self, items: np.ndarray, precision: Tensor, item_count: int) -> None:
        super().__init__()
        self.items = items
        item_columns = np.full(item_count, len(items))
        item_columns[items] = np.arange(len(items))
        self.register_buffer("precision", precision, persistent=False)
        self.register_buffer("item_columns", to_index_tensor(item_columns), persistent=False)

    @classmethod
    def fit(
        cls, interactions: sp.csr_array, max_items: int, penalty: float, device: torch.device | None = None
    ) -> Self:
        """Fit on at most `max_items` items, each of which has at least two users."""
        degrees = get_column_degrees(interactions)
        items = np.argsort(-degrees, kind="stable")[:max_items]
        items = np.sort(items[degrees[items] > 1])
        histories = interactions[:, items]
        gram = torch.from_numpy(
            (histories.T @ histories.multiply(compute_user_weights(interactions)[:, None])).toarray()
        ).to(device)
        # A penalty that grows with an item's count suits dense and sparse data alike.
        gram.diagonal().mul_(2).add_(penalty)
        return cls(items, torch.cholesky_inverse(torch.linalg.cholesky(gram)).contiguous(), len(degrees))

    def to_tensors(self) -> dict[str, Tensor]:
        return {"regression.items": to_index_tensor(self.items), "regression.precision": self.precision}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], item_count: int) -> Self:
        precision = tensors["regression.precision"]
        return cls(tensors["regression.items"].cpu().numpy(), precision, item_count).to(precision.device)

    def build_edges(self, histories: sp.csr_array) -> Edges:
        """Return the regressed items' columns of (users, items) `histories`, on the CPU."""
        return Edges(histories[:, self.items])

    def compute_scores(self, seen: Edges, left_out: tuple[Edges, Tensor] | None = None) -> Tensor:
        """Return (users, regressed items) scores for `seen`, a result of `build_edges`. Seen items score 0.

        left_out: each user's row of the design matrix minus `seen`, and their weight in the fit. Each user
        is then scored by a fit without their row, at the same penalties, since that row holds their targets.
        """
        products, diagonal = seen @ self.precision, self.precision.diagonal()
        if left_out is not None:
            # Sherman-Morrison: without row x of weight w, P becomes P + w Px x'P / (1 - w x'Px).
            remainder, weights = left_out[0], left_out[1][:, None]
            full_products = (remainder @ self.precision).add_(products)
            seen_products = _compute_row_products(seen, full_products)
            factor = weights / (
                1 - weights * (seen_products + _compute_row_products(remainder, full_products))
            )
            products.addcmul_(full_products, factor * seen_products)
            diagonal = torch.addcmul(diagonal, full_products.square_(), factor)
        return products.div_(-diagonal).index_put_((seen.rows, seen.columns), products.new_zeros(()))

    def compute_log_scores(self, seen: Edges, left_out: tuple[Edges, Tensor] | None = None) -> Tensor:
        """Return the normalised scores on a signed log scale, and a last column of 0 for all other items."""
        if not len(self.items):
            return self.precision.new_zeros(seen.shape[0], 1)
        scores = self.compute_scores(seen, left_out)
        scores *= scores.shape[1] ** 0.5 / (scores.norm(dim=1, keepdim=True) + _NORM_FLOOR)
        return nn.functional.pad(scores.abs().log1p_().copysign_(scores), (0, 1))

    def score_items(self, histories: sp.csr_array, weights: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return (Q, users, c): `compute_log_scores` at the (users, c) `items`, on the CPU.

        weights: (Q, entries). Each row replaces the values of `histories`, and all share one pass over P.
        """
        if not (column_count := len(self.items)):
            return np.zeros((len(weights), *items.shape), np.float32)
        item_columns, precision = self.item_columns.numpy(), self.precision.numpy()
        columns = item_columns[histories.indices]
        entries = np.flatnonzero(columns < column_count)
        rows, columns = get_row_indices(histories)[entries], columns[entries]
        scores = sum_rows(np.searchsorted(entries, histories.indptr), columns, weights[:, entries], precision)
        scores *= self._column_scales
        scores[:, rows, columns] = 0
        scales = column_count**0.5 / (np.sqrt(np.vecdot(scores, scores)) + _NORM_FLOOR)
        columns = item_columns[items]
        positions = np.minimum(columns, column_count - 1) + column_count * np.arange(len(items))[:, None]
        scores = scores.reshape(len(weights), -1).take(positions, axis=1) * scales[:, :, None]
        return np.copysign(np.log(1 + np.abs(scores)), scores) * (columns < column_count)

    @cached_property
    def _column_scales(self) -> np.ndarray:
        return -1 / self.precision.numpy().diagonal()


def fit_sparse_regression(interactions: sp.csr_array, max_weights: int, device: torch.device) -> sp.csr_array:
    """Return EASE's (items, items) weights, with the `max_weights` largest magnitudes in each row.

    Rows of the precision matrix P are solved by conjugate gradients, so no dense Gram matrix is allocated.
    """
    item_count = interactions.shape[1]
    user_weights = get_row_degrees(interactions).clip(min=1) ** -0.25
    edge_weights = user_weights[get_row_indices(interactions)]
    counts = np.bincount(interactions.indices, edge_weights, item_count)
    # With S = penalties^-1/2 and Z = W^1/2 X S, P = S (I + Z'Z)^-1 S.
    scales = (_SPARSE_PENALTY + _SPARSE_RELATIVE_PENALTY * counts).astype(np.float32) ** -0.5
    design = Edges(replace_values(interactions, edge_weights**0.5 * scales[interactions.indices])).to(device)
    k = min(max_weights, item_count - 1)

    def solve_rows(block: slice) -> tuple[Tensor, Tensor, Tensor]:
        items = torch.arange(item_count, device=device)[block]
        residual = design.weights.new_zeros(item_count, len(items)).scatter_(0, items[None], 1)
        rows = _solve_ridge_system(design, residual).T.contiguous()
        diagonal = rows.gather(1, items[:, None])[:, 0]
        rows.scatter_(1, items[:, None], 0)
        columns = rows.abs().topk(k, sorted=False).indices
        return rows.gather(1, columns), columns.int(), diagonal

    chunk_size = get_chunk_size(device, 4 * sum(interactions.shape), _SOLVER_COLUMNS) // 16 * 16
    blocks = list(iter_slices(item_count, chunk_size))
    results = map_in_threads(solve_rows, blocks) if device.type == "cpu" else map(solve_rows, blocks)
    values, columns, diagonal = (torch.cat(tensors).cpu().numpy() for tensors in zip(*results, strict=True))
    weights = -values * scales[:, None] / (scales * diagonal)[columns]  # -P_ij / P_jj
    row_starts = np.arange(item_count + 1, dtype=np.int32) * k
    matrix = sp.csr_array((weights.ravel(), columns.ravel(), row_starts), (item_count,) * 2)
    matrix.eliminate_zeros()
    return matrix


def _solve_ridge_system(design: Edges, residual: Tensor) -> Tensor:
    """Approximate (I + Z'Z)^-1 `residual` for the matrix Z = `design`. `residual` is overwritten."""
    tiny = torch.finfo(residual.dtype).tiny
    solution, direction = torch.zeros_like(residual), residual.clone()
    error = residual.square().sum(dim=0)
    for _ in range(_SOLVER_STEPS):
        product = design.sum_by_column(design @ direction).add_(direction)
        step_size = error / ((direction * product).sum(dim=0) + tiny)
        solution.addcmul_(direction, step_size)
        residual.addcmul_(product, step_size, value=-1)
        previous_error, error = error, torch.square(residual, out=product).sum(dim=0)
        torch.addcmul(residual, direction, error / (previous_error + tiny), out=direction)
    return solution


def _compute_row_products(edges: Edges, matrix: Tensor) -> Tensor:
    """Return the (n, 1) inner products of each row of `edges` with the same row of `matrix`."""
    terms = matrix[edges.rows, edges.columns] * edges.weights
    return matrix.new_zeros(len(matrix)).index_add_(0, edges.rows, terms)[:, None]


@dataclass(frozen=True)
class EncodedWithRegression(Encoded):
    """Inner-product scores plus a weighted regression term."""

    regression: ItemRegression
    regression_weights: Tensor  # (users, 1)
    histories: sp.csr_array

    def compute_regression_term(self, users: Tensor) -> Tensor:
        """Return the regression term of the scores of `users`, with the columns of `compute_log_scores`."""
        seen = move_to_device(self.regression.build_edges(self.histories[users.cpu().numpy()]), users.device)
        return self.regression.compute_log_scores(seen) * self.regression_weights[users]

    def scores(self, users: Tensor) -> Tensor:
        columns = to_index_tensor(self.regression.items, users.device).expand(len(users), -1)
        return super().scores(users).scatter_add_(1, columns, self.compute_regression_term(users)[:, :-1])

    def score_candidates(self, users: Tensor, candidates: Tensor) -> Tensor:
        chunk_size = get_chunk_size(users.device, len(self.regression.items))
        chunks = zip(
            users.split(chunk_size), self.regression.item_columns[candidates].split(chunk_size), strict=True
        )
        terms = [
            self.compute_regression_term(user_chunk).gather(1, columns) for user_chunk, columns in chunks
        ]
        return super().score_candidates(users, candidates) + torch.cat(terms)

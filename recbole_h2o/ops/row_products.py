"""Products with selected rows of a dense matrix, on the CPU. None of them copies the rows."""

import numpy as np

from recbole_h2o.ops.jit import (
    FloatMatrix,
    FloatTensor,
    IndexMatrix,
    Indices,
    OutputFloatTensor,
    compile_vectorized,
)


def validate_indices(indices: np.ndarray, vectors: np.ndarray) -> None:
    """Raise IndexError unless all `indices` are rows of `vectors`. Vectorised kernels do not check."""
    if indices.size and not 0 <= indices.min() <= indices.max() < len(vectors):
        raise IndexError(f"The indices {indices.min()} to {indices.max()} exceed {len(vectors)} vectors.")


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the norms of the rows of `vectors`, slightly raised so that they can be divisors."""
    return np.sqrt(np.vecdot(vectors, vectors)) + 1e-6


def score_rows(queries: np.ndarray, vectors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the (Q, batch, c) inner products of (batch, Q, d) `queries` and `vectors[indices]`."""
    validate_indices(indices, vectors)
    if queries.shape[::2] != (len(indices), vectors.shape[1]):
        raise ValueError(
            f"Queries of shape {queries.shape} do not match {indices.shape} and {vectors.shape}."
        )
    products = np.empty((queries.shape[1], *indices.shape), np.float32)
    _score_rows(queries, vectors, indices, products)
    return products


@compile_vectorized
def _score_rows(
    queries: FloatTensor, vectors: FloatMatrix, indices: IndexMatrix, products: OutputFloatTensor
) -> None:
    last = indices.shape[1] - 1
    for row in range(len(indices)):
        # Four vectors at a time, so that their cache misses overlap. The last one fills an incomplete group.
        for a in range(0, last + 1, 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            i, j, k, m = indices[row, a], indices[row, b], indices[row, c], indices[row, d]
            for query in range(len(products)):
                sum_a = sum_b = sum_c = sum_d = np.float32(0)
                for column in range(vectors.shape[1]):
                    weight = queries[row, query, column]
                    sum_a += weight * vectors[i, column]
                    sum_b += weight * vectors[j, column]
                    sum_c += weight * vectors[k, column]
                    sum_d += weight * vectors[m, column]
                products[query, row, a], products[query, row, b] = sum_a, sum_b
                products[query, row, c], products[query, row, d] = sum_c, sum_d


def sum_rows(starts: np.ndarray, indices: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return (Q, batch, d): each CSR matrix (`weights[q]`, `indices`, `starts`) times `vectors`."""
    validate_indices(indices, vectors)
    if weights.shape[1] != len(indices):
        raise ValueError(f"Weights of shape {weights.shape} do not match {len(indices)} indices.")
    sums = np.zeros((len(weights), len(starts) - 1, vectors.shape[1]), np.float32)
    _sum_rows(starts, indices, weights, vectors, sums)
    return sums


@compile_vectorized
def _sum_rows(
    starts: Indices, indices: Indices, weights: FloatMatrix, vectors: FloatMatrix, sums: OutputFloatTensor
) -> None:
    for row in range(len(starts) - 1):
        last = min(starts[row + 1], len(indices)) - 1
        for a in range(starts[row], last + 1, 4):  # as in `_score_rows`
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            i, j, k, m = indices[a], indices[b], indices[c], indices[d]
            for query in range(len(weights)):
                weight_a, weight_b = weights[query, a], weights[query, b] * np.float32(b > a)
                weight_c, weight_d = (
                    weights[query, c] * np.float32(c > b),
                    weights[query, d] * np.float32(d > c),
                )
                for column in range(vectors.shape[1]):
                    sums[query, row, column] += (
                        weight_a * vectors[i, column]
                        + weight_b * vectors[j, column]
                        + weight_c * vectors[k, column]
                        + weight_d * vectors[m, column]
                    )

"""iALS on a binary matrix, with each row solved in one compiled pass while its vectors are in the cache.

`models.ials` solves the same equations for weighted matrices, in tensor operations that also run on CUDA.
"""

import numpy as np
import scipy.sparse as sp

from recbole_h2o.ops.chunks import iter_slices, map_in_threads
from recbole_h2o.ops.jit import FloatMatrix, Indices, OutputFloatMatrix, compile_vectorized
from recbole_h2o.ops.row_products import validate_indices

_ROWS_PER_BLOCK = 2048


def refine_factors(
    matrix: sp.csr_array, factors: np.ndarray, vectors: np.ndarray, alpha: float, steps: int
) -> np.ndarray:
    """Update each row x of `factors` in place by `steps` of conjugate gradients, and return them.

    The system is (I + alpha Y'Y) x = (1 + alpha) Y'1, where Y holds the `vectors` in that row of `matrix`.
    """
    validate_indices(matrix.indices, vectors)
    if factors.shape != (matrix.shape[0], vectors.shape[1]):
        raise ValueError(f"Factors of shape {factors.shape} do not match {matrix.shape} and {vectors.shape}.")

    def refine_block(rows: slice) -> None:
        scratch = np.empty((3, vectors.shape[1]), np.float32)
        starts = matrix.indptr[rows.start :]
        _refine_factors(
            starts[: _ROWS_PER_BLOCK + 1], matrix.indices, vectors, alpha, steps, factors[rows], scratch
        )

    map_in_threads(refine_block, list(iter_slices(len(factors), _ROWS_PER_BLOCK)))
    return factors


@compile_vectorized
def _refine_factors(
    starts: Indices,
    indices: Indices,
    vectors: FloatMatrix,
    alpha: float,
    steps: int,
    factors: OutputFloatMatrix,
    scratch: OutputFloatMatrix,
) -> None:
    residual, direction, product = scratch[0], scratch[1], scratch[2]
    columns, zero, one, tiny = range(vectors.shape[1]), np.float32(0), np.float32(1), np.float32(1e-30)
    for row in range(len(factors)):
        neighbours, previous_error = indices[starts[row] : starts[row + 1]], one
        for column in columns:
            residual[column], direction[column] = -factors[row, column], 0
        for node in neighbours:
            score = zero
            for column in columns:
                score += vectors[node, column] * factors[row, column]
            for column in columns:
                residual[column] += (one + alpha - alpha * score) * vectors[node, column]
        for _ in range(steps):
            error = curvature = zero
            for column in columns:
                error += residual[column] * residual[column]
            momentum, previous_error = error / (previous_error + tiny), error
            for column in columns:
                product[column] = direction[column] = residual[column] + momentum * direction[column]
            for node in neighbours:
                score = zero
                for column in columns:
                    score += vectors[node, column] * direction[column]
                for column in columns:
                    product[column] += alpha * score * vectors[node, column]
            for column in columns:
                curvature += direction[column] * product[column]
            step_size = error / (curvature + tiny)
            for column in columns:
                factors[row, column] += step_size * direction[column]
                residual[column] -= step_size * product[column]

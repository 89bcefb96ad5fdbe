"""Slices of CSR matrices. scipy's indexing has a fixed cost that would dominate a request for one user."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.graphs import get_row_indices

_get_empty_matrix = lru_cache(maxsize=64)(sp.csr_array)


def wrap_csr(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, shape: tuple[int, int]
) -> sp.csr_array:
    """Return the matrix with these valid CSR arrays, without the checks of scipy's constructor."""
    matrix = object.__new__(sp.csr_array)  # With the next line, this is `copy.copy`, several times faster.
    vars(matrix).update(vars(_get_empty_matrix(shape)))
    matrix.data, matrix.indices, matrix.indptr = values, columns, starts.astype(columns.dtype, copy=False)
    return matrix


def build_empty_matrix(shape: tuple[int, int]) -> sp.csr_array:
    return wrap_csr(np.zeros(0, np.float32), np.zeros(0, np.int32), np.zeros(shape[0] + 1, np.int32), shape)


def add_matrices(left: sp.csr_array, right: sp.csr_array) -> sp.csr_array:
    """Return `left + right`, which is `right` itself if `left` is empty, as a new user's history is."""
    return left + right if left.nnz else right


def concatenate_columns(matrices: Sequence[sp.csr_array]) -> sp.csr_array:
    """Return `sp.hstack(matrices)`."""
    offsets = list(accumulate((matrix.shape[1] for matrix in matrices), initial=0))
    order = np.concatenate([get_row_indices(matrix) for matrix in matrices]).argsort(kind="stable")
    values = np.concatenate([matrix.data for matrix in matrices])
    columns = np.concatenate(
        [matrix.indices + offset for matrix, offset in zip(matrices, offsets, strict=False)]
    )
    starts = np.add.reduce([matrix.indptr for matrix in matrices])
    return wrap_csr(values[order], columns[order], starts, (matrices[0].shape[0], offsets[-1]))


def select_rows(matrix: sp.csr_array, rows: np.ndarray) -> sp.csr_array:
    """Return `matrix[rows]`, for non-negative `rows`."""
    if len(rows) != 1:
        return matrix[rows]
    start, end = indptr = matrix.indptr[rows[0] : rows[0] + 2]
    arrays = matrix.data[start:end].copy(), matrix.indices[start:end].copy(), indptr - start
    return wrap_csr(*arrays, (1, matrix.shape[1]))


def select_first_columns(matrix: sp.csr_array, column_count: int) -> sp.csr_array:
    """Return `matrix[:, :column_count]`, which may share memory with `matrix`."""
    if column_count >= matrix.shape[1]:
        return matrix
    if matrix.indices.max(initial=-1) >= column_count:
        return matrix[:, :column_count]
    return wrap_csr(matrix.data, matrix.indices, matrix.indptr, (matrix.shape[0], column_count))

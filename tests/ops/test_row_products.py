import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose

from recbole_h2o.models.ials import solve_conjugate_gradients
from recbole_h2o.ops import binary_als
from recbole_h2o.ops.row_products import score_rows, sum_rows
from recbole_h2o.ops.sparse import Edges

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(0, 0.2, (11, 37)).astype(np.float32)
VECTORS.flags.writeable = False  # as in a memory-mapped bundle
MATRIX = sp.csr_array(np.tri(10, 11, -1, np.float32)[:, RNG.permutation(11)])  # rows of 0 to 9 entries


@pytest.mark.parametrize("candidate_count", [0, 1, 4, 7])
def test_scores_are_inner_products_with_the_selected_rows(candidate_count):
    queries, indices = RNG.normal(size=(5, 3, 37)), RNG.integers(0, 11, (5, candidate_count))
    expected = np.einsum("bqd,bcd->qbc", queries, VECTORS[indices])
    assert_allclose(score_rows(queries, VECTORS, indices), expected, atol=1e-5)


def test_sums_are_one_sparse_product_for_each_weighting():
    weights = RNG.normal(size=(3, MATRIX.nnz))
    expected = [sp.csr_array((row, MATRIX.indices, MATRIX.indptr), MATRIX.shape) @ VECTORS for row in weights]
    assert_allclose(sum_rows(MATRIX.indptr, MATRIX.indices, weights, VECTORS), expected, atol=1e-5)


def test_factors_take_the_steps_of_ials_towards_the_exact_solution(monkeypatch):
    monkeypatch.setattr(binary_als, "_ROWS_PER_BLOCK", 4)
    initial = RNG.normal(size=(10, 37)).astype(np.float32)
    expected = solve_conjugate_gradients(Edges(MATRIX), torch.tensor(initial), torch.tensor(VECTORS), 3.0, 2)
    assert_allclose(binary_als.refine_factors(MATRIX, initial.copy(), VECTORS, 3.0, 2), expected, atol=1e-4)
    solutions = binary_als.refine_factors(MATRIX, initial, VECTORS, 3.0, 15)
    for solution, row in zip(solutions, MATRIX.toarray(), strict=True):
        vectors = VECTORS[row > 0]
        assert_allclose((np.eye(37) + 3 * vectors.T @ vectors) @ solution, 4 * vectors.sum(axis=0), atol=1e-4)


def test_indices_and_shapes_that_would_read_out_of_bounds_raise():
    with pytest.raises(IndexError):
        score_rows(np.ones((1, 1, 37)), VECTORS, np.array([[-1]]))
    with pytest.raises(IndexError):
        sum_rows(MATRIX.indptr, MATRIX.indices, np.ones((1, MATRIX.nnz)), VECTORS[:5])
    with pytest.raises(IndexError):
        binary_als.refine_factors(MATRIX, np.zeros((10, 37), np.float32), VECTORS[:5], 1.0, 1)
    with pytest.raises(ValueError, match="shape"):
        score_rows(np.ones((1, 1, 36)), VECTORS, np.array([[1]]))
    with pytest.raises(ValueError, match="shape"):
        sum_rows(MATRIX.indptr, MATRIX.indices, np.ones((1, 2)), VECTORS)
    with pytest.raises(ValueError, match="shape"):
        binary_als.refine_factors(MATRIX, np.zeros((10, 36), np.float32), VECTORS, 1.0, 1)

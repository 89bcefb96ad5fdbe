import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from recbole_h2o.ops.paths import PathTargets, multiply_to_dense, multiply_top_k
from recbole_h2o.ops.slicing import concatenate_columns, wrap_csr

seeded_property = settings(deadline=None, derandomize=True)  # The first call compiles.


def make_matrix(rng, shape, density):
    """Return small integers, whose sums are exact, tie and cancel."""
    return (rng.integers(-1, 4, shape) * (rng.random(shape) < density)).astype(np.float32)


@seeded_property
@given(seed=st.integers(0, 9999), k=st.integers(0, 14), density=st.sampled_from([0, 0.2, 0.9]))
def test_top_k_of_a_product_matches_the_dense_product(seed, k, density):
    rng = np.random.default_rng(seed)
    first, second, excluded = (make_matrix(rng, shape, density) for shape in [(6, 7), (7, 12), (6, 12)])
    excluded, limits = excluded > 2, rng.choice([0, 4, np.inf], (2, 12))
    assert_array_equal(multiply_to_dense(sp.csr_array(first), sp.csr_array(second)), first @ second)
    products = (first @ second)[:, None]
    for options, is_eligible in [
        ({}, True),
        ({"excluded": sp.csr_array(excluded), "limits": limits}, ~excluded[:, None] & (products <= limits)),
    ]:
        values = (products * is_eligible).clip(min=0).reshape(-1, 12)
        is_selected = (values[:, None] >= values[:, :, None]).sum(axis=2) <= k
        actual = multiply_top_k(sp.csr_array(first), sp.csr_array(second), k, **options)
        assert_array_equal(actual.toarray(), values * is_selected)
        assert actual.nnz == np.count_nonzero(values * is_selected)


@seeded_property
@given(seed=st.integers(0, 9999), density=st.sampled_from([0, 0.2, 0.9]))
def test_paths_are_the_terms_of_a_product_at_the_targets(seed, density):
    rng = np.random.default_rng(seed)
    first, second = (abs(make_matrix(rng, shape, density)) for shape in [(6, 7), (7, 9)])
    items = np.argsort(rng.random((6, 9)))[:, :5] * (np.arange(5) < rng.integers(0, 6, (6, 1)))
    paths = PathTargets(items, 9).find_paths(sp.csr_array(first), sp.csr_array(second))
    terms = np.take_along_axis(first[:, :, None] * second, items[:, None], axis=2) * (items[:, None] > 0)
    for arguments in [
        (paths.first_weights * paths.second_weights,),
        (paths.second_weights, first[first > 0]),
    ]:
        assert_allclose(paths.sum(*arguments), terms.sum(axis=1))
        assert_allclose(paths.max(*arguments), terms.max(axis=1))
    assert_allclose(paths.sum(), (terms > 0).sum(axis=1))
    assert_allclose(paths.sum(paths.via), np.arange(7) @ (terms > 0))


def test_pairs_are_found_among_the_targets_in_any_order():
    targets = PathTargets(np.array([[4, 2, 0], [2, 3, 1]]), 5)
    indices = targets.find_indices(np.array([1, 0, 0, 1, 0, 0]), np.array([2, 2, 3, 1, 0, 2]))
    assert indices.tolist() == [3, 1, -1, 5, -1, 1]


@pytest.mark.parametrize("index", [-1, 3, 2**30])
@pytest.mark.parametrize("operand", [0, 1])
def test_index_out_of_bounds_raises(index, operand):
    matrices = [sp.eye_array(3, dtype=np.float32, format="csr") for _ in range(2)]
    matrices[operand].indices[1] = index
    with pytest.raises(IndexError):
        multiply_top_k(*matrices, 2)
    with pytest.raises(IndexError):
        PathTargets(np.array([[1], [2], [1]]), 3).find_paths(*matrices)


def test_concatenated_columns_match_scipy():
    rng = np.random.default_rng(0)
    matrices = [sp.csr_array(make_matrix(rng, (5, column_count), 0.4)) for column_count in (3, 1, 0, 6)]
    actual = concatenate_columns(matrices)
    actual.check_format(full_check=True)
    assert_array_equal(actual.toarray(), sp.hstack(matrices).toarray())


def test_wrapped_matrices_of_one_shape_share_no_cached_flag():
    arrays = np.ones(2), np.array([0, 1]), np.array([0, 2])
    assert wrap_csr(*arrays, (1, 2)).has_canonical_format
    assert not wrap_csr(arrays[0], np.array([1, 0]), arrays[2], (1, 2)).has_sorted_indices

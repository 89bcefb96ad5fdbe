import numpy as np
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.ops.slicing import select_first_columns, select_rows


@given(st.integers(0, 1000), st.lists(st.integers(0, 3), max_size=2), st.integers(1, 8))
def test_slices_equal_dense_indexing(seed, rows, column_count):
    matrix, rows = sp.random_array((4, 7), density=0.15, format="csr", rng=seed), np.array(rows, int)
    dense = matrix.toarray()
    np.testing.assert_array_equal(select_rows(matrix, rows).toarray(), dense[rows], strict=True)
    actual = select_first_columns(matrix, column_count).toarray()
    np.testing.assert_array_equal(actual, dense[:, :column_count], strict=True)

"""The CSR products that `Edges` uses off the CPU, against dense products."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

from recbole_h2o.ops.sparse import Edges
from recbole_h2o.ops.transfer import move_to_device

MATRICES = {
    "unsorted columns and an empty row": sp.csr_array(
        ([1.0, -2.0, 3.0, 0.5, 4.0], [3, 0, 2, 1, 0], [0, 3, 3, 5]), (3, 4)
    ),
    "no entries": sp.csr_array((3, 4)),
}


@pytest.mark.parametrize("embedding_dim", [1, 3])
@pytest.mark.parametrize("name", MATRICES)
def test_products_of_transferred_edges_match_dense_ones(name, embedding_dim, gpu):
    matrix, generator = MATRICES[name], torch.Generator().manual_seed(0)
    rows, columns = (torch.randn(count, embedding_dim, generator=generator) for count in matrix.shape)
    dense = torch.from_numpy(matrix.toarray()).float()
    entries = np.repeat(np.arange(3), np.diff(matrix.indptr)), matrix.indices
    expected = [dense @ columns, dense.T @ rows, (rows @ columns.T)[entries]]
    edges, rows, columns = move_to_device((Edges(matrix), rows, columns), gpu)
    actual = [edges @ columns, edges.sum_by_column(rows), edges.dot(rows, columns)]
    assert_close([tensor.cpu() for tensor in actual], expected)
    assert all(buffer.storage_offset() * buffer.element_size() % 16 == 0 for buffer in edges.buffers())

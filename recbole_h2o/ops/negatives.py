"""Sampling of the columns that a sparse matrix's row lacks, with fixed shapes and on any device."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.ops.sparse import to_index_tensor

_WEIGHT_RESOLUTION = 2**32  # Weights become integers with about this sum, so that the arithmetic is exact.


class AbsentColumns(nn.Module):
    """The inverse CDF of each row's absent columns. Column 0 is padding, and is never one of them."""

    keys: Tensor  # (entries,): row * stride + the weight of the row's absent columns before the entry
    absent_weights: Tensor  # (rows,): without `weights`, the number of absent columns
    row_offsets: Tensor  # (rows,): the weight of the entries in earlier rows
    entry_offsets: Tensor  # (entries + 1,): the weight of earlier entries
    cumulative_weights: Tensor  # (columns,)

    def __init__(self, matrix: sp.csr_array, weights: np.ndarray | None = None) -> None:
        """`matrix` has sorted indices. `weights` (columns,) are relative probabilities, equal by default."""
        super().__init__()
        self.is_weighted = weights is not None
        sizes = np.ones(matrix.shape[1], dtype=np.int64)
        if weights is not None:
            # At least 1, so that a row with every column of positive weight still gets an absent one.
            sizes = (weights / weights.sum() * _WEIGHT_RESOLUTION).astype(np.int64).clip(min=1)
        sizes[0] = 0
        cumulative_weights, rows = sizes.cumsum(), get_row_indices(matrix)
        entry_offsets = np.r_[0, sizes[matrix.indices].cumsum()]
        row_offsets = entry_offsets[matrix.indptr]
        absent_before = (cumulative_weights - sizes)[matrix.indices] - entry_offsets[:-1] + row_offsets[rows]
        self.stride = int(cumulative_weights[-1]) + 1
        buffers = {
            "keys": rows * self.stride + absent_before,
            "absent_weights": cumulative_weights[-1] - np.diff(row_offsets),
            "row_offsets": row_offsets[:-1],
        }
        if self.is_weighted:
            buffers |= {"entry_offsets": entry_offsets, "cumulative_weights": cumulative_weights}
        for name, array in buffers.items():
            self.register_buffer(name, to_index_tensor(array), persistent=False)

    def select(self, rows: Tensor, uniforms: Tensor) -> Tensor:
        """Map `uniforms` in [0, 1) to an absent column of each of `rows`, or to 0 for a full row."""
        absent_weights = self.absent_weights[rows]
        ranks = torch.minimum((uniforms * absent_weights).long(), absent_weights - 1)
        skipped = torch.searchsorted(self.keys, ranks.add(rows, alpha=self.stride), right=True)
        offsets = ranks - self.row_offsets[rows]
        if self.is_weighted:
            offsets += self.entry_offsets[skipped]
            columns = torch.searchsorted(self.cumulative_weights, offsets, right=True)
        else:
            columns = offsets + skipped + 1
        return columns * (absent_weights > 0)

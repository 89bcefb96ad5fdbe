"""Sparse products and a segment softmax over fixed edges. None allocates an (edges, d) tensor."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from logging import getLogger
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from recbole_h2o.data.graphs import get_row_indices

warnings.filterwarnings("ignore", message="Sparse CSR tensor support is in beta")


def to_index_tensor(array: np.ndarray, device: torch.device | None = None) -> Tensor:
    """Convert `array` to an int64 tensor on `device`, without synchronising."""
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.int64)).to(device, non_blocking=True)


def to_tensor_like(array: np.ndarray, like: Tensor) -> Tensor:
    """Convert `array` to a tensor with the dtype and the device of `like`, without synchronising."""
    return torch.from_numpy(array).to(like.dtype).to(like.device, non_blocking=True)


class Edges(nn.Module):
    """A sparse matrix with differentiable products. Per-edge values follow its CSR order."""

    rows: Tensor
    columns: Tensor
    # The CSR structure of the matrix and of its transpose, in int32 where that fits.
    columns_by_row: Tensor
    row_starts: Tensor
    column_starts: Tensor
    rows_by_column: Tensor
    column_order: Tensor
    weights: Tensor
    weights_by_column: Tensor

    def __init__(self, matrix: sp.csr_array) -> None:
        super().__init__()
        self.shape = matrix.shape
        transposed = sp.csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), self.shape).tocsc()
        index_dtype = torch.int32 if max(matrix.nnz, *self.shape) < 2**31 else torch.int64
        buffers = {
            "rows": to_index_tensor(get_row_indices(matrix)),
            "columns": to_index_tensor(matrix.indices),
            "columns_by_row": torch.tensor(matrix.indices, dtype=index_dtype),
            "row_starts": torch.tensor(matrix.indptr, dtype=index_dtype),
            "column_starts": torch.tensor(transposed.indptr, dtype=index_dtype),
            "rows_by_column": torch.tensor(transposed.indices, dtype=index_dtype),
            "column_order": to_index_tensor(transposed.data),
            "weights": torch.tensor(matrix.data, dtype=torch.float32),
            "weights_by_column": torch.tensor(matrix.data[transposed.data], dtype=torch.float32),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.sum_by_row(vectors)

    def get_unmasked_weights(self, edge_mask: Tensor | None) -> Tensor:
        """Return the edge weights, with 0 where `edge_mask` (edges,) is true."""
        return self.weights if edge_mask is None else self.weights.masked_fill(edge_mask, 0)

    def compute_column_sums(self, weights: Tensor) -> Tensor:
        """Sum the per-edge `weights` in each column."""
        return weights.new_zeros(self.shape[1]).scatter_add_(0, self.columns, weights)

    def build_edge_mask(self, edge_indices: Tensor) -> Tensor:
        """Return a boolean (edges,) tensor that is true at `edge_indices`."""
        return torch.zeros_like(self.rows, dtype=torch.bool).index_fill_(0, edge_indices, True)

    def sum_by_row(self, column_vectors: Tensor, values: Tensor | None = None) -> Tensor:
        """Return matrix @ `column_vectors`. `values` (edges,), if given, replace the matrix's entries."""
        if values is None and not column_vectors.requires_grad:
            return _compute_weighted_sum(self, False, column_vectors, values)
        return _WeightedSum.apply(self, False, column_vectors, values)

    def sum_by_column(self, row_vectors: Tensor, values: Tensor | None = None) -> Tensor:
        """Return matrix.T @ `row_vectors`. `values` (edges,), if given, replace the matrix's entries."""
        return _WeightedSum.apply(self, True, row_vectors, values)

    def dot(self, row_vectors: Tensor, column_vectors: Tensor) -> Tensor:
        """Return the inner product of each edge's endpoints. Shapes: (rows, d), (columns, d) -> (edges,)."""
        return _EdgeDot.apply(self, row_vectors, column_vectors)


def _compute_weighted_sum(edges: Edges, by_column: bool, vectors: Tensor, values: Tensor | None) -> Tensor:
    if by_column:
        sources, starts = edges.rows_by_column, edges.column_starts
        values = edges.weights_by_column if values is None else values.index_select(0, edges.column_order)
    else:
        sources, starts = edges.columns_by_row, edges.row_starts
        values = edges.weights if values is None else values
    vectors, values = vectors.detach().contiguous(), values.detach().to(vectors.dtype).contiguous()
    # `embedding_bag` is 3 times faster than the CSR product on a CPU, and 5 times slower on CUDA.
    if not vectors.is_cpu:
        return _multiply_csr(starts, sources, values, vectors)
    return embedding_bag(
        sources, vectors, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def _multiply_csr(starts: Tensor, columns: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    shape = (len(starts) - 1, len(vectors))
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False) @ vectors


def _edge_dot(edges: Edges, row_vectors: Tensor, column_vectors: Tensor) -> Tensor:
    if not len(edges.columns):  # torch would pass null pointers to cuSPARSE.
        return row_vectors.new_zeros(0)
    operands = (vectors.detach().contiguous() for vectors in (row_vectors, column_vectors))
    return _multiply_at_entries(edges.row_starts, edges.columns_by_row, *operands)


def _multiply_at_entries(starts: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return the entries of `left @ right.T` at the CSR structure (`starts`, `columns`)."""
    zeros, shape = left.new_zeros(len(columns)), (len(starts) - 1, len(right))
    pattern = torch.sparse_csr_tensor(starts, columns, zeros, shape, check_invariants=False)
    # In place, or torch copies the indices into a new result.
    torch.sparse.sampled_addmm(pattern, left, right.T, out=pattern)
    return pattern.values()


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Edges, by_column: bool, vectors: Tensor, values: Tensor | None) -> Tensor:
        ctx.edges, ctx.by_column = edges, by_column
        ctx.save_for_backward(vectors if ctx.needs_input_grad[3] else None, values)
        return _compute_weighted_sum(edges, by_column, vectors, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None, Tensor | None]:
        vectors, values = ctx.saved_tensors
        grad, vectors_grad, values_grad = grad.contiguous(), None, None
        if ctx.needs_input_grad[2]:
            vectors_grad = _compute_weighted_sum(ctx.edges, not ctx.by_column, grad, values)
        if ctx.needs_input_grad[3]:
            values_grad = _edge_dot(ctx.edges, *((vectors, grad) if ctx.by_column else (grad, vectors)))
        return None, None, vectors_grad, values_grad


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Edges, row_vectors: Tensor, column_vectors: Tensor) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(row_vectors, column_vectors)
        return _edge_dot(edges, row_vectors, column_vectors).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        row_vectors, column_vectors = ctx.saved_tensors
        row_grad = _compute_weighted_sum(ctx.edges, False, column_vectors, grad)
        return None, row_grad, _compute_weighted_sum(ctx.edges, True, row_vectors, grad)


@cache
def load_torch_scatter() -> ModuleType | None:
    """Return the optional torch_scatter module, or None if it is missing or cannot be imported."""
    try:
        return import_module("torch_scatter") if find_spec("torch_scatter") else None
    except (ImportError, OSError, RuntimeError) as error:  # It was built for another torch or CUDA.
        getLogger().warning(f"torch-scatter cannot be loaded, so torch's own operations are used: {error}")
        return None


@cache
def _supports_device(device: torch.device, scatter: ModuleType) -> bool:
    """Test `scatter` on `device`. Without a CUDA compiler, torch-scatter is built for the CPU only."""
    indices = torch.arange(2, device=device)
    try:
        return scatter.scatter(indices.float(), indices, dim_size=2, reduce="max").tolist() == [0, 1]
    except RuntimeError:
        return False


def _reduce_segments(values: Tensor, segments: Tensor, segment_count: int, reduction: str) -> Tensor:
    """Return the "sum" or the "max" of `values` in each segment."""
    if (scatter := load_torch_scatter()) and (values.is_cpu or _supports_device(values.device, scatter)):
        return scatter.scatter(values, segments, dim_size=segment_count, reduce=reduction)
    if reduction == "sum":
        return values.new_zeros(segment_count).scatter_add_(0, segments, values)
    return values.new_full((segment_count,), -torch.inf).scatter_reduce_(0, segments, values, "amax")


def segment_softmax(logits: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Return the softmax of `logits` (edges,) within each segment. An all -inf segment gets zeros."""
    return _SegmentSoftmax.apply(logits, segments, segment_count)


class _SegmentSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, segments: Tensor, segment_count: int) -> Tensor:
        maxima = _reduce_segments(logits, segments, segment_count, "max")
        weights = (logits - maxima.clamp_(min=torch.finfo(logits.dtype).min).index_select(0, segments)).exp_()
        # A segment's maximum adds exactly 1, so the clamp affects only segments with no finite logit.
        totals = _reduce_segments(weights, segments, segment_count, "sum").clamp_(min=1)
        ctx.segment_count = segment_count
        ctx.save_for_backward(weights.div_(totals.index_select(0, segments)), segments)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weights, segments = ctx.saved_tensors
        products = grad * weights
        totals = _reduce_segments(products, segments, ctx.segment_count, "sum")
        return products.addcmul_(weights, totals.index_select(0, segments), value=-1), None, None

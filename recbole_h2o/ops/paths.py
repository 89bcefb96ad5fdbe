"""Two-step paths along sparse matrices: each row's best end points, and the paths to given targets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from recbole_h2o.ops.jit import (
    FloatMatrix,
    Floats,
    IndexMatrix,
    Indices,
    OutputFloatMatrix,
    OutputFloats,
    OutputIndices,
    compile_checked,
    prefetch,
)
from recbole_h2o.ops.slicing import wrap_csr

# The rows of the second matrix are scattered in memory, so the start of a later one is requested early.
_PREFETCH_DISTANCE = 2  # in rows
_ABSENT = np.zeros(0, np.float32)  # an omitted optional array, since a kernel has one signature


def multiply_to_dense(first: sp.csr_array, second: sp.csr_array) -> np.ndarray:
    """Return `(first @ second).toarray()` in float32, without building the sparse product."""
    sums = np.zeros((first.shape[0], second.shape[1]), np.float32)
    _multiply_to_dense(
        first.indptr, first.indices, first.data, second.indptr, second.indices, second.data, sums
    )
    return sums


@compile_checked
def _multiply_to_dense(
    first_starts: Indices,
    first_columns: Indices,
    first_weights: Floats,
    second_starts: Indices,
    second_columns: Indices,
    second_weights: Floats,
    sums: OutputFloatMatrix,
) -> None:
    for row in range(len(sums)):
        row_sums = sums[row]
        for edge in range(first_starts[row], first_starts[row + 1]):
            weight, node = first_weights[edge], first_columns[edge]
            for step in range(second_starts[node], second_starts[node + 1]):
                row_sums[second_columns[step]] += weight * second_weights[step]


def multiply_top_k(
    first: sp.csr_array,
    second: sp.csr_array,
    k: int,
    excluded: sp.csr_array | None = None,
    limits: np.ndarray = _ABSENT[None],
) -> sp.csr_array:
    """Return `keep_top_k(first @ second, k)`, without storing the product.

    The selection skips the stored entries of `excluded`, and entries above their column's value in `limits`.
    With (n, columns) `limits`, each row of the product is selected from n times, into n consecutive rows.
    """
    shape = first.shape[0] * len(limits), second.shape[1]
    starts, columns = np.zeros(shape[0] + 1, np.int32), np.empty(shape[0] * min(k, shape[1]), np.int32)
    values = np.empty(len(columns), np.float32)
    _multiply_top_k(
        *(first.indptr, first.indices, first.data, second.indptr, second.indices, second.data),
        *((_ABSENT, _ABSENT) if excluded is None else (excluded.indptr, excluded.indices)),
        *(limits, k, starts, columns, values),
        *(np.zeros(shape[1], np.float32), np.empty(shape[1], np.int32), np.empty((2, shape[1]), np.float32)),
    )
    return wrap_csr(values[: starts[-1]], columns[: starts[-1]], starts, shape)


@compile_checked
def _multiply_top_k(
    first_starts: Indices,
    first_columns: Indices,
    first_weights: Floats,
    second_starts: Indices,
    second_columns: Indices,
    second_weights: Floats,
    excluded_starts: Indices,
    excluded_columns: Indices,
    limits: FloatMatrix,
    k: int,
    starts: OutputIndices,
    columns: OutputIndices,
    values: OutputFloats,
    sums: OutputFloats,  # This and the next two are scratch space for one row.
    row_columns: OutputIndices,
    scratch: OutputFloatMatrix,
) -> None:
    # A loop over a slice needs no bounds check. A loop that filters always writes, and advances by its
    # condition, because a branch would be unpredictable.
    row_values, eligible_values = scratch[0], scratch[1]
    for row in range(len(first_starts) - 1):
        step_count = 0
        for edge in range(first_starts[row], first_starts[row + 1]):
            ahead = second_starts[first_columns[min(edge + _PREFETCH_DISTANCE, len(first_columns) - 1)]]
            prefetch(second_columns, ahead)
            prefetch(second_weights, ahead)
            start, stop = second_starts[first_columns[edge]], second_starts[first_columns[edge] + 1]
            step_columns, step_weights = second_columns[start:stop], second_weights[start:stop]
            weight, reached = first_weights[edge], row_columns[step_count:]
            for step in range(min(len(step_columns), len(step_weights))):
                sums[step_columns[step]] += weight * step_weights[step]
            for step in range(min(len(step_columns), len(reached))):
                reached[step] = step_columns[step]
            step_count += len(step_columns)
        if len(excluded_starts):
            for column in excluded_columns[excluded_starts[row] : excluded_starts[row + 1]]:
                sums[column] = 0

        count = np.uint64(0)
        for index in range(min(step_count, len(sums))):
            column = row_columns[index] if step_count < len(sums) else np.uint32(index)
            value, sums[column] = sums[column], 0
            row_columns[count], row_values[count] = column, value
            count += np.uint64(value > 0)

        for variant in range(len(limits)):
            keys = row_values[:count].view(np.int32)
            if limits.shape[1]:
                keys = eligible_values[:count].view(np.int32)
                for index in range(count):
                    value = row_values[index]
                    eligible_values[index] = value * np.float32(value <= limits[variant, row_columns[index]])
            # Positive floats sort as their bits do. Bisect for a threshold that at most k of them exceed.
            low, threshold = 0, 2**31 - 1 if count > k else 0
            while low < threshold:
                middle, above_count = np.int32((low + threshold) // 2), np.int32(0)
                for index in range(len(keys)):
                    above_count = np.int32(above_count + (keys[index] > middle))
                if above_count >= k:
                    low = int(middle) + 1
                if above_count <= k:
                    threshold = int(middle)
            end = np.uint64(starts[row * len(limits) + variant])
            for index in range(len(keys)):
                if keys[index] > threshold:
                    columns[end], values[end] = row_columns[index], row_values[index]
                    end += np.uint64(1)
            starts[row * len(limits) + variant + 1] = end


@dataclass(frozen=True)
class Paths:
    """Two-step paths, each from a row of `first` through a second matrix to one of its target items."""

    first: sp.csr_array
    starts: np.ndarray  # (first.nnz + 1,): the range of the paths that begin with each entry of `first`
    second_weights: np.ndarray
    target_indices: np.ndarray  # into the flattened (rows, targets) array
    shape: tuple[int, ...]  # (rows, targets)

    @cached_property
    def first_weights(self) -> np.ndarray:
        return np.repeat(self.first.data, np.diff(self.starts))

    @cached_property
    def via(self) -> np.ndarray:
        """The intermediate nodes."""
        return np.repeat(self.first.indices, np.diff(self.starts))

    def sum(self, values: np.ndarray = _ABSENT, factors: np.ndarray = _ABSENT) -> np.ndarray:
        """Return each target's sum of `values` times `factors`. Both default to 1, which counts the paths.

        `values` has one entry per path. `factors` has one per entry of `first`, which is far fewer.
        """
        return self._reduce(values, factors, is_maximum=False)

    def max(self, values: np.ndarray = _ABSENT, factors: np.ndarray = _ABSENT) -> np.ndarray:
        """Return each target's maximum of the non-negative terms of `sum`, or 0."""
        return self._reduce(values, factors, is_maximum=True)

    def _reduce(self, values: np.ndarray, factors: np.ndarray, is_maximum: bool) -> np.ndarray:
        results = np.zeros(self.shape, np.float32)
        _reduce_paths(self.starts, self.target_indices, values, factors, is_maximum, results.ravel())
        return results


@compile_checked
def _reduce_paths(
    starts: Indices,
    targets: Indices,
    values: Floats,
    factors: Floats,
    is_maximum: bool,
    results: OutputFloats,
) -> None:
    for edge in range(len(starts) - 1):
        factor = factors[edge] if len(factors) else np.float32(1)
        for path in range(starts[edge], starts[edge + 1]):
            term, target = factor * values[path] if len(values) else factor, targets[path]
            results[target] = max(results[target], term) if is_maximum else results[target] + term


@dataclass(frozen=True)
class PathTargets:
    items: np.ndarray  # (rows, targets): distinct within a row, and padded with 0
    item_count: int

    def find_indices(self, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return each (row, item) pair's index in the flattened (rows, targets) array, or -1."""
        row_count, order = len(self.items), np.argsort(rows, kind="stable")
        row_numbers = np.arange(row_count + 1)
        identity = wrap_csr(np.ones(row_count), row_numbers[:-1], row_numbers, (row_count, row_count))
        pairs = wrap_csr(
            order, items[order], rows[order].searchsorted(row_numbers), (row_count, self.item_count)
        )
        paths = self.find_paths(identity, pairs)
        indices = np.full(len(rows), -1)
        indices[paths.second_weights] = paths.target_indices
        return indices

    def find_paths(self, first: sp.csr_array, second: sp.csr_array) -> Paths:
        """Return the terms of `first @ second` that contribute to each row's targets."""
        # The kernel only copies the values' bits, so they may be integers.
        dtype = np.int32 if second.dtype.kind == "i" else np.float32
        step_count = (second.indptr[1:].take(first.indices) - second.indptr[:-1].take(first.indices)).sum()
        starts, (values, targets) = np.zeros(first.nnz + 1, np.int32), np.empty((2, step_count), np.int32)
        _find_paths(
            *(
                first.indptr,
                first.indices,
                second.indptr,
                second.indices,
                second.data.astype(dtype, copy=False).view(np.int32),
            ),
            *(self.items, starts, values, targets, np.zeros(self.item_count, np.int32)),
        )
        return Paths(first, starts, values[: starts[-1]].view(dtype), targets[: starts[-1]], self.items.shape)


@compile_checked
def _find_paths(
    first_starts: Indices,
    first_columns: Indices,
    second_starts: Indices,
    second_columns: Indices,
    second_values: Indices,
    items: IndexMatrix,
    starts: OutputIndices,
    values: OutputIndices,
    targets: OutputIndices,
    slots: OutputIndices,  # scratch space: 1 + each item's target index for the current row, or 0
) -> None:
    path_count = np.uint64(0)
    for row in range(len(items)):
        for column, item in enumerate(items[row]):
            slots[item] = (row * items.shape[1] + column + 1) * (item > 0)
        for edge in range(first_starts[row], first_starts[row + 1]):
            ahead = second_starts[first_columns[min(edge + _PREFETCH_DISTANCE, len(first_columns) - 1)]]
            prefetch(second_columns, ahead)
            prefetch(second_values, ahead)
            start, stop = second_starts[first_columns[edge]], second_starts[first_columns[edge] + 1]
            step_columns, step_values = second_columns[start:stop], second_values[start:stop]
            for step in range(min(len(step_columns), len(step_values))):
                slot = slots[step_columns[step]]
                values[path_count], targets[path_count] = step_values[step], slot - 1
                path_count += np.uint64(slot > 0)
            starts[edge + 1] = path_count
        for item in items[row]:
            slots[item] = 0

"""Top-k neighbour lists as sparse rows."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.graphs import get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.ops.paths import multiply_top_k
from recbole_h2o.ops.slicing import wrap_csr

_MAX_BLOCK_ENTRIES = 2**21
# A path continues through a sample of this size if a user or an item has more edges.
MAX_ITEMS_PER_USER = 300
MAX_USERS_PER_ITEM = 1000


def replace_values(matrix: sp.csr_array, values: np.ndarray) -> sp.csr_array:
    """Return a float32 matrix with the structure of `matrix` and the stored entries `values`.

    Its indices are int32, or scipy would widen those of the other operand of each product.
    """
    values = values.astype(np.float32, copy=False).reshape(matrix.indices.shape)
    return wrap_csr(values, matrix.indices.astype(np.int32, copy=False), matrix.indptr, matrix.shape)


def sum_by_row(matrix: sp.csr_array, values: np.ndarray) -> np.ndarray:
    """Return each row's sum of `values`, which has one value per stored entry of `matrix`."""
    return np.bincount(get_row_indices(matrix), values, matrix.shape[0]).astype(np.float32)


def normalize_row_sums(matrix: sp.csr_array, totals: np.ndarray | None = None) -> sp.csr_array:
    """Divide each row of `matrix` by its value in `totals`, which defaults to the row's sum."""
    totals = sum_by_row(matrix, matrix.data) if totals is None else totals
    return replace_values(matrix, matrix.data / np.maximum(totals, 1e-12).repeat(get_row_degrees(matrix)))


def keep_top_k(matrix: sp.csr_array, k: int, priorities: np.ndarray | None = None) -> sp.csr_array:
    """Keep at most `k` entries per row: those with the highest positive `priorities` (default: the values).

    Entries that tie across the cut-off are all dropped, so that no tie is broken by index.
    """
    keys = _to_sort_keys(matrix.data if priorities is None else priorities)
    return select_entries(matrix, np.flatnonzero(keys > _find_thresholds(matrix, keys, k)))


def rank_top_k(matrix: sp.csr_array, k: int) -> sp.csr_array:
    """Return each row's `k` largest positive entries, in descending order. A hash breaks near ties."""
    keys = _to_sort_keys(matrix.data)
    hashed_keys = np.where(keys > 0, keys & -1024 | matrix.indices.astype(np.int32) * 40503 >> 5 & 1023, 0)
    is_selected = (hashed_keys >= _find_thresholds(matrix, hashed_keys, k)) & (keys > 0)
    selected = select_entries(matrix, np.flatnonzero(is_selected))
    rows = get_row_indices(selected)
    order = np.lexsort((-selected.data, rows))
    ranked = sp.csr_array((selected.data[order], selected.indices[order], selected.indptr), selected.shape)
    return select_entries(ranked, np.flatnonzero(np.arange(selected.nnz) - selected.indptr[rows] < k))


def _to_sort_keys(values: np.ndarray) -> np.ndarray:
    """Return the float32 bits of `values` as integers, which sort in the same order. Negatives become 0."""
    return np.maximum(values.astype(np.float32, copy=False).view(np.int32), 0)


def _find_thresholds(matrix: sp.csr_array, keys: np.ndarray, k: int) -> np.ndarray:
    """Return, for each entry, the (k + 1)-th largest of `keys` in its row, or 0 if the row is shorter."""
    row_lengths = get_row_degrees(matrix)
    thresholds, is_long = np.zeros(matrix.shape[0], dtype=np.int32), row_lengths > k
    if is_long.any():
        row_keys = np.repeat(np.arange(matrix.shape[0]) << 32, row_lengths)
        row_keys |= keys
        row_keys.sort()
        thresholds[is_long] = row_keys[matrix.indptr[1:][is_long] - k - 1] & 0xFFFFFFFF
    return np.repeat(thresholds, row_lengths)


def select_entries(matrix: sp.csr_array, positions: np.ndarray) -> sp.csr_array:
    """Return `matrix` with only the entries at the ascending `positions` of `matrix.data`."""
    row_starts = positions.searchsorted(matrix.indptr).astype(np.int32)
    columns = matrix.indices[positions].astype(np.int32)
    return wrap_csr(matrix.data[positions], columns, row_starts, matrix.shape)


def sample_row_entries(matrix: sp.csr_array, max_count: int) -> sp.csr_array:
    """Keep a fixed sample of at most `max_count` entries per row. RandomState is stable across versions."""
    if get_row_degrees(matrix).max(initial=0) <= max_count:
        return select_entries(matrix, np.arange(matrix.nnz))
    return keep_top_k(matrix, max_count, 1 - np.random.RandomState(0).random_sample(matrix.nnz))


class ItemCosines:
    """Cosine similarities between the columns of `interactions`. A user has weight 1 / sqrt(degree)."""

    def __init__(self, interactions: sp.csr_array) -> None:
        item_degrees = get_column_degrees(interactions).clip(min=1).astype(np.float32)
        user_items = sample_row_entries(interactions, MAX_ITEMS_PER_USER)
        item_users = sample_row_entries(interactions.T.tocsr(), MAX_USERS_PER_ITEM)
        self._user_items = replace_values(user_items, item_degrees[user_items.indices] ** -0.5)
        # 1 / sqrt(degree), divided by the fraction of the item's users that the sample holds.
        item_weights = item_degrees**0.5 / get_row_degrees(item_users).clip(min=1)
        user_weights = get_row_degrees(interactions)[item_users.indices] ** -0.5
        self._item_users = replace_values(
            item_users, item_weights[get_row_indices(item_users)] * user_weights
        )

    def iter_blocks(self, items: np.ndarray) -> Iterator[sp.csr_array]:
        """Yield the similarity rows of `items`, in consecutive blocks. An item's cosine to itself is 0."""
        item_users = self._item_users[items]
        for block in split_row_blocks(item_users.sign() @ get_row_degrees(self._user_items)):
            cosines = item_users[block] @ self._user_items
            cosines.data[cosines.indices == items[block][get_row_indices(cosines)]] = 0
            yield cosines

    def find_top_k(self, items: slice, k: int) -> sp.csr_array:
        """Return the `k` largest cosines of each of `items` to other items."""
        item_users = self._item_users[items]
        diagonal = sp.eye_array(*item_users.shape[:1], self._user_items.shape[1], k=items.start, format="csr")
        return multiply_top_k(item_users, self._user_items, k, excluded=diagonal)


def split_row_blocks(entry_counts: np.ndarray, multiple_of: int = 1) -> list[slice]:
    """Split rows into consecutive blocks with similar, bounded sums of `entry_counts`.

    If there are several blocks, their number is rounded up to `multiple_of`, to balance threads.
    """
    cumulative_counts = np.cumsum(entry_counts, dtype=np.int64)
    block_count = 1 + int(cumulative_counts[-1:].sum()) // _MAX_BLOCK_ENTRIES
    block_count += -block_count % multiple_of if block_count > 1 else 0
    starts = 1 + np.flatnonzero(np.diff(cumulative_counts * block_count // (cumulative_counts[-1:] + 1)))
    return [slice(*bounds) for bounds in pairwise([0, *starts.tolist(), len(entry_counts)])]


def pad_sorted_rows(matrix: sp.csr_array, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's columns and values as (rows, length) arrays, by descending value, padded with 0."""
    columns = np.zeros((matrix.shape[0], length), dtype=np.int64)
    values = np.zeros(columns.shape, dtype=np.float32)
    is_entry = np.arange(length) < get_row_degrees(matrix)[:, None]
    columns[is_entry], values[is_entry] = matrix.indices, matrix.data
    order = (-values).argsort() + length * np.arange(len(values))[:, None]
    return columns.take(order), values.take(order)

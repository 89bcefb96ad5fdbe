"""Top-k selection under business rules: caps, boosts and diversity.

An item's rank is 1 plus the number of items with a higher score. Each position of a list takes, of the items
that exceed no cap, the one with the lowest `rank * (1 + diversity * shared) / boost`, and among equals the
model's first. `shared` counts the occurrences of the item's values in the list so far.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import build_binary_matrix, get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.product_columns import format_field_name, get_numeric_column, get_product_column
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.ranking import select_sparse_top_k, select_top_k
from recbole_h2o.settings.rules import Rules

_DEPTH_FACTOR = 4  # of the first candidate count to k, and of each later one to its predecessor
_MAX_CANDIDATES_PER_CHUNK = 2**17


class Reranker:
    """Applies `rules` to scores whose columns are the first of `data.served_items`."""

    def __init__(self, rules: Rules, data: PreparedData) -> None:
        get_or_compute, item_count = data.graphs.get_or_compute, len(data.served_items)
        # Each of these is a product column, with the cap and the diversity weight of its values.
        terms = [(name, float(cap), 0.0) for name, cap in rules.max_per.items()]
        terms += [(rules.diversity_by, np.inf, rules.diversity)] * bool(rules.diversity)
        blocks = [
            get_or_compute(("values", format_field_name(name)), partial(_build_value_matrix, data, name))
            for name, *_ in terms
        ]
        value_counts = [block.shape[1] for block in blocks]
        self._item_values = sp.hstack([sp.csr_array((item_count, 0)), *blocks], "csr", np.float32)
        self._caps = np.repeat([cap for _, cap, _ in terms], value_counts)
        self._penalties = np.repeat([penalty for *_, penalty in terms], value_counts)
        self._boosts = np.ones(item_count)
        for name, weight in rules.boost.items():
            compute = partial(_compute_percentiles, data, name, weight < 0)
            percentiles = get_or_compute(("percentiles", format_field_name(name), weight < 0), compute)
            self._boosts *= 1 + abs(weight) * percentiles
        self._max_boost = self._boosts.max()

    def select_top_k(self, scores: Tensor, k: int, row_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, k) scores and items as `ranking.select_top_k` does, in the rules' order.

        Only the top of each row is searched. A row whose list a lower item could change is searched deeper.
        """
        items = np.zeros((len(scores), k), dtype=np.int64)
        value_counts = np.zeros((len(scores), len(self._caps)), dtype=np.int32)
        pending, depth, is_first_pass = np.arange(len(scores)), k * self._max_boost, True
        while len(pending):
            # One column of padding shows that a row has no more items.
            depth = int(min(depth * _DEPTH_FACTOR, scores.shape[1] + 1))
            is_complete = np.zeros(len(pending), dtype=bool)
            for chunk in _iter_chunks(len(pending), depth):
                rows = pending[chunk]
                lists, counts = items[rows], value_counts[rows]
                if is_first_pass:
                    top_scores, candidates = select_top_k(scores[chunk], depth, row_keys[chunk])
                    ascending = top_scores.flip(1)
                else:
                    remaining = scores[rows].cpu()
                    ascending = torch.from_numpy(np.sort(remaining.numpy()))
                    self._mask_unavailable_items(remaining.numpy(), lists, counts)
                    top_scores, candidates = select_top_k(remaining, depth, row_keys[rows].cpu())
                ranks = _compute_ranks(top_scores.cpu(), ascending.cpu())
                is_complete[chunk] = self._extend_lists(
                    lists, counts, candidates.cpu().numpy(), ranks, ranks[:, -1]
                )
                items[rows], value_counts[rows] = lists, counts
            pending, is_first_pass = pending[~is_complete], False
        selected = torch.from_numpy(items).to(scores.device)
        return scores.gather(1, selected).masked_fill_(selected == 0, -torch.inf), selected

    def select_sparse_top_k(self, scores: sp.csr_array, k: int, row_keys: np.ndarray) -> sp.csr_array:
        """Return the top entries of `scores` as `ranking.select_sparse_top_k` does, under the rules."""
        if not scores.nnz:
            return scores
        degrees = get_row_degrees(scores)
        items = np.zeros((len(degrees), min(k, degrees.max())), dtype=np.int64)
        pending, depth = np.flatnonzero(degrees), items.shape[1] * self._max_boost
        while len(pending):
            depth = int(min(depth * _DEPTH_FACTOR, degrees[pending].max() + 1))
            is_complete = np.zeros(len(pending), dtype=bool)
            for chunk in _iter_chunks(len(pending), depth):
                rows = pending[chunk]
                top_scores, candidates = _pad_rows(
                    select_sparse_top_k(scores[rows], depth, row_keys[rows]), depth
                )
                is_exhaustive = candidates.numpy()[:, -1] == 0
                items[rows], is_complete[chunk] = self._build_lists(
                    top_scores, candidates, items.shape[1], is_exhaustive
                )
            pending = pending[~is_complete]
        rows, _ = is_filled = items.nonzero()
        indptr = np.searchsorted(rows, np.arange(len(items) + 1))
        values = scores[rows, items[is_filled]] if len(rows) else scores.data[:0]
        return sp.csr_array((values, items[is_filled], indptr), scores.shape)

    def rerank_candidates(
        self, scores: Tensor, candidates: Tensor, k: int, is_exhaustive: np.ndarray
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return `select_top_k`'s result from only the top of each row, and the rows where that suffices.

        scores, candidates: (n, depth) on the CPU, as `ranking.select_top_k` returns them.
        is_exhaustive: (n,), whether a row has all of its user's items. Padding alone does not imply it.
        """
        items, columns = np.zeros((2, len(scores), k), dtype=np.int64)
        is_complete = np.zeros(len(scores), dtype=bool)
        for rows in _iter_chunks(len(scores), scores.shape[1]):
            items[rows], is_complete[rows] = self._build_lists(
                scores[rows], candidates[rows], k, is_exhaustive[rows]
            )
            columns[rows] = (items[rows, :, None] == candidates.numpy()[rows, None]).argmax(axis=2)
        selected = torch.from_numpy(items)
        top_scores = scores.gather(1, torch.from_numpy(columns)).masked_fill_(selected == 0, -torch.inf)
        return top_scores, selected, is_complete

    def _build_lists(
        self, scores: Tensor, candidates: Tensor, k: int, is_exhaustive: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, k) items from the top of each row, and which lists are complete."""
        items = np.zeros((len(scores), k), dtype=np.int64)
        counts = np.zeros((len(scores), len(self._caps)), dtype=np.int32)
        ranks = _compute_ranks(scores, scores.flip(1))
        min_remaining_ranks = np.where(
            is_exhaustive, np.inf, ranks.max(axis=1, initial=0, where=ranks < np.inf)
        )
        return items, self._extend_lists(items, counts, candidates.numpy(), ranks, min_remaining_ranks)

    def _mask_unavailable_items(self, scores: np.ndarray, lists: np.ndarray, counts: np.ndarray) -> None:
        """Set to -inf the `scores` of the items that are in `lists` or have a value at its cap."""
        is_at_cap = (counts >= self._caps).astype(np.float32)
        np.putmask(scores, (self._item_values @ is_at_cap.T)[: scores.shape[1]].T > 0, -np.inf)
        np.put_along_axis(scores, lists, -np.inf, axis=1)

    def _extend_lists(
        self,
        lists: np.ndarray,
        counts: np.ndarray,
        candidates: np.ndarray,
        ranks: np.ndarray,
        min_remaining_ranks: np.ndarray,
    ) -> np.ndarray:
        """Append `candidates` to `lists` while no lower item can win. Return which lists are complete.

        lists: (n, k) items, padded with 0. Updated in place.
        counts: (n, values), each value's occurrences in `lists`. Updated in place.
        candidates, ranks: (n, depth), in the model's order. The padding has the rank inf.
        min_remaining_ranks: (n,), the lowest rank of an item outside `candidates`, or inf if there is none.
        """
        k, depth, lengths = lists.shape[1], candidates.shape[1], np.count_nonzero(lists, axis=1)
        bounds, boosts = min_remaining_ranks / self._max_boost, self._boosts[candidates]
        # An entry is one value of one candidate.
        entries = self._item_values[candidates.ravel()]
        owners, caps, penalties = (
            get_row_indices(entries),
            self._caps[entries.indices],
            self._penalties[entries.indices],
        )
        count_indices, flat_counts = owners // depth * counts.shape[1] + entries.indices, counts.ravel()
        while True:
            entry_counts = flat_counts[count_indices]
            costs = np.where(entry_counts >= caps, np.inf, penalties * entry_counts)
            keys = ranks * (1 + np.bincount(owners, costs, ranks.size).reshape(ranks.shape)) / boosts
            best_keys = keys.min(axis=1)
            if not len(rows := np.flatnonzero((best_keys <= bounds) & (best_keys < np.inf) & (lengths < k))):
                return (lengths == k) | (bounds == np.inf)
            columns = keys.argmin(axis=1)[rows]
            lists[rows, lengths[rows]], ranks[rows, columns] = candidates[rows, columns], np.inf
            lengths[rows] += 1
            is_selected = np.zeros(ranks.size, dtype=bool)
            is_selected[rows * depth + columns] = True
            flat_counts[count_indices[is_selected[owners]]] += 1


def _iter_chunks(row_count: int, depth: int) -> Iterator[slice]:
    return iter_slices(row_count, max(1, _MAX_CANDIDATES_PER_CHUNK // depth))


def _pad_rows(matrix: sp.csr_array, length: int) -> tuple[Tensor, Tensor]:
    """Return each row's values and columns in their stored order, padded to `length` with -inf and 0."""
    is_entry = np.arange(length) < get_row_degrees(matrix)[:, None]
    values, columns = np.full(is_entry.shape, -np.inf, matrix.dtype), np.zeros(is_entry.shape, np.int64)
    values[is_entry], columns[is_entry] = matrix.data, matrix.indices
    return torch.from_numpy(values), torch.from_numpy(columns)


def _compute_ranks(scores: Tensor, ascending: Tensor) -> np.ndarray:
    """Return 1 plus the number of higher scores in each row of `ascending`, or inf for a score of -inf."""
    lower_counts = torch.searchsorted(ascending, scores.contiguous(), right=True).numpy()
    return np.where(scores.numpy() > -np.inf, 1 + ascending.shape[1] - lower_counts, np.inf)


def _build_value_matrix(data: PreparedData, name: str) -> sp.csr_array:
    """Return the 0/1 matrix of served items x values of the product column `name`."""
    column = get_product_column(data, name)
    values = column.explode().dropna()
    codes, distinct_values = pd.factorize(values)
    return build_binary_matrix(values.index.to_numpy(), codes, (len(column), len(distinct_values)))


def _compute_percentiles(data: PreparedData, name: str, is_reversed: bool) -> np.ndarray:
    """Return each served item's count of lower values, over the highest such count. An empty cell gets 0."""
    lower_counts = get_numeric_column(data, name).rank(method="min", ascending=not is_reversed).fillna(1) - 1
    return lower_counts.to_numpy() / max(lower_counts.max(), 1)

"""Each user's unfiltered top items at the default query time, which answer most requests for known users."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

import numpy as np
import scipy.sparse as sp
import torch

from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.inference.pipeline import InferencePipeline, TopK
from recbole_h2o.inference.request import Request, build_query
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.scoring import SeenMode
from recbole_h2o.serving.snapshot import StoredLists
from recbole_h2o.serving.tables import get_serving_batch_size

LIST_LENGTH = 100
_MAX_COMPUTED_LISTS = 2**14  # about 25 MB
_MIN_BLOCK_SIZE = 4096  # in users. A block's incomplete lists are computed in one call.


class ListCache:
    """Reads `stored`, which is for the default `seen` mode, and computes any other list on its first use.

    It is thread-safe: no list is modified, and `lru_cache` is synchronized.
    build_request: returns the unfiltered request for user indices and a `seen` mode.
    """

    def __init__(
        self,
        data: PreparedData,
        pipeline: InferencePipeline,
        build_request: Callable[[np.ndarray, SeenMode], Request],
        stored: StoredLists | None,
    ) -> None:
        self._pipeline, self._build_request, self._stored = pipeline, build_request, stored
        self._default_query = build_query(data)
        self._user_count, self._item_count = len(data.users), len(data.served_items)
        self._get_computed_list = lru_cache(_MAX_COMPUTED_LISTS)(
            lambda user, seen: self._compute_lists(np.array([user]), seen)
        )

    @cached_property
    def _filter_cutoff(self) -> float:
        return self._pipeline.get_filter_cutoff(self._default_query)

    def get_all_lists(self) -> StoredLists:
        return self._stored or self._compute_lists(np.arange(self._user_count), self._default_query.seen)

    def iter_top_k(self, request: Request, k: int, batch_size: int) -> Iterator[TopK]:
        """Yield the pipeline's lists for `request`, which has no basket, friends or query time."""
        assert request.allowed_items is not None
        is_default_mode = request.query.seen == self._default_query.seen
        if not (self._stored and is_default_mode and self._can_use_lists(k, request.allowed_items)):
            yield from self._pipeline.iter_top_k(request, k, batch_size)
            return
        for block_rows in iter_slices(len(request), batch_size * math.ceil(_MIN_BLOCK_SIZE / batch_size)):
            block = request[block_rows]
            lists = StoredLists(*(array[block.users] for array in self._stored))
            top_k, is_complete = self._select_from_lists(
                lists, block.users, k, request.allowed_items, block.excluded_items, block.reranker
            )
            if len(rows := np.flatnonzero(~is_complete)):
                scores, items, _ = zip(*self._pipeline.iter_top_k(block[rows], k, batch_size), strict=True)
                top_k.scores[rows], top_k.items[rows] = torch.cat(scores).to(top_k.scores), torch.cat(items)
            for batch in iter_slices(len(block), batch_size):
                yield TopK(top_k.scores[batch], top_k.items[batch], top_k.is_fallback[batch])

    def select_top_k(
        self,
        user: int,
        seen: SeenMode,
        k: int,
        is_allowed: np.ndarray,
        excluded_items: sp.csr_array | None,
        reranker: Reranker | None,
    ) -> TopK | None:
        """Return the list that the pipeline would compute, or None if the cached items are not enough."""
        if not self._can_use_lists(k, is_allowed):
            return None
        if self._stored and seen == self._default_query.seen:
            lists = StoredLists(self._stored.items[user, None], self._stored.scores[user, None])
        else:
            lists = self._get_computed_list(user, seen)
        top_k, is_complete = self._select_from_lists(
            lists, np.array([user]), k, is_allowed, excluded_items, reranker
        )
        return top_k if is_complete[0] else None

    def _can_use_lists(self, k: int, is_allowed: np.ndarray) -> bool:
        return k <= LIST_LENGTH and bool(is_allowed[1:].all() or self._filter_cutoff < np.inf)

    def _select_from_lists(
        self,
        lists: StoredLists,
        users: np.ndarray,
        k: int,
        is_allowed: np.ndarray,
        excluded_items: sp.csr_array | None,
        reranker: Reranker | None,
    ) -> tuple[TopK, np.ndarray]:
        """Return the top `k` of the `lists` of `users`, and which rows equal the pipeline's."""
        items, scores = lists.items.astype(np.int64), lists.scores.copy()
        is_fallback = self._pipeline.cold_users.get_fallback_mask(users)
        is_exhaustive = items[:, -1] == 0  # Padding shows that the user has no further item.
        if (is_filtered := not is_allowed[1:].all()) or excluded_items is not None:
            is_removed = ~is_allowed[items]
            if is_filtered and self._filter_cutoff > -np.inf:
                is_removed |= (scores <= self._filter_cutoff) & ~is_fallback[:, None]
                is_exhaustive &= is_fallback
            if excluded_items is not None:
                row_offsets = np.arange(len(users)) * self._item_count
                excluded_keys = row_offsets[get_row_indices(excluded_items)] + excluded_items.indices
                is_removed |= np.isin(row_offsets[:, None] + items, excluded_keys)
            items[is_removed], scores[is_removed] = 0, -np.inf
            removed_last = np.arange(len(users))[:, None], is_removed.argsort(axis=1, kind="stable")
            items, scores = items[removed_last], scores[removed_last]
        if reranker is None:
            top_k = TopK(torch.from_numpy(scores[:, :k]), torch.from_numpy(items[:, :k]), is_fallback)
            return top_k, is_exhaustive | (items[:, k - 1] > 0)
        top_scores, top_items, is_complete = reranker.rerank_candidates(
            torch.from_numpy(scores), torch.from_numpy(items), k, is_exhaustive
        )
        return TopK(top_scores, top_items, is_fallback), is_complete

    def _compute_lists(self, users: np.ndarray, seen: SeenMode) -> StoredLists:
        length, batch_size = min(LIST_LENGTH, self._item_count), get_serving_batch_size(self._item_count)
        batches = self._pipeline.iter_top_k(self._build_request(users, seen), length, batch_size)
        arrays = [(batch.items.int().numpy(), batch.scores.numpy()) for batch in batches]
        return StoredLists(*map(np.concatenate, zip(*arrays, strict=True)))

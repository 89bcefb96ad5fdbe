"""Related items, by shared orders, shared users or content, and similar users, by shared items."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from recbole_h2o.data.graphs import build_binary_matrix, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.inference.content_similarity import ContentSimilarity
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.neighbours import ItemCosines
from recbole_h2o.ops.ranking import select_sparse_top_k
from recbole_h2o.serving.ids import IdMap
from recbole_h2o.serving.item_catalog import ItemCatalog

_LISTS_PER_TABLE = 2**13
# In users. Without it, an item with one user would be similar to all items of that user.
_SHRINKAGE = 5
_MIN_SUPPORT = 3  # An item with fewer orders or users gets the next basis.
_BASES = ("orders", "users", "description")


class _CoOccurrence:
    """Shrunk cosines between the columns of the 0/1 `matrix`."""

    def __init__(self, matrix: sp.csr_array) -> None:
        self._cosines, self.counts = ItemCosines(matrix), get_column_degrees(matrix)

    def select_top_k(
        self,
        columns: np.ndarray,
        k: int,
        is_allowed: np.ndarray | bool = True,
        reranker: Reranker | None = None,
    ) -> sp.csr_array:
        if not len(columns):
            return sp.csr_array((0, len(self.counts)), dtype=np.float32)
        weights = (is_allowed * self.counts / (self.counts + _SHRINKAGE)).astype(np.float32)
        return _select_from_blocks(self._cosines.iter_blocks(columns), columns, k, reranker, weights)


def iter_similar_item_tables(
    data: PreparedData,
    catalog: ItemCatalog,
    query_items: np.ndarray,
    is_allowed: np.ndarray,
    k: int,
    reranker: Reranker | None = None,
) -> Iterator[pa.Table]:
    """Yield one or more tables with the `k` allowed items that are most similar to each of `query_items`."""
    if not (len(query_items) and is_allowed.any()):
        empty = np.zeros(0, dtype=np.int64)
        yield _build_table(catalog, empty, sp.csr_array((0, len(is_allowed)), dtype=np.float32), empty)
        return
    get_content_similarity = cache(lambda: ContentSimilarity(data, is_allowed))

    def select_by_basis(basis: str, items: np.ndarray) -> tuple[sp.csr_array, np.ndarray]:
        """Return the lists of `items`, and whether each has enough support."""
        if basis == "description":
            top_k = _select_from_blocks(get_content_similarity().iter_blocks(items), items, k, reranker)
            return top_k, np.ones(len(items), dtype=bool)
        source = data.graphs.get_or_compute(
            ("item cosines", basis), lambda: _CoOccurrence(_build_item_matrix(data, basis, len(is_allowed)))
        )
        return source.select_top_k(items, k, is_allowed, reranker), source.counts[items] >= _MIN_SUPPORT

    for chunk in iter_slices(len(query_items), _LISTS_PER_TABLE):
        items = query_items[chunk]
        top_k = sp.csr_array((len(items), len(is_allowed)), dtype=np.float32)
        bases, pending = np.zeros(len(items), dtype=int), np.arange(len(items))
        for basis_index in range(0 if data.graphs.has_orders else 1, len(_BASES)):
            lists, is_supported = select_by_basis(_BASES[basis_index], items[pending])
            has_match, rows = get_row_degrees(lists) > 0, np.arange(len(items))
            rows[pending[has_match]] = len(items) + np.flatnonzero(has_match)
            top_k, bases[pending[has_match]] = sp.vstack([top_k, lists], format="csr")[rows], basis_index
            if not len(pending := pending[~(has_match & is_supported)]):
                break
        yield _build_table(catalog, items, top_k, bases)


def _build_item_matrix(data: PreparedData, basis: str, item_count: int) -> sp.csr_array:
    """Return all splits' target events as orders x served items, or users x served items."""
    if basis == "orders":
        events = data.event_table.select_targets()
        orders = events.order_indices
        return build_binary_matrix(orders, events.items, (int(orders.max()) + 1, item_count))
    matrix = data.get_all_interactions()
    return sp.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=(len(data.users), item_count))


def iter_similar_user_tables(
    data: PreparedData, user_map: IdMap, query_users: np.ndarray, k: int
) -> Iterator[pa.Table]:
    """Yield one or more tables with the `k` users who are most similar to each of `query_users`."""
    source = data.graphs.get_or_compute(
        "user cosines", lambda: _CoOccurrence(data.get_all_interactions().T.tocsr())
    )
    for chunk in iter_slices(max(len(query_users), 1), _LISTS_PER_TABLE):
        top_k = source.select_top_k(users := query_users[chunk], k)
        rows, ranks = _get_rows_and_ranks(top_k)
        yield pa.table(
            {
                "similar_to": user_map.ids.take(users[rows]),
                "rank": ranks,
                "user_id": user_map.ids.take(top_k.indices),
                "score": top_k.data,
            }
        )


def _get_rows_and_ranks(top_k: sp.csr_array) -> tuple[np.ndarray, np.ndarray]:
    rows = get_row_indices(top_k)
    return rows, 1 + np.arange(top_k.nnz) - top_k.indptr[rows]


def _select_from_blocks(
    blocks: Iterable[sp.csr_array],
    query_items: np.ndarray,
    k: int,
    reranker: Reranker | None,
    item_weights: np.ndarray | None = None,
) -> sp.csr_array:
    """Return the top `k` of each row of `blocks`, whose rows are the similarities of `query_items`."""
    select = reranker.select_sparse_top_k if reranker else select_sparse_top_k
    selected, start = [], 0
    for block in blocks:
        if item_weights is not None:
            block.data *= item_weights[block.indices]
        selected.append(select(block, k, query_items[start : start + block.shape[0]]))
        start += block.shape[0]
    return sp.vstack(selected, format="csr")


def _build_table(
    catalog: ItemCatalog, query_items: np.ndarray, top_k: sp.csr_array, basis_indices: np.ndarray
) -> pa.Table:
    rows, ranks = _get_rows_and_ranks(top_k)
    return pa.table(
        {
            "similar_to": catalog.ids.take(query_items[rows]),
            **catalog.build_columns(ranks, top_k.indices, top_k.data),
            "basis": pa.array(_BASES).take(basis_indices[rows]),
        }
    )

"""The recommendations for a request as Arrow tables, in the dataset's ids."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import torch

from recbole_h2o.inference.pipeline import InferencePipeline, TopK
from recbole_h2o.inference.request import Request
from recbole_h2o.models.base import Part
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.ranking import reject_nan, select_top_k
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.serving.explanations import append_attributions
from recbole_h2o.serving.ids import IdMap
from recbole_h2o.serving.item_catalog import ItemCatalog, take_values

_ROWS_PER_TABLE = 2**17
_RANK_OFFSET = 50  # It keeps a user's first ranks from outweighing their activity.
_BASES = pa.array(["model", "popularity"])
_EMPTY_TOP_K = TopK(torch.zeros(0, 1), torch.zeros(0, 1, dtype=torch.long), np.zeros(0, dtype=bool))


def get_serving_batch_size(item_count: int) -> int:
    """Return the number of users to score in one batch."""
    return max(128, 2**22 // item_count)


@dataclass(frozen=True)
class TableBuilder:
    pipeline: InferencePipeline
    users: IdMap
    items: ItemCatalog

    def has_basis(self, users: np.ndarray) -> bool:
        """Return whether a table for `users` has the column `basis`, because a list can be a fallback."""
        return bool(self.pipeline.cold_users.is_cold.any() or not users.all())

    def iter_tables(
        self,
        request: Request,
        user_ids: pa.Array,
        k: int,
        explain: bool,
        iter_top_k: Callable[[Request, int, int], Iterator[TopK]],
    ) -> Iterator[pa.Table]:
        """Yield one or more tables of complete lists. `user_ids` has the id of each user of `request`.

        iter_top_k: the pipeline's method, or one that gives the same lists.
        """
        has_basis = request.baskets is not None or self.has_basis(request.users)
        if not len(request):
            yield self.build_table(_EMPTY_TOP_K, user_ids, has_basis, [] if explain else None)
        elif explain:
            for index, (top_k, parts) in enumerate(self.pipeline.iter_explained_top_k(request, k)):
                yield self.build_table(top_k, user_ids[index : index + 1], has_basis, parts)
        else:
            batch_size = get_serving_batch_size(len(self.items.ids))
            batches = iter_top_k(request, k, batch_size)
            # A table has a higher fixed cost than a batch, so it holds several.
            batch_count = max(1, _ROWS_PER_TABLE // (batch_size * k))
            for rows in iter_slices(len(request), batch_size * batch_count):
                scores, items, is_fallback = zip(*islice(batches, batch_count), strict=True)
                top_k = TopK(torch.cat(scores), torch.cat(items), np.concatenate(is_fallback))
                yield self.build_table(top_k, user_ids[rows], has_basis)

    def build_pair_table(
        self, request: Request, items: np.ndarray, user_ids: list[str], item_ids: list[str]
    ) -> pa.Table:
        """Return the score of each user of `request` for their entry of `items`, or null for item 0."""
        _, first_rows, user_indices = np.unique(request.users, return_index=True, return_inverse=True)
        order, scores = np.argsort(user_indices), np.zeros(len(items), np.float32)
        sorted_indices = user_indices[order]
        for rows, batch_scores in self._iter_scores(request[first_rows]):
            pairs = order[slice(*np.searchsorted(sorted_indices, [rows.start, rows.stop]))]
            scores[pairs] = batch_scores.float().numpy()[user_indices[pairs] - rows.start, items[pairs]]
        reject_nan(torch.from_numpy(scores))
        is_fallback = self.pipeline.cold_users.get_fallback_mask(request.users)
        return pa.table(
            {
                "user_id": pa.array(user_ids, pa.large_string()),
                "item_id": pa.array(item_ids, pa.large_string()),
                "score": pa.array(scores, mask=items == 0),
                "basis": _BASES.take(is_fallback.astype(int)),
            }
        )

    def build_user_table(self, request: Request, items: np.ndarray, k: int, activity: np.ndarray) -> pa.Table:
        """Return the `k` users of `request` who are most likely to choose each of `items`.

        Different users' scores are not comparable, so a user's `activity` is divided by the item's rank.
        """
        k, item_indices = min(k, max(len(request), 1)), to_index_tensor(items)
        scores, users = torch.zeros(len(items), 0), torch.zeros(len(items), 0, dtype=torch.long)
        for rows, batch_scores in self._iter_scores(request if len(items) else request[:0]):
            reject_nan(batch_scores)
            item_scores, batch_users = batch_scores[:, item_indices], request.users[rows]
            ascending = torch.from_numpy(np.sort(batch_scores.numpy()))
            higher_counts = ascending.shape[1] - torch.searchsorted(ascending, item_scores, right=True)
            weights = torch.from_numpy(activity[batch_users, None]).float() / (higher_counts + _RANK_OFFSET)
            scores = torch.cat([scores, weights.masked_fill_(item_scores == -torch.inf, -torch.inf).T], dim=1)
            users = torch.cat([users, to_index_tensor(batch_users).expand(len(items), -1)], dim=1)
            scores, users = select_top_k(scores, k, item_indices, users)
        item_rows, rank_indices = is_filled = users.numpy().nonzero()
        return pa.table(
            {
                "item_id": self.items.ids.take(items[item_rows]),
                "rank": rank_indices + 1,
                "user_id": self.users.ids.take(users.numpy()[is_filled]),
                "score": scores.numpy()[is_filled],
            }
        )

    def _iter_scores(self, request: Request) -> Iterator[tuple[slice, torch.Tensor]]:
        for rows in iter_slices(len(request), get_serving_batch_size(len(self.items.ids))):
            yield rows, self.pipeline.compute_scores(request[rows])

    def build_table(
        self, top_k: TopK, user_ids: pa.Array, has_basis: bool, parts: list[Part] | None = None
    ) -> pa.Table:
        """Return a row for each recommendation or, given one user's attribution `parts`, for each of them."""
        items, scores = top_k.items.numpy(), top_k.scores.numpy()
        rows, rank_indices = filled = items.nonzero()
        columns = self.items.build_columns(rank_indices + 1, items[filled], scores[filled])
        table = pa.table({"user_id": take_values(user_ids, pa.array(rows)), **columns})
        if parts is not None:
            table = append_attributions(table, parts, {"user": self.users, "item": self.items})
            rows = np.zeros(len(table), dtype=int)
        if has_basis:
            bases = take_values(_BASES, pa.array(top_k.is_fallback[rows].astype(int)))
            table = table.append_column("basis", bases)
        return table

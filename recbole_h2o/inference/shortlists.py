"""Top-k lists from a two-stage model's shortlists, which spares scoring the rest of the catalogue."""

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.inference.request import Request
from recbole_h2o.ops.paths import PathTargets
from recbole_h2o.ops.ranking import select_top_k
from recbole_h2o.ops.scoring import Shortlists


def can_rank_shortlists(batch: Request) -> bool:
    """Return whether `batch` asks for the plain top k of known users."""
    is_plain = batch.candidates is batch.baskets is batch.friends is batch.reranker is None
    return is_plain and batch.query.seen != "only" and bool(batch.users.all())


def rank_shortlists(
    shortlists: Shortlists, batch: Request, masked_items: Tensor, k: int
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the (n, k) scores and items of `select_top_k`, and the (n,) mask of the rows that are exact.

    A row is exact if no item outside its shortlist can reach its kth score.
    """
    items, item_count = shortlists.items.numpy(), len(shortlists.base.items)
    is_masked_item = np.zeros(item_count, dtype=bool)
    is_masked_item[0] = is_masked_item[masked_items.numpy()] = True
    is_masked = is_masked_item[items]
    for excluded in (None if batch.query.seen == "include" else batch.seen_items, batch.excluded_items):
        if excluded is not None:
            is_scored = excluded.indices < item_count
            rows, columns = get_row_indices(excluded)[is_scored], excluded.indices[is_scored]
            indices = PathTargets(items, item_count).find_indices(rows, columns)
            is_masked.put(indices[indices >= 0], True)
    scores = shortlists.item_scores.masked_fill(torch.from_numpy(is_masked), -torch.inf)
    scores, top_items = select_top_k(scores, k, shortlists.users, shortlists.items)
    return scores, top_items, (scores[:, -1] > shortlists.max_base_score).numpy()

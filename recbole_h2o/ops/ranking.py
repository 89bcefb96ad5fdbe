"""Top-k selection with the tie rule of every evaluated or served list.

Equal scores are ordered by a hash of the row's key (the user, or the query item) and the item index.
So ties favour no id, and a list depends on neither its batch, its candidates' order, nor a random state.
"""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.errors import DivergedError
from recbole_h2o.ops.selection import select_largest
from recbole_h2o.ops.sparse import to_index_tensor

_TIE_MARGIN = 12  # Scores that `select_top_k_async` reads beyond the kth.


def reject_nan(scores: Tensor) -> None:
    if scores.isnan().any():
        raise DivergedError("The model's scores are NaN. Lower learning_rate, or check the other settings.")


def select_top_k(
    scores: Tensor, k: int, row_keys: Tensor, candidates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (n, k) highest of the (n, c) `scores` and their items. Raise DivergedError for NaN.

    candidates: (n, c), the item of each score. By default the item is the column index.
    A score of -inf marks an excluded item. A short list is padded with the score -inf and the item 0.
    """
    scores, candidates = _pad_columns(scores, candidates, k + 1)
    values, columns = select_largest(scores, k + 1)
    values, next_values, columns = values[:, :k], values[:, 1:], columns[:, :k]
    if (values > next_values).all():  # No row has a tie, NaN or padding.
        return values, columns if candidates is None else candidates.gather(1, columns)
    reject_nan(values)  # torch ranks NaN above every number.
    tied_rows = ((values == next_values) & (next_values > -torch.inf)).any(dim=1).nonzero()[:, 0]
    if len(tied_rows):
        tied_candidates = None if candidates is None else candidates[tied_rows]
        columns[tied_rows] = _break_ties(
            scores[tied_rows], values[tied_rows, -1:], k, row_keys[tied_rows], tied_candidates
        )
    items = columns if candidates is None else candidates.gather(1, columns)
    return values, items.masked_fill(values == -torch.inf, 0)


def select_top_k_async(
    scores: Tensor, k: int, row_keys: Tensor, candidates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (n, k) items of `select_top_k` without synchronising, and the (n,) mask `is_unresolved`.

    An unresolved row has NaN, or a tie at its kth score that exceeds `_TIE_MARGIN`. It needs `select_top_k`.
    """
    scores, candidates = _pad_columns(scores, candidates, k + _TIE_MARGIN)
    values, columns = select_largest(scores, k + _TIE_MARGIN)
    items = columns if candidates is None else candidates.gather(1, columns)
    is_unresolved = values.isnan().any(dim=1)
    is_unresolved |= (values[:, k - 1] == values[:, -1]) & (values[:, -1] > -torch.inf)
    dense_ranks = (values != values.roll(1, dims=1)).cumsum(dim=1)
    tie_keys = _compute_tie_keys(row_keys[:, None], items, slice(None))
    order = (dense_ranks << 32 | tie_keys).argsort(dim=1)[:, :k]
    return items.gather(1, order).masked_fill_(values[:, :k] == -torch.inf, 0), is_unresolved


def select_sparse_top_k(scores: sp.csr_array, k: int, row_keys: np.ndarray) -> sp.csr_array:
    """Return the `k` highest positive entries of each row of `scores`, stored in rank order."""
    if not scores.nnz:
        return scores
    rows, k = get_row_indices(scores), min(k, scores.shape[1])
    # Non-negative floats sort as their bits do, so one integer sort finds each row's kth score.
    sort_keys = rows << 32 | scores.data.astype(np.float32).view(np.int32).clip(min=0)
    kth_indices = np.maximum(scores.indptr[1:] - k, scores.indptr[:-1]).clip(max=scores.nnz - 1)
    thresholds = np.repeat(np.sort(sort_keys)[kth_indices], get_row_degrees(scores))
    entries = np.flatnonzero((sort_keys >= thresholds) & (scores.data > 0))
    rows = rows[entries]
    tie_keys = _compute_tie_keys(*map(to_index_tensor, (row_keys, scores.indices[entries], rows)))
    entries = entries[np.lexsort((tie_keys.numpy(), -scores.data[entries], rows))]
    is_selected = np.arange(len(rows)) - np.searchsorted(rows, rows) < k
    entries, indptr = entries[is_selected], np.searchsorted(rows[is_selected], np.arange(len(scores.indptr)))
    return sp.csr_array((scores.data[entries], scores.indices[entries], indptr), scores.shape)


def _pad_columns(scores: Tensor, candidates: Tensor | None, min_count: int) -> tuple[Tensor, Tensor | None]:
    if scores.shape[1] >= min_count:
        return scores, candidates
    pad_width = (0, min_count - scores.shape[1])
    candidates = None if candidates is None else torch.nn.functional.pad(candidates, pad_width)
    return torch.nn.functional.pad(scores, pad_width, value=-torch.inf), candidates


def _break_ties(
    scores: Tensor, kth_scores: Tensor, k: int, row_keys: Tensor, candidates: Tensor | None
) -> Tensor:
    """Return the columns of each row's `k` highest `scores`, with equal scores in tie key order."""
    rows, columns = (scores >= kth_scores).nonzero(as_tuple=True)
    tie_keys = _compute_tie_keys(row_keys, columns if candidates is None else candidates[rows, columns], rows)
    # Sort by row, then with scores above the kth first, then by tie key.
    is_at_threshold = scores[rows, columns] == kth_scores[rows, 0]
    order = (rows << 33 | is_at_threshold.long() << 32 | tie_keys).argsort()
    row_starts = torch.searchsorted(rows, torch.arange(len(scores), device=rows.device))
    selected = columns[order[row_starts[:, None] + torch.arange(k, device=rows.device)]]
    return selected.gather(1, scores.gather(1, selected).argsort(dim=1, descending=True, stable=True))


def _compute_tie_keys(row_keys: Tensor, items: Tensor, rows: Tensor | slice) -> Tensor:
    """Return a 32-bit key for each entry (`rows`, `items`). Among equal scores, the lowest ranks first."""
    return _hash_integers(_hash_integers(row_keys)[rows] + items)


def _hash_integers(values: Tensor) -> Tensor:
    """Apply a well-mixed permutation of the 32-bit integers to `values`."""
    values = values & 0xFFFFFFFF
    for _ in range(2):
        values = ((values >> 16) ^ values) * 0x45D9F3B & 0xFFFFFFFF
    return (values >> 16) ^ values

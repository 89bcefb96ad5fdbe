"""A faster torch.topk. Maxima over groups of columns vectorise, and rule out most columns."""

import numpy as np
import torch
from torch import Tensor

_MAX_SINGLE_ROW_COLUMNS = 2**17  # Up to here, the fixed cost of the groups exceeds their gain.
_GROUP_SIZE = 8
_MAX_THRESHOLD_COLUMNS = 2**15
# torch takes the maxima of complete blocks of this many columns much faster than those of a remainder.
_BLOCK_SIZE = 128
_MIN_GROUPS_PER_RANK = 4
_MAX_TIED_ROW_FRACTION = 0.1


def select_largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest of each row of `scores`, descending with NaN first, and their columns."""
    if not len(scores) or (len(scores) == 1 and scores.shape[1] <= _MAX_SINGLE_ROW_COLUMNS):
        return scores.topk(k)
    if scores.shape[1] > max(_MAX_THRESHOLD_COLUMNS * scores.is_cpu, _GROUP_SIZE**2 * k):
        return _select_from_top_groups(scores, k)
    return _select_above_threshold(scores.detach(), k) if scores.is_cpu else scores.topk(k)


def _compute_group_maxima(scores: Tensor, group_count: int) -> Tensor:
    """Return (n, group_count). Group g has the columns g, g + group_count, ...; a remainder is in none."""
    return (
        scores[:, : scores.shape[1] // group_count * group_count].unflatten(1, (-1, group_count)).amax(dim=1)
    )


def _select_from_top_groups(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Search only the `k` groups with the largest maxima, and the remainder."""
    row_count, column_count = scores.shape
    group_count = column_count // _GROUP_SIZE
    _, top_groups = select_largest(_compute_group_maxima(scores, group_count), k)
    members = top_groups[:, :, None] + group_count * torch.arange(_GROUP_SIZE, device=scores.device)
    remainder = torch.arange(group_count * _GROUP_SIZE, column_count, device=scores.device)
    columns = torch.cat([members.flatten(1), remainder.expand(row_count, -1)], dim=1)
    values, indices = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)


def _select_above_threshold(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sort only the scores that reach the `k`th largest group maximum."""
    group_count = _BLOCK_SIZE * -(-_MIN_GROUPS_PER_RANK * k // _BLOCK_SIZE)
    if scores.shape[1] < group_count:
        return scores.topk(k)
    maxima = np.sort(_compute_group_maxima(scores, group_count).numpy())[:, -k:]
    # With many ties, as for Pop or under a narrow item filter, too many scores reach the threshold.
    # With one threshold of -inf, `_filter_by_threshold` would pad every row to all columns.
    tied_fraction = (maxima[:, 1:] == maxima[:, :-1]).any(axis=1).mean()
    if tied_fraction > _MAX_TIED_ROW_FRACTION or (maxima[:, 0] == -np.inf).any():
        return scores.topk(k)
    values, columns = _filter_by_threshold(scores.numpy(), maxima[:, :1])
    order = torch.from_numpy(np.argsort(values.numpy())[:, : -k - 1 : -1].copy())
    return values.gather(1, order), columns.gather(1, order)


def _filter_by_threshold(scores: np.ndarray, thresholds: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the scores that are not below their row's threshold, padded with -inf, and their columns."""
    is_below = scores < thresholds
    flat_indices = np.flatnonzero(np.logical_not(is_below, out=is_below))
    rows, columns = np.divmod(flat_indices, scores.shape[1])
    counts = np.bincount(rows, minlength=len(scores))
    is_filled = np.arange(counts.max()) < counts[:, None]
    padded_scores = np.full(is_filled.shape, -np.inf, dtype=scores.dtype)
    padded_columns = np.zeros(is_filled.shape, dtype=np.int64)
    padded_scores[is_filled], padded_columns[is_filled] = scores.take(flat_indices), columns
    return torch.from_numpy(padded_scores), torch.from_numpy(padded_columns)

"""The steps from events to split interactions: deduplicate, filter by count, and split.

Converting and loading both call these, in this order, on codes that follow the sorted ids. They therefore
give the same split for the same seed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recbole_h2o.data.splitting import SPLIT_NAMES, TRAIN, encode_pairs, split_by_ratio, split_leave_one_out

Predicate = Callable[[np.ndarray], np.ndarray]  # values -> mask


class Deduplication(NamedTuple):
    indices: np.ndarray  # of one event for each pair, sorted by user and item
    cross_split_count: int  # the pairs that were dropped from a split because an earlier split has them


def deduplicate_pairs(
    users: np.ndarray, items: np.ndarray, splits: np.ndarray | None, *ranks: np.ndarray
) -> Deduplication:
    """Select each pair's event in its earliest split, so that no model is tested on a training pair.

    Within that split the lowest `ranks` decide, compared in turn. They hold no NaN, and ties are arbitrary.
    """
    keys = encode_pairs(users, items)
    indices = np.argsort(keys)
    keys = keys[indices]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    if len(starts) == len(keys):
        return Deduplication(indices, 0)
    cross_split_count = 0
    if splits is not None:
        ranks = (splits, *ranks)
        sorted_splits = splits[indices]
        pair_counts = (
            np.logical_or.reduceat(sorted_splits == split, starts).sum() for split in range(len(SPLIT_NAMES))
        )
        cross_split_count = int(sum(pair_counts)) - len(starts)
    for rank in ranks:
        values = rank[indices]
        minimums = np.repeat(np.minimum.reduceat(values, starts), np.diff(starts, append=len(keys)))
        is_minimum = values == minimums
        indices, keys = indices[is_minimum], keys[is_minimum]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return Deduplication(indices[starts], cross_split_count)


def filter_by_count(
    users: np.ndarray,
    items: np.ndarray,
    splits: np.ndarray | None,
    accepts_user_count: Predicate,
    accepts_item_count: Predicate,
) -> np.ndarray:
    """Return a mask of the k-core: what remains once every user's and item's count is accepted.

    With `splits`, only training interactions are counted and dropped, so held-out ones decide nothing.
    """
    mask = np.zeros(len(users), bool) if splits is None else splits != TRAIN
    indices = np.flatnonzero(~mask)
    users, items = users[indices], items[indices]
    while True:
        passes = accepts_user_count(np.bincount(users))[users] & accepts_item_count(np.bincount(items))[items]
        if passes.all():
            mask[indices] = True
            return mask
        indices, users, items = indices[passes], users[passes], items[passes]


def assign_splits(
    users: np.ndarray,
    timestamps: np.ndarray | None,
    ratios: Sequence[float] | None,
    seed: int,
    per_user: bool = True,
) -> np.ndarray:
    """Return each interaction's split: by `ratios`, or leave-one-out if that is None.

    With `timestamps` the latest interactions are held out, and otherwise random ones. Without `per_user`,
    `ratios` apply to all interactions together.
    """
    if ratios is None:
        return split_leave_one_out(users, seed, timestamps)
    return split_by_ratio(users if per_user else np.zeros_like(users), ratios, seed, timestamps)


def find_pair_indices(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in the non-empty `sorted_keys`, or -1. See `encode_pairs`."""
    order = np.argsort(keys)  # Searching for sorted keys is several times faster.
    indices = np.empty_like(order)
    indices[order] = np.searchsorted(sorted_keys, keys[order]).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)

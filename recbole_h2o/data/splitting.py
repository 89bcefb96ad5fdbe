"""The split algorithms. They take integer codes, and return an index into SPLIT_NAMES per interaction."""

from collections.abc import Sequence

import numpy as np

SPLIT_NAMES = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)


def encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one int64 key for each pair of 32-bit codes. The keys sort as the pairs do."""
    return first.astype(np.int64) << 32 | second


def decode_pairs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `encode_pairs`."""
    return (keys >> 32).astype(np.int32), (keys & 0xFFFFFFFF).astype(np.int32)


def split_by_ratio(
    groups: np.ndarray, ratios: Sequence[float], seed: int, timestamps: np.ndarray | None = None
) -> np.ndarray:
    """Split each group (a user, or one group for all interactions) by `ratios`, with RecBole's rounding.

    Held-out counts round down, but test, then valid, gets at least one interaction if training keeps one.
    With `timestamps`, the latest interactions are held out.
    """
    return _hold_out(groups, *_compute_held_out_counts(np.bincount(groups), ratios), seed, timestamps)


def split_leave_one_out(users: np.ndarray, seed: int, timestamps: np.ndarray | None = None) -> np.ndarray:
    """Hold out one test interaction, then one valid interaction, of each user who keeps one for training."""
    counts = np.bincount(users)
    return _hold_out(users, (counts > 2).astype(np.int64), (counts > 1).astype(np.int64), seed, timestamps)


def split_by_time(timestamps: np.ndarray, cuts: Sequence[float]) -> np.ndarray:
    """Split at `cuts`, the timestamps at which valid and test begin."""
    return np.searchsorted(cuts, timestamps, side="right").astype(np.int8)


def find_time_cuts(timestamps: np.ndarray, ratios: Sequence[float]) -> tuple[float, float]:
    """Return the timestamps at which valid and test begin. Equal timestamps stay in one split."""
    distinct, counts = np.unique(timestamps, return_counts=True)
    counts_before, last_index = np.cumsum(counts) - counts, len(distinct) - 1
    (valid_count,), (test_count,) = _compute_held_out_counts(np.array([len(timestamps)]), ratios)

    def find_start(count_after: int, min_index: int, max_index: int) -> int:
        return int(np.abs(len(timestamps) - count_after - counts_before).argmin().clip(min_index, max_index))

    test_index = last_index + 1
    if test_count and last_index:
        test_index = find_start(test_count, 1 + (valid_count > 0), last_index)
    valid_index = test_index
    if valid_count and test_index > 1:
        valid_index = find_start(valid_count + test_count, 1, test_index - 1)
    valid_from, test_from = np.append(distinct, np.inf)[[valid_index, test_index]].tolist()
    return valid_from, test_from


def hold_out_validation(
    users: np.ndarray, splits: np.ndarray, seed: int, timestamps: np.ndarray | None = None
) -> np.ndarray:
    """Return `splits` with a tenth of each user's training interactions moved to validation.

    With `timestamps` it is the latest tenth, and otherwise a random one.
    """
    new_splits, is_train = splits.copy(), splits == TRAIN
    new_splits[is_train] = split_by_ratio(
        users[is_train], (9, 1, 0), seed, None if timestamps is None else timestamps[is_train]
    )
    return new_splits


def _compute_held_out_counts(counts: np.ndarray, ratios: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    _, valid_fraction, test_fraction = np.asarray(ratios) / sum(ratios)
    valid, test = (valid_fraction * counts).astype(np.int64), (test_fraction * counts).astype(np.int64)
    test += (test == 0) & (test_fraction > 0) & (counts - valid - test > 1)
    valid += (valid == 0) & (valid_fraction > 0) & (counts - valid - test > 1)
    return valid, test


def _hold_out(
    groups: np.ndarray,
    valid_counts: np.ndarray,
    test_counts: np.ndarray,
    seed: int,
    timestamps: np.ndarray | None,
) -> np.ndarray:
    """Hold out the given counts of each group: its latest interactions, with ties broken by `seed`."""
    # RandomState's stream is frozen, so a seed gives the same split under every numpy release.
    order = np.random.RandomState(seed).permutation(len(groups))
    if timestamps is not None:
        order = order[np.argsort(timestamps[order], kind="stable")]
    # Sorting one packed key is several times faster than a stable argsort of the groups.
    order = order[np.sort(encode_pairs(groups[order], np.arange(len(order)))) & 0xFFFFFFFF]
    sizes = np.stack([np.bincount(groups) - valid_counts - test_counts, valid_counts, test_counts], axis=1)
    splits = np.empty(len(groups), dtype=np.int8)
    splits[order] = np.repeat(np.tile(np.arange(3, dtype=np.int8), len(sizes)), sizes.ravel())
    return splits

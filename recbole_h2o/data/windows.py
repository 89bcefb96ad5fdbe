"""The time windows of a temporal split, and their descriptions."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np

from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, TRAIN, VALID
from recbole_h2o.storage.results import Window

# Smaller timestamps are sequence positions: they give an order, but no date.
EARLIEST_UNIX_TIME = 1e7
_EPOCH = datetime(1970, 1, 1)
_MIN_TIMESTAMP, _MAX_TIMESTAMP = -62_135_596_800, 253_402_300_800  # the years 1 and 10000
LAST_ORDER_NOTE = (
    "Each user is split at their own last orders, so side information and other users' events can be "
    "later than a query. Only a model that reads the query's timestamp leaves such events out."
)


def is_temporal_split(timestamps: np.ndarray, splits: np.ndarray) -> bool:
    """Return whether interactions are held out, and none precedes an interaction of an earlier split."""
    by_split = (timestamps[splits == split] for split in range(len(SPLIT_NAMES)))
    spans = [(values.min(), values.max()) for values in by_split if len(values)]
    is_ordered = all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    return len(spans) > 1 and is_ordered and spans[0][0] < spans[-1][1]


def find_window_starts(timestamps: np.ndarray, splits: np.ndarray, cuts: Sequence[float] = ()) -> list[float]:
    """Return the timestamps at which validation and test begin, or [] unless the split is temporal.

    cuts: the boundaries that made the split, which may precede a window's first interaction.
    """
    if not is_temporal_split(timestamps, splits):
        # Validation may be a random sample of a training set that precedes the test window.
        splits = np.where(splits == VALID, TRAIN, splits)
        if not is_temporal_split(timestamps, splits):
            return []
    starts = [float(timestamps[splits >= split].min(initial=np.inf)) for split in (VALID, TEST)]
    return [*map(min, starts, [*cuts, np.inf, np.inf])]


def compute_windows(users: np.ndarray, timestamps: np.ndarray, splits: np.ndarray) -> list[Window]:
    """Return the window of each non-empty split of the interactions, or [] unless the split is temporal."""
    if not is_temporal_split(timestamps, splits):
        return []
    windows, earlier_users = [], users[:0]
    is_date = bool((np.abs(timestamps) >= EARLIEST_UNIX_TIME).any())
    for split, name in enumerate(SPLIT_NAMES):
        if len(split_timestamps := timestamps[splits == split]):
            split_users = np.unique(users[splits == split])
            returning_count = int(np.isin(split_users, earlier_users).sum())
            window = Window(
                phase=name,
                first=format_timestamp(split_timestamps.min(), is_date),
                last=format_timestamp(split_timestamps.max(), is_date),
                rows=len(split_timestamps),
                returning_users=returning_count,
                new_users=len(split_users) - returning_count,
            )
            windows.append(window)
            earlier_users = np.union1d(earlier_users, split_users)
    return windows


def describe_windows(windows: Sequence[Window], exclude_seen: bool = True) -> list[str]:
    """Return the notes that state a temporal split, or [] if `windows` is empty."""
    if not windows:
        return []
    descriptions = " ".join(f"{window.phase.capitalize()}: {window}." for window in windows)
    return [
        f"The split is by time. {descriptions}",
        *["Only items that are new to a user are tested. Ordering an item again is never a hit."]
        * exclude_seen,
    ]


def describe_task(exclude_seen: bool, is_last_order_split: bool) -> list[str]:
    """Return the notes that name the task."""
    targets = "each user's next order" if is_last_order_split else "each user's held-out items"
    scope = "among items that are new to the user" if exclude_seen else "repeats included"
    return [f"The task is to predict {targets}, {scope}.", *[LAST_ORDER_NOTE] * is_last_order_split]


def describe_repeat_fraction(fraction: float) -> str:
    """Return the note on `fraction`, the held-out pairs that their user has in an earlier split."""
    return (
        f"{fraction:.1%} of the held-out items are repeats, which their user has in an earlier split. "
        "To recommend and evaluate them too, run with --exclude_seen=false."
    )


def describe_undated(names: Sequence[str]) -> list[str]:
    """Return the note on the side information `names` that has no timestamps, or [] if there is none."""
    note = (
        f"The split is by time, and this side information has no timestamps: {', '.join(names)}. "
        "It counts as known from the start, so whatever was added later leaks into training."
    )
    return [note] if names else []


def format_timestamp(seconds: float, is_date: bool = False) -> str:
    """Return `seconds` as a date. Without `is_date`, a value near 0 is a position and stays a number."""
    is_position = not is_date and abs(seconds) < EARLIEST_UNIX_TIME
    if is_position or not _MIN_TIMESTAMP <= seconds < _MAX_TIMESTAMP:
        return f"{seconds:.15g}"
    return (_EPOCH + timedelta(seconds=float(seconds))).isoformat(" ", "minutes").removesuffix(" 00:00")

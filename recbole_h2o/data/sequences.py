"""Ordered histories: the view of the event table that sequential models read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from recbole_h2o.data.events import EventTable


@dataclass(frozen=True, eq=False)
class Sequences:
    """One sequence of item indices for each row, oldest first. An item can repeat, and a row can be empty."""

    row_starts: np.ndarray  # (rows + 1,): row r is items[row_starts[r] : row_starts[r + 1]]
    items: np.ndarray

    @classmethod
    def from_events(cls, events: EventTable, user_count: int) -> Self:
        """Return each user's target events by position or timestamp, then by split, then by a hash."""
        events = events.select_targets()
        keys = (events.compute_hashes(), events.splits, events.timestamps, events.positions, events.users)
        order = np.lexsort([key for key in keys if key is not None])
        return cls.from_rows(events.users[order], events.items[order], user_count)

    @classmethod
    def from_rows(cls, rows: np.ndarray, items: np.ndarray, row_count: int) -> Self:
        """Return the sequences in which `items[i]` belongs to `rows[i]`. Each row keeps the given order."""
        row_starts = np.r_[0, np.bincount(rows, minlength=row_count).cumsum()]
        return cls(row_starts, items[np.argsort(rows, kind="stable")].astype(np.int64))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Self:
        items = np.array([item for row in lists for item in row], np.int64)
        return cls(np.cumsum([0, *map(len, lists)]), items)

    def to_lists(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.items, self.row_starts[1:])[:-1]]

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """Return the sequences of `rows`, which may repeat."""
        return self.select_ranges(self.row_starts[:-1][rows], self.row_starts[1:][rows])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.row_starts)

    @property
    def rows(self) -> np.ndarray:
        """The row of each of `items`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def ages(self) -> np.ndarray:
        """For each of `items`, the number of later items in its row."""
        return np.repeat(self.row_starts[1:], self.lengths) - 1 - np.arange(len(self.items))

    def select_items(self, mask: np.ndarray) -> Self:
        """Return the same rows, with only the entries of `items` for which `mask` is true."""
        return type(self)(mask.nonzero()[0].searchsorted(self.row_starts), self.items[mask])

    def select_latest(self, max_length: int) -> Self:
        """Return the last `max_length` items of each row."""
        ends = self.row_starts[1:]
        return self.select_ranges(np.maximum(self.row_starts[:-1], ends - max_length), ends)

    def append(self, later: "Sequences") -> Self:
        """Return each row followed by the same row of `later`."""
        return self.from_rows(np.r_[self.rows, later.rows], np.r_[self.items, later.items], len(self))

    def pad(self, length: int) -> np.ndarray:
        """Return (rows, `length`) with the latest items, padded with 0 on the left: the newest is last."""
        latest, padded = self.select_latest(length), np.zeros((len(self), length), np.int64)
        padded[latest.rows, length - 1 - latest.ages] = latest.items
        return padded

    def select_ranges(self, starts: np.ndarray, ends: np.ndarray) -> Self:
        """Return one row for each range of `items`."""
        row_starts = np.r_[0, (ends - starts).cumsum()]
        indices = np.arange(row_starts[-1]) + np.repeat(starts - row_starts[:-1], ends - starts)
        return type(self)(row_starts, self.items[indices])


def is_split_in_user_order(users: np.ndarray, timestamps: np.ndarray, splits: np.ndarray) -> bool:
    """Return whether `timestamps` order some user's events, and no user's later split starts too early.

    Under any other split, a history would hold events that follow its target.
    """
    order = np.lexsort((splits, timestamps, users))
    is_same_user = np.diff(users[order]) == 0
    is_ordered = (np.diff(splits[order])[is_same_user] >= 0).all()
    return bool(is_ordered and np.diff(timestamps[order])[is_same_user].any())


def compute_positions(events: EventTable) -> np.ndarray:
    """Return each event's rank within its user, from 1, by split and timestamp. Ties share a rank."""
    keys = (events.times, events.columns["splits"], events.users)
    order = np.lexsort(keys)
    ranks = np.logical_or.reduce([np.diff(key[order], prepend=-1) != 0 for key in keys]).cumsum()
    users, positions = events.users[order], np.empty(len(events), np.int32)
    positions[order] = 1 + ranks - ranks[np.searchsorted(users, users)]
    return positions

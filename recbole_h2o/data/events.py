"""The event table. Interaction matrices, recency weights and popularity are views of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import Self

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.orders import index_orders
from recbole_h2o.data.preprocessing import find_pair_indices
from recbole_h2o.data.splitting import SPLIT_NAMES, TRAIN, encode_pairs, find_time_cuts

SECONDS_PER_DAY = 86_400
TARGET_EVENT_TYPE = 0
COLUMN_DTYPES = {
    "users": "<i4",
    "items": "<i4",
    "timestamps": "<f8",
    "orders": "<i4",
    "event_types": "<i2",
    "weights": "<f4",
    "splits": "i1",
    "positions": "<i4",
}
_DEFAULT_HALF_LIFE = 0.3  # in horizons
_MAX_OUTLIER_FRACTION = 0.2
_MIN_OUTLIER_GAP = 30 * SECONDS_PER_DAY


def find_outlier_start(timestamps: np.ndarray, max_count: int = 0) -> float:
    """Return the first of the timestamps that lie far after the rest, as mistyped years do, or infinity.

    Outliers are at most a fifth of `timestamps`, or `max_count` if that is more. The gap before them exceeds
    30 days, and twice the duration of the preceding window, which holds ten times as many timestamps.
    """
    ordered, count = np.sort(timestamps), len(timestamps)
    starts = np.flatnonzero(np.diff(ordered) > _MIN_OUTLIER_GAP) + 1
    starts = starts[count - starts <= max(_MAX_OUTLIER_FRACTION * count, max_count)]
    window_sizes = np.maximum(10 * (count - starts), max(30, count // 100))
    durations = ordered[starts - 1] - ordered[(starts - window_sizes).clip(min=0)]
    # A window of one timestamp, as in yearly data, gives no scale for the gap.
    is_outlier = (durations > 0) & (ordered[starts] - ordered[starts - 1] > 2 * durations)
    return float(ordered[starts[is_outlier]].min(initial=np.inf))


@dataclass(frozen=True, eq=False)
class EventTable:
    """Parallel arrays with one entry per event. A (user, item) pair can have several, in any splits.

    Events are sorted by split, user, item and time, so each split is a slice whose pairs follow the
    entries of a CSR matrix. A column that the data does not have is None.
    """

    users: np.ndarray
    items: np.ndarray
    timestamps: np.ndarray | None = None  # in seconds, or positions in the user's sequence
    orders: np.ndarray | None = None  # equal for target events that were bought together, else -1
    event_types: np.ndarray | None = None  # only TARGET_EVENT_TYPE is predicted and makes an item seen
    weights: np.ndarray | None = None  # such as quantities or play counts
    splits: np.ndarray | None = None  # indices into SPLIT_NAMES
    positions: np.ndarray | None = None  # ranks in the user's sequence, where models get no `timestamps`

    @classmethod
    def from_columns(
        cls,
        users: np.ndarray,
        items: np.ndarray,
        timestamps: np.ndarray | None = None,
        **optional: np.ndarray,
    ) -> Self:
        """Sort the events, and merge those that are equal in all columns but `weights`, which are summed."""
        columns = {"users": users, "items": items, "timestamps": timestamps, **optional}
        table = cls(
            **{
                name: np.asarray(column, COLUMN_DTYPES[name])
                for name, column in columns.items()
                if column is not None
            }
        )
        pairs = encode_pairs(table.users, table.items)
        candidates = (table.event_types, table.orders, table.timestamps, table.positions, pairs, table.splits)
        sort_keys = [key for key in candidates if key is not None]
        order = np.lexsort(sort_keys)
        is_distinct = np.logical_or.reduce([_mark_run_starts(key[order]) for key in sort_keys])
        merged = table[order[is_distinct]]
        if table.weights is None:
            return merged
        return replace(merged, weights=np.add.reduceat(table.weights[order], np.flatnonzero(is_distinct)))

    @classmethod
    def from_matrices(cls, matrices: Mapping[str, sp.csr_array]) -> Self:
        """Return one event for each nonzero entry of `matrices`, which maps split names to users x items."""
        tables = []
        for name, matrix in matrices.items():
            users, items = matrix.nonzero()
            tables.append(cls(users, items, splits=np.full(len(users), SPLIT_NAMES.index(name))))
        return cls.concatenate(tables)

    @classmethod
    def concatenate(cls, tables: Iterable["EventTable"]) -> Self:
        """Merge `tables`, which must have the same columns, as `from_columns` does."""
        columns = [table.columns for table in tables]
        return cls.from_columns(
            **{name: np.concatenate([table[name] for table in columns]) for name in columns[0]}
        )

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, selection: np.ndarray | slice) -> Self:
        return type(self)(**{name: column[selection] for name, column in self.columns.items()})

    def __getstate__(self) -> dict[str, np.ndarray]:
        """Leave out the cached views, which pickle would store as copies."""
        return self.columns

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns that are present, by name."""
        return {name: column for name in COLUMN_DTYPES if (column := getattr(self, name)) is not None}

    @property
    def times(self) -> np.ndarray:
        """`timestamps`, for code that requires them. The model contract documents this name."""
        if self.timestamps is None:
            raise ValueError("The event table has no timestamps.")
        return self.timestamps

    def select_split(self, split: int) -> Self:
        """Return the events of `split`, without a copy and without the `splits` column."""
        start, end = np.searchsorted(self.columns["splits"], np.array([split, split + 1], np.int8))
        return replace(self[start:end], splits=None)

    @property
    def has_sequences(self) -> bool:
        """Whether each user's events have an order."""
        return self.timestamps is not None or self.positions is not None

    def compute_hashes(self) -> np.ndarray:
        """Return a hash of each event's pair, to break ties in time. An id's own value may leak the test."""
        hashes = self.users.astype(np.uint32) * 2654435761 + self.items.astype(np.uint32)
        return (hashes ^ hashes >> 15) * 2246822519

    def mark_targets(self) -> np.ndarray:
        """Return a mask of the events of TARGET_EVENT_TYPE."""
        return np.ones(len(self), bool) if self.event_types is None else self.event_types == TARGET_EVENT_TYPE

    def select_targets(self) -> Self:
        """Return the events of TARGET_EVENT_TYPE."""
        return self if self.event_types is None else self[self.mark_targets()]

    @cached_property
    def order_indices(self) -> np.ndarray:
        """Each event's order, from 0. Without `orders`, a user's events with one timestamp are an order."""
        return index_orders(self.users, self.timestamps, self.orders)

    def select_users(self, users: np.ndarray) -> Self:
        """Return the events of the sorted `users`, with each user renumbered to its index in `users`."""
        selected = self[np.isin(self.users, users)]
        return replace(selected, users=np.searchsorted(users, selected.users).astype(self.users.dtype))

    def select_interactions(self) -> Self:
        """Return each pair's first target event: the earliest one of its earliest split."""
        targets = self.select_targets()
        is_first = targets._mark_first_events()
        return targets if is_first.all() else targets[is_first]

    def _mark_first_events(self) -> np.ndarray:
        pairs = encode_pairs(self.users, self.items)
        bounds = np.flatnonzero(_mark_run_starts(self.columns["splits"])).tolist()
        is_first = _mark_run_starts(pairs)
        is_first[bounds] = True
        split_slices = [slice(start, end) for start, end in pairwise([*bounds, len(self)])]
        for earlier, later in combinations(split_slices, 2):
            is_first[later] &= find_pair_indices(pairs[earlier], pairs[later]) < 0
        return is_first

    def merge_into_training(self, last_split: int) -> Self:
        """Return the table with the events of all splits up to `last_split` in the training split."""
        splits = self.columns["splits"]
        return self.from_columns(**self.columns | {"splits": np.where(splits <= last_split, TRAIN, splits)})

    @cached_property
    def training_split(self) -> Self:
        """Cached, since `PreparedData.graphs` reads it several times in each request."""
        return self.select_split(SPLIT_NAMES.index("train"))

    @cached_property
    def targets_by_split(self) -> dict[str, Self]:
        """The target events of each split, by split name."""
        return {name: self.select_split(split).select_targets() for split, name in enumerate(SPLIT_NAMES)}

    def get_split_matrices(self, shape: tuple[int, int]) -> dict[str, sp.csr_array]:
        """Return a cached 0/1 matrix for each split name. A pair is only in that of its earliest split."""
        if shape not in self._split_matrices:
            interactions = replace(self, timestamps=None, orders=None, weights=None).select_interactions()
            self._split_matrices[shape] = {
                name: interactions.select_split(split)._build_matrix(shape)
                for split, name in enumerate(SPLIT_NAMES)
            }
        return self._split_matrices[shape]

    @cached_property
    def _split_matrices(self) -> dict[tuple[int, int], dict[str, sp.csr_array]]:
        return {}

    def _build_matrix(self, shape: tuple[int, int]) -> sp.csr_array:
        """Requires one split with distinct pairs. The matrix shares `items` as its column indices."""
        row_starts = np.r_[0, np.bincount(self.users, minlength=shape[0]).cumsum()].astype(np.int32)
        return sp.csr_array((np.ones(len(self), np.float32), self.items, row_starts), shape)

    @cached_property
    def first_event_indices(self) -> np.ndarray:
        """The index of each pair's first event, in a table of one split."""
        return np.flatnonzero(_mark_run_starts(encode_pairs(self.users, self.items)))

    @cached_property
    def _outlier_start(self) -> float:
        return find_outlier_start(self.times)

    @cached_property
    def latest_timestamp(self) -> float:
        """The maximum timestamp, ignoring outliers and a small tail that lies well beyond the rest."""
        timestamps = self.times[self.times < self._outlier_start]
        tail_size = max(3, len(timestamps) // 1000)
        if len(timestamps) <= 10 * tail_size:
            return float(timestamps.max())
        ranks = [-10 * tail_size, -tail_size]
        window_start, tail_start = np.partition(timestamps, ranks)[ranks]
        limit = tail_start + max(tail_start - window_start, SECONDS_PER_DAY)
        return float(timestamps[timestamps <= limit].max())

    @cached_property
    def horizon(self) -> float:
        """The seconds spanned by the latest tenth of the pairs: a time unit that adapts to the event rate."""
        timestamps = self.times[self.first_event_indices]
        timestamps = timestamps[timestamps < self._outlier_start]
        _, start = find_time_cuts(timestamps, (9, 0, 1))
        return max(self.latest_timestamp - float(timestamps[timestamps < start].max()), 0) or SECONDS_PER_DAY

    @property
    def default_half_life(self) -> float:
        """The half-life of recent popularity, in seconds."""
        return _DEFAULT_HALF_LIFE * self.horizon

    @property
    def ages(self) -> np.ndarray:
        """The seconds from each event to `latest_timestamp`, and 0 for later events."""
        return (self.latest_timestamp - self.times).clip(min=0)

    def compute_decay_weights(self, half_life: float) -> np.ndarray:
        """Return a weight for each event: 1 at age 0, halved for every `half_life` seconds."""
        return np.exp2(-self.ages / half_life)

    def compute_popularity(self, item_count: int, half_life: float | None = None) -> np.ndarray:
        """Return each item's sum of decay weights. By default, `half_life` is a fraction of `horizon`."""
        weights = self.compute_decay_weights(half_life or self.default_half_life)
        return np.bincount(self.items, weights, item_count).astype(np.float32)


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that differ from their predecessor."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start

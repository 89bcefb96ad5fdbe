"""Events in time order, for queries that may read only the events before their own timestamp."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import TARGET_EVENT_TYPE, EventTable
from recbole_h2o.data.graphs import Graphs, get_row_indices
from recbole_h2o.data.orders import compute_minimums

_MAX_HALF_LIVES = 64  # An older event's weight is below the precision of a sum that includes a later one.


class Timeline:
    """Events, sorted by group and then by timestamp. A group is a user, an item or an order.

    The methods take `groups` and query `timestamps` that broadcast, and read only earlier events.
    """

    def __init__(
        self, groups: np.ndarray, timestamps: np.ndarray, group_count: int, tie_breakers: np.ndarray
    ) -> None:
        self.event_indices = np.lexsort((tie_breakers, timestamps, groups))
        self._timestamps, sorted_groups = timestamps[self.event_indices], groups[self.event_indices]
        self._distinct_timestamps, ranks = np.unique(self._timestamps, return_inverse=True)
        self._keys = (sorted_groups.astype(np.int64) << 32) + ranks
        self._starts = np.searchsorted(sorted_groups, np.arange(group_count))
        self._ends = np.r_[self._starts[1:], len(sorted_groups)]
        self._log_sums: dict[float, np.ndarray] = {}

    def find_ranges(self, groups: np.ndarray, timestamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the end, in `event_indices`, of each group's events before the timestamp."""
        ranks = np.searchsorted(self._distinct_timestamps, timestamps)
        if (ranks == len(self._distinct_timestamps)).all():  # As in serving, every event is earlier.
            ends = self._ends[np.broadcast_arrays(groups, ranks)[0]]
        else:
            ends = np.searchsorted(self._keys, (groups.astype(np.int64) << 32) + ranks)
        return np.broadcast_to(self._starts[groups], ends.shape), ends

    def count_events(self, groups: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        starts, ends = self.find_ranges(groups, timestamps)
        return ends - starts

    def select_latest(
        self, groups: np.ndarray, timestamps: np.ndarray, max_count: int = 2**31
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return CSR row starts, and the indices of each query's latest `max_count` events, oldest first."""
        starts, ends = self.find_ranges(groups, timestamps)
        counts = (ends - starts).clip(max=max_count)
        row_starts = np.r_[0, counts.cumsum()]
        positions = np.arange(row_starts[-1]) + np.repeat(ends - row_starts[1:], counts)
        return row_starts, self.event_indices[positions]

    def get_timestamps(self, positions: np.ndarray) -> np.ndarray:
        """Return the timestamps at `positions` of `event_indices`, which are clipped to its bounds."""
        return self._timestamps.take(positions, mode="clip") if len(self._keys) else np.zeros(positions.shape)

    def compute_decayed_counts(
        self, ranges: tuple[np.ndarray, np.ndarray], reference_timestamps: np.ndarray, half_life: float
    ) -> np.ndarray:
        """Sum 2 ** (-age / `half_life`) over each of `ranges`, with ages at `reference_timestamps`."""
        starts, ends = ranges
        if not len(self._keys):
            return np.zeros(ends.shape)
        if half_life not in self._log_sums:
            gaps = np.diff(self._timestamps, prepend=self._timestamps[0]) / half_life
            gaps[1:][np.diff(self._keys >> 32) != 0] = _MAX_HALF_LIVES
            exponents = gaps.clip(max=_MAX_HALF_LIVES).cumsum()
            self._log_sums[half_life] = np.logaddexp2.accumulate(exponents) - exponents
        ages = reference_timestamps - self.get_timestamps(ends - 1)
        return np.exp2(
            np.where(ends > starts, self._log_sums[half_life][ends - 1] - ages / half_life, -np.inf)
        )

    def compute_all_decayed_counts(
        self, timestamps: np.ndarray, reference_timestamps: np.ndarray, half_life: float
    ) -> np.ndarray:
        """Return `compute_decayed_counts` as (timestamps, groups), for all groups at ascending `timestamps`.

        Each row decays its predecessor and adds the events between them, so it needs no search per group.
        """
        counts = np.empty((len(timestamps), len(self._starts)), np.float32)
        if not len(timestamps):
            return counts
        ranges = self.find_ranges(np.arange(len(self._starts)), timestamps[:1])
        counts[0] = sums = self.compute_decayed_counts(ranges, reference_timestamps[:1], half_life)
        if len(timestamps) == 1:
            return counts
        event_timestamps, groups = self._events_by_time
        for row, (start, end) in enumerate(pairwise(np.searchsorted(event_timestamps, timestamps)), 1):
            if start < end:
                reference = reference_timestamps[row]
                sums *= np.exp2((reference_timestamps[row - 1] - reference) / half_life) if start else 0
                weights = np.exp2((event_timestamps[start:end] - reference) / half_life)
                np.add.at(sums, groups[start:end], weights)
            counts[row] = sums
        return counts

    @cached_property
    def _events_by_time(self) -> tuple[np.ndarray, np.ndarray]:
        """The ascending timestamps of all events, and their groups."""
        order = np.argsort(self._timestamps)
        return self._timestamps[order], self._keys[order] >> 32


@dataclass(frozen=True)
class UserQueries:
    """A batch of users, each at a timestamp."""

    users: np.ndarray  # (batch,), with 0 for an unknown user
    timestamps: np.ndarray  # (batch,)
    baskets: sp.csr_array | None = None  # (batch, items): one more order, at the query's timestamp

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        baskets = None if self.baskets is None else self.baskets[rows]
        return type(self)(self.users[rows], self.timestamps[rows], baskets)


def build_user_queries(
    graphs: Graphs,
    users: np.ndarray,
    timestamps: np.ndarray | None = None,
    baskets: sp.csr_array | None = None,
) -> UserQueries:
    """Return the queries of `users`. Without `timestamps`, they follow the training events."""
    if timestamps is None:
        timestamps = np.full(len(users), graphs.default_query_timestamp)
    return UserQueries(users, timestamps, baskets)


class History(NamedTuple):
    """The events of a batch of users before their queries, as parallel arrays."""

    rows: np.ndarray  # the query's index in the batch
    items: np.ndarray
    ages: np.ndarray  # in seconds
    order_ages: np.ndarray  # the number of later orders in this history
    weights: np.ndarray
    shape: tuple[int, int]  # (batch, items)

    def sum_by_item(self, values: np.ndarray) -> sp.csr_array:
        """Return (batch, items): the sum of the per-event `values` of each pair."""
        return sp.csr_array((values.astype(np.float32), (self.rows, self.items)), self.shape)

    def count_orders(self) -> np.ndarray:
        """Return each query's number of orders."""
        counts = np.zeros(self.shape[0], np.int64)
        np.maximum.at(counts, self.rows, self.order_ages + 1)
        return counts


class EventIndex:
    """The timelines of an event table. Without timestamps, all events are at 0."""

    def __init__(self, events: EventTable, weights: np.ndarray, shape: tuple[int, int]) -> None:
        self.events, self.weights, self.shape = events, weights, shape
        self.timestamps = np.zeros(len(events)) if events.timestamps is None else events.timestamps

    def build_timeline(self, groups: np.ndarray, group_count: int) -> Timeline:
        """Return the timeline of the per-event `groups`. A hash, not an id, breaks ties in time."""
        return Timeline(groups, self.timestamps, group_count, self.events.compute_hashes())

    @cached_property
    def by_user(self) -> Timeline:
        return self.build_timeline(self.events.users, self.shape[0])

    @cached_property
    def by_item(self) -> Timeline:
        return self.build_timeline(self.events.items, self.shape[1])

    @cached_property
    def overall(self) -> Timeline:
        """The timeline in which all events are group 0."""
        return self.build_timeline(np.zeros(len(self.events), np.int8), 1)

    @cached_property
    def order_timestamps(self) -> np.ndarray:
        """For each event, the timestamp of its order's first event."""
        if self.events.orders is None or not len(self.events):
            return self.timestamps
        orders = self.events.order_indices
        return compute_minimums(orders, self.timestamps, int(orders.max()) + 1)[orders]

    @cached_property
    def order_numbers(self) -> np.ndarray:
        """For each event, a number that grows by 1 with each of its user's distinct order timestamps."""
        ranks = np.unique(self.order_timestamps, return_inverse=True)[1]
        return np.unique((self.events.users.astype(np.int64) << 32) + ranks, return_inverse=True)[1]

    def find_previous_timestamps(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the latest event timestamp before each of `timestamps`, or that value if there is none."""
        _, ends = self.overall.find_ranges(np.zeros(1, np.int8), timestamps)
        return np.where(ends > 0, self.overall.get_timestamps(ends - 1), timestamps)

    def compute_popularity(self, timestamps: np.ndarray, half_life: float) -> np.ndarray:
        """Return (len(timestamps), items) decayed counts of the earlier events.

        Ages are measured at the latest of those events, so that a much later query does not underflow.
        """
        distinct, inverse = np.unique(timestamps, return_inverse=True)
        references = self.find_previous_timestamps(distinct)
        return self.by_item.compute_all_decayed_counts(distinct, references, half_life)[inverse]

    def select_history(self, queries: UserQueries, max_idle_time: float = 0) -> History:
        """Return the events of `queries.users` before `queries.timestamps`, and their baskets.

        Ages are measured at the query, or `max_idle_time` seconds after any user's last event if sooner.
        """
        row_starts, indices = self.by_user.select_latest(queries.users, queries.timestamps)
        shape = len(queries.users), self.shape[1]
        rows, numbers = np.repeat(np.arange(shape[0]), np.diff(row_starts)), self.order_numbers[indices]
        latest_numbers = np.zeros(shape[0], np.int64)
        np.maximum.at(latest_numbers, rows, numbers)
        references = np.minimum(
            queries.timestamps, self.find_previous_timestamps(queries.timestamps) + max_idle_time
        )
        baskets = sp.csr_array(shape) if queries.baskets is None else queries.baskets
        latest_numbers += np.diff(baskets.indptr) > 0
        return History(
            rows=np.r_[rows, get_row_indices(baskets)],
            items=np.r_[self.events.items[indices], baskets.indices],
            ages=np.r_[references[rows] - self.timestamps[indices], np.zeros(baskets.nnz)],
            order_ages=np.r_[latest_numbers[rows] - numbers, np.zeros(baskets.nnz, np.int64)],
            weights=np.r_[self.weights[indices], np.ones(baskets.nnz, np.float32)],
            shape=shape,
        )


def get_event_index(graphs: Graphs, event_type: int | None = TARGET_EVENT_TYPE) -> EventIndex:
    """Return the cached index of the training events of `event_type`, or of all types for None.

    Its weights are the events' weights times those of their types.
    """
    table = graphs.events if graphs.event_table is None else graphs.event_table
    event_type = None if table is None or table.event_types is None else event_type

    def build_index() -> EventIndex:
        events = EventTable(*graphs.interactions.nonzero()) if table is None else table
        if event_type is not None:
            events = events[events.columns["event_types"] == event_type]
        return EventIndex(events, graphs.compute_event_weights(events), graphs.interactions.shape)

    return graphs.get_or_compute(("event index", event_type), build_index)

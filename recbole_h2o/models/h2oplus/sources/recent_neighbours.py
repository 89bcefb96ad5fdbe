"""The users and the orders that most recently had the history's items, and what else they had."""

from typing import ClassVar

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.events import TARGET_EVENT_TYPE
from recbole_h2o.data.graphs import Graphs, get_row_indices
from recbole_h2o.data.timeline import History, get_event_index
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import (
    Candidates,
    Features,
    GraphStatistics,
    UserBatch,
    has_event_columns,
)
from recbole_h2o.models.h2oplus.sources.event_base import EventSource, compute_decays
from recbole_h2o.ops.neighbours import rank_top_k, replace_values
from recbole_h2o.ops.paths import multiply_top_k

# These bound the work for one query.
_MAX_HISTORY_ITEMS, _EVENTS_PER_ITEM, _NEIGHBOUR_COUNT, _EVENTS_PER_NEIGHBOUR = 40, 60, 60, 60
_HALF_LIFE_IN_DAYS, _HALF_LIFE_IN_ORDERS = 30, 1


def _expand_entries(matrix: sp.csr_array) -> sp.csr_array:
    """Return `matrix` with a column of its own for each entry."""
    arrays = matrix.data, np.arange(matrix.nnz, dtype=np.int32), matrix.indptr
    return sp.csr_array(arrays, (matrix.shape[0], matrix.nnz))


class RecentUsers(EventSource):
    """Unlike `SimilarUsers`, it reads events of all types, their weights and the query's timestamp."""

    name = "users with similar events"
    event_type: ClassVar[int | None] = None

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return has_event_columns(graphs)

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._index = index = get_event_index(self.graphs, self.event_type)
        self._groups = self._get_groups()
        self._group_count = int(self._groups.max(initial=0)) + 1
        self._by_group = index.build_timeline(self._groups, self._group_count)
        # A group's size is its number of events up to this one, so that it does not depend on later ones.
        sizes = self._by_group.count_events(self._groups, np.nextafter(index.timestamps, np.inf))
        self._event_weights = (np.sqrt(np.log2(1 + index.weights) / sizes)).astype(np.float32)

    def _get_groups(self) -> np.ndarray:
        """Return the neighbour that each event belongs to."""
        return self._index.events.users

    def _weigh_history(self, history: History) -> np.ndarray:
        return compute_decays(history.ages) * np.log2(1 + history.weights)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return _MAX_HISTORY_ITEMS * _EVENTS_PER_ITEM + _NEIGHBOUR_COUNT * _EVENTS_PER_NEIGHBOUR

    def _find_neighbours(self, users: UserBatch) -> sp.csr_array:
        """Return (batch, groups) similarities. An item has weight 1 / sqrt(its number of earlier events)."""
        index, queries, history = self._index, users.get_queries(), self.get_history(users, self.event_type)
        weights = history.sum_by_item(self._weigh_history(history))
        counts = index.by_item.count_events(weights.indices, queries.timestamps[get_row_indices(weights)])
        seeds = replace_values(weights, (weights.data / (counts + 1)) ** 0.5 * (counts > 1))
        seeds = rank_top_k(seeds, _MAX_HISTORY_ITEMS)
        rows = get_row_indices(seeds)
        row_starts, events = index.by_item.select_latest(
            seeds.indices, queries.timestamps[rows], _EVENTS_PER_ITEM
        )
        is_other_user = index.events.users[events] != np.repeat(queries.users[rows], np.diff(row_starts))
        arrays = (
            self._event_weights[events] * is_other_user,
            self._groups[events],
            row_starts.astype(np.int32),
        )
        seed_groups = sp.csr_array(arrays, (seeds.nnz, self._group_count))
        return multiply_top_k(_expand_entries(seeds), seed_groups, _NEIGHBOUR_COUNT)

    def _get_paths(self, users: UserBatch) -> tuple[sp.csr_array, sp.csr_array, np.ndarray]:
        """Return (batch, neighbours) similarities, (neighbours, items) event indices, and times of age 0."""
        if self.name not in users.cache:
            index, neighbours = self._index, self._find_neighbours(users)
            timestamps = users.get_queries().timestamps[get_row_indices(neighbours)]
            row_starts, events = self._by_group.select_latest(
                neighbours.indices, timestamps, _EVENTS_PER_NEIGHBOUR
            )
            arrays = events, index.events.items[events], row_starts.astype(np.int32)
            references = index.find_previous_timestamps(timestamps)
            users.cache[self.name] = (
                _expand_entries(neighbours),
                sp.csr_array(arrays, (neighbours.nnz, index.shape[1])),
                references,
            )
        return users.cache[self.name]

    def compute_votes(self, users: UserBatch) -> sp.csr_array:
        neighbours, events, references = self._get_paths(users)
        ages = np.repeat(references, np.diff(events.indptr)) - self._index.timestamps[events.data]
        weights = self._event_weights[events.data] * compute_decays(ages, _HALF_LIFE_IN_DAYS)
        return replace_values(neighbours, neighbours.data**2) @ replace_values(events, weights)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        neighbours, events, references = self._get_paths(users)
        paths = candidates.targets.find_paths(neighbours, events)
        event_indices, votes = paths.second_weights, paths.first_weights**2
        votes *= self._event_weights.take(event_indices)
        pair = {"count": paths.sum(), "sum": paths.sum(votes), "max": paths.max(factors=neighbours.data)}
        if self.has_timestamps:
            ages = references[paths.via] - self._index.timestamps[event_indices]
            pair["recent"] = paths.sum(votes * compute_decays(ages, _HALF_LIFE_IN_DAYS / 3))
        return Features(pair)


class RecentOrders(RecentUsers):
    """Co-occurrence within orders: other users' orders that share items with the user's latest ones."""

    name = "bought together"
    event_type = TARGET_EVENT_TYPE

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return graphs.has_orders

    def _get_groups(self) -> np.ndarray:
        events = self._index.events
        return events.order_indices if len(events) else events.users

    def _weigh_history(self, history: History) -> np.ndarray:
        return np.exp2(-history.order_ages / _HALF_LIFE_IN_ORDERS)

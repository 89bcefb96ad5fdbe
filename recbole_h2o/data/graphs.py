"""A model's training inputs as sparse 0/1 matrices: interactions, links and attributes.

Index 0 of users and items is RecBole's padding. Its row and column are always empty.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.features import Feature, select_side
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.errors import UserError

CATEGORIES = "categories"
POPULARITY_KEY = "popularity"  # in the result of a model's `fit`: its item scores for cold-start users

_RECENCY_HALF_LIFE = 2.0  # in horizons
_MIN_RECENCY_WEIGHT = 1e-4  # A weight of 0 would remove the entry from a sparse matrix.

CachedValue = TypeVar("CachedValue")


@dataclass(frozen=True)
class Relation:
    """The labels that users or items have for one attribute."""

    side: Literal["user", "item"]
    members: sp.csr_array  # users or items x labels
    labels: list[str]

    def list_labels(self) -> list[list[str]]:
        """Return the labels of each user or item."""
        labels = [self.labels[index] for index in self.members.indices.tolist()]
        return [labels[start:end] for start, end in pairwise(self.members.indptr.tolist())]


@dataclass(frozen=True)
class Graphs:
    """Everything that a model may learn from. It holds no held-out event."""

    interactions: sp.csr_array  # users x items
    links: sp.csr_array  # source users x target users
    relations: dict[str, Relation]
    _cache: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)
    events: EventTable | None = None  # of `interactions`, if the split is by time or `use_times` is set
    event_table: EventTable | None = None  # all training events, non-target ones too, with any columns
    event_weights: dict[str, float] = field(default_factory=dict)  # by event type name, the target first
    exclude_seen: bool = True  # if false, a user's training items can be targets again
    is_last_order_split: bool = False  # if true, a query precedes some training events of other users
    features: dict[str, Feature] = field(default_factory=dict)  # as given, by name, such as item.price
    user_ids: Sequence[str] = ()  # by index, for joining with other data. A model must not learn from them.
    item_ids: Sequence[str] = ()

    def get_or_compute(self, key: Any, compute: Callable[[], CachedValue]) -> CachedValue:
        """Return `compute()`, cached under `key` for all runs of this process on the same data."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @property
    def friends(self) -> sp.csr_array:
        """`links`, made symmetric."""
        return self.get_or_compute("friends", lambda: sp.csr_array(self.links.maximum(self.links.T)))

    @property
    def recency(self) -> sp.csr_array:
        """`interactions`. With timestamps, each entry is the sum of its events' decay weights."""
        return self.get_or_compute("recency", self._compute_recency) if self.events else self.interactions

    def _compute_recency(self) -> sp.csr_array:
        assert self.events is not None
        matrix, events = self.interactions, self.events
        weights = events.compute_decay_weights(_RECENCY_HALF_LIFE * events.horizon)
        sums = np.add.reduceat(weights, events.first_event_indices).clip(min=_MIN_RECENCY_WEIGHT)
        return sp.csr_array((sums.astype(np.float32), matrix.indices, matrix.indptr), matrix.shape)

    @property
    def default_query_timestamp(self) -> float:
        """A timestamp just after the training events, non-target ones included."""
        tables = (self.events, self.event_table) if self.events else ()
        return self.get_or_compute(
            "default query timestamp",
            lambda: 1 + max((table.latest_timestamp for table in tables if table), default=0.0),
        )

    @property
    def has_sequences(self) -> bool:
        """Whether the data has an order: timestamps, or a split that follows each user's sequence."""
        return self.event_table is not None and self.event_table.has_sequences

    @property
    def sequences(self) -> Sequences:
        """Each user's training items, oldest first. A query's history can be longer: see `Query`."""
        if (events := self.event_table) is None or not self.has_sequences:
            raise UserError(
                "This model reads ordered histories, and the dataset has no order, or a split that ignores "
                "it. Convert it with --sequential or --time-column, and with --split leave-one-out or "
                "global-time."
            )
        user_count = self.interactions.shape[0]
        return self.get_or_compute("sequences", lambda: Sequences.from_events(events, user_count))

    @property
    def has_orders(self) -> bool:
        return self.event_table is not None and self.event_table.orders is not None

    @property
    def order_items(self) -> sp.csr_array:
        """Orders x items, with no rows unless `has_orders`."""
        return self.get_or_compute("order items", self._build_order_items)

    def _build_order_items(self) -> sp.csr_array:
        item_count = self.interactions.shape[1]
        if self.event_table is None or not self.has_orders:
            return sp.csr_array((0, item_count), dtype=np.float32)
        events = self.event_table.select_targets()
        orders = events.order_indices
        return build_binary_matrix(orders, events.items, (int(orders.max(initial=-1)) + 1, item_count))

    @property
    def weighted_interactions(self) -> sp.csr_array:
        """Users x items: the sum of weight x type weight over a pair's events, non-target ones included.

        It is `interactions` if the data has no weights and no event types, and repeats are not targets.
        """
        events = self.event_table
        if events is None or (self.exclude_seen and events.weights is None and events.event_types is None):
            return self.interactions
        return self.get_or_compute("weighted interactions", lambda: self._sum_weights(events))

    def compute_event_weights(self, events: EventTable) -> np.ndarray:
        """Return each event's weight times its type's weight. Either is 1 if the data lacks it."""
        weights = np.ones(len(events), np.float32) if events.weights is None else events.weights
        if events.event_types is not None:
            weights = weights * np.array([*self.event_weights.values()], np.float32)[events.event_types]
        return weights

    def _sum_weights(self, events: EventTable) -> sp.csr_array:
        weights = self.compute_event_weights(events)
        return sp.csr_array((weights, (events.users, events.items)), self.interactions.shape)

    def get_type_counts(self, type_index: int) -> sp.csr_array:
        """Return users x items: the number of events whose type has `type_index` in `event_weights`."""
        assert self.event_table is not None
        events = self.event_table[self.event_table.columns["event_types"] == type_index]
        return self.get_or_compute(
            ("type counts", type_index), lambda: self._sum_weights(EventTable(events.users, events.items))
        )

    @property
    def item_features(self) -> np.ndarray:
        """Items x columns: all item `features` side by side, as z-scores, with 0 for a missing row."""
        return self._standardize_features("item", get_column_degrees(self.interactions) > 0)

    @property
    def user_features(self) -> np.ndarray:
        """Users x columns, as `item_features`."""
        return self._standardize_features("user", get_row_degrees(self.interactions) > 0)

    def _standardize_features(self, side: str, is_trained: np.ndarray) -> np.ndarray:
        blocks = (feature.standardize(is_trained) for feature in select_side(self.features, side))
        no_columns = np.zeros((len(is_trained), 0), dtype=np.float32)
        return self.get_or_compute(("features", side), lambda: np.hstack([no_columns, *blocks]))

    @property
    def categories(self) -> sp.csr_array:
        """Items x categories, with no columns if the dataset has no categories."""
        if CATEGORIES in self.relations:
            return self.relations[CATEGORIES].members
        return sp.csr_array((self.interactions.shape[1], 0), dtype=np.float32)


def build_binary_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """Return a matrix with 1 at each (`rows`, `columns`), with duplicates merged and indices sorted."""
    matrix = sp.csr_array((np.ones(len(rows), dtype=np.float32), (rows, columns)), shape=shape)
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def get_row_degrees(matrix: sp.csr_array) -> np.ndarray:
    """Return the number of stored entries in each row."""
    return matrix.indptr[1:] - matrix.indptr[:-1]


def get_column_degrees(matrix: sp.csr_array) -> np.ndarray:
    """Return the number of stored entries in each column."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def get_row_indices(matrix: sp.csr_array) -> np.ndarray:
    """Return the row index of each stored entry."""
    return np.arange(matrix.shape[0]).repeat(get_row_degrees(matrix))


def compute_popularity(graphs: Graphs) -> np.ndarray:
    """Return each item's interaction count or, with timestamps, its time-decayed event count."""
    if graphs.events is None:
        return get_column_degrees(graphs.interactions)
    return graphs.events.compute_popularity(graphs.interactions.shape[1])


def row_means(matrix: sp.csr_array) -> sp.csr_array:
    """Return `matrix` with each entry set to 1 / its row's degree, so that a product averages neighbours."""
    degrees = get_row_degrees(matrix)
    weights = 1 / np.repeat(degrees, degrees).astype(np.float32)
    return sp.csr_array((weights, matrix.indices, matrix.indptr), shape=matrix.shape)


def spawn_rng() -> np.random.Generator:
    """Return a generator seeded from numpy's global state, which another thread can use independently."""
    return np.random.default_rng(np.random.randint(2**31, size=4))


class AbsentColumnSampler:
    """Addresses each row's absent columns by rank, so that negative sampling needs no rejection loop."""

    def __init__(self, matrix: sp.csr_array) -> None:
        rows = get_row_indices(matrix)
        self._row_starts = matrix.indptr
        self._column_count = matrix.shape[1]
        absent_before = matrix.indices - 1 - (np.arange(matrix.nnz) - matrix.indptr[rows])
        self._keys = rows * self._column_count + absent_before
        self.absent_counts = self._column_count - 1 - get_row_degrees(matrix)

    def select_by_rank(self, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the absent column with each 0-based rank in its row. The padding column has no rank."""
        keys = rows.astype(np.int64) * self._column_count + ranks
        return 1 + ranks + np.searchsorted(self._keys, keys, side="right") - self._row_starts[rows]

    def sample(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a uniformly drawn absent column for each of `rows`, or the padding for a full row."""
        absent_counts = self.absent_counts[rows]
        ranks = (rng.random(rows.shape) * absent_counts).astype(np.int64)
        return np.where(absent_counts > 0, self.select_by_rank(rows, ranks), 0)

"""The interface of a source of candidates and features, and the values that its methods receive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, compute_popularity, get_column_degrees, get_row_degrees
from recbole_h2o.data.timeline import UserQueries, get_event_index
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.ops.neighbours import MAX_ITEMS_PER_USER, MAX_USERS_PER_ITEM, sample_row_entries
from recbole_h2o.ops.paths import PathTargets
from recbole_h2o.ops.scoring import Profile


def has_event_columns(graphs: Graphs) -> bool:
    """Return whether the training events have orders, weights or event types."""
    table = graphs.event_table
    return table is not None and bool(table.columns.keys() & {"orders", "weights", "event_types"})


class GraphStatistics:
    """Degrees and sampled adjacency matrices of `graphs`, computed once for all sources."""

    def __init__(self, graphs: Graphs) -> None:
        interactions = graphs.interactions
        self.graphs = graphs
        self.has_timestamps = graphs.events is not None
        # Whether `UserBatch.recency` decays. With orders it does so from each query, without `graphs.events`.
        self.has_history_recency = self.has_timestamps or (
            graphs.has_orders and get_event_index(graphs).events.timestamps is not None
        )
        self.item_degrees = get_column_degrees(interactions).clip(min=1).astype(np.float32)
        self.user_degrees = get_row_degrees(interactions).clip(min=1).astype(np.float32)
        self.user_items = sample_row_entries(graphs.recency, MAX_ITEMS_PER_USER)  # recency weights
        self.item_users = sample_row_entries(interactions.T.tocsr(), MAX_USERS_PER_ITEM)
        self.item_popularity = compute_popularity(graphs).astype(np.float32)

    def compute_trend_weights(self) -> np.ndarray:
        """Return each item's vote multiplier, which grows with its ratio of recent to total popularity."""
        popularity, degrees = self.item_popularity, self.item_degrees
        return (popularity / degrees + 1e-4 * popularity.sum() / degrees.sum()) ** 0.7


@dataclass(frozen=True)
class UserBatch:
    """The users to score, one per row. They need not have been in the training data."""

    histories: sp.csr_array  # (batch, items), binary
    recency: sp.csr_array  # the same entries, weighted as in `Graphs.recency`
    friends: sp.csr_array  # (batch, users), with rows that sum to 1; empty if links are not used
    queries: UserQueries | None = None  # required if `has_event_columns`
    cache: dict[Any, Any] = field(default_factory=dict)  # what a source needs for both votes and features

    def get_queries(self) -> UserQueries:
        if self.queries is None:
            raise ValueError("Data with orders, weights or event types needs `UserBatch.queries`.")
        return self.queries

    def average(self, item_values: np.ndarray) -> np.ndarray:
        """Return the mean of the (items,) `item_values` over each history, or 0."""
        return self.histories @ item_values / np.maximum(get_row_degrees(self.histories), 1)


class Candidates(NamedTuple):
    """The first stage's result for a `UserBatch`."""

    items: np.ndarray  # (batch, candidates) item indices, padded with 0
    votes: np.ndarray  # (batch, candidates), in descending order
    unfiltered_votes: (
        sp.csr_array
    )  # (batch, items): the votes of the candidates chosen without an item filter
    targets: PathTargets  # `items`, indexed for path searches


@dataclass(frozen=True)
class Features:
    """One source's inputs to the ranker. Columns are ordered by these fields, and then by source.

    Pair features have shape (batch, candidates), and are 0 where the source has no evidence. Each is divided
    by its mean magnitude over the user's candidates. For those named "count", "max" or "cosine", that
    magnitude is also an input, because it measures how much is known about the user.
    """

    pair: Mapping[str, np.ndarray] = field(default_factory=dict)
    recency_pair: Mapping[str, np.ndarray] = field(default_factory=dict)  # pair features that need timestamps
    user: Sequence[np.ndarray] = ()  # each (batch,)
    item: Sequence[np.ndarray] = ()  # each (batch, candidates)
    trend: Sequence[np.ndarray] = ()  # like `item`, but explanations attribute a share of the score to them


class Source:
    """One type of evidence about user-item pairs. A subclass overrides the methods that apply to it.

    A source is fitted and constructed once per training fold, and must read nothing but that fold's graphs.
    Its methods are called from several threads, so they must not modify it.
    """

    name: ClassVar[str]  # the `source` column of an explanation
    # Only such sources run under `last_order_folds`: the others would reveal which items sell after a query.
    supports_last_order_folds: ClassVar[bool] = False
    # False for a source that ignores the history's order, and that a `SequenceSource` replaces.
    supports_next_item: ClassVar[bool] = True

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        """Return whether the data and the settings provide for this source. Otherwise it is left out."""
        return True

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return the tensors that are slow to compute, with dense work on `device`. The run stores them."""
        return {}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        """`fitted` holds every `fit` result, on the run's device. This also runs when a bundle is opened."""
        self.statistics, self.settings = statistics, settings

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> np.ndarray | int:
        """Return the number of temporary array entries for each user, from which batches are sized."""
        return 0

    def build_vote_matrix(self) -> sp.csr_array | None:
        """Return each voter's votes as (voters, items), or None if the source proposes no candidates."""
        return None

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        """Return (batch, voters) weights for the vote matrix, under which a user's votes sum to at most 1.

        `vote_totals` holds the vote matrix's row sums. `has_votes` is true for each user to whom an earlier
        source has given a vote.
        """
        raise NotImplementedError

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        """Return the features of `candidates.items` for `users`."""
        raise NotImplementedError

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Attribute the (items, 1) score `contributions` to history items or friends; by default to none."""
        return Part(self.name, "item", np.zeros(1, dtype=int), contributions)

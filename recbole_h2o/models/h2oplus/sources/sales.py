"""Orders with timestamps: the bestsellers before a query, and each candidate's share of the sales."""

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.timeline import get_event_index
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, UserBatch
from recbole_h2o.models.h2oplus.sources.event_base import CandidateEvents, EventSource
from recbole_h2o.ops.neighbours import keep_top_k

_HALF_LIVES_IN_DAYS = (0.25, 1, 60, 7)
_OWN_HALF_LIFE_IN_DAYS, _SHARE_WEIGHT = 120, 20
_PRIOR_COUNT = 0.1  # added to an item's decayed count
# The events that vote, counted back from the query: the latest are dense, and the 48,000th is the last.
_SAMPLE_OFFSETS = (np.arange(3000) * (1 + np.arange(3000) / 1000) ** 2).astype(np.int64)
_ALL_EVENTS = np.zeros(1, np.int8)  # the group of `EventIndex.overall`


class Sales(EventSource):
    """Its ages count from the query, where those of `Trends` count from the end of training."""

    name = "recent popularity"
    vote_total = 0.5

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        table = graphs.event_table
        return table is not None and graphs.has_orders and table.timestamps is not None

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return len(_SAMPLE_OFFSETS)

    def compute_votes(self, users: UserBatch) -> sp.csr_array:
        index = get_event_index(self.graphs)
        _, ends = index.overall.find_ranges(_ALL_EVENTS, users.get_queries().timestamps)
        ends, inverse = np.unique(ends, return_inverse=True)
        rows, columns = np.nonzero(ends[:, None] > _SAMPLE_OFFSETS)
        items = index.events.items[index.overall.event_indices[ends[rows] - 1 - _SAMPLE_OFFSETS[columns]]]
        # Slightly unequal weights, because `keep_top_k` drops the items that tie across its cut-off.
        weights = (1 - 0.1 * columns / len(_SAMPLE_OFFSETS)).astype(np.float32)
        votes = sp.csr_array((weights, (rows, items)), (len(ends), index.shape[1]))
        return keep_top_k(votes, 2 * self.settings.candidates)[inverse]

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        index, timestamps = get_event_index(self.graphs), users.get_queries().timestamps[:, None]
        references = index.find_previous_timestamps(timestamps)
        starts, ends = ranges = index.by_item.find_ranges(candidates.items, timestamps)
        overall_ranges = index.overall.find_ranges(_ALL_EVENTS, timestamps)
        days = [
            np.where(ends > starts, references - index.by_item.get_timestamps(positions), 0) / SECONDS_PER_DAY
            for positions in (starts, ends - 1)
        ]
        shares = [
            (index.by_item.compute_decayed_counts(ranges, references, half_life) + _PRIOR_COUNT)
            / (index.overall.compute_decayed_counts(overall_ranges, references, half_life) + 1)
            for half_life in SECONDS_PER_DAY * np.array(_HALF_LIVES_IN_DAYS)
        ]
        users.cache[self.name] = shares[-1]
        days[0] = days[0].clip(max=_HALF_LIVES_IN_DAYS[2])  # An older item's age is only that of the data.
        return Features(item=[np.log1p(ends - starts)], trend=[*map(np.log1p, days), *map(np.log, shares)])


class PersonalPopularity(Sales):
    """The ranker's last column, which `RankerNetwork` adds to the logit. It ranks as PersonalPop does."""

    name = "own purchases and bestsellers"

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> int:
        return 0

    def build_vote_matrix(self) -> None:
        return None

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        events = CandidateEvents(self.get_history(users), candidates)
        own_counts = events.sum(np.exp2(-events.days / _OWN_HALF_LIFE_IN_DAYS))
        return Features(trend=[np.log(own_counts + _SHARE_WEIGHT * users.cache[Sales.name])])

"""Orders: how often and how recently the user has bought each candidate, and its repeat rate."""

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.data.orders import compute_minimums
from recbole_h2o.data.timeline import Timeline, get_event_index
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.event_base import CandidateEvents, EventSource

_HALF_LIVES_IN_DAYS, _HALF_LIVES_IN_ORDERS = (7, 30, 180), (2, 10)
_PRIOR_REPEATS, _PRIOR_EVENTS = 0.5, 10  # They shrink the repeat rate of an item with few events.


class Repeats(EventSource):
    name = "own purchases"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return graphs.has_orders

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._index = index = get_event_index(self.graphs)
        repeats = np.setdiff1d(
            np.arange(len(index.events)), index.events.first_event_indices, assume_unique=True
        )
        timestamps = index.timestamps[repeats]
        self._repeats = Timeline(index.events.items[repeats], timestamps, index.shape[1], repeats)
        log_gaps = np.log1p((timestamps - index.timestamps[repeats - 1]) / SECONDS_PER_DAY)
        self._cumulative_log_gaps = np.r_[0, log_gaps[self._repeats.event_indices].cumsum()]

    def compute_votes(self, users: UserBatch) -> sp.csr_array:
        return users.recency

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        history, timestamps = self.get_history(users), users.get_queries().timestamps[:, None]
        events, batch_size = CandidateEvents(history, candidates), len(timestamps)
        counts, order_counts = events.sum(), history.count_orders()
        starts, ends = self._repeats.find_ranges(candidates.items, timestamps)
        sale_counts = self._index.by_item.count_events(candidates.items, timestamps)
        item = [np.log((ends - starts + _PRIOR_REPEATS) / (sale_counts + _PRIOR_EVENTS))]
        user = [np.bincount(history.rows, minlength=batch_size), get_row_degrees(users.histories)]
        pair = [counts, counts > 0]
        if self.has_timestamps:
            first_days, last_days = (
                events.reduce(function, events.days) for function in (np.maximum, np.minimum)
            )
            pair += [
                first_days,
                last_days,
                (first_days - last_days) / (counts - 1).clip(min=1),
                *(events.reduce(function, events.order_ages) for function in (np.maximum, np.minimum)),
                *(events.sum(np.exp2(-events.days / half_life)) for half_life in _HALF_LIVES_IN_DAYS),
                *(events.sum(np.exp2(-events.order_ages / half_life)) for half_life in _HALF_LIVES_IN_ORDERS),
            ]
            log_gap_sums = self._cumulative_log_gaps[ends] - self._cumulative_log_gaps[starts]
            item.append(log_gap_sums / (ends - starts).clip(min=1))
            idle_days, active_days = (
                np.nan_to_num(compute_minimums(history.rows, sign * history.ages, batch_size), posinf=0)
                * (sign / SECONDS_PER_DAY)
                for sign in (1, -1)
            )
            user += [order_counts, idle_days, active_days]
        return Features(
            user=[np.log1p(values) for values in user],
            item=item,
            trend=[np.log1p(values, dtype=np.float32) for values in pair],
        )

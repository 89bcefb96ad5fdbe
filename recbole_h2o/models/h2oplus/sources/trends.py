"""Timestamps: each item's age and recent popularity, and how recent a user's history is."""

import numpy as np
from torch import Tensor

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import Graphs, get_row_indices
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import sum_by_row

# All in units of `EventTable.horizon`.
_HALF_LIVES, _FIRST_EVENT_HALF_LIVES = (0.03, 0.1, 1.0, 3.0), (0.3, 1.0)
_AGE_OFFSET, _MAX_AGE = 0.03, 4.0


def compute_item_trends(events: EventTable, item_count: int) -> np.ndarray:
    """Return (features, items) logs of the ages of an item's first and last events, and of its popularity.

    Ages are relative to the latest event and popularities are fractions, so that the features are comparable
    between folds. The last one has RecentPop's default half-life.
    """
    ages = events.ages / events.horizon
    first_event_ages, last_event_ages = np.zeros(item_count), np.full(item_count, ages.max())
    np.maximum.at(first_event_ages, events.items, ages)
    np.minimum.at(last_event_ages, events.items, ages)
    first_events = events[events.first_event_indices]
    popularities = [
        *(
            first_events.compute_popularity(item_count, half_life * events.horizon)
            for half_life in _FIRST_EVENT_HALF_LIVES
        ),
        *(events.compute_popularity(item_count, half_life * events.horizon) for half_life in _HALF_LIVES),
        events.compute_popularity(item_count),
    ]
    fractions = [counts / counts.sum() + 0.1 / np.count_nonzero(counts) for counts in popularities]
    item_ages = [first_event_ages.clip(max=_MAX_AGE) + _AGE_OFFSET, last_event_ages + _AGE_OFFSET]
    return np.log([*item_ages, *fractions], dtype=np.float32)


class Trends(Source):
    """Without orders, its last trend is the ranker's last column, which `RankerNetwork` adds to the logit."""

    name = "recent popularity"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return graphs.events is not None

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        assert statistics.graphs.events is not None
        self._item_trends = compute_item_trends(statistics.graphs.events, len(statistics.item_degrees))

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        recency, max_recency = users.recency, np.zeros(len(candidates.items), np.float32)
        np.maximum.at(max_recency, get_row_indices(recency), recency.data)
        return Features(
            user=[
                np.log(sum_by_row(recency, recency.data) + 1e-2),
                np.log(max_recency + 1e-3),
                users.average(self._item_trends[0]),
            ],
            trend=list(self._item_trends.take(candidates.items, axis=1)),
        )

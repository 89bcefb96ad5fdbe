"""RecentPop: one ranking for all users, by event counts that decay with a half-life.

Repeats count, and only events before the query's timestamp do. It needs a timestamp on every interaction, and
reads timestamps under any split.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.graphs import POPULARITY_KEY, compute_popularity
from recbole_h2o.data.timeline import UserQueries, get_event_index
from recbole_h2o.models.base import GraphModel
from recbole_h2o.ops.query_scoring import QueryScorer
from recbole_h2o.ops.scoring import Encoded, Query, Scorer
from recbole_h2o.settings.schema import Positive, Schema


@dataclass(frozen=True)
class _FinalPopularity(Encoded):
    """The popularity at the end of training. `earlier_scorer` answers queries that precede it."""

    earlier_scorer: QueryScorer

    def for_query(self, query: Query) -> Scorer:
        events = self.earlier_scorer.graphs.events
        if not events or query.timestamps is None or query.timestamps.min() > events.latest_timestamp:
            return self
        return self.earlier_scorer.for_query(query)


class RecentPop(GraphModel):
    class Settings(Schema):
        half_life_days: Positive | None
        """The half-life of an event. With null, it is 0.3 times the period that the latest tenth of the
        training interactions span."""

    is_deterministic = True
    uses_timestamps = True

    def fit(self) -> dict[str, Tensor]:
        events, half_life_days = self.graphs.events, self.settings.half_life_days
        counts = (
            events.compute_popularity(self.item_count, half_life_days * SECONDS_PER_DAY)
            if events and half_life_days
            else compute_popularity(self.graphs)
        )
        return {POPULARITY_KEY: torch.from_numpy(counts).float()}

    def encode(self) -> Encoded:
        counts = self.fitted[POPULARITY_KEY]
        earlier_scorer = QueryScorer(self.graphs, self._score_queries)
        return _FinalPopularity(counts.new_ones(self.user_count, 1), counts[:, None], earlier_scorer)

    def _score_queries(self, queries: UserQueries) -> np.ndarray:
        assert self.graphs.events is not None
        half_life = (
            self.settings.half_life_days or 0
        ) * SECONDS_PER_DAY or self.graphs.events.default_half_life
        return get_event_index(self.graphs).compute_popularity(queries.timestamps, half_life)

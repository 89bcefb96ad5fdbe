"""PersonalPop: a user's own items by their decayed counts, and then the recent bestsellers.

An own item scores 2, plus its count as of the user's latest event, plus a thousandth of its popularity, which
is scaled to at most 1. Only events before the query's timestamp count. Without timestamps, nothing decays.
Unless `exclude_seen` is false, only the bestsellers are left.
"""

import numpy as np
from torch import Tensor

from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.data.orders import compute_minimums
from recbole_h2o.data.timeline import UserQueries, get_event_index
from recbole_h2o.models.base import GraphModel
from recbole_h2o.ops.query_scoring import QueryScorer
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.settings.schema import Positive, Schema

# The popularity term orders the items that the user does not have. Among their own it only breaks near ties.
_TIE_BREAK_WEIGHT = 1e-3


class PersonalPop(GraphModel):
    class Settings(Schema):
        half_life_days: Positive
        """The half-life of the user's own events."""
        popularity_half_life_days: Positive
        """The half-life of the popularity that orders all other items."""

    settings: Settings
    is_deterministic = batches_newcomers = uses_timestamps = True

    def encode(self) -> QueryScorer:
        return QueryScorer(self.graphs, self._score_queries)

    def newcomer_scores(self, encoded: QueryScorer, profile: Profile) -> Tensor:
        return encoded.newcomer_scores(profile)

    def _score_queries(self, queries: UserQueries) -> np.ndarray:
        index, settings = get_event_index(self.graphs), self.settings
        popularity = index.compute_popularity(
            queries.timestamps, settings.popularity_half_life_days * SECONDS_PER_DAY
        )
        scores = popularity / popularity.max(axis=1, keepdims=True).clip(min=1)
        history = index.select_history(queries)
        # Ages count from the user's latest event, so that the counts of an idle user do not underflow.
        ages = history.ages - compute_minimums(history.rows, history.ages, len(scores))[history.rows]
        counts = history.sum_by_item(np.exp2(-ages / (settings.half_life_days * SECONDS_PER_DAY)))
        own_pairs = get_row_indices(counts), counts.indices
        scores[own_pairs] = 2 + counts.data + _TIE_BREAK_WEIGHT * scores[own_pairs]
        return scores

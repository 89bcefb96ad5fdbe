"""What the sources share that read single events, and only those before each query's timestamp."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.events import SECONDS_PER_DAY, TARGET_EVENT_TYPE
from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.timeline import History, UserQueries, get_event_index
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import normalize_row_sums

# In days, and not in horizons, because the horizon depends on the events after a query.
_RECENCY_HALF_LIFE = 60
_MAX_IDLE_TIME = 7  # A query long after all events would have ages that the ranker has never seen.
_MIN_DECAY = 1e-3


def select_history(
    graphs: Graphs, queries: UserQueries, event_type: int | None = TARGET_EVENT_TYPE
) -> History:
    """Return the events of `event_type` before `queries`, or those of all types for None."""
    if event_type not in (TARGET_EVENT_TYPE, None):
        queries = replace(queries, baskets=None)
    return get_event_index(graphs, event_type).select_history(queries, _MAX_IDLE_TIME * SECONDS_PER_DAY)


def compute_decays(ages: np.ndarray, half_life_days: float = _RECENCY_HALF_LIFE) -> np.ndarray:
    """Return the weights of `ages` in seconds. They are positive, so a sparse matrix keeps their entries."""
    return np.exp2((ages / (-half_life_days * SECONDS_PER_DAY)).astype(np.float32)).clip(min=_MIN_DECAY)


def compute_recency(graphs: Graphs, queries: UserQueries) -> sp.csr_array:
    """Return (batch, items): the decayed counts of the target events before `queries`."""
    history = select_history(graphs, queries)
    return history.sum_by_item(compute_decays(history.ages))


class CandidateEvents:
    """The events of a `History` whose item is one of their user's candidates."""

    def __init__(self, history: History, candidates: Candidates) -> None:
        target_indices = candidates.targets.find_indices(history.rows, history.items)
        is_candidate = target_indices >= 0
        self.days = history.ages[is_candidate] / SECONDS_PER_DAY
        self.order_ages, self.weights = history.order_ages[is_candidate], history.weights[is_candidate]
        self._target_indices, self._shape = target_indices[is_candidate], candidates.items.shape

    def sum(self, values: np.ndarray | None = None) -> np.ndarray:
        """Sum the per-event `values` for each candidate. Without `values`, count the events."""
        sums = np.bincount(self._target_indices, values, self._shape[0] * self._shape[1])
        return sums.astype(np.float32).reshape(self._shape)

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Return np.minimum or np.maximum of the per-event `values` for each candidate, or 0."""
        results = np.zeros(self._shape, values.dtype)
        results.ravel()[self._target_indices] = values
        function.at(results.ravel(), self._target_indices, values)
        return results.astype(np.float32)


class EventSource(Source):
    """A source with no fit, which computes each query's votes and features from the earlier events."""

    supports_last_order_folds = True
    vote_total = 1.0  # where the similar users' is 1

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self.graphs = statistics.graphs
        self.has_timestamps = get_event_index(self.graphs).events.timestamps is not None

    def get_history(self, users: UserBatch, event_type: int | None = TARGET_EVENT_TYPE) -> History:
        key = "history", get_event_index(self.graphs, event_type)
        if key not in users.cache:
            users.cache[key] = select_history(self.graphs, users.get_queries(), event_type)
        return users.cache[key]

    def compute_votes(self, users: UserBatch) -> sp.csr_array:
        """Return (batch, items) votes on any scale."""
        raise NotImplementedError

    def build_vote_matrix(self) -> sp.csr_array | None:
        return sp.eye_array(self.graphs.interactions.shape[1], dtype=np.float32, format="csr")

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        return self.vote_total * normalize_row_sums(self.compute_votes(users))

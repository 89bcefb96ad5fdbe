"""Event types: the user's views, carts and other non-target events of each candidate, and everybody's."""

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import TARGET_EVENT_TYPE
from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.timeline import get_event_index
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, UserBatch
from recbole_h2o.models.h2oplus.sources.event_base import CandidateEvents, EventSource, compute_decays

_HALF_LIVES_IN_DAYS = (0.1, 1, 7)


class EventTypes(EventSource):
    name = "other events"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return graphs.event_table is not None and graphs.event_table.event_types is not None

    def compute_votes(self, users: UserBatch) -> sp.csr_array:
        history = self.get_history(users, None)
        return history.sum_by_item(np.log1p(history.weights) * compute_decays(history.ages))

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        timestamps, user, item, pair = users.get_queries().timestamps[:, None], [], [], []
        for event_type in range(len(self.graphs.event_weights)):
            item.append(
                get_event_index(self.graphs, event_type).by_item.count_events(candidates.items, timestamps)
            )
            if event_type == TARGET_EVENT_TYPE:
                continue
            history = self.get_history(users, event_type)
            events = CandidateEvents(history, candidates)
            user.append(np.bincount(history.rows, minlength=len(timestamps)))
            pair.append(events.sum())
            if self.has_timestamps:
                pair += [events.sum(np.exp2(-events.days / half_life)) for half_life in _HALF_LIVES_IN_DAYS]
        user, item, pair = ([np.log1p(values) for values in group] for group in (user, item, pair))
        return Features(user=user, item=item, trend=pair)

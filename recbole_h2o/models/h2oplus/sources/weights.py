"""Weights, such as quantities: how much of each candidate the user has ordered."""

import numpy as np

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, UserBatch
from recbole_h2o.models.h2oplus.sources.event_base import CandidateEvents, EventSource


class Weights(EventSource):
    """Without orders no candidate is in the history, and only `RecentUsers` reads the weights."""

    name = "weights"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return graphs.event_table is not None and graphs.has_orders and graphs.event_table.weights is not None

    def build_vote_matrix(self) -> None:
        return None

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        history, batch_size = self.get_history(users), len(candidates.items)
        events = CandidateEvents(history, candidates)
        event_counts = np.bincount(history.rows, minlength=batch_size).clip(min=1)
        mean_log_weights = np.bincount(history.rows, np.log1p(history.weights), batch_size) / event_counts
        return Features(
            user=[mean_log_weights],
            trend=[np.log1p(events.sum(events.weights) / events.sum().clip(min=1))],
        )

"""A scorer for models whose scores are a function of a user, a timestamp and a basket."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.timeline import UserQueries, build_user_queries
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices, map_in_threads
from recbole_h2o.ops.scoring import Profile, Query, Scorer


def build_profile_queries(graphs: Graphs, profile: Profile) -> UserQueries:
    """Return the queries of `profile`. Without `profile.users`, each history is an unknown user's basket."""
    if profile.users is None:
        users = np.zeros(profile.history.shape[0], np.int64)
        return build_user_queries(graphs, users, profile.timestamps, profile.history)
    return build_user_queries(graphs, profile.users, profile.timestamps, profile.baskets)


@dataclass(frozen=True)
class QueryScorer(Scorer):
    """Scores on the CPU with `score_queries`, which maps `UserQueries` to a (batch, items) array."""

    graphs: Graphs
    score_queries: Callable[[UserQueries], np.ndarray]
    timestamps: np.ndarray | None = None  # as in `Query`

    def for_query(self, query: Query) -> Self:
        return replace(self, timestamps=query.timestamps)

    def scores(self, users: Tensor) -> Tensor:
        indices = users.cpu().numpy()
        timestamps = None if self.timestamps is None else self.timestamps[indices]
        return self._score_in_chunks(build_user_queries(self.graphs, indices, timestamps)).to(users.device)

    def newcomer_scores(self, profile: Profile) -> Tensor:
        return self._score_in_chunks(build_profile_queries(self.graphs, profile))

    def _score_in_chunks(self, queries: UserQueries) -> Tensor:
        shape = self.graphs.interactions.shape
        scores = np.empty((len(queries.users), shape[1]), np.float32)

        # Popularity costs more the more events lie between a chunk's first and last timestamps.
        timestamp_order = np.argsort(queries.timestamps, kind="stable")

        def score_chunk(chunk: slice) -> None:
            rows = timestamp_order[chunk]
            scores[rows] = self.score_queries(queries[rows])

        chunk_size = get_chunk_size(torch.device("cpu"), max(shape), min_size=16)
        map_in_threads(score_chunk, list(iter_slices(len(scores), chunk_size)))
        return torch.from_numpy(scores)

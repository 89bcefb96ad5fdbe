"""TIFU-KNN: Hu, He, Gao and Zhang, "Modeling Personalized Item Frequency Information for Next-basket
Recommendation" (SIGIR 2020).

A user's vector is a decayed mean of their orders. Their scores mix it with the mean of the nearest vectors.

Compared with github.com/alexeyromanov-hse/time_aware_item_weighting:
- The search is exact where that code's is approximate, and all users who tie at the last distance are
  neighbours.
- A user's own vector has only their orders before the query. The neighbours' vectors have all training
  orders, as in that code, so under a last-order split they include later ones.
- A user's orders with one timestamp count as one order, and without timestamps all of them do.
"""

from functools import cached_property
from typing import Annotated

import numpy as np
import scipy.sparse as sp
from pydantic import Field
from torch import Tensor

from recbole_h2o.data.graphs import build_binary_matrix, get_row_degrees, row_means
from recbole_h2o.data.timeline import UserQueries, get_event_index
from recbole_h2o.models.base import GraphModel
from recbole_h2o.ops.neighbours import replace_values
from recbole_h2o.ops.paths import multiply_to_dense
from recbole_h2o.ops.query_scoring import QueryScorer
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.settings.schema import Count, Positive, Schema, Weight


class TIFUKNN(GraphModel):
    class Settings(Schema):
        user_neighbours: Count
        """The number of nearest other users, by Euclidean distance."""
        within_decay_rate: Annotated[Positive, Field(le=1)]
        """Multiplies an order once for every later order."""
        group_decay_rate: Annotated[Positive, Field(le=1)]
        """Multiplies a group's mean once for every later group."""
        group_count: Count
        """The number of consecutive groups of a user's orders. The latest groups take the remainder."""
        alpha: Annotated[Weight, Field(le=1)]
        """The weight of the user's own vector. The neighbours' mean has 1 - alpha."""

    settings: Settings
    is_deterministic = batches_newcomers = uses_timestamps = uses_orders = True

    def encode(self) -> QueryScorer:
        return QueryScorer(self.graphs, self._score_queries)

    def newcomer_scores(self, encoded: QueryScorer, profile: Profile) -> Tensor:
        return encoded.newcomer_scores(profile)

    def _compute_vectors(self, queries: UserQueries) -> sp.csr_array:
        """Return the (batch, items) means over groups of the means over each group's decayed orders."""
        history, settings = get_event_index(self.graphs).select_history(queries), self.settings
        order_counts, order_ages = history.count_orders()[history.rows], history.order_ages
        group_counts = order_counts.clip(max=settings.group_count)
        # The latest `remainders` groups have one order more than the others.
        sizes, remainders = np.divmod(order_counts, group_counts)
        is_in_larger_group = order_ages < remainders * (sizes + 1)
        group_ages = np.where(
            is_in_larger_group, order_ages // (sizes + 1), (order_ages - remainders) // sizes
        )
        decays = settings.within_decay_rate**order_ages * settings.group_decay_rate**group_ages
        vectors = history.sum_by_item(decays / ((sizes + is_in_larger_group) * group_counts))
        return replace_values(vectors, vectors.data)

    @cached_property
    def _user_vectors(self) -> tuple[sp.csr_array, sp.csr_array, np.ndarray]:
        """The vectors of all users' training orders, their transpose, and their squared norms."""
        vectors = self._compute_vectors(
            UserQueries(np.arange(self.user_count), np.full(self.user_count, np.inf))
        )
        squared_norms = np.where(get_row_degrees(vectors) > 0, vectors.power(2).sum(axis=1), np.inf)
        return vectors, vectors.T.tocsr(), squared_norms

    def _score_queries(self, queries: UserQueries) -> np.ndarray:
        query_vectors, (vectors, transposed, squared_norms) = (
            self._compute_vectors(queries),
            self._user_vectors,
        )
        # The squared Euclidean distance, without the query's own norm.
        distances = squared_norms - 2 * multiply_to_dense(query_vectors, transposed)
        distances[np.arange(len(distances)), queries.users] = np.inf
        k = min(self.settings.user_neighbours, self.user_count)
        max_distances = np.partition(distances, k - 1, axis=1)[:, k - 1, None]
        # All users at the k-th distance are neighbours, so that no tie is broken by id.
        is_neighbour = distances <= np.nan_to_num(max_distances)  # An infinite distance never qualifies.
        rows, users = np.divmod(np.flatnonzero(is_neighbour), self.user_count)
        neighbours = row_means(build_binary_matrix(rows, users, distances.shape))
        alpha = self.settings.alpha
        return alpha * query_vectors.toarray() + (1 - alpha) * multiply_to_dense(neighbours, vectors)

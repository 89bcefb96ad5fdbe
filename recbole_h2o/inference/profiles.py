"""The profiles from which a model scores fold-in users: those with a basket or with added friends."""

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import get_row_degrees, row_means
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.inference.request import Request
from recbole_h2o.ops.scoring import HistoryScorer, Profile, Scorer
from recbole_h2o.ops.slicing import (
    add_matrices,
    build_empty_matrix,
    select_first_columns,
    select_rows,
    wrap_csr,
)


def build_indicator_row(columns: np.ndarray, column_count: int) -> sp.csr_array:
    """Return a (1, column_count) matrix with ones at `columns`."""
    indices = np.unique(columns)
    return wrap_csr(
        np.ones(len(indices), np.float32), indices, np.array([0, len(indices)]), (1, column_count)
    )


def get_item_users(data: PreparedData) -> sp.csr_array:
    """Return the training interactions as items x users."""
    return data.graphs.get_or_compute("item users", lambda: sp.csr_array(data.splits["train"].T))


def compute_neighbour_weights(data: PreparedData, history: sp.csr_array) -> sp.csr_array:
    """Return (1, users) uniform weights, with sum 1, over the users who have an item of `history`."""
    return row_means(sp.csr_array(history @ get_item_users(data)))


def build_profile(
    data: PreparedData, request: Request, scorer: Scorer, with_identity: bool, with_sequences: bool
) -> Profile:
    """Return the profile of the users of `request`. `with_identity` needs a request of one user."""
    graphs = data.graphs
    histories = graphs.recency
    if isinstance(scorer, HistoryScorer) and data.event_table.positions is not None:
        histories = scorer.graphs.interactions  # See `HistoryScorer.with_histories`.
    recency, friends = select_rows(histories, request.users), select_rows(graphs.friends, request.users)
    baskets = None if request.baskets is None else select_first_columns(request.baskets, len(data.items))
    if baskets is not None:
        recency = add_matrices(recency, baskets)
    if request.friends is not None:
        friends = friends + request.friends
    if with_identity:
        identity = _compute_identity(data, int(request.users[0]), baskets, friends)
    else:
        identity = build_empty_matrix(friends.shape)
    timestamps = None if request.query.timestamps is None else request.query.timestamps[request.users]
    return Profile(
        wrap_csr(np.sign(recency.data), recency.indices.copy(), recency.indptr, recency.shape),
        friends,
        identity,
        recency if graphs.events else None,
        request.users,
        baskets,
        timestamps,
        _build_sequences(data, request) if with_sequences and graphs.has_sequences else None,
    )


def _build_sequences(data: PreparedData, request: Request) -> Sequences:
    """Return each user's history at the query, followed by their basket's items that models can index."""
    sequences, added = request.query.sequences, request.basket_sequences
    sequences = (data.graphs.sequences if sequences is None else sequences)[request.users]
    if added is None and request.baskets is not None:  # The items of an unordered basket are tied in time.
        added = Sequences.from_events(EventTable(*request.baskets.nonzero()), len(request))
    return sequences if added is None else sequences.append(added.select_items(added.items < len(data.items)))


def _compute_identity(
    data: PreparedData, user: int, basket: sp.csr_array | None, friends: sp.csr_array
) -> sp.csr_array:
    """Return (1, users) weights over embeddings: `user` and the basket's neighbours, by their item counts."""
    user_weights = build_indicator_row(np.array([user]), len(data.users))
    if basket is None or not (neighbour_weights := compute_neighbour_weights(data, basket)).nnz:
        return user_weights if user else row_means(friends)
    if not (history_length := int(get_row_degrees(data.splits["train"])[user])):
        return neighbour_weights
    return (history_length * user_weights + basket.nnz * neighbour_weights) / (history_length + basket.nnz)

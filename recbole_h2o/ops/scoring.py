"""The Scorer interface, and scorers for embeddings and item-to-item matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import CachedValue, Graphs, build_binary_matrix
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.errors import UserError
from recbole_h2o.ops.chunks import get_chunk_size
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.sparse import Edges, to_index_tensor, to_tensor_like

# Far below any score of a model that has not diverged, yet finite: -inf means "not a candidate".
UNSEEN_SCORE = -1e6
# The index of the only user in a fold-in user's encoding.
FIRST_USER = torch.zeros(1, dtype=torch.long)
_MAX_PROXY_USERS = 256


def mix_interests(products: Tensor) -> Tensor:
    """Reduce the inner products (n, Q, ...) of each user's Q queries to scores (n, ...).

    One query is a plain inner product. 2K queries are K interests and their gates (H2O GNN's Eq. 16-18).
    """
    if products.shape[1] == 1:
        return products.squeeze(1)
    interests, gates = products.chunk(2, dim=1)
    return (gates.softmax(dim=1) * interests).sum(dim=1)


def score_all_items(queries: Tensor, items: Tensor) -> Tensor:
    """Score every item for every user. Shapes: (users, Q, d), (items, d) -> (users, items)."""
    return mix_interests(compute_inner_products(queries.flatten(0, 1), items).unflatten(0, queries.shape[:2]))


def _score_two_interests(queries: Tensor, items: Tensor) -> Tensor:
    """Compute `score_all_items` for K = 2 in half the time, with a sigmoid in place of the softmax."""
    first, second, first_gate, second_gate = queries.unbind(1)
    scores, differences, gates = (
        compute_inner_products(query, items) for query in (second, first - second, first_gate - second_gate)
    )
    return scores.addcmul_(gates.sigmoid_(), differences)


SeenMode = Literal["exclude", "include", "only"]


class Query(NamedTuple):
    """What a request asks of all its users' scores."""

    timestamps: np.ndarray | None  # (users,) by user index, with unknown users at 0; None without timestamps
    seen: SeenMode  # how the caller masks each user's own items
    get_sequences: Callable[[], Sequences] | None = None  # a function, since most scorers never need them

    @property
    def sequences(self) -> Sequences | None:
        """Each user's ordered history, by user index, or None if the data has no order.

        It can extend `Graphs.sequences`: a test query holds the validation items, and a served one all items.
        """
        return self.get_sequences() if self.get_sequences else None


@dataclass(frozen=True)
class Profile:
    """The inputs from which a model scores one user, who need not have been in training."""

    history: sp.csr_array  # (1, items)
    friends: sp.csr_array  # (1, users)
    identity: sp.csr_array  # (1, users): the weights of the training users that are this user's proxy
    recency: sp.csr_array | None = None  # `history` weighted as in `Graphs.recency`; None means no decay
    users: np.ndarray | None = None  # (1,): the user's index, or 0 for an unknown user
    baskets: sp.csr_array | None = None  # (1, items): the items of `history` that the request added
    timestamps: np.ndarray | None = None  # (1,): the query's timestamp
    sequences: Sequences | None = None  # one row: `Query.sequences` of the user, then the request's history

    @property
    def weighted_history(self) -> sp.csr_array:
        return self.history if self.recency is None else self.recency


class Scorer:
    """A trained model's scoring function, cached for one evaluation. A subclass must define `scores`."""

    @property
    def shape(self) -> tuple[int, int] | None:
        """(users, items), or None if that is unknown without scoring."""
        return None

    def get_or_compute(self, compute: Callable[[], CachedValue]) -> CachedValue:
        """Return `compute()`, cached for this scorer's lifetime. It suits values derived from the weights."""
        cache = vars(self).setdefault("_cached_values", {})
        if compute not in cache:
            cache[compute] = compute()
        return cache[compute]

    def for_query(self, query: Query) -> "Scorer":
        """Return a scorer for `query`. One that reads timestamps may use only events before the query's."""
        return self

    def among(self, allowed: np.ndarray) -> "Scorer":
        """Return a scorer for the items in the mask `allowed` (items,). Candidates must come from them."""
        return self

    def get_filter_cutoff(self) -> float:
        """Return a score that `among` moves no item across, and above which it changes no score."""
        return -np.inf if type(self).among is Scorer.among else np.inf

    def build_shortlists(self, users: Tensor) -> "Shortlists | None":
        """Return the items among which the best of `users` (n,) usually are, or None if any can be."""
        return None

    def get_embeddings(self) -> "Encoded | None":
        """Return the user and item embeddings that the scores come from, or None if there are none."""
        return None

    def scores(self, users: Tensor) -> Tensor:
        """Return the scores (n, items) of `users` (n,), in a new tensor."""
        raise NotImplementedError

    def score_candidates(self, users: Tensor, candidates: Tensor) -> Tensor:
        """Return the scores (n, c) of `candidates` (n, c) for `users` (n,)."""
        return self.gather_candidate_scores(users, candidates, int(candidates.max()) + 1, 64)

    def gather_candidate_scores(
        self, users: Tensor, candidates: Tensor, item_count: int, min_chunk_size: int
    ) -> Tensor:
        """Implement `score_candidates` by scoring all items for chunks of users."""
        chunk_size = get_chunk_size(users.device, item_count, min_chunk_size)
        chunks = []
        for chunk_users, items in zip(users.split(chunk_size), candidates.split(chunk_size), strict=True):
            distinct_users, inverse = chunk_users.unique(return_inverse=True)
            chunks.append(self.scores(distinct_users)[inverse[:, None], items])
        return torch.cat(chunks)

    def newcomer_scores(self, profile: Profile) -> Tensor:
        """Return (1, items): the weighted mean scores of `profile.identity`'s users, or of a sample."""
        stride = -(-profile.identity.nnz // _MAX_PROXY_USERS) or 1
        users, weights = profile.identity.indices[::stride], profile.identity.data[::stride]
        if not len(users):
            return torch.zeros(profile.history.shape)
        scores = self.scores(to_index_tensor(users)).float()
        return to_tensor_like(weights / weights.sum(), scores)[None] @ scores


@dataclass(frozen=True)
class HistoryScorer(Scorer):
    """Scores that depend only on the set of a user's items, which may extend the training interactions."""

    graphs: Graphs

    def with_histories(self, sequences: Sequences) -> Self:
        """Return a scorer that reads each user's items from `sequences`, whose matrix it caches."""
        shape = self.graphs.interactions.shape
        histories = self.graphs.get_or_compute(
            ("histories", sequences), lambda: build_binary_matrix(sequences.rows, sequences.items, shape)
        )
        return replace(self, graphs=replace(self.graphs, interactions=histories))

    def scores(self, users: Tensor) -> Tensor:
        return self.score_histories(self.graphs.interactions[users.cpu().numpy()]).to(users.device)

    def newcomer_scores(self, profile: Profile) -> Tensor:
        return self.score_histories(profile.history)

    def score_histories(self, histories: sp.csr_array) -> Tensor:
        """Return the scores (n, items) of the 0/1 `histories` (n, items)."""
        raise NotImplementedError


@dataclass(frozen=True)
class ItemToItem(HistoryScorer):
    """A user's scores are the sum of their items' rows of a dense or sparse matrix."""

    matrix: Tensor | sp.csr_array  # items x items

    def score_histories(self, histories: sp.csr_array) -> Tensor:
        if isinstance(self.matrix, Tensor):
            return Edges(histories).to(self.matrix.device) @ self.matrix
        return torch.from_numpy((histories @ self.matrix).toarray().astype(np.float32, copy=False))


@dataclass(frozen=True)
class Shortlists(Scorer):
    """A two-stage model's scores for `users`, on the CPU. Items outside a user's shortlist keep `base`'s."""

    base: "Encoded"
    max_base_score: float
    users: Tensor  # (n,)
    items: Tensor  # (n, c): distinct within a row, and padded with 0
    item_scores: Tensor  # (n, c)

    def scores(self, users: Tensor) -> Tensor:
        sorted_users, order = self.users.sort()
        rows = order[torch.searchsorted(sorted_users, users)]
        return self.base.scores(users).scatter_(1, self.items[rows], self.item_scores[rows])


@dataclass(frozen=True)
class Encoded(Scorer):
    """Embeddings of all users and items, whose inner products are the scores.

    An item with no training interaction is in the catalogue only because a held-out interaction has it, so
    favouring such items would leak the targets. Items in the mask `is_unseen` get UNSEEN_SCORE.
    """

    queries: Tensor  # (users, d), stored as (users, 1, d)
    items: Tensor  # (items, d)
    is_unseen: Tensor | None = field(default=None, kw_only=True)  # (items,)

    def __post_init__(self) -> None:
        shape = tuple(self.queries.shape)
        if len(shape) == 2:
            object.__setattr__(self, "queries", self.queries[:, None])
        if self.items.dim() != 2 or self.queries.shape[1:] != (1, self.items.shape[1]):
            raise UserError(
                f"Encoded needs tensors of shape (users, d) and (items, d), and got {shape} and "
                f"{tuple(self.items.shape)}. For several vectors per user, subclass Scorer."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.queries), len(self.items)

    def get_embeddings(self) -> "Encoded":
        return self

    def newcomer_scores(self, profile: Profile) -> Tensor:
        proxy_queries = Edges(profile.identity) @ self.queries.flatten(1)
        return self.score_queries(proxy_queries.unflatten(1, self.queries.shape[1:]))

    def score_queries(self, queries: Tensor) -> Tensor:
        """Return the scores (n, items) of `queries` (n, Q, d), as for training users."""
        return replace(self, queries=queries).scores(torch.arange(len(queries), device=queries.device))

    def scores(self, users: Tensor) -> Tensor:
        """Return the scores (n, items) of `users` (n,)."""
        scores = self._score_unmasked(users)
        if self.is_unseen is None:
            return scores
        if not scores.is_cpu:  # `nonzero` would synchronise.
            return scores.masked_fill_(self.is_unseen, UNSEEN_SCORE)
        return scores.index_fill_(1, self.is_unseen.nonzero()[:, 0], UNSEEN_SCORE)

    def _score_unmasked(self, users: Tensor) -> Tensor:
        return compute_inner_products(self.queries[users, 0], self.items)

    def _reduce_queries(self, products: Tensor) -> Tensor:
        """Reduce the inner products (n, Q, c) of each user's Q queries to scores (n, c)."""
        return products.squeeze(1)

    def score_candidates(self, users: Tensor, candidates: Tensor) -> Tensor:
        """Return the scores (n, c) of `candidates` (n, c) for `users` (n,)."""
        _, query_count, embedding_dim = self.queries.shape
        chunk_size = get_chunk_size(users.device, (candidates.shape[1] + query_count) * embedding_dim)
        chunks = []
        for chunk_users, items in zip(users.split(chunk_size), candidates.split(chunk_size), strict=True):
            vectors = self.items.index_select(0, items.flatten()).unflatten(0, items.shape)
            chunks.append(self._reduce_queries(self.queries[chunk_users] @ vectors.mT))
        scores = torch.cat(chunks)
        return (
            scores
            if self.is_unseen is None
            else scores.masked_fill_(self.is_unseen[candidates], UNSEEN_SCORE)
        )


@dataclass(frozen=True)
class GatedInterests(Encoded):
    """H2OGNN's scorer. `queries` has shape (users, 2K, d): K interests, then their K gate queries."""

    def __post_init__(self) -> None:
        if self.queries.dim() != 3 or self.queries.shape[1] % 2:
            raise UserError(
                f"GatedInterests needs queries of shape (users, 2K, d), and got {tuple(self.queries.shape)}."
            )

    def _score_unmasked(self, users: Tensor) -> Tensor:
        queries = self.queries[users]
        score_chunk, min_size = (
            (_score_two_interests, 2**15) if queries.shape[1] == 4 else (score_all_items, 256)
        )
        chunk_size = get_chunk_size(users.device, len(users) * queries.shape[1], min_size=min_size)
        chunks = [score_chunk(queries, items) for items in self.items.split(chunk_size)]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=1)

    def _reduce_queries(self, products: Tensor) -> Tensor:
        return mix_interests(products)

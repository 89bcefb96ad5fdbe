"""From a request to top-k lists: score, apply the cold-start fallbacks, mask, and select."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.inference.basket_completion import BasketCompletion
from recbole_h2o.inference.cold_items import ColdItemImputer
from recbole_h2o.inference.cold_users import ColdUserFallback
from recbole_h2o.inference.profiles import build_profile
from recbole_h2o.inference.request import Request
from recbole_h2o.inference.shortlists import can_rank_shortlists, rank_shortlists
from recbole_h2o.models.base import Part
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices
from recbole_h2o.ops.ranking import select_top_k, select_top_k_async
from recbole_h2o.ops.scoring import UNSEEN_SCORE, Encoded, HistoryScorer, Query, Scorer
from recbole_h2o.ops.slicing import add_matrices, select_first_columns, select_rows
from recbole_h2o.ops.sparse import to_index_tensor

_CPU = torch.device("cpu")
_MIN_CHUNK_SIZE = 64


class TopK(NamedTuple):
    """The lists of n users. The tensors are on the pipeline's device."""

    scores: Tensor  # (n, k); -inf after the last candidate
    items: Tensor  # (n, k); 0 after the last candidate
    is_fallback: np.ndarray  # (n,): whether the scores are popularity


class _ItemFilter(NamedTuple):
    """What a request's `allowed_items` and `query` imply, computed once for all its batches."""

    scorer: Scorer  # A two-stage model takes its candidates from the allowed items.
    unfiltered_scorer: Scorer
    masked_items: Tensor
    has_cold_items: bool  # If false, scores have a column for each of `data.items` only.


class InferencePipeline:
    """Ranks items with the scorer that holds the current weights of `model` on `device`.

    Baskets, friends, unknown users and explanations need a GraphModel on a CPU. The rest takes any model.
    build_scorer: called on first use, since a stored list needs only the cold-start masks.
    max_users_per_call: the limit for a scorer that is not `Encoded`, whose memory per user is unknown.
    """

    def __init__(
        self,
        data: PreparedData,
        model: Any,
        build_scorer: Callable[[], Scorer],
        device: torch.device = _CPU,
        max_users_per_call: int | None = None,
    ) -> None:
        self._data, self._model, self._build_scorer, self._device = data, model, build_scorer, device
        self._max_users_per_call = max_users_per_call
        self.cold_users, self.cold_items = ColdUserFallback(data, model), ColdItemImputer(data)

    @cached_property
    def _scorer(self) -> Scorer:
        return self._build_scorer()

    def get_filter_cutoff(self, query: Query) -> float:
        """Return the score above which no item filter changes a list, but for removing items from it."""
        return self._scorer.for_query(query).get_filter_cutoff()

    def iter_top_k(self, request: Request, k: int, batch_size: int) -> Iterator[TopK]:
        """Yield the top `k` items of each user of `request`, for `batch_size` users at a time."""
        item_filter = self._build_item_filter(request)
        for rows in iter_slices(len(request), batch_size):
            yield self._rank_batch(request[rows], item_filter, k)

    def rank_async(self, batches: Sequence[Request], k: int) -> tuple[Tensor, Tensor]:
        """Return the results of `select_top_k_async` for the batches of one request, concatenated."""
        item_filter, results = self._build_item_filter(batches[0]), []
        for batch in batches:
            users, candidates, _ = batch.get_tensors(self._device)
            results.append(select_top_k_async(self._score_batch(batch, item_filter)[0], k, users, candidates))
        items, is_unresolved = zip(*results, strict=True)
        return torch.cat(items), torch.cat(is_unresolved)

    def iter_explained_top_k(self, request: Request, k: int) -> Iterator[tuple[TopK, list[Part]]]:
        """Yield each user's top `k` items, and the attributions that sum to their scores."""
        item_filter = self._build_item_filter(request)
        for rows in iter_slices(len(request), 1):
            top_k = self._rank_batch(user_request := request[rows], item_filter, k)
            yield top_k, self._attribute_scores(user_request, item_filter, top_k)

    def compute_scores(self, request: Request) -> Tensor:
        """Return the masked scores that `iter_top_k` ranks: (users, items), or as `request.candidates`."""
        return self._score_batch(request, self._build_item_filter(request))[0]

    def _build_item_filter(self, request: Request) -> _ItemFilter:
        item_count, is_allowed = len(self._data.items), request.allowed_items
        query_scorer = self._scorer.for_query(request.query)
        # Under a split by each user's own time, these get the same items as a sequential model.
        has_positions = self._data.event_table.positions is not None
        if has_positions and isinstance(query_scorer, HistoryScorer) and request.query.get_sequences:
            query_scorer = query_scorer.with_histories(request.query.get_sequences())
        scorer = unfiltered_scorer = query_scorer
        if is_allowed is None:
            is_allowed = np.arange(len(self.cold_items.is_cold)) < item_count
            is_allowed[0] = False
        else:
            # Also for a mask that allows everything: without `among`, H2OPlus caches each user's candidates.
            scorer = unfiltered_scorer = query_scorer.among(is_allowed[:item_count])
            if not is_allowed[1:item_count].all():
                unfiltered_scorer = query_scorer.among(np.ones(item_count, dtype=bool))
        has_cold_items = request.impute_cold_items and bool((is_allowed & self.cold_items.is_cold).any())
        masked_items = np.flatnonzero(~(is_allowed if has_cold_items else is_allowed[:item_count]))
        return _ItemFilter(
            scorer, unfiltered_scorer, to_index_tensor(masked_items, self._device), has_cold_items
        )

    def _rank_batch(self, batch: Request, item_filter: _ItemFilter, k: int) -> TopK:
        shortlists = None
        if self._device.type == "cpu" and not item_filter.has_cold_items and can_rank_shortlists(batch):
            shortlists = item_filter.scorer.build_shortlists(batch.get_tensors(_CPU).users)
        if shortlists is None:
            return self._rank_all_items(batch, item_filter, k)
        scores, items, is_exact = rank_shortlists(shortlists, batch, item_filter.masked_items, k)
        is_fallback = self.cold_users.is_cold[batch.users]
        if len(rows := np.flatnonzero(~is_exact | is_fallback)):
            top_k = self._rank_all_items(batch[rows], item_filter._replace(scorer=shortlists), k)
            scores[rows], items[rows] = top_k.scores, top_k.items
        return TopK(scores, items, is_fallback)

    def _rank_all_items(self, batch: Request, item_filter: _ItemFilter, k: int) -> TopK:
        users, candidates, _ = batch.get_tensors(self._device)
        scores, is_fallback = self._score_batch(batch, item_filter)
        if batch.reranker:
            return TopK(*batch.reranker.select_top_k(scores, k, users), is_fallback)
        return TopK(*select_top_k(scores, k, users, candidates), is_fallback)

    def _score_batch(self, batch: Request, item_filter: _ItemFilter) -> tuple[Tensor, np.ndarray]:
        """Return the scores, with -inf for every item that must not be recommended, and `is_fallback`."""
        _, candidates, seen_indices = batch.get_tensors(self._device)
        if candidates is not None:
            scores = self._score_candidates(batch, item_filter, candidates)
            return scores.masked_fill(candidates == 0, -torch.inf), self.cold_users.is_cold[batch.users]
        scores, is_fallback = self._score_items(batch, item_filter)
        scores.index_fill_(1, item_filter.masked_items, -torch.inf)
        if batch.query.seen == "only":
            seen_scores = scores[seen_indices]
            scores.fill_(-torch.inf).index_put_(seen_indices, seen_scores)
        elif seen_indices:
            # CUDA would synchronise to copy a Python number.
            scores.index_put_(seen_indices, scores.new_full((), -torch.inf))
        for excluded in (batch.baskets, batch.excluded_items):
            if excluded is not None:
                pairs = select_first_columns(excluded, scores.shape[1])
                scores[to_index_tensor(get_row_indices(pairs)), to_index_tensor(pairs.indices)] = -torch.inf
        return scores, is_fallback

    def _score_candidates(self, batch: Request, item_filter: _ItemFilter, candidates: Tensor) -> Tensor:
        users = batch.users
        if not item_filter.has_cold_items:
            scores = item_filter.scorer.score_candidates(batch.get_tensors(self._device).users, candidates)
            return self.cold_users.overwrite_scores(scores, users, candidates)
        # Imputation needs each user's scores for all items.
        chunks, chunk_size = [], get_chunk_size(self._device, len(self._data.items), _MIN_CHUNK_SIZE)
        for rows in iter_slices(len(users), chunk_size):
            unique_users, inverse = np.unique(users[rows], return_inverse=True)
            scores, _ = self._score_items(Request(unique_users, query=batch.query), item_filter)
            chunks.append(scores[to_index_tensor(inverse, self._device)[:, None], candidates[rows]])
        return torch.cat(chunks)

    def _score_items(self, batch: Request, item_filter: _ItemFilter) -> tuple[Tensor, np.ndarray]:
        """Return unmasked scores, with both cold-start fallbacks applied, and `is_fallback`."""
        batch = self.cold_items.substitute_proxies(batch)
        scores, is_fallback = self._score_users(batch, item_filter.scorer)
        if not item_filter.has_cold_items:
            return scores, is_fallback
        # A cold item's score must not depend on the item filter.
        is_filtered = item_filter.scorer is not item_filter.unfiltered_scorer
        unfiltered_scores = (
            self._score_users(batch, item_filter.unfiltered_scorer)[0] if is_filtered else scores
        )
        histories = select_rows(self._data.splits["train"], batch.users)
        if batch.baskets is not None:
            histories = add_matrices(histories, select_first_columns(batch.baskets, histories.shape[1]))
        return self.cold_items.impute_scores(scores, unfiltered_scores, histories), is_fallback

    def _score_users(self, batch: Request, scorer: Scorer) -> tuple[Tensor, np.ndarray]:
        """Return (users, items) scores, with each basket completed from the orders, and `is_fallback`."""
        scores, is_fallback = self._score_with_model(batch, scorer)
        if batch.baskets is not None and self._data.graphs.has_orders:
            for row in range(len(batch)):
                if parts := self._complete_basket(batch, row, scores[row]):
                    completed = sum(part.contributions[:, 0] for part in parts)
                    scores[row], is_fallback[row] = completed, False
        return scores, is_fallback

    def _complete_basket(
        self, batch: Request, row: int, model_scores: Tensor, items: Tensor | None = None
    ) -> list[Part]:
        """Return the terms of `BasketCompletion` for the user at `row`, or [] if it has none."""
        graphs = self._data.graphs
        assert batch.baskets is not None
        completion = graphs.get_or_compute("basket completion", lambda: BasketCompletion(graphs))
        basket = batch.baskets.indices[batch.baskets.indptr[row] : batch.baskets.indptr[row + 1]]
        return completion.compute_terms(
            batch.users[row], basket[basket < len(model_scores)], model_scores, items
        )

    def _score_with_model(self, batch: Request, scorer: Scorer) -> tuple[Tensor, np.ndarray]:
        """Return (users, items) scores from `scorer`, by fold-in or by popularity, and `is_fallback`."""
        users, item_count, popularity = batch.users, len(self._data.items), self.cold_users.popularity
        is_fold_in = np.zeros(len(users), dtype=bool)
        if batch.baskets is not None:
            is_fold_in |= get_row_degrees(select_first_columns(batch.baskets, item_count)) > 0
        if batch.friends is not None:
            is_fold_in |= get_row_degrees(batch.friends) > 0
        is_fallback = ~is_fold_in & self.cold_users.get_fallback_mask(users)
        if users.all() and not is_fold_in.any():
            max_user_count = None if isinstance(self._scorer, Encoded) else self._max_users_per_call
            chunks = batch.get_tensors(self._device).users.split(max_user_count or len(users))
            known_scores = (
                scorer.scores(chunks[0]) if len(chunks) == 1 else torch.cat([*map(scorer.scores, chunks)])
            )
            return self.cold_users.overwrite_scores(known_scores, users), is_fallback

        scores = np.empty((len(users), item_count), np.float32)
        if len(known_rows := np.flatnonzero(~is_fold_in & ~is_fallback)):
            scores[known_rows] = scorer.scores(to_index_tensor(users[known_rows])).float().numpy()
        fold_in_rows, is_batched = np.flatnonzero(is_fold_in), self._model.batches_newcomers
        is_trained = self.cold_items.is_trained[:item_count]
        for chunk in iter_slices(len(fold_in_rows), len(users) if is_batched else 1):
            rows = fold_in_rows[chunk]
            profile = build_profile(
                self._data,
                batch if len(rows) == len(batch) else batch[rows],
                scorer,
                with_identity=not is_batched,
                with_sequences=self._model.uses_sequences,
            )
            fold_in_scores = self._model.newcomer_scores(scorer, profile).float().numpy()
            # A history of untrained items can give every item the same score.
            is_different = fold_in_scores != fold_in_scores[:, is_trained.argmax(), None]
            is_fallback[rows], scores[rows] = ~(is_different & is_trained).any(axis=1), fold_in_scores
        scores[is_fallback] = popularity.numpy()
        return torch.from_numpy(scores), is_fallback

    def _explain_items(self, request: Request, scorer: Scorer, items: Tensor) -> list[Part]:
        if request.baskets is not None and self._data.graphs.has_orders:
            model_scores = self._score_with_model(request, scorer)[0][0]
            if parts := self._complete_basket(request, 0, model_scores, items):
                return parts
        profile = build_profile(
            self._data, request, scorer, with_identity=True, with_sequences=self._model.uses_sequences
        )
        return self._model.explain(scorer, profile, items)

    def _attribute_scores(self, request: Request, item_filter: _ItemFilter, top_k: TopK) -> list[Part]:
        """Return the attributions of the scores in `top_k`, the list of the one user of `request`."""
        is_filled = top_k.items > 0
        items, scores = top_k.items[is_filled], top_k.scores[is_filled][:, None]
        if not len(items):
            return []
        is_unseen = scores == UNSEEN_SCORE
        is_imputed = torch.from_numpy(self.cold_items.is_cold)[items, None] & ~is_unseen
        is_imputed &= item_filter.has_cold_items
        no_item = np.zeros(1, dtype=int)
        if top_k.is_fallback.item():
            parts = [Part("popularity", "item", no_item, scores)]
        else:
            model_items = items.masked_fill(items >= len(self._data.items), 0)
            parts = self._explain_items(
                self.cold_items.substitute_proxies(request), item_filter.scorer, model_items
            )
        is_replaced = is_unseen | is_imputed
        return [
            *(part._replace(contributions=part.contributions.masked_fill(is_replaced, 0)) for part in parts),
            Part("no training row", "item", no_item, scores * is_unseen),
            Part("similar descriptions", "item", no_item, scores * is_imputed),
        ]

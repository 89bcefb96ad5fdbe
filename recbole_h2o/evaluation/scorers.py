"""A Scorer for any of RecBole's general and sequential models."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender, AutoEncoderMixin
from torch import Tensor

from recbole_h2o.data.sequences import Sequences
from recbole_h2o.inference.encoded_scoring import EncodedScoring
from recbole_h2o.ops.scoring import Profile, Query, Scorer
from recbole_h2o.ops.sequence_scoring import SequenceScorer

# Some of RecBole's models load a user's full history for each pair that `predict` gets.
_PAIR_BATCH_SIZE = 4096
_USER_BATCH_SIZE = 128


def build_scorer(model: Any) -> Scorer:
    """Put `model` in eval mode, and return a scorer that is valid until its weights change."""
    model.eval()
    if hasattr(model, "prefix_dataset"):
        return _SequentialPredictionScorer(model)
    if all(
        _find_defining_class(model, method) is EncodedScoring for method in ("predict", "full_sort_predict")
    ):
        return model.get_scorer()
    return _PredictionScorer(model)


def _find_defining_class(model: Any, method: str) -> type:
    return next(cls for cls in type(model).__mro__ if method in vars(cls) or method in vars(model))


@dataclass(frozen=True)
class _SequentialPredictionScorer(Scorer):
    """Scores through a SequentialRecommender. Besides a history, it gets the user's index, or 0."""

    model: Any
    query: Query = Query(None, "exclude")  # noqa: RUF009 (immutable)

    def for_query(self, query: Query) -> Self:
        return replace(self, query=query)

    def scores(self, users: Tensor) -> Tensor:
        chunks = users.split(_USER_BATCH_SIZE)  # SequenceScorer must not split the bound users again.
        return torch.cat([self._bind_users(chunk.cpu().numpy()).scores(chunk) for chunk in chunks])

    def newcomer_scores(self, profile: Profile) -> Tensor:
        users = np.zeros(1, np.int64) if profile.users is None else profile.users
        return self._bind_users(users).newcomer_scores(profile)

    def _bind_users(self, users: np.ndarray) -> SequenceScorer:
        graphs = self.model.prefix_dataset.prepared.graphs
        return SequenceScorer(graphs, partial(self._score_sequences, users)).for_query(self.query)

    def _score_sequences(self, users: np.ndarray, sequences: Sequences) -> Tensor:
        model, dataset = self.model, self.model.prefix_dataset
        device, item_count = next(model.parameters()).device, dataset.item_num
        queries = dataset.build_queries(users, sequences).to(device)
        if _find_defining_class(model, "full_sort_predict") is not AbstractRecommender:
            return model.full_sort_predict(queries).reshape(len(users), -1).clone()
        scores = []
        for pairs in torch.arange(len(users) * item_count, device=device).split(_PAIR_BATCH_SIZE):
            batch = {field: queries[field][pairs // item_count] for field in queries}
            scores.append(model.predict(Interaction(batch | {model.ITEM_ID: pairs % item_count})).flatten())
        return torch.cat(scores).view(len(users), item_count)


class _PredictionScorer(Scorer):
    """Scores through the model's `predict` and `full_sort_predict`."""

    def __init__(self, model: Any) -> None:
        self.model, self.item_count = model, model.n_items
        # RecBole's models keep these caches across load_state_dict, and would report the wrong epoch.
        caches = [name for name in vars(model) if name.startswith("restore_")]
        for cache in caches:
            setattr(model, cache, None)
        predict_class, full_sort_class = (
            _find_defining_class(model, "predict"),
            _find_defining_class(model, "full_sort_predict"),
        )
        self.has_full_sort = full_sort_class is not AbstractRecommender
        if predict_class is full_sort_class:
            # `predict` would propagate the graph again for each batch, or decode all items for each pair.
            self.prefers_full_sort = self.has_full_sort and (
                bool(caches) or isinstance(model, AutoEncoderMixin)
            )
        else:  # An overriding method takes precedence: the inherited one may compute other scores.
            self.prefers_full_sort = issubclass(full_sort_class, predict_class)

    @torch.no_grad()
    def scores(self, users: Tensor) -> Tensor:
        if not self.has_full_sort:
            return self._predict_pairs(users, torch.arange(self.item_count).to(users).expand(len(users), -1))
        scores = self.model.full_sort_predict(Interaction({self.model.USER_ID: users}))
        # A copy, since callers write to it, and it may be a view of the model's weights.
        return scores.reshape(len(users), -1).to(users.device, copy=True)

    @torch.no_grad()
    def score_candidates(self, users: Tensor, candidates: Tensor) -> Tensor:
        if self.prefers_full_sort:
            return self.gather_candidate_scores(users, candidates, self.item_count, _USER_BATCH_SIZE)
        return self._predict_pairs(users, candidates)

    def _predict_pairs(self, users: Tensor, candidates: Tensor) -> Tensor:
        model = self.model
        pairs = torch.stack([users.repeat_interleave(candidates.shape[1]), candidates.flatten()])
        scores = [
            model.predict(Interaction({model.USER_ID: batch_users, model.ITEM_ID: items})).reshape(-1)
            for batch_users, items in pairs.split(_PAIR_BATCH_SIZE, dim=1)
        ]
        return torch.cat(scores).view(candidates.shape).to(users.device)

"""A base score for every item, plus a ranker's residual for each user's candidates.

No parameter belongs to a user: their scores are a function of their history and friends.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Part, Sizes
from recbole_h2o.models.h2oplus.coarse_spectrum import CoarseSpectrum
from recbole_h2o.models.h2oplus.embeddings import Embeddings
from recbole_h2o.models.h2oplus.fitted_embeddings import FittedEmbeddings
from recbole_h2o.models.h2oplus.folds import NEXT_ITEM_QUERY_FACTOR
from recbole_h2o.models.h2oplus.network import fit_network
from recbole_h2o.models.h2oplus.pipeline import fit_sources
from recbole_h2o.models.h2oplus.ranker import Ranker, Residuals
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import has_event_columns
from recbole_h2o.models.h2oplus.sources.sequence_base import is_next_item_task
from recbole_h2o.ops.query_scoring import build_profile_queries
from recbole_h2o.ops.scoring import Encoded, Profile, Query, Scorer, Shortlists
from recbole_h2o.ops.spectrum import oversample_rank
from recbole_h2o.storage.migrations.model_state import migrate_h2oplus_keys

_LAST_ORDER_FOLDS_KEY = "last_order_folds"  # in `fitted`, because a bundle's data may have no held-out orders


@dataclass(frozen=True)
class RerankedScorer(Scorer):
    """The scores of `base`, plus the residuals of `ranker` among the `allowed` items."""

    base: Scorer
    ranker: Ranker | None
    max_base_score: float | None = None  # if the scores of `base` have a known bound
    allowed: np.ndarray | None = None
    timestamps: np.ndarray | None = None  # as in `Query`
    get_sequences: Callable[[], Sequences] | None = None

    def for_query(self, query: Query) -> Self:
        return replace(self, timestamps=query.timestamps, get_sequences=query.get_sequences)

    def among(self, allowed: np.ndarray) -> Self:
        return replace(self, allowed=allowed)

    def get_filter_cutoff(self) -> float:
        if self.ranker is None:
            return -np.inf
        return (
            np.inf if self.max_base_score is None else self.ranker.max_filtered_residual + self.max_base_score
        )

    def get_embeddings(self) -> Encoded | None:
        return self.base.get_embeddings()

    def _compute_residuals(self, users: Tensor) -> Residuals:
        assert self.ranker is not None
        indices = users.cpu().numpy()
        return self.ranker.compute_user_residuals(indices, self.allowed, self.timestamps, self.get_sequences)

    def build_shortlists(self, users: Tensor) -> Shortlists | None:
        if self.ranker is None or self.max_base_score is None or not isinstance(self.base, Encoded):
            return None
        items, residuals = self._compute_residuals(users)
        scores = self.base.score_candidates(users, items) + residuals
        return Shortlists(self.base, self.max_base_score, users, items, scores)

    def scores(self, users: Tensor) -> Tensor:
        scores = self.base.scores(users)
        if self.ranker is None or not len(users):
            return scores
        items, residuals = self._compute_residuals(users)
        return scores.scatter_add_(1, items.to(scores.device), residuals.to(scores))

    def score_candidates(self, users: Tensor, candidates: Tensor) -> Tensor:
        scores = self.base.score_candidates(users, candidates)
        if self.ranker is None or not len(users):
            return scores
        items, residuals = self._compute_residuals(users)
        items, order = items.to(users.device).sort(dim=1)
        positions = torch.searchsorted(items, candidates.contiguous()).clamp_(max=items.shape[1] - 1)
        residuals = residuals.to(scores).gather(1, order.gather(1, positions))
        return scores + residuals * (items.gather(1, positions) == candidates)


class H2OPlus(GraphModel):
    Settings = H2OPlusSettings
    batches_users = batches_newcomers = True
    uses_item_features = True
    uses_timestamps = uses_orders = uses_weights = uses_event_types = True

    def __init__(self, settings: H2OPlusSettings, graphs: Graphs) -> None:
        # A fold has fewer interactions than `graphs`, and must get the same sources.
        settings = settings.model_copy(update=self.settled(dict(settings), graphs))
        super().__init__(settings, graphs)
        self.uses_sequences = is_next_item_task(graphs, settings.use_transitions)
        base_type: type[GraphModel] = CoarseSpectrum
        if settings.embeddings_below is None:
            base_type = FittedEmbeddings if settings.candidates and settings.embedding_passes else Embeddings
        # The base scorer. Its name is the prefix of the stored state_dict keys.
        self.catalogue = base_type(settings, graphs)

    @cached_property
    def uses_friends(self) -> bool:  # type: ignore[override]
        return self.settings.use_links

    @cached_property
    def uses_categories(self) -> bool:  # type: ignore[override]
        return self.settings.use_categories

    def fit(self) -> dict[str, Tensor]:
        graphs, settings, device = self.graphs, self.settings, self.is_unseen.device
        uses_last_orders = _should_use_last_orders(settings.last_order_folds, graphs)
        settings = settings.model_copy(update={"last_order_folds": uses_last_orders})
        fitted = fit_network(graphs, settings, device) if settings.candidates else {}
        if uses_last_orders:
            fitted[_LAST_ORDER_FOLDS_KEY] = torch.ones(1)
        return fitted | fit_sources(graphs, settings, device)

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        super().set_fitted(fitted)
        self.catalogue.set_fitted(fitted)
        settings = self.settings.model_copy(update={"last_order_folds": _LAST_ORDER_FOLDS_KEY in fitted})
        self.ranker = Ranker(self.graphs, settings, fitted) if settings.candidates else None

    def plan(self, batch: Batch, random: np.random.Generator) -> Any:
        return self.catalogue.plan(batch, random)

    def loss(self, batch: Batch) -> Tensor | tuple[Tensor, ...]:
        """Train the embeddings, if they are not trained in `fit`."""
        return self.catalogue.loss(batch)

    def encode(self) -> RerankedScorer:
        max_base_score = self.catalogue.max_score if isinstance(self.catalogue, CoarseSpectrum) else None
        return RerankedScorer(self.catalogue.encode(), self.ranker, max_base_score)

    def newcomer_scores(self, encoded: RerankedScorer, profile: Profile) -> Tensor:
        scores = self.catalogue.newcomer_scores(encoded.base, profile)
        if self.ranker is None:
            return scores
        items, residuals = self.ranker.compute_residuals(
            self.ranker.build_histories(profile),
            profile.friends,
            encoded.allowed,
            build_profile_queries(self.graphs, profile),
        )
        return scores.scatter_add_(1, items, residuals.to(scores))

    def explain(self, encoded: RerankedScorer, profile: Profile, items: Tensor) -> list[Part]:
        parts = self.catalogue.explain(encoded.base, profile, items)
        return parts + (self.ranker.explain(profile, encoded.allowed, items) if self.ranker else [])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        migrate_h2oplus_keys(state, prefix, [name for name, _ in self.catalogue.named_parameters()])
        super()._load_from_state_dict(state, prefix, *args)

    @staticmethod
    def settled(settings: Mapping[str, Any], graphs: Graphs) -> dict[str, Any]:
        has_embeddings = _should_embed_graphs(settings, graphs)
        choices: dict[str, Any] = {"embeddings_below": None if has_embeddings else 0.0}
        if graphs.has_orders:
            choices["last_order_folds"] = _should_use_last_orders(settings["last_order_folds"], graphs)
        return choices

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        is_next_item = settings["use_transitions"] and sizes.has_positions and not sizes.has_orders
        has_embeddings = _should_embed(
            settings["embeddings_below"], sizes.rows, sizes.items, sizes.events > 0 or is_next_item
        )
        rank = min(oversample_rank(settings["spectral_rank"]), sizes.users, sizes.items)
        query_count = min(settings["ranker_lists"], 3 * sizes.users)
        if is_next_item:
            query_count = min(NEXT_ITEM_QUERY_FACTOR * settings["ranker_lists"], sizes.rows)
        embedding_source_count = (has_embeddings and settings["embedding_passes"] > 0) + (
            settings["lightgcn_steps"] > 0
        )
        weight_count = sizes.items * min(sizes.items, settings["regression_neighbours"])
        feature_count = (60 if sizes.events else 40) + 6 * embedding_source_count + 5 * (weight_count > 0)
        feature_count += 35 * sizes.has_orders + 12 * is_next_item
        persistent = {
            "embedding_size": 2 * embedding_source_count * sizes.items * settings["embedding_size"],
            "regression_neighbours": 2 * weight_count,
            "regression_items": 3 * min(sizes.items, settings["regression_items"]) ** 2,
            "spectral_rank": sizes.items * rank,
            "als_factors": sizes.items * settings["als_factors"],
            "item_neighbours": 4 * sizes.items * min(sizes.items, settings["item_neighbours"]),
            DATA_SIZE_LABEL: 16 * (sizes.rows + sizes.links + sizes.events),
        }
        phases = [
            {
                "embedding_size": (has_embeddings or embedding_source_count > 0)
                * ((9 + embedding_source_count) * sizes.items + 4 * sizes.users)
                * settings["embedding_size"]
            },
            {"regression_neighbours": 6 * weight_count},
            {
                "spectral_rank": (3 * sizes.items + sizes.users) * rank,
                "candidates or ranker_lists": (feature_count * query_count + 2 * sizes.users)
                * settings["candidates"],
            },
        ]
        return max((persistent | phase for phase in phases), key=lambda estimate: sum(estimate.values()))


def _should_use_last_orders(setting: bool | None, graphs: Graphs) -> bool:
    is_requested = graphs.is_last_order_split if setting is None else setting
    return is_requested and graphs.has_orders and graphs.events is not None


def _should_embed_graphs(settings: Mapping[str, Any], graphs: Graphs) -> bool:
    degree_threshold = settings["embeddings_below"]
    # The embeddings read neither these columns nor the order.
    if has_event_columns(graphs) or is_next_item_task(graphs, settings["use_transitions"]):
        return degree_threshold is None
    item_count = int(np.count_nonzero(get_column_degrees(graphs.interactions)))
    return _should_embed(degree_threshold, graphs.interactions.nnz, item_count, graphs.events is not None)


def _should_embed(
    degree_threshold: float | None, interaction_count: int, item_count: int, has_timestamps: bool
) -> bool:
    """Return whether to train embeddings: they help if the mean item degree is low, and ignore timestamps."""
    return degree_threshold is None or (
        interaction_count < degree_threshold * item_count and not has_timestamps
    )

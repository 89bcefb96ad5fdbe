"""The trained ranker: the score residuals of users' candidates, and their attribution to sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import pad

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.data.timeline import UserQueries, build_user_queries
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.network import load_network
from recbole_h2o.models.h2oplus.pipeline import CandidateBatch, FeaturePipeline
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import has_event_columns
from recbole_h2o.models.h2oplus.sources.first_stage import FirstStage
from recbole_h2o.models.h2oplus.sources.sequence_base import build_ordered_histories, is_next_item_task
from recbole_h2o.ops.chunks import get_chunk_size, map_in_threads
from recbole_h2o.ops.jit import load_kernels
from recbole_h2o.ops.query_scoring import build_profile_queries
from recbole_h2o.ops.scoring import Profile

_ENTRIES_PER_CANDIDATE = 400  # It keeps the hidden layers of a chunk of users in the CPU cache.


class Residuals(NamedTuple):
    """What the ranker adds to the base scores."""

    items: Tensor  # (batch, candidates), padded with 0
    values: Tensor  # (batch, candidates), at least 0


class Ranker:
    """A candidate's residual is its logit minus the candidates' mean logit, or 0.

    With orders, the minimum replaces the mean, which few items outside the history would exceed.
    The network runs on the device of `fitted`. Inputs and results are on the CPU.
    """

    def __init__(self, graphs: Graphs, settings: H2OPlusSettings, fitted: dict[str, Tensor]) -> None:
        self.graphs, self._settings, self._fitted = graphs, settings, fitted
        self.network = load_network(fitted, has_timestamps=graphs.events is not None)
        self._candidate_count = settings.candidates
        self._reads_sequences = is_next_item_task(graphs, settings.use_transitions)
        # See `_convert_to_residuals`. Both values were chosen on validation, under random item filters.
        self.max_filtered_residual = 4.0 if graphs.has_orders else 0.5
        shape = (graphs.interactions.shape[0], settings.candidates)
        self._cached_items, self._cached_values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        self._cached_timestamps = np.full(shape[0], np.nan)
        # The histories and friends of the last filtered request, and its residuals without the filter.
        self._last_request: tuple[sp.csr_array, sp.csr_array, Residuals] | None = None

    @cached_property
    def pipeline(self) -> FeaturePipeline:
        """Lazy, because stored lists, related items and vectors do not need the sources."""
        load_kernels()
        return FeaturePipeline(self.graphs, self._settings, self._fitted)

    @cached_property
    def _logit_function(self) -> Callable[[Tensor], Tensor]:
        return self.network.build_logit_function()

    def _compute_logits(self, features: Tensor) -> Tensor:
        device = self.network.output.device
        chunk_size = get_chunk_size(device, _ENTRIES_PER_CANDIDATE * features.shape[1])
        chunks = features.to(device).split(chunk_size)
        return _concatenate([*map(self._logit_function, chunks)]).cpu()

    def build_histories(self, profile: Profile) -> sp.csr_array:
        """Return the weighted histories of `profile`, for `compute_residuals`."""
        if not self._reads_sequences:
            return profile.weighted_history
        assert profile.sequences is not None
        return build_ordered_histories(profile.sequences, profile.history.shape[1])

    def compute_residuals(
        self,
        histories: sp.csr_array,
        friends: sp.csr_array,
        allowed: np.ndarray | None,
        queries: UserQueries | None = None,
    ) -> Residuals:
        """Return the residuals for (batch, items) `histories`, among the items that `allowed` marks."""
        allowed = _drop_trivial_filter(allowed)
        if allowed is None and self._last_request and not has_event_columns(self.graphs):
            last_histories, last_friends, last_residuals = self._last_request
            if _are_equal(last_histories, histories) and _are_equal(last_friends, friends):
                return last_residuals

        blocks = self.pipeline.split_users(histories, friends)

        def rank_block(block: slice) -> list[Residuals]:
            if len(blocks) == 1:  # Slicing would add to the latency of a single request.
                batch = self.pipeline.build_candidate_batch(histories, friends, allowed, queries)
            else:
                batch = self.pipeline.build_candidate_batch(
                    histories[block], friends[block], allowed, queries and queries[block]
                )
            logits = self._compute_logits(batch.features)
            results = self._convert_to_residuals(batch, logits, allowed)
            padding = (0, len(results) * self._candidate_count - batch.items.shape[1])
            if not any(padding):
                return results
            return [Residuals(pad(items, padding), pad(values, padding)) for items, values in results]

        results = list(map(_concatenate_residuals, zip(*map_in_threads(rank_block, blocks), strict=True)))
        # Cold items are imputed from the unfiltered scores, which are requested next.
        if allowed is not None:
            self._last_request = histories, friends, results[0]
        return results[-1]

    def compute_user_residuals(
        self,
        users: np.ndarray,
        allowed: np.ndarray | None,
        timestamps: np.ndarray | None = None,
        get_sequences: Callable[[], Sequences] | None = None,
    ) -> Residuals:
        """Return the residuals of the training users with the indices `users`.

        `timestamps` and `get_sequences` are as in `Query`. Unless they depend on sequences, the residuals are
        cached if `allowed` is None, as in every epoch's evaluation. Serving always passes a mask.
        """
        histories, friends = self.graphs.recency, self.graphs.friends
        queries = build_user_queries(self.graphs, users, None if timestamps is None else timestamps[users])
        if self._reads_sequences:
            sequences = get_sequences() if get_sequences else self.graphs.sequences
            ordered_histories = build_ordered_histories(sequences[users], histories.shape[1])
            return self.compute_residuals(ordered_histories, friends[users], allowed, queries)
        if allowed is not None:
            return self.compute_residuals(histories[users], friends[users], allowed, queries)
        queries = queries[np.unique(users, return_index=True)[1]]
        queries = queries[self._cached_timestamps[queries.users] != queries.timestamps]
        if len(missing := queries.users):
            items, values = self.compute_residuals(histories[missing], friends[missing], None, queries)
            self._cached_items[missing], self._cached_values[missing] = items.numpy(), values.numpy()
            self._cached_timestamps[missing] = queries.timestamps
        items, values = map(torch.from_numpy, (self._cached_items[users], self._cached_values[users]))
        return Residuals(items.long(), values)

    def explain(self, profile: Profile, allowed: np.ndarray | None, items: Tensor) -> list[Part]:
        """Divide the residuals of `items` among the sources, by how far the logit drops without each."""
        allowed = _drop_trivial_filter(allowed)
        queries = build_profile_queries(self.graphs, profile)
        histories = self.build_histories(profile)
        if self._reads_sequences:  # A sequence can hold items that are not in the training data.
            profile = replace(profile, history=histories.sign(), recency=histories)
        batch = self.pipeline.build_candidate_batch(histories, profile.friends, allowed, queries)
        logits = self._compute_logits(batch.features)
        residuals = self._convert_to_residuals(batch, logits, allowed)[-1]
        selection = (items[:, None] == residuals.items).float()  # (items, candidates)

        # An ablated pair feature is 0, and an ablated trend has its mean over the candidates.
        ablated_values = torch.zeros(batch.features.shape[2])
        trend_start = len(ablated_values) - len(batch.trend_sources)
        ablated_values[trend_start:] = (
            batch.features[residuals.items > 0][:, trend_start:].mean(dim=0).nan_to_num()
        )
        column_sources = [
            *batch.pair_sources,
            *[""] * (trend_start - len(batch.pair_sources)),
            *batch.trend_sources,
        ]
        logit_drops = {}
        for name in dict.fromkeys(filter(None, column_sources)):
            is_ablated = torch.tensor([source_name == name for source_name in column_sources])
            ablated_logits = self._compute_logits(torch.where(is_ablated, ablated_values, batch.features))
            logit_drops[name] = selection @ (logits - ablated_logits).relu().T

        # A residual that depends on no single source is attributed to the first stage.
        logit_drops[FirstStage.name] += torch.stack(list(logit_drops.values())).sum(dim=0) < 1e-6
        total_drops = torch.stack(list(logit_drops.values())).sum(dim=0)
        item_residuals = selection @ residuals.values.T
        sources = {source.name: source for source in self.pipeline.sources}
        return [
            sources[name].explain(item_residuals * drops / total_drops, profile, items)
            for name, drops in logit_drops.items()
        ]

    def _convert_to_residuals(
        self, batch: CandidateBatch, logits: Tensor, allowed: np.ndarray | None
    ) -> list[Residuals]:
        """Return the residuals of the unfiltered candidates and then, with `allowed`, of the allowed ones.

        A filter keeps each residual above `max_filtered_residual`, so the top of a stored list stays valid.
        The other allowed candidates follow by their logits, scaled to at most that value.
        """
        thresholds = self._compute_thresholds(logits, batch.is_unfiltered)
        residuals = (logits - thresholds).relu_() * batch.is_unfiltered
        unfiltered = Residuals(batch.items * batch.is_unfiltered, residuals)
        if allowed is None:
            return [unfiltered]
        is_allowed, limit = (
            torch.from_numpy(allowed)[batch.items] & (batch.items > 0),
            self.max_filtered_residual,
        )
        thresholds = thresholds.minimum(self._compute_thresholds(logits, is_allowed))
        others = (logits - thresholds).relu_() * (is_allowed & (residuals <= limit))
        others *= limit / others.amax(dim=1, keepdim=True).clamp_(min=limit)
        return [
            unfiltered,
            Residuals(batch.items * is_allowed, residuals.where(residuals > limit, others) * is_allowed),
        ]

    def _compute_thresholds(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Return (batch, 1): the mean or the minimum of the `logits` in `mask`, and 0 if it is empty."""
        means = (logits * mask).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp_(min=1)
        if not self.graphs.has_orders:
            return means
        return means.minimum(logits.where(mask, torch.inf).amin(dim=1, keepdim=True))


def _concatenate_residuals(blocks: tuple[Residuals, ...]) -> Residuals:
    return Residuals(*map(_concatenate, zip(*blocks, strict=True)))


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _drop_trivial_filter(allowed: np.ndarray | None) -> np.ndarray | None:
    """Return None if `allowed` admits every item but the padding, else `allowed`."""
    return None if allowed is None or allowed[1:].all() else allowed


def _are_equal(left: sp.csr_array, right: sp.csr_array) -> bool:
    return left.shape == right.shape and not (left != right).nnz

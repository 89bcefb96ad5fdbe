"""From users' histories and friends to their candidates and the ranker's features, through the sources."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees, get_row_indices
from recbole_h2o.data.timeline import UserQueries
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources import BASE_SCORE_SOURCE_TYPES, SOURCE_TYPES
from recbole_h2o.models.h2oplus.sources.base import Candidates, GraphStatistics, Source, UserBatch
from recbole_h2o.models.h2oplus.sources.event_base import compute_recency
from recbole_h2o.models.h2oplus.sources.friends import Friends
from recbole_h2o.models.h2oplus.sources.sequence_base import is_next_item_task
from recbole_h2o.ops.neighbours import (
    keep_top_k,
    normalize_row_sums,
    pad_sorted_rows,
    replace_values,
    split_row_blocks,
)
from recbole_h2o.ops.paths import PathTargets, multiply_top_k
from recbole_h2o.ops.slicing import build_empty_matrix, concatenate_columns

_MAGNITUDE_FEATURES = ("count", "max", "cosine")  # see `Features`
_ENTRIES_PER_CANDIDATE = 64  # the features and the network's hidden layers
_MAX_SEEN_FRACTION = 0.5  # of the candidates, where the data has orders
_PADDING_VOTE_SCALE = 1e-6


class CandidateBatch(NamedTuple):
    """The ranker's input for a batch of users."""

    items: Tensor  # (batch, candidates), padded with 0
    features: Tensor  # (batch, candidates, features)
    is_unfiltered: Tensor  # (batch, candidates): true for an item that is a candidate without an item filter
    pair_sources: list[str]  # the source's name for each of the first feature columns
    trend_sources: list[str]  # the same for the last columns


def _select_source_graphs(graphs: Graphs, settings: H2OPlusSettings) -> Graphs:
    """With `last_order_folds`, drop `graphs.events`, whose ages count from the end of training."""
    if not (graphs.has_orders and settings.last_order_folds):
        return graphs
    return graphs.get_or_compute("without events", lambda: replace(graphs, events=None, _cache={}))


def _select_source_types(graphs: Graphs, settings: H2OPlusSettings) -> list[type[Source]]:
    return [
        source_type
        for source_type in (SOURCE_TYPES if settings.candidates else ())
        if source_type.is_supported(graphs, settings)
        and (source_type.supports_last_order_folds or not settings.last_order_folds)
        and (source_type.supports_next_item or not is_next_item_task(graphs, settings.use_transitions))
    ]


def fit_sources(
    graphs: Graphs, settings: H2OPlusSettings, device: torch.device, with_base_sources: bool = True
) -> dict[str, Tensor]:
    """Return the fitted tensors of every source that `graphs` and `settings` support.

    with_base_sources: whether to fit what the base scorers read, even if the ranker does not.
    """
    fitted: dict[str, Tensor] = {}
    graphs = _select_source_graphs(graphs, settings)
    source_types = [*_select_source_types(graphs, settings), *BASE_SCORE_SOURCE_TYPES * with_base_sources]
    for source_type in dict.fromkeys(source_types):
        if source_type.is_supported(graphs, settings):
            fitted |= source_type.fit(graphs, settings, device)
    return fitted


def _compute_arcsinh(magnitudes: np.ndarray, signs: np.ndarray, out: np.ndarray) -> None:
    """Write log(x + sqrt(x^2 + 1)), with the `signs`. np.arcsinh is vectorised only for AVX-512."""
    np.square(magnitudes, out=out)
    out += 1
    np.sqrt(out, out=out)
    out += magnitudes
    np.copysign(np.log(out, out=out), signs, out=out)


class FeaturePipeline:
    """The work for one user depends on their history and friends, and not on the size of the graph."""

    def __init__(self, graphs: Graphs, settings: H2OPlusSettings, fitted: dict[str, Tensor]) -> None:
        """`fitted` is the result of `fit_sources`. Dense features are computed on its tensors' device."""
        self._graphs = graphs = _select_source_graphs(graphs, settings)
        statistics = GraphStatistics(graphs)
        self.sources = [
            source_type(statistics, settings, fitted)
            for source_type in _select_source_types(graphs, settings)
        ]
        self._candidate_count = settings.candidates
        self._uses_links = Friends.is_supported(graphs, settings)
        vote_matrices = {
            source: matrix for source in self.sources if (matrix := source.build_vote_matrix()) is not None
        }
        self._vote_matrix = sp.vstack(list(vote_matrices.values()), format="csr")
        self._vote_totals = {source: matrix.sum(axis=1) for source, matrix in vote_matrices.items()}

    def split_users(self, histories: sp.csr_array, friends: sp.csr_array) -> list[slice]:
        """Return consecutive blocks of rows whose temporary arrays have a bounded size."""
        if histories.shape[0] <= 1:
            return [slice(0, histories.shape[0])]
        histories, friend_counts = histories.sign(), get_row_degrees(friends) * self._uses_links
        entry_counts = np.full(histories.shape[0], float(_ENTRIES_PER_CANDIDATE * self._candidate_count))
        for source in self.sources:
            entry_counts += source.estimate_entry_counts(histories, friend_counts)
        return split_row_blocks(entry_counts, multiple_of=2)

    def build_user_batch(
        self, histories: sp.csr_array, friends: sp.csr_array, queries: UserQueries | None = None
    ) -> UserBatch:
        """`histories` is (batch, items), weighted as in `Graphs.recency`, and `friends` is (batch, users).

        With orders, the events before `queries` replace `histories`.
        """
        if self._graphs.has_orders:
            assert queries is not None
            histories = compute_recency(self._graphs, queries)
        return UserBatch(
            histories=replace_values(histories, np.ones_like(histories.data)),
            recency=replace_values(histories, histories.data),
            friends=(normalize_row_sums(friends) if self._uses_links else build_empty_matrix(friends.shape)),
            queries=queries,
        )

    def select_candidates(self, users: UserBatch, allowed: np.ndarray | None = None) -> Candidates:
        """Return the items with the most votes, followed by any others in the top of `allowed`."""
        voter_weights, has_votes = [], np.zeros(users.histories.shape[0], dtype=bool)
        for source, vote_totals in self._vote_totals.items():
            voter_weights.append(source.compute_voter_weights(users, vote_totals, has_votes))
            has_votes = has_votes | (voter_weights[-1] @ vote_totals > 0)
        operands = concatenate_columns(voter_weights), self._vote_matrix
        excluded, item_count = users.histories, self._vote_matrix.shape[1]
        if self._graphs.has_orders:
            votes = self._prioritize_seen_items(operands[0] @ operands[1], users.histories)
            operands, excluded = (votes, sp.eye_array(item_count, dtype=np.float32, format="csr")), None
        if allowed is None:
            selected = unfiltered = multiply_top_k(*operands, self._candidate_count, excluded)
        else:
            limits = np.full((2, item_count), np.inf, np.float32)
            limits[1, ~allowed] = 0
            both = multiply_top_k(*operands, self._candidate_count, excluded, limits)
            unfiltered = both[::2]
            selected = unfiltered.maximum(both[1::2])
        items, sorted_votes = pad_sorted_rows(
            selected, get_row_degrees(selected).max(initial=self._candidate_count)
        )
        return Candidates(items, sorted_votes, unfiltered, PathTargets(items, item_count))

    def _prioritize_seen_items(self, votes: sp.csr_array, histories: sp.csr_array) -> sp.csr_array:
        """Return `votes` with a bounded number of each history's items first, and its other items last.

        One candidate set then serves requests that exclude, include or select a user's own items.
        """
        seen_votes = votes.multiply(histories)
        top_seen = keep_top_k(seen_votes, int(_MAX_SEEN_FRACTION * self._candidate_count))
        row_maxima = votes.max(axis=1).toarray().ravel()
        priorities = replace_values(top_seen, top_seen.data + row_maxima[get_row_indices(top_seen)])
        return (votes - seen_votes) + priorities.maximum(_PADDING_VOTE_SCALE * seen_votes)

    def build_candidate_batch(
        self,
        histories: sp.csr_array,
        friends: sp.csr_array,
        allowed: np.ndarray | None = None,
        queries: UserQueries | None = None,
    ) -> CandidateBatch:
        """Select each user's candidates and compute their features."""
        users = self.build_user_batch(histories, friends, queries)
        return self.compute_features(users, self.select_candidates(users, allowed))

    def compute_features(self, users: UserBatch, candidates: Candidates) -> CandidateBatch:
        """Features are normalised over the unfiltered candidates, so an item filter changes no logit."""
        outputs = [(source.name, source.compute_features(users, candidates)) for source in self.sources]
        pair_features = [
            *((source, name, values) for source, output in outputs for name, values in output.pair.items()),
            *(
                (source, name, values)
                for source, output in outputs
                for name, values in output.recency_pair.items()
            ),
        ]

        unfiltered_counts = get_row_degrees(candidates.unfiltered_votes)[:, None]
        is_unfiltered = np.arange(candidates.items.shape[1]) < unfiltered_counts
        mean_weights = is_unfiltered / np.maximum(unfiltered_counts, 1).astype(np.float32)
        pair_values = np.array([values for _, _, values in pair_features], np.float32)
        absolute_values = np.abs(pair_values)
        magnitudes = np.vecdot(absolute_values, mean_weights)[:, :, None]
        has_magnitude_column = [name in _MAGNITUDE_FEATURES for _, name, _ in pair_features]

        negated_votes = -candidates.votes
        ranks = torch.searchsorted(
            torch.from_numpy(negated_votes * is_unfiltered), torch.from_numpy(negated_votes)
        )
        columns = [
            *np.log(magnitudes[has_magnitude_column] + 1e-3),
            *(values[:, None] for _, output in outputs for values in output.user),
            *(values for _, output in outputs for values in output.item),
            ranks.log1p().numpy(),
            *(values for _, output in outputs for values in output.trend),
        ]
        features = np.empty((len(pair_values) + len(columns), *candidates.items.shape), np.float32)
        absolute_values *= 1 / (magnitudes + 1e-9)
        _compute_arcsinh(absolute_values, pair_values, features[: len(pair_values)])
        for index, column in enumerate(columns, len(pair_values)):
            features[index] = column
        return CandidateBatch(
            items=torch.from_numpy(candidates.items),
            features=torch.from_numpy(features).permute(1, 2, 0),
            is_unfiltered=torch.from_numpy(is_unfiltered),
            pair_sources=[source for source, _, _ in pair_features],
            trend_sources=[source for source, output in outputs for _ in output.trend],
        )

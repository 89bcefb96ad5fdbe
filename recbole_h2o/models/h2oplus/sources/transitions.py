"""Transitions: the items that closely follow or precede those of the history in other users' sequences."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.sequence_base import (
    DECAYS,
    SHORT_DECAY,
    SequenceSource,
    compute_decay_weights,
)
from recbole_h2o.models.h2oplus.sources.similar_items import load_item_similarities
from recbole_h2o.ops.neighbours import keep_top_k, normalize_row_sums, replace_values
from recbole_h2o.ops.paths import multiply_top_k

_WINDOW_SIZE, _WINDOW_DECAY = 8, 0.7
_PRIOR_COUNT = 3  # is added to each item's total, so that the transitions of rare items count for less
_VOTE_TOTAL = 4.0  # where the similar users' is 1
_SECOND_HOP_VOTE_FRACTION = 0.6
_LONG_DECAY_VOTE_WEIGHT = 0.15
_DIRECTIONS, _CSR_ARRAYS = ("forward", "backward"), ("data", "indices", "indptr")


def compute_transitions(graphs: Graphs) -> sp.csr_array:
    """Return (items, items): how often and how soon a column follows a row, over their totals' roots."""

    def compute() -> sp.csr_array:
        items, ages = graphs.sequences.items, graphs.sequences.ages
        counts = sp.csr_array((graphs.interactions.shape[1],) * 2)
        for distance in range(1, _WINDOW_SIZE + 1):
            starts = np.flatnonzero(ages >= distance)
            starts = starts[items[starts] != items[starts + distance]]
            weights = np.full(len(starts), _WINDOW_DECAY ** (distance - 1))
            counts += sp.csr_array((weights, (items[starts], items[starts + distance])), counts.shape)
        scales = sp.diags_array((counts.sum(axis=0) + counts.sum(axis=1) + _PRIOR_COUNT) ** -0.5)
        transitions = (scales @ counts @ scales).tocsr()
        return replace_values(transitions, transitions.data)

    return graphs.get_or_compute("transitions", compute)


def load_transitions(fitted: dict[str, Tensor]) -> list[sp.csr_array]:
    """Return the forward and the backward (items, items) matrix that `Transitions.fit` put in `fitted`."""
    arrays = [
        tuple(fitted[f"transitions.{direction}.{name}"].cpu().numpy() for name in _CSR_ARRAYS)
        for direction in _DIRECTIONS
    ]
    return [sp.csr_array(matrix, (len(matrix[2]) - 1,) * 2) for matrix in arrays]


class Transitions(SequenceSource):
    name = "transitions"

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return the CSR arrays of each item's `item_neighbours` strongest successors and predecessors."""
        transitions = compute_transitions(graphs)
        matrices = (keep_top_k(m, settings.item_neighbours) for m in (transitions, transitions.T.tocsr()))
        return {
            f"transitions.{direction}.{name}": torch.from_numpy(getattr(matrix, name))
            for direction, matrix in zip(_DIRECTIONS, matrices, strict=True)
            for name in _CSR_ARRAYS
        }

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        forward, backward = load_transitions(fitted)
        self._matrices = {"forward": forward, "backward": backward, "shared": load_item_similarities(fitted)}
        self._neighbours = forward + np.float32(0.5) * backward
        self._neighbour_counts = get_row_degrees(self._neighbours)

        # Where in a sequence an item occurs shows whether it is new, or is what users start with.
        sequences, degrees = statistics.graphs.sequences, statistics.item_degrees
        ages, lengths = sequences.ages, sequences.lengths[sequences.rows]
        end_counts, start_counts, offset_sums = (
            np.bincount(sequences.items, values, len(degrees))
            for values in (ages == 0, ages == lengths - 1, 0.5 - (ages + 0.5) / lengths)
        )
        log_rates = np.log((np.stack([end_counts, start_counts]) + 0.5) / (degrees + _PRIOR_COUNT))
        self._item_features = np.vstack([log_rates, offset_sums / (degrees + _PRIOR_COUNT)], dtype=np.float32)

    def estimate_entry_counts(self, histories: sp.csr_array, friend_counts: np.ndarray) -> np.ndarray:
        return (
            histories @ self._neighbour_counts
            + self.settings.second_hop_items * self.settings.item_neighbours
        )

    def build_vote_matrix(self) -> sp.csr_array:
        neighbours = self._neighbours
        return replace_values(
            neighbours, neighbours.data * self.statistics.item_degrees[neighbours.indices] ** 0.3
        )

    def _find_seeds(self, users: UserBatch) -> sp.csr_array:
        """Return (batch, items): the strongest neighbours of the latest items, which start the second hop."""
        if self.name not in users.cache:
            weights = replace_values(users.recency, compute_decay_weights(users.recency, SHORT_DECAY))
            users.cache[self.name] = multiply_top_k(weights, self._neighbours, self.settings.second_hop_items)
        return users.cache[self.name]

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        weights = (
            compute_decay_weights(users.recency, SHORT_DECAY) + _LONG_DECAY_VOTE_WEIGHT * users.recency.data
        )
        history_weights, seed_weights = (
            normalize_row_sums(voters, voters @ vote_totals / (fraction * _VOTE_TOTAL))
            for voters, fraction in (
                (replace_values(users.recency, weights), 1 - _SECOND_HOP_VOTE_FRACTION),
                (self._find_seeds(users), _SECOND_HOP_VOTE_FRACTION),
            )
        )
        return history_weights + seed_weights

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        histories, seeds, pair = users.recency, self._find_seeds(users), {}
        weights = [compute_decay_weights(histories, decay) for decay in DECAYS]
        for name, matrix in self._matrices.items():
            paths = candidates.targets.find_paths(histories, matrix)
            for decay, factors in zip(DECAYS, weights, strict=True):
                pair[f"{name} {decay}"] = paths.sum(paths.second_weights, factors)
            if name == "forward":
                pair["max"] = paths.max(paths.second_weights, weights[1])
            paths = candidates.targets.find_paths(seeds, matrix)
            pair[f"{name} second hop"] = paths.sum(paths.second_weights, seeds.data)
        last_items = replace_values(histories, weights[0])
        return Features(
            pair,
            user=[np.log1p(last_items @ self.statistics.item_degrees)],
            item=list(self._item_features[:, candidates.items]),
        )

    def compute_similarities(self, history: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self._neighbours[history][:, items].toarray()

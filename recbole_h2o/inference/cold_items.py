"""Scores for cold items, imputed from the trained items with the most similar content."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import pad

from recbole_h2o.data.features import select_side
from recbole_h2o.data.graphs import build_binary_matrix, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.inference.content_similarity import ContentSimilarity
from recbole_h2o.inference.request import Request
from recbole_h2o.ops.neighbours import replace_values
from recbole_h2o.ops.scoring import UNSEEN_SCORE
from recbole_h2o.ops.sparse import Edges, to_index_tensor, to_tensor_like

_NEIGHBOUR_COUNT = 30
_SIMILARITY_EXPONENT = 3
_PRIOR_WEIGHT = 0.3  # of the user's mean score, relative to the neighbours' weights
_MIN_WARM_USER_COUNT = 5
# With item features, a regression replaces the weighted mean.
_REGRESSION_NEIGHBOUR_COUNT = 64
_REGRESSION_SCALE = 0.6  # Unscaled, an item's weights sum to about 1.5, and cold items fill the lists.
_REGRESSION_HISTORY_WEIGHT = 1.5


def _get_user_counts(data: PreparedData) -> np.ndarray:
    return data.graphs.get_or_compute("user counts", lambda: get_column_degrees(data.splits["train"]))


class ColdItemImputer:
    """Which served items are cold, and their imputed scores.

    Cold items are those with metadata only, recent ones with few users, and under `rank_new_items` all
    with no training interaction.
    """

    def __init__(self, data: PreparedData) -> None:
        user_counts, events = _get_user_counts(data), data.graphs.events
        is_cold = (user_counts == 0) & data.ranks_new_items
        self._has_features = bool(select_side(data.features, "item"))
        # Otherwise an item's first order would stop its imputation.
        if events and (self._has_features or any(data.titles or ())):
            is_old = np.bincount(events.items[events.ages > events.horizon], minlength=len(user_counts)) > 0
            is_cold |= (user_counts > 0) & (user_counts < _MIN_WARM_USER_COUNT) & ~is_old
        pad_width = (0, len(data.served_items) - len(user_counts))
        self.is_trained = np.pad(user_counts > 0, pad_width)
        self.is_cold = np.pad(is_cold, pad_width, constant_values=True)
        self.is_cold[0] = False
        self._data, self._cold_items = data, np.flatnonzero(self.is_cold)
        self._trained_items = np.flatnonzero(self.is_trained)

    def impute_scores(self, scores: Tensor, unfiltered_scores: Tensor, histories: sp.csr_array) -> Tensor:
        """Extend `scores` from (users, items) to (users, served items), and overwrite the cold items'.

        unfiltered_scores: the same users' scores with no item filter.
        histories: users x items.
        """
        scores = pad(scores, (0, len(self.is_cold) - scores.shape[1]), value=UNSEEN_SCORE)
        items = to_index_tensor(self._cold_items, scores.device)
        imputed = self._average_neighbour_scores(unfiltered_scores, histories).to(scores)
        return scores.index_copy_(
            1, items, torch.where(imputed.isnan(), scores.index_select(1, items), imputed)
        )

    def substitute_proxies(self, request: Request) -> Request:
        """Replace each basket item that has no training interaction by the most similar trained one."""
        baskets, sequences = request.baskets, request.basket_sequences
        if baskets is None or self.is_trained[baskets.indices].all():
            return request
        untrained_items = np.unique(baskets.indices[~self.is_trained[baskets.indices]])
        similarity = self._data.graphs.get_or_compute(
            "proxy items", lambda: ContentSimilarity(self._data, self.is_trained)
        )
        cosines = similarity.find_neighbours(untrained_items, _NEIGHBOUR_COUNT)
        user_counts = _get_user_counts(self._data)
        # Categories alone give many ties. The item with the most users is the best trained.
        order = np.lexsort((-user_counts[cosines.indices], -cosines.data.round(5), get_row_indices(cosines)))
        has_proxy, proxies = get_row_degrees(cosines) > 0, np.arange(len(self.is_trained))
        proxies[untrained_items[has_proxy]] = cosines.indices[order[cosines.indptr[:-1][has_proxy]]]
        return replace(
            request,
            baskets=build_binary_matrix(get_row_indices(baskets), proxies[baskets.indices], baskets.shape),
            basket_sequences=sequences and replace(sequences, items=proxies[sequences.items]),
        )

    def _compute_neighbour_weights(self, device: torch.device) -> tuple[Edges, Tensor, Tensor]:
        """Return cold items x neighbours, the neighbours' indices among trained items, and prior weights."""
        similarity = ContentSimilarity(self._data, self.is_trained)
        if self._has_features:
            weights = similarity.regress_on_neighbours(self._cold_items, _REGRESSION_NEIGHBOUR_COUNT)
            weights = _REGRESSION_SCALE * weights[:, self.is_trained]
            remainders = 1 - weights.sum(axis=1)
        else:
            cosines = similarity.find_neighbours(self._cold_items, _NEIGHBOUR_COUNT)
            weights = replace_values(cosines, cosines.data**_SIMILARITY_EXPONENT)[:, self.is_trained]
            totals = weights.sum(axis=1) + _PRIOR_WEIGHT
            weights.data /= totals[get_row_indices(weights)]
            remainders = _PRIOR_WEIGHT / totals
        neighbours = np.unique(weights.indices)
        prior_weights = torch.from_numpy(np.where(get_row_degrees(weights), remainders, np.nan))
        edges = Edges(weights[:, neighbours]).to(device)
        return edges, to_index_tensor(neighbours, device), prior_weights.float().to(device)

    def _average_neighbour_scores(self, scores: Tensor, histories: sp.csr_array) -> Tensor:
        """Return (users, cold items) weighted means of `scores`, with NaN for an item with no neighbour.

        An item in a user's history counts with the user's highest score outside the history, or with
        item features a higher one.
        """
        device, trained_items = scores.device, self._trained_items
        weights, neighbours, prior_weights = self._data.graphs.get_or_compute(
            ("content neighbours", device), lambda: self._compute_neighbour_weights(device)
        )
        scores = scores.float().index_select(1, to_index_tensor(trained_items, device))
        is_trained = self.is_trained[histories.indices]
        rows, items = get_row_indices(histories)[is_trained], histories.indices[is_trained]
        flat_indices = to_index_tensor(rows * len(trained_items) + trained_items.searchsorted(items), device)
        unseen_counts = np.maximum(len(trained_items) - np.bincount(rows, minlength=len(scores)), 1)
        scores.view(-1).index_fill_(0, flat_indices, 0)
        means = scores.sum(dim=1) / to_tensor_like(unseen_counts.astype(np.float32), scores)
        scores.view(-1).index_fill_(0, flat_indices, -torch.inf)
        history_scores = scores.amax(dim=1).maximum(means)
        if self._has_features:
            history_scores = means + _REGRESSION_HISTORY_WEIGHT * (history_scores - means)
        history_scores = history_scores.index_select(0, to_index_tensor(rows, device))
        scores.view(-1).index_copy_(0, flat_indices, history_scores)
        return (weights @ scores.index_select(1, neighbours).T).T + prior_weights * means[:, None]

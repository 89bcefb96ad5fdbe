"""Scores for the rest of a basket, from what the training orders hold together with its items.

The constants were chosen on validation invoices, with benchmarks/basket_completion.py's protocol.
"""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.models.base import Part
from recbole_h2o.ops.neighbours import normalize_row_sums, replace_values, sample_row_entries
from recbole_h2o.ops.scoring import UNSEEN_SCORE

_HALF_LIFE = 4  # of an order's weight, in horizons
_MIN_ORDER_WEIGHT = 1e-4
_MAX_ORDERS_PER_ITEM = 2000  # A basket item with more is represented by a sample.
_SHRINKAGE = 20  # in orders; it keeps chance pairs of rare items down
_POPULARITY_EXPONENT = 0.25  # 0.5 would give a cosine, and 0 a conditional probability.
_SIMILARITY_EXPONENT = 2
_PRIOR_ORDER_COUNT = 0.5  # added to a user's orders, in the fraction of them that hold an item
_REPEAT_BOOST = 3
# Both are divided by the square root of the basket's size, since a larger basket is more informative.
_REPEAT_WEIGHT = 1.5
_MODEL_WEIGHT = 0.5


class BasketCompletion:
    """A score is the sum of co-occurrence with the basket, the user's own purchases and the model's score."""

    def __init__(self, graphs: Graphs) -> None:
        assert graphs.event_table is not None
        events, self._order_items = graphs.event_table.select_targets(), graphs.order_items
        order_count = self._order_items.shape[0]
        order_users, recency = np.zeros(order_count, np.int64), np.ones(order_count, np.float32)
        order_users[events.order_indices] = events.users
        if graphs.events:
            decay_weights = graphs.events.compute_decay_weights(_HALF_LIFE * graphs.events.horizon)
            recency[events.order_indices] = decay_weights.clip(min=_MIN_ORDER_WEIGHT)
        user_orders = sp.csr_array(
            (recency, (order_users, np.arange(order_count))), (graphs.interactions.shape[0], order_count)
        )
        self._user_orders = normalize_row_sums(user_orders, user_orders.sum(axis=1) + _PRIOR_ORDER_COUNT)

        order_weights = recency / np.sqrt(get_row_degrees(self._order_items))
        item_totals = order_weights @ self._order_items
        shrunk_totals = item_totals + _SHRINKAGE * order_weights.mean()
        self._candidate_weights = shrunk_totals**-_POPULARITY_EXPONENT
        item_orders = sample_row_entries(self._order_items.T.tocsr(), _MAX_ORDERS_PER_ITEM)
        item_orders = replace_values(item_orders, order_weights[item_orders.indices])
        sampled_fractions = item_orders.sum(axis=1) / item_totals.clip(min=1e-12)
        self._item_orders = normalize_row_sums(
            item_orders, sampled_fractions * shrunk_totals ** (1 - _POPULARITY_EXPONENT)
        )
        self._is_trained = item_totals > 0

    def compute_terms(
        self, user: int, basket: np.ndarray, model_scores: Tensor, items: Tensor | None = None
    ) -> list[Part]:
        """Return the terms of all items' scores, or [] if no item was ever ordered with one of `basket`.

        model_scores: (items,), for this user and basket.
        items: return only their terms, with the co-occurrence term broken down by basket item.
        """
        similarities = self._item_orders[basket] @ self._order_items
        similarities.data *= self._candidate_weights[similarities.indices]
        similarities.data **= _SIMILARITY_EXPONENT
        similarities.data[np.isin(similarities.indices, basket)] = 0
        totals = similarities.sum(axis=0)
        if not totals.any():
            return []
        frequencies = (self._user_orders[[user]] @ self._order_items).toarray()[0]
        scales = (1 + _REPEAT_BOOST * np.sqrt(frequencies)) / totals.max()
        prior_weight, no_item = len(basket) ** -0.5, np.zeros(1, dtype=int)
        selection = slice(None) if items is None else items.numpy()
        co_occurrence = totals[:, None] if items is None else similarities[:, selection].toarray().T
        model_term = self._rescale_model_scores(model_scores.numpy(), prior_weight * _MODEL_WEIGHT)
        terms = [
            (
                "bought together",
                no_item if items is None else basket,
                co_occurrence * scales[selection, None],
            ),
            ("own purchases", no_item, prior_weight * _REPEAT_WEIGHT * frequencies[selection, None]),
            ("model score", no_item, model_term[selection, None]),
        ]
        return [Part(source, "item", via, torch.from_numpy(values).float()) for source, via, values in terms]

    def _rescale_model_scores(self, scores: np.ndarray, weight: float) -> np.ndarray:
        """Map the trained items' scores to [0, `weight`], since each model has its own scale."""
        is_scored = self._is_trained & ~(scores <= UNSEEN_SCORE)  # NaN must reach the ranking's check.
        if not is_scored.any():
            return scores
        minimum, spread = scores[is_scored].min(), np.ptp(scores[is_scored])
        return np.where(is_scored, weight * (scores - minimum) / (spread or 1), UNSEEN_SCORE)

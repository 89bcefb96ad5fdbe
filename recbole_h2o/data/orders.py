"""Orders, which are a user's events that were bought together, and the last-order split."""

import numpy as np

from recbole_h2o.data.splitting import TEST, TRAIN, VALID, encode_pairs

NO_ORDER = -1  # of a non-target event, or of a row whose order id is empty
_MIN_ORDER_COUNT = 3  # one for each split


def index_orders(
    users: np.ndarray, timestamps: np.ndarray | None, order_ids: np.ndarray | None = None
) -> np.ndarray:
    """Return each event's order as an index from 0. Different users never share an order.

    Events without a non-negative id in `order_ids` are grouped by timestamp or, with none, each is an order.
    """
    keys = np.full(len(users), NO_ORDER) if order_ids is None else order_ids.astype(np.int64)
    if (has_no_id := keys == NO_ORDER).any():
        values = np.arange(len(users)) if timestamps is None else timestamps
        keys[has_no_id] = keys.max() + 1 + np.unique(values[has_no_id], return_inverse=True)[1]
    return np.unique(encode_pairs(users, keys), return_inverse=True)[1].astype(np.int32)


def compute_minimums(groups: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the minimum of each group's `values`, or infinity for a group with none."""
    minimums = np.full(group_count, np.inf)
    np.minimum.at(minimums, groups, values)
    return minimums


def split_last_order(users: np.ndarray, timestamps: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Return each event's split: test for a user's last order, and valid for the one before it.

    An order's timestamp is that of its first event, and ties follow `orders`, which is from `index_orders`.
    """
    _, first_events = np.unique(orders, return_index=True)
    order_users = users[first_events]
    sequence = np.lexsort((compute_minimums(orders, timestamps, len(first_events)), order_users))
    sorted_users, counts = order_users[sequence], np.bincount(order_users)
    later_counts = counts.cumsum()[sorted_users] - 1 - np.arange(len(sequence))
    splits = np.empty(len(sequence), np.int8)
    splits[sequence] = np.maximum(TEST - later_counts, TRAIN) * (counts[sorted_users] >= _MIN_ORDER_COUNT)
    return splits[orders]


def is_last_order_split(
    users: np.ndarray, timestamps: np.ndarray, orders: np.ndarray, splits: np.ndarray
) -> bool:
    """Return whether each user's part of each held-out split is one order, which follows the earlier ones."""
    user_count = int(users.max()) + 1
    starts = compute_minimums(orders, timestamps, int(orders.max()) + 1)[orders]
    for split in (VALID, TEST):
        is_held_out, is_earlier = splits == split, splits < split
        held_out_orders = np.unique(orders[is_held_out])
        if len(held_out_orders) != len(np.unique(users[is_held_out])):
            return False
        query_timestamps = compute_minimums(users[is_held_out], starts[is_held_out], user_count)
        is_later = starts[is_earlier] > query_timestamps[users[is_earlier]]
        if is_later.any() or np.isin(orders[is_earlier], held_out_orders).any():
            return False
    return bool((splits != TRAIN).any())

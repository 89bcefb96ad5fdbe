"""The ranker's training folds: graphs with some interactions held out, and those interactions as targets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import (
    Graphs,
    build_binary_matrix,
    get_column_degrees,
    get_row_degrees,
    spawn_rng,
)
from recbole_h2o.data.splitting import find_time_cuts
from recbole_h2o.data.timeline import get_event_index
from recbole_h2o.models.h2oplus.sources.base import has_event_columns
from recbole_h2o.models.h2oplus.sources.sequence_base import build_ordered_histories
from recbole_h2o.ops.masking import sample_targets
from recbole_h2o.ops.neighbours import replace_values

_MASK_RATIO = 0.2
_WINDOW_RATIO = 0.1
_MAX_FOLDS = 3  # The sources are fitted again for each.
_MAX_ORDERS_PER_USER = 8
# A query for the next item has one target, which most candidate sets lack, so there are more of them.
NEXT_ITEM_QUERY_FACTOR = 3
_MAX_SUFFIX_LENGTH, _MAX_HISTORY_LENGTH = 20, 300
_SUFFIX_RATIO = 0.12  # of all events, in one fold


class Fold(NamedTuple):
    graphs: Graphs  # without the targets, unless `timestamps` precede them
    users: np.ndarray  # always includes the padding user, who has no target, so that no batch is empty
    targets: sp.csr_array  # (len(users), items), with weights of at most 1
    timestamps: np.ndarray | None = None  # of each of `users`; None for the end of `graphs`
    histories: sp.csr_array | None = None  # of each of `users`; None for their rows of `graphs.recency`


def iter_folds(graphs: Graphs, query_count: int, uses_last_orders: bool = False) -> Iterator[Fold]:
    """Yield folds with about `query_count` queries in total: temporal folds if possible, else masked ones."""
    rng, has_targets = spawn_rng(), False
    if uses_last_orders and (fold := _build_last_order_fold(graphs, query_count, rng)).targets.nnz:
        yield fold
        return
    for fold in _iter_temporal_folds(graphs, graphs.events, query_count, rng) if graphs.events else ():
        if fold.targets.nnz:
            has_targets = True
            yield fold
    if has_targets:
        return
    # There are no timestamps, or no user returned in a later window.
    if graphs.has_orders and (fold := _build_masked_order_fold(graphs, query_count, rng)).targets.nnz:
        yield discount_rare_targets(fold, graphs)
    else:
        yield from (
            discount_rare_targets(fold, graphs) for fold in _iter_masked_folds(graphs, query_count, rng)
        )


def iter_next_item_folds(graphs: Graphs, query_count: int) -> Iterator[Fold]:
    """Yield folds whose targets are the users' latest items, each with the items before it as its history.

    A fold's graphs lack each of its users' events from their earliest target onwards.
    """
    assert graphs.event_table is not None
    rng, table, sequences = spawn_rng(), graphs.event_table, graphs.sequences
    (user_count, item_count), users, ages = graphs.interactions.shape, sequences.rows, sequences.ages
    eligible = rng.permutation(
        np.flatnonzero(ages < np.minimum(sequences.lengths[users] - 1, _MAX_SUFFIX_LENGTH))
    )
    selected = np.sort(
        eligible[np.argsort(ages[eligible], kind="stable")[: NEXT_ITEM_QUERY_FACTOR * query_count]]
    )
    fold_count = min(max(round(len(selected) / (_SUFFIX_RATIO * len(users) + 1)), 1), _MAX_FOLDS)
    fold_indices = rng.permutation(user_count) % fold_count
    targets = table.select_targets()
    positions = targets.columns["positions"][np.lexsort((targets.columns["positions"], targets.users))]
    for fold_index in range(fold_count):
        indices = selected[fold_indices[users[selected]] == fold_index]
        cutoffs = np.full(user_count, np.inf)
        np.minimum.at(cutoffs, users[indices], positions[indices])
        starts = np.maximum(sequences.row_starts[users[indices]], indices - _MAX_HISTORY_LENGTH)
        prefixes = sequences.select_ranges(np.r_[0, starts], np.r_[0, indices])
        fold = Fold(
            _select_events(graphs, table[table.columns["positions"] < cutoffs[table.users]]),
            np.r_[0, users[indices]],
            build_binary_matrix(
                1 + np.arange(len(indices)), sequences.items[indices], (len(prefixes), item_count)
            ),
            histories=build_ordered_histories(prefixes, item_count),
        )
        yield discount_rare_targets(fold, graphs)


def discount_rare_targets(fold: Fold, graphs: Graphs) -> Fold:
    """Return `fold` with target weights that hide a k-core filter of `graphs` from the ranker.

    After that filter, an item with under k interactions must have held-out ones. So each degree below the
    most frequent one gets no more target weight per interaction than the other degrees have together.
    Unfiltered data does not change, because its most frequent degree is 1. Temporal folds are not
    discounted, because there a rare item is often a new one.
    """
    mode = 1 + np.bincount(get_column_degrees(graphs.interactions), minlength=2)[1:].argmax()
    degrees = get_column_degrees(fold.graphs.interactions)
    groups = degrees.clip(1, mode)
    target_groups = groups[fold.targets.indices]
    rates = np.bincount(target_groups, minlength=mode + 1) / np.bincount(groups, degrees, mode + 1).clip(
        min=1
    )
    if not rates[mode]:
        return fold
    return fold._replace(
        targets=replace_values(fold.targets, (rates[mode] / rates[target_groups]).clip(max=1))
    )


def _build_last_order_fold(graphs: Graphs, query_count: int, rng: np.random.Generator) -> Fold:
    """Return a query at the timestamp of each of the users' latest orders, but for a user's first order."""
    index = get_event_index(graphs)
    orders = index.order_numbers
    first_events = np.unique(orders, return_index=True)[1]
    order_users = index.events.users[first_events]  # ascending, with each user's orders in time order
    later_counts = np.searchsorted(order_users, order_users, side="right") - 1 - np.arange(len(order_users))
    has_earlier_order = np.diff(order_users, prepend=-1) == 0
    eligible = rng.permutation(np.flatnonzero(has_earlier_order & (later_counts < _MAX_ORDERS_PER_USER)))
    selected = np.sort(eligible[np.argsort(later_counts[eligible], kind="stable")[:query_count]])
    order_items = build_binary_matrix(orders + 1, index.events.items, (len(order_users) + 1, index.shape[1]))
    users, timestamps = order_users[selected], index.order_timestamps[first_events[selected]]
    return Fold(graphs, np.r_[0, users], order_items[np.r_[0, selected + 1]], np.r_[0, timestamps])


def _build_masked_order_fold(graphs: Graphs, query_count: int, rng: np.random.Generator) -> Fold:
    """Return a fold whose targets are one random order of each sampled user who has several."""
    assert graphs.event_table is not None
    table, shape = graphs.event_table, graphs.interactions.shape
    is_target, orders = table.mark_targets(), table.order_indices
    order_events = rng.permutation(
        np.flatnonzero(is_target)[np.unique(orders[is_target], return_index=True)[1]]
    )
    _, positions, order_counts = np.unique(table.users[order_events], return_index=True, return_counts=True)
    selected = rng.permutation(order_events[positions[order_counts > 1]])[:query_count]
    is_masked = is_target & np.isin(orders, orders[selected])
    users = np.union1d(table.users[selected], 0)
    targets = build_binary_matrix(table.users[is_masked], table.items[is_masked], shape)
    return Fold(_select_events(graphs, table[~is_masked]), users, targets[users])


def _select_events(graphs: Graphs, table: EventTable) -> Graphs:
    """Return `graphs` with only the events in `table`."""
    targets = table.select_targets()
    interactions = build_binary_matrix(targets.users, targets.items, graphs.interactions.shape)
    events = None if graphs.events is None else targets
    return replace(graphs, interactions=interactions, events=events, event_table=table, _cache={})


def _iter_masked_folds(graphs: Graphs, query_count: int, rng: np.random.Generator) -> Iterator[Fold]:
    """Yield folds whose targets are a random `_MASK_RATIO` of the sampled users' interactions."""
    eligible_users = np.flatnonzero(get_row_degrees(graphs.interactions) > 1)
    for _ in range(min(max(round(query_count / max(len(eligible_users), 1)), 1), _MAX_FOLDS)):
        users = np.union1d(rng.permutation(eligible_users)[:query_count], 0)
        targets, masked_edges = sample_targets(graphs.interactions, users, _MASK_RATIO, rng)
        unmasked = graphs.interactions.copy()
        unmasked.data[masked_edges] = 0
        unmasked.eliminate_zeros()
        events = graphs.events and graphs.events[unmasked[graphs.events.users, graphs.events.items] > 0]
        table = graphs.event_table
        table = table and table[~table.mark_targets() | (unmasked[table.users, table.items] > 0)]
        fold_graphs = replace(graphs, interactions=unmasked, events=events, event_table=table, _cache={})
        yield Fold(fold_graphs, users, targets)


def _iter_temporal_folds(
    graphs: Graphs, events: EventTable, query_count: int, rng: np.random.Generator
) -> Iterator[Fold]:
    """Yield one fold per time window, the latest first.

    A fold's graphs hold the events before its window. Its targets are the pairs that first occur in it or,
    with orders, all its pairs.
    """
    shape = graphs.interactions.shape
    table = graphs.event_table if graphs.event_table and has_event_columns(graphs) else events
    for fold_index in range(_MAX_FOLDS):
        first_events = events[events.first_event_indices]
        ratios = (1 - (fold_index + 1) * _WINDOW_RATIO, 0, _WINDOW_RATIO)
        _, window_start = find_time_cuts(first_events.times, ratios)
        window = events if graphs.has_orders else first_events
        events, window = events[events.times < window_start], window[window.times >= window_start]
        table = table[table.times < window_start]
        past_graphs = _select_events(graphs, table)
        has_context = np.bincount(table.users, minlength=shape[0]) + get_row_degrees(graphs.friends) > 0
        eligible_users = np.unique(window.users[has_context[window.users]])
        users = np.union1d(rng.permutation(eligible_users)[:query_count], 0)
        yield Fold(past_graphs, users, build_binary_matrix(window.users, window.items, shape)[users])
        query_count -= len(eligible_users)
        if query_count <= 0 or not len(window):
            return

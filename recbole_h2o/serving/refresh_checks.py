"""Checks that a refresh's data continues the bundle's, and that the new model can be served."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_h2o.data.events import SECONDS_PER_DAY, EventTable, find_outlier_start
from recbole_h2o.data.graphs import CATEGORIES
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import encode_pairs
from recbole_h2o.data.windows import format_timestamp
from recbole_h2o.errors import UserError
from recbole_h2o.serving.recommender import Recommender
from recbole_h2o.serving.snapshot import Snapshot, Weights

ALLOW_NEW_IDS = "--allow-new-ids"
ALLOW_TIME_GAPS = "--allow-time-gaps"
ALLOW_LESS_DATA = "--allow-less-data"

_MIN_ID_OVERLAP = 0.5
_MAX_REFORMATTED_FRACTION = 0.1  # of the added ids; case-sensitive ids can collide by chance
# Cancelled orders, erased users and discontinued items remove some data in normal operation.
_MAX_MISSING_INTERACTION_FRACTION = 0.05
_MAX_MISSING_TABLE_FRACTION = 0.1
_MIN_MISSING_USERS_PER_PERIOD = 3
_SAMPLE_USER_COUNT = 256


class Discrepancy(NamedTuple):
    message: str  # completes "The new data ..."
    override_option: str


def find_discrepancies(old: PreparedData, new: PreparedData) -> Iterator[Discrepancy]:
    """Yield how `new` differs from `old`, causes first: changed ids also look like missing interactions."""
    id_changes = [
        *_compare_ids("user", old.users[1:], new.users[1:]),
        *_compare_ids("item", old.items[1:], new.items[1:]),
    ]
    yield from (Discrepancy(message, ALLOW_NEW_IDS) for message in id_changes)
    losses: list[str] = []
    old_count, new_count = old.get_all_interactions().nnz, new.get_all_interactions().nnz
    if 2 * new_count < old_count:
        losses.append(
            f"has {new_count:,} interactions, and the bundle has {old_count:,}. "
            "A refresh needs the earlier orders too"
        )
    if old.event_table.has_sequences and not new.event_table.has_sequences:
        losses.append("has no order, or a split that ignores it, and the bundle's histories are ordered")
    if old.events and new.events:
        old_events, new_events = (EventTable.concatenate((data.events or {}).values()) for data in (old, new))
        for message in _find_added_outliers(old_events, new_events):
            yield Discrepancy(message, ALLOW_TIME_GAPS)
        losses += _compare_periods(old_events, new_events)
    missing_count = old_count - (new_count if id_changes else _count_shared_interactions(old, new))
    if not losses and missing_count > _MAX_MISSING_INTERACTION_FRACTION * old_count:
        losses.append(f"lacks {missing_count:,} of the bundle's {old_count:,} interactions")
    yield from (Discrepancy(message, ALLOW_LESS_DATA) for message in (*losses, *_compare_tables(old, new)))


def _compare_ids(entity_type: str, old_ids: list[str], new_ids: list[str]) -> Iterator[str]:
    old_set = set(old_ids)
    added_ids = [value for value in new_ids if value not in old_set]
    shared_count = len(new_ids) - len(added_ids)
    old_by_normalized = {_normalize_id(value): value for value in old_ids}
    reformatted_ids = [value for value in added_ids if _normalize_id(value) in old_by_normalized]
    # Collisions among the bundle's ids show that case or padding distinguishes ids in this dataset.
    collision_count = len(old_ids) - len(old_by_normalized)
    min_count = max(_MAX_REFORMATTED_FRACTION * len(added_ids), collision_count, 1)
    # Relative to the smaller set, so that neither growth nor a rolling window counts as a change of ids.
    if shared_count < _MIN_ID_OVERLAP * min(len(old_ids), len(new_ids)):
        new_example = (reformatted_ids or added_ids)[0]
        old_example = old_by_normalized.get(_normalize_id(new_example), old_ids[0])
        yield (
            f"has {entity_type} ids that do not overlap the bundle's: {shared_count:,} of {len(old_ids):,} "
            f"match. It has {new_example!r}, and the bundle has {old_example!r}"
        )
    elif len(reformatted_ids) > min_count:
        example = reformatted_ids[0]
        yield (
            f"has {len(reformatted_ids):,} {entity_type} ids that differ from the bundle's only in format, "
            f"such as {example!r} for {old_by_normalized[_normalize_id(example)]!r}"
        )


def _normalize_id(value: str) -> str:
    return re.sub(r"^0+(?=\d)|\.0+$", "", value.strip().casefold())


def _find_added_outliers(old: EventTable, new: EventTable) -> Iterator[str]:
    """Describe outlier timestamps that `new` has and `old` lacks. Negation applies the test to the past."""
    for sign, direction, boundary in ((1, "after", old.latest_timestamp), (-1, "before", old.times.min())):
        timestamps = sign * new.times
        start = find_outlier_start(timestamps, int((timestamps > sign * boundary).sum()))
        if np.isfinite(start) and start > sign * boundary and sign * start not in old.times:
            yield (
                f"has {(timestamps >= start).sum():,} timestamp(s) long {direction} all others: there is "
                f"a gap between {format_timestamp(sign * timestamps[timestamps < start].max())} and "
                f"{format_timestamp(sign * start)}"
            )


def _compare_periods(old: EventTable, new: EventTable) -> Iterator[str]:
    # The bundle's outliers are excluded, so that data that corrects them is accepted.
    old = old[(old.times <= old.latest_timestamp) & (-old.times < find_outlier_start(-old.times))]
    if (end := new.times.max()) < old.latest_timestamp:
        yield f"ends at {format_timestamp(end)}, and the bundle's at {format_timestamp(old.latest_timestamp)}"
        return
    old_days, new_days = old.times // SECONDS_PER_DAY, new.times // SECONDS_PER_DAY
    old_counts = pd.Series(old_days).value_counts().sort_index()
    new_counts = pd.Series(new_days).value_counts().reindex(old_counts.index, fill_value=0)
    is_missing = 2 * new_counts < old_counts
    # A period is a run of such days, among the days on which the bundle has events.
    for _, counts in old_counts[is_missing].groupby((~is_missing).cumsum()[is_missing]):
        old_period, new_period = old[np.isin(old_days, counts.index)], new[np.isin(new_days, counts.index)]
        if (
            len(np.unique(old_period.users)) - len(np.unique(new_period.users))
            >= _MIN_MISSING_USERS_PER_PERIOD
        ):
            yield (
                f"lacks the period from {format_timestamp(old_period.times.min())} to "
                f"{format_timestamp(old_period.times.max())}: it has {len(new_period):,} interactions there, "
                f"and the bundle has {len(old_period):,}"
            )
            return


def _count_shared_interactions(old: PreparedData, new: PreparedData) -> int:
    old_interactions, new_interactions = (
        old.get_all_interactions().tocoo(),
        new.get_all_interactions().tocoo(),
    )
    users = pd.Index(new.users[1:]).get_indexer(old.users)[old_interactions.row] + 1
    items = pd.Index(new.items[1:]).get_indexer(old.items)[old_interactions.col] + 1
    return int(
        np.isin(encode_pairs(users, items), encode_pairs(new_interactions.row, new_interactions.col)).sum()
    )


def _compare_tables(old: PreparedData, new: PreparedData) -> Iterator[str]:
    new_counts = _count_side_information(new)
    for name, old_count in _count_side_information(old).items():
        new_count = new_counts.get(name, 0)
        if old_count and not new_count:
            yield f"has no {name}, and the bundle has {old_count:,}"
        elif old_count - new_count > max(_MAX_MISSING_TABLE_FRACTION * old_count, 1):
            yield f"has {new_count:,} {name}, and the bundle has {old_count:,}"


def _count_side_information(data: PreparedData) -> dict[str, int]:
    data = data.with_side_information_of()
    other_relations = {name: relation for name, relation in data.relations.items() if name != CATEGORIES}
    return {
        "titles": sum(map(bool, data.served_titles)),
        "categories of items": sum(map(len, data.served_categories)),
        "links": data.links.nnz,
        # A numeric column that has become text could no longer boost.
        **Counter(
            f"{'numbers' if isinstance(cell, float) else 'values'} in the product column {name}"
            for name, cells in data.product_columns.items()
            for cell in cells
            if cell is not None
        ),
        **{f"values of {name}": relation.members.nnz for name, relation in other_relations.items()},
        **{f"values of {name}": int(feature.is_present.sum()) for name, feature in data.features.items()},
    }


def validate_serving(snapshot: Snapshot, old_weights: Weights) -> None:
    """Raise UserError unless a sample of users and a cold-start user get finite scores from `snapshot`."""
    recommender = Recommender(replace(snapshot, stored_lists=None))  # The loaded weights must score.
    user_ids = recommender.users[:: max(len(recommender.users) // _SAMPLE_USER_COUNT, 1)]
    # This covers the users outside the sample. A model may keep NaN in entries that it never reads.
    for name, array in snapshot.collect_weights()[0].items():
        if np.isnan(array).any() and not np.isnan(old_weights.get(name, 0)).any():
            raise UserError(f"Its weights {name!r} contain NaN.")
    for recommendations in (recommender.recommend(user_ids), recommender.recommend(history=[])):
        if recommendations.empty or not np.isfinite(recommendations["score"]).all():
            raise UserError("Its scores are not finite.")

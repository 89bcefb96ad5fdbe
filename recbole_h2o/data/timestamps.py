"""Builds a loaded dataset's event table, with timestamps and repeats where models may use them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_h2o.data.atomic_files import read_atomic_file
from recbole_h2o.data.event_files import align_events
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.interactions import LoadedInteractions
from recbole_h2o.data.orders import NO_ORDER
from recbole_h2o.data.preprocessing import find_pair_indices
from recbole_h2o.data.sequences import compute_positions, is_split_in_user_order
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, TRAIN, VALID, encode_pairs, split_by_time
from recbole_h2o.data.windows import is_temporal_split
from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings


def has_timestamp_field(directory: Path, settings: Settings) -> bool:
    """Return whether an .inter header has TIME_FIELD and `use_times` allows it. Works on raw `settings`."""
    if settings.get("use_times") is False:
        return False
    pattern = re.compile(rf"(?<!\w){re.escape(str(settings['TIME_FIELD']))}(?!\w)".encode(), re.IGNORECASE)
    for path in directory.glob("*.inter"):
        with path.open("rb") as file:
            if pattern.search(file.readline(2**16)):
                return True
    return False


def build_event_table(
    directory: Path,
    settings: Settings,
    loaded: LoadedInteractions,
    event_rows: pd.DataFrame | None,
    user_ids: pd.Index,
    item_ids: pd.Index,
    is_converted: bool,
) -> EventTable:
    """Return the `event_rows` of the .events files or, without any, the interactions and their repeats.

    Under a split by each user's own time, models get positions, since other users' events can be later.
    """
    interactions = loaded.interactions
    has_timestamps = "timestamp" in interactions and interactions["timestamp"].notna().all()
    if settings["use_times"] and not has_timestamps:
        raise UserError(
            f"RecentPop and use_times need a {settings['TIME_FIELD']} on every row, and {directory.name} "
            "lacks it. Convert the data with --time-column, or use Pop."
        )
    users, items = _index_ids(interactions, user_ids, item_ids)
    splits = interactions["split"].to_numpy(np.int8)
    timestamps = interactions["timestamp"].to_numpy(np.float64) if has_timestamps else None
    is_temporal = timestamps is not None and is_temporal_split(timestamps, splits)
    # `convert` sets `use_times` wherever models should use the timestamps.
    is_automatic = settings["use_times"] is None
    uses_timestamps = is_temporal and not is_converted if is_automatic else settings["use_times"]
    uses_positions = (
        is_automatic
        and not uses_timestamps
        and timestamps is not None
        and is_split_in_user_order(users, timestamps, splits)
    )
    table = EventTable(users, items, timestamps, splits=splits)
    if event_rows is not None:
        columns = {name: event_rows[name].to_numpy() for name in event_rows if name not in ("user", "item")}
        event_users, event_items = _index_ids(event_rows, user_ids, item_ids)
        table = align_events(EventTable(event_users, event_items, **columns), table, directory)
    elif uses_timestamps or not settings["exclude_seen"]:
        repeats = (loaded.repeats, *_read_stored_repeats(directory, settings))
        table = _add_repeats(table, repeats, is_temporal, user_ids, item_ids)
    if not settings["exclude_seen"] and table.orders is None and table.timestamps is not None:
        table = replace(table, orders=np.where(table.mark_targets(), table.order_indices, NO_ORDER))
    if uses_positions:
        table = replace(table, positions=compute_positions(table))
    return EventTable.from_columns(**(table if uses_timestamps else replace(table, timestamps=None)).columns)


def _add_repeats(
    interactions: EventTable,
    repeats: Iterable[pd.DataFrame],
    is_temporal: bool,
    user_ids: pd.Index,
    item_ids: pd.Index,
) -> EventTable:
    """Return `interactions`, which are sorted by pair, with the rows of `repeats` that repeat one of them."""
    timestamps, splits = interactions.timestamps, interactions.columns["splits"]
    pairs, tables = encode_pairs(interactions.users, interactions.items), [interactions]
    for rows in repeats:
        if timestamps is not None:
            rows = rows.dropna(subset="timestamp")
        if "split" not in rows and is_temporal:
            cuts = [interactions.times[splits >= split].min(initial=np.inf) for split in (VALID, TEST)]
            rows = rows.assign(split=split_by_time(rows["timestamp"].to_numpy(), cuts))
        elif "split" not in rows:
            rows = rows.assign(split=TRAIN)
        repeat_users, repeat_items = _index_ids(rows, user_ids, item_ids)
        pair_indices = find_pair_indices(pairs, encode_pairs(repeat_users, repeat_items))
        repeat_splits, pair_splits = rows["split"].to_numpy(np.int8), splits[pair_indices]
        # A repeat in an earlier split than its pair would leak the pair. Under a temporal split it is
        # dropped, and otherwise it moves to the pair's split.
        if not is_temporal:
            repeat_splits = np.maximum(repeat_splits, pair_splits)
        repeat_timestamps = None if timestamps is None else rows["timestamp"].to_numpy(np.float64)
        table = EventTable(repeat_users, repeat_items, repeat_timestamps, splits=repeat_splits)
        tables.append(table[(pair_indices >= 0) & (repeat_splits >= pair_splits)])
    return EventTable.concatenate(tables)


def _index_ids(rows: pd.DataFrame, user_ids: pd.Index, item_ids: pd.Index) -> list[np.ndarray]:
    """Return the user and item indices of `rows`. An unknown id gets the padding index."""
    columns = [
        (user_ids, rows["user"].astype("category").cat),
        (item_ids, rows["item"].astype("category").cat),
    ]
    return [
        (ids.get_indexer(column.categories) + 1).astype(np.int32)[column.codes] for ids, column in columns
    ]


def _read_stored_repeats(directory: Path, settings: Settings) -> Iterator[pd.DataFrame]:
    for split, name in enumerate(SPLIT_NAMES):
        if (path := directory / f"{directory.name}.{name}.repeats").is_file():
            file = read_atomic_file(path, settings)
            columns = {side: file.get_ids(side, settings) for side in ("user", "item")}
            columns["timestamp"] = file.parse_numbers(settings["TIME_FIELD"], "TIME_FIELD")
            yield pd.DataFrame(columns).dropna().assign(split=split)

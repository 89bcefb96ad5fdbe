"""Turns any format's events into split interactions, with the steps of `data.preprocessing`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.events import (
    apply_last_order_split,
    partition_events,
    resolve_event_weights,
    split_by_user_time,
)
from recbole_h2o.convert.options import EVENT_ROLES, Options
from recbole_h2o.convert.raw import ConversionStats, RawData, get_required_column
from recbole_h2o.convert.time_split import choose_time_cuts, filter_date_range, get_end_timestamp
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.orders import NO_ORDER
from recbole_h2o.data.preprocessing import (
    assign_splits,
    deduplicate_pairs,
    filter_by_count,
    find_pair_indices,
)
from recbole_h2o.data.splitting import (
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALID,
    decode_pairs,
    encode_pairs,
    hold_out_validation,
    split_by_time,
)
from recbole_h2o.data.windows import compute_windows, find_window_starts
from recbole_h2o.errors import UserError
from recbole_h2o.storage.results import Window

UNKNOWN_USER_STEP = "with a user who has no interactions"
_CROSS_SPLIT_STEP = "repeating a pair of an earlier split"
_EVENT_COLUMN_BY_ROLE = {
    "user": "users",
    "item": "items",
    "time": "timestamps",
    "order": "orders",
    "event": "event_types",
    "weight": "weights",
    "part": "splits",
}


class ItemDescriptions(NamedTuple):
    categories: pa.Table | None  # item, category (its name)
    titles: pa.Array | None  # one for each item


@dataclass
class ConvertedDataset:
    """Sorted ids, and sorted tables that refer to them by index."""

    user_ids: pa.Array
    item_ids: pa.Array
    interactions: pa.Table  # one row for each pair: user, item, [rating], [time], [part]
    splits: np.ndarray  # of `interactions`
    has_sampled_validation: bool  # whether validation was drawn from a predefined training split
    cold_item_ids: (
        pa.Array
    )  # in a product file, with no interaction. Their indices follow those of `item_ids`
    product_columns: dict[str, pa.Array] = field(default_factory=dict)  # a float or a string for each item
    windows: list[Window] = field(default_factory=list)
    window_starts: list[float] = field(default_factory=list)  # of valid and test, for a temporal split
    repeats: EventTable | None = None  # each pair's later events, for a temporal split
    events: EventTable | None = None  # all events, if `repeats` cannot hold them. It is then None.
    event_weights: dict[str, float] = field(default_factory=dict)  # by event type name, the target first
    is_last_order_split: bool = False
    uses_timestamps: bool = False  # whether models get them
    seen: pa.Table | None = None  # user, item
    links: pa.Table | None = None  # source, target, [time]
    categories: pa.Table | None = None  # item, category (its name)
    titles: pa.Array | None = None  # one for each item
    user_attributes: pa.Table | None = None  # one row for each user
    features: dict[str, pa.Table] = field(default_factory=dict)  # by side: a row for each id, null if missing
    title_embeddings: pa.Table | None = None  # title, vector
    # split name -> the descriptions at the end of its window, with None for a field that is not dated
    item_versions: dict[str, ItemDescriptions] = field(default_factory=dict)
    undated_side_information: list[str] = field(default_factory=list)

    @property
    def all_item_ids(self) -> pa.Array:
        return pa.concat_arrays([self.item_ids, self.cold_item_ids])


def preprocess_interactions(raw: RawData, options: Options, stats: ConversionStats) -> ConvertedDataset:
    """Filter, deduplicate and split `raw.interactions`. They need a predefined split, or `options.split`."""
    _validate_non_empty(len(raw.interactions), stats)
    event_weights = resolve_event_weights(raw.interactions, options)
    events = filter_date_range(raw.interactions, options, stats)
    if options.min_rating is not None:
        passes = get_required_column(events, "rating", "--min-rating") >= options.min_rating
        events = stats.filter_rows("interactions", events, passes, f"rated below {options.min_rating:g}")
    _validate_non_empty(len(events), stats)
    events, user_ids = encode_ids(events, "user")
    events, item_ids = encode_ids(events, "item")
    is_predefined = has_split_column(events)
    events, non_targets = partition_events(events, list(event_weights))
    if event_weights:
        stats.add_row_count("interactions", "of non-target types, kept as events", -len(non_targets))
        _validate_non_empty(len(events), stats)
    last_order_events = apply_last_order_split(events, options)
    if is_last_order := last_order_events is not None:
        events = last_order_events
    interactions = _deduplicate_events(events, stats)

    cuts: Sequence[float] = ()
    if is_global_time := options.split == "global-time":
        cuts = choose_time_cuts(interactions, options)
        interactions, events = (
            table.append_column("part", pa.array(split_by_time(table["time"].to_numpy(), cuts)))
            for table in (interactions, events)
        )
    is_frequent = _match_min_counts(interactions, options, stats)
    if not is_frequent.all():
        dropped, interactions = interactions.filter(~is_frequent), interactions.filter(is_frequent)
        _validate_non_empty(len(interactions), stats)
        if is_global_time:
            _validate_non_empty(np.count_nonzero(_get_splits(interactions) == TRAIN), stats, "training rows")
            stats.dropped_pairs.append(
                pa.table({"user": user_ids.take(dropped["user"]), "item": item_ids.take(dropped["item"])})
            )
        events = events.filter(_find_interactions(events, interactions) >= 0)
    tables = [interactions, _filter_non_targets(non_targets, interactions, options), events]
    tables, user_ids = _remove_unused_ids(tables, "user", user_ids)
    (interactions, non_targets, events), item_ids = _remove_unused_ids(tables, "item", item_ids)

    samples_validation = is_predefined and not (raw.interactions["part"].to_numpy() == VALID).any()
    if is_last_order:
        if samples_validation:
            stats.notes.append(
                "No validation split was given, so each user's last training order serves as one."
            )
        samples_validation, splits = False, interactions["part"].to_numpy()
        _validate_non_empty(np.count_nonzero(splits == TRAIN), stats, "training rows")
        if options.seed != Options.seed:
            raise UserError("--seed cannot change a split by last order. Leave it out.")
    elif is_predefined:
        splits = _complete_predefined_split(interactions, samples_validation, options, stats)
    else:
        splits = _split_interactions(interactions, options)
    cold_item_ids = _find_cold_item_ids(raw, options)
    dataset = ConvertedDataset(user_ids, item_ids, interactions, splits, samples_validation, cold_item_ids)
    if "time" in interactions.column_names:
        timestamps = interactions["time"].to_numpy()
        dataset.windows = compute_windows(interactions["user"].to_numpy(), timestamps, splits)
        dataset.window_starts = find_window_starts(timestamps, splits, cuts)
    dataset.event_weights, dataset.is_last_order_split = event_weights, is_last_order
    dataset.uses_timestamps = is_global_time or is_last_order or (is_predefined and bool(dataset.windows))
    if set(events.column_names) & set(EVENT_ROLES) or (
        is_predefined and not dataset.uses_timestamps and stats.steps["interactions"][_CROSS_SPLIT_STEP]
    ):
        dataset.events = _split_events(events, non_targets, dataset, options)
    elif dataset.uses_timestamps:
        dataset.repeats = _select_repeats(events, interactions)
    if stats.dropped_pairs:
        dataset.seen = _find_seen_pairs(pa.concat_tables(stats.dropped_pairs), dataset)
    return dataset


def has_split_column(table: pa.Table) -> bool:
    return "part" in table.column_names


def replace_column(table: pa.Table, name: str, values: np.ndarray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def find_id_indices(tokens: pa.ChunkedArray, ids: pa.Array) -> np.ndarray:
    """Return the index of each of `tokens` in `ids`, or -1."""
    return pc.index_in(tokens, ids).fill_null(-1).to_numpy()


def encode_ids(table: pa.Table, column: str) -> tuple[pa.Table, pa.Array]:
    """Return `table` with `column` as indices into its distinct values, and those values."""
    encoded = table[column].dictionary_encode().combine_chunks()
    ids = encoded.dictionary.sort()  # With sorted ids, the order of a file's rows changes nothing.
    return replace_column(table, column, find_id_indices(encoded.dictionary, ids)[encoded.indices]), ids


def encode_table_pairs(table: pa.Table, first: str = "user", second: str = "item") -> np.ndarray:
    """Return `encode_pairs` of the index columns `first` and `second`."""
    return encode_pairs(table[first].to_numpy(), table[second].to_numpy())


def _get_splits(table: pa.Table) -> np.ndarray | None:
    return table["part"].to_numpy() if has_split_column(table) else None


def _validate_non_empty(
    row_count: int | np.integer, stats: ConversionStats, name: str = "interactions"
) -> None:
    if not row_count:
        steps = ", ".join(f"{abs(change):,} {step}" for step, change in stats.steps["interactions"].items())
        raise UserError(f"No {name} are left: {steps}.")


def _deduplicate_events(events: pa.Table, stats: ConversionStats) -> pa.Table:
    """Return one event for each pair, sorted: the earliest of its earliest split, and then the best rated."""
    signs = {"time": 1, "rating": -1}
    ranks = [sign * events[role].to_numpy() for role, sign in signs.items() if role in events.column_names]
    users, items = events["user"].to_numpy(), events["item"].to_numpy()
    indices, cross_split_count = deduplicate_pairs(users, items, _get_splits(events), *ranks)
    within_split_count = len(events) - len(indices) - cross_split_count
    stats.add_row_count("interactions", "repeating a user and item", -within_split_count)
    if has_split_column(events):
        stats.add_row_count("interactions", _CROSS_SPLIT_STEP, -cross_split_count)
    return events.take(indices)


def _match_min_counts(interactions: pa.Table, options: Options, stats: ConversionStats) -> np.ndarray:
    """Return a mask of the interactions that `min_user_count` and `min_item_count` keep."""
    splits = _get_splits(interactions)
    min_counts = {"a user": options.min_user_count, "an item": options.min_item_count}
    unit, trivial_count = ("rows", 1) if splits is None else ("training rows", 0)
    rules = [
        f"{side} with under {count} {unit}" for side, count in min_counts.items() if count > trivial_count
    ]
    if not rules:
        return np.ones(len(interactions), bool)
    users, items = interactions["user"].to_numpy(), interactions["item"].to_numpy()
    mask = filter_by_count(
        users,
        items,
        splits,
        lambda counts: counts >= options.min_user_count,
        lambda counts: counts >= options.min_item_count,
    )
    # Under a predefined split, a dropped user or item loses its held-out interactions too. Under a split by
    # global time they stay, because new users and items have no training count.
    if splits is not None and options.split != "global-time":
        is_in_core = mask & (splits == TRAIN)
        for codes, min_count in zip((users, items), min_counts.values(), strict=True):
            if min_count:
                mask &= np.isin(codes, codes[is_in_core])
    stats.add_row_count("interactions", f"of {' or '.join(rules)}", np.count_nonzero(mask) - len(mask))
    return mask


def _find_interactions(events: pa.Table, interactions: pa.Table) -> np.ndarray:
    """Return the index in `interactions` of each event's pair, or -1."""
    return find_pair_indices(encode_table_pairs(interactions), encode_table_pairs(events))


def _to_event_table(events: pa.Table) -> EventTable:
    roles = _EVENT_COLUMN_BY_ROLE.keys() & events.column_names
    return EventTable.from_columns(**{_EVENT_COLUMN_BY_ROLE[role]: events[role].to_numpy() for role in roles})


def _select_repeats(events: pa.Table, interactions: pa.Table) -> EventTable:
    """Return the `events` that are later than their pair's interaction."""
    first_timestamps = interactions["time"].to_numpy()[_find_interactions(events, interactions)]
    return _to_event_table(events.filter(events["time"].to_numpy() > first_timestamps))


def _filter_non_targets(non_targets: pa.Table, interactions: pa.Table, options: Options) -> pa.Table:
    """Under a minimum count, keep only the events of the users or items that have reached it."""
    if has_split_column(interactions):
        interactions = interactions.select(["user", "item"]).filter(_get_splits(interactions) == TRAIN)
    for column, min_count in (("user", options.min_user_count), ("item", options.min_item_count)):
        if min_count:
            non_targets = non_targets.filter(pc.is_in(non_targets[column], pc.unique(interactions[column])))
    return non_targets


def _remove_unused_ids(tables: list[pa.Table], column: str, ids: pa.Array) -> tuple[list[pa.Table], pa.Array]:
    """Drop the `ids` that `column` has in none of `tables`, and renumber it."""
    is_used = np.zeros(len(ids), bool)
    for table in tables:
        is_used[table[column].to_numpy()] = True
    if is_used.all():
        return tables, ids
    new_indices = np.cumsum(is_used, dtype=np.int32) - 1
    tables = [replace_column(table, column, new_indices[table[column].to_numpy()]) for table in tables]
    return tables, ids.filter(is_used)


def _split_events(
    targets: pa.Table, non_targets: pa.Table, dataset: ConvertedDataset, options: Options
) -> EventTable:
    """Return all events with their splits. None is in a split before that of its time window."""
    interactions = dataset.interactions
    events = pa.concat_tables([targets, non_targets], promote_options="default")
    is_target = np.arange(len(events)) < len(targets)
    pair_indices = _find_interactions(events, interactions)
    pair_splits = np.where(pair_indices >= 0, dataset.splits[pair_indices], TRAIN)
    splits = events["part"].fill_null(TRAIN).to_numpy() if has_split_column(events) else TRAIN

    if "time" in events.column_names:
        timestamps = events["time"].to_numpy()
        delays = timestamps - interactions["time"].to_numpy()[pair_indices]
        follows_pair = is_target | (delays >= 0)
        window_splits: np.ndarray | int = TRAIN
        if dataset.is_last_order_split:
            window_splits = split_by_user_time(events, targets, len(dataset.user_ids))
        elif options.split in ("time", "leave-one-out"):
            split_interactions = interactions.append_column("part", pa.array(dataset.splits))
            window_splits = split_by_user_time(events, split_interactions, len(dataset.user_ids))
        elif options.split != "ratio":
            window_splits = split_by_time(timestamps, dataset.window_starts)
        has_split = is_target & (has_split_column(targets) | (delays <= 0))
        splits = np.maximum(splits, np.where(has_split, TRAIN, window_splits))
    else:
        # A view may postdate its pair's held-out purchase. Only a given split says that it may be learned.
        follows_pair = is_target | bool(options.split)
    splits = np.maximum(splits, np.where(follows_pair, pair_splits, TRAIN))

    columns = {name: events[name] for name in events.column_names} | {"part": splits}
    if "order" in columns:
        columns["order"] = events["order"].fill_null(NO_ORDER)
    return _to_event_table(pa.table(columns))


def _complete_predefined_split(
    interactions: pa.Table, samples_validation: bool, options: Options, stats: ConversionStats
) -> np.ndarray:
    splits = interactions["part"].to_numpy()
    for split in (TRAIN, TEST) if samples_validation else (TRAIN, VALID, TEST):
        _validate_non_empty(np.count_nonzero(splits == split), stats, f"{SPLIT_NAMES[split]} rows")
    if not samples_validation:
        if options.seed != Options.seed:
            raise UserError(
                "--seed cannot change a split whose train, valid and test are given. Leave it out."
            )
        return splits
    stats.notes.append(
        "No validation split was given, so a tenth of each user's training interactions serves as one. "
        "The dataset sets `retrain: true`: a model is selected on it, then trained on both and tested."
    )
    positions = interactions["time"].to_numpy() if options.sequential else None
    return hold_out_validation(interactions["user"].to_numpy(), splits, options.seed, positions)


def _split_interactions(interactions: pa.Table, options: Options) -> np.ndarray:
    if options.split == "global-time":
        return interactions["part"].to_numpy()
    is_leave_one_out, timestamps = options.split == "leave-one-out", None
    if options.split == "time" or (is_leave_one_out and "time" in interactions.column_names):
        timestamps = get_required_column(interactions, "time", "--split time")
    ratios = None if is_leave_one_out else options.ratios
    return assign_splits(interactions["user"].to_numpy(), timestamps, ratios, options.seed)


def _find_cold_item_ids(raw: RawData, options: Options) -> pa.Array:
    """Return the sorted catalog items with no event up to `options.until`, counting filtered events too."""
    if raw.catalog_items is None:
        return pa.array([], pa.string())
    events = raw.interactions
    if options.until:
        events = events.filter(events["time"].to_numpy() < get_end_timestamp(options))
    return raw.catalog_items.filter(pc.invert(pc.is_in(raw.catalog_items, pc.unique(events["item"])))).sort()


def _find_seen_pairs(dropped_pairs: pa.Table, dataset: ConvertedDataset) -> pa.Table:
    """Return the `dropped_pairs` of the dataset's users and items that are not among its interactions."""
    users = find_id_indices(dropped_pairs["user"], dataset.user_ids)
    items = find_id_indices(dropped_pairs["item"], dataset.item_ids)
    keys = np.unique(encode_pairs(users, items)[np.minimum(users, items) >= 0])
    keys = keys[find_pair_indices(encode_table_pairs(dataset.interactions), keys) < 0]
    return pa.table(list(decode_pairs(keys)), names=["user", "item"])

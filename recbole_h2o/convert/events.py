"""What the interactions of a conversion leave out: repeats, orders, weights and non-target events."""

from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import get_required_column
from recbole_h2o.convert.reading.columns import normalize_column_name
from recbole_h2o.data.events import TARGET_EVENT_TYPE
from recbole_h2o.data.orders import (
    NO_ORDER,
    compute_minimums,
    index_orders,
    is_last_order_split,
    split_last_order,
)
from recbole_h2o.data.splitting import TEST, TRAIN, VALID
from recbole_h2o.data.windows import is_temporal_split
from recbole_h2o.errors import UserError, make_unknown_name_error

_MAX_EVENT_TYPE_COUNT = 100


def resolve_event_weights(events: pa.Table, options: Options) -> dict[str, float]:
    """Return the weight of each event type, the target first, or {} if `events` have no types."""
    if "event" not in events.column_names:
        if options.target_event is not None or options.event_weights:
            raise UserError("--target-event and --event-weights need --event-column.")
        return {}
    names, target = sorted(pc.unique(events["event"]).to_pylist()), options.target_event
    if len(names) > _MAX_EVENT_TYPE_COUNT:
        raise UserError(
            f"--event-column has {len(names):,} event types. The limit is {_MAX_EVENT_TYPE_COUNT}."
        )
    for first, second in combinations(names, 2):
        if normalize_column_name(first) == normalize_column_name(second) != "":
            raise UserError(f"The event types {first!r} and {second!r} look like one. Spell them alike.")
    if target is None:
        raise UserError(f"--event-column needs --target-event, the type to predict: one of {names}.")
    for name in (target, *options.event_weights):
        if name not in names:
            raise UserError(f"{make_unknown_name_error('event type', name, names)} The types are {names}.")
    weights = dict.fromkeys([target, *names], 1.0) | {target: max([1.0, *options.event_weights.values()])}
    return {name: float(weight) for name, weight in (weights | options.event_weights).items()}


def partition_events(events: pa.Table, type_names: list[str]) -> tuple[pa.Table, pa.Table]:
    """Return the target events and the others, with `event` and `order` as indices."""
    columns = dict(zip(events.column_names, events.columns, strict=True))
    is_target = np.ones(len(events), bool)
    if type_names:
        columns["event"] = pc.index_in(events["event"], pa.array(type_names))
        is_target = columns["event"].to_numpy() == TARGET_EVENT_TYPE
    if "order" in columns:
        # Orders with one timestamp follow their ids, and a shorter id is first, so that 10 follows 9.
        ids = pc.unique(events["order"].filter(pc.not_equal(events["order"], ""))).sort()
        ids = ids.take(pc.sort_indices(pc.utf8_length(ids)))
        codes = pc.index_in(events["order"], ids).fill_null(NO_ORDER).to_numpy()
        timestamps = events["time"].to_numpy() if "time" in columns else None
        columns["order"] = np.full(len(events), NO_ORDER, np.int32)
        columns["order"][is_target] = index_orders(
            events["user"].to_numpy()[is_target],
            None if timestamps is None else timestamps[is_target],
            codes[is_target],
        )
    events = pa.table(columns)
    return events if is_target.all() else events.filter(is_target), events.filter(~is_target)


def apply_last_order_split(targets: pa.Table, options: Options) -> pa.Table | None:
    """Return `targets` with `order` and `part` if their split is by last order, as chosen or as given."""
    names = targets.column_names
    if options.split != "last-order" and (options.split or options.sequential or "time" not in names):
        return None
    users, timestamps = targets["user"].to_numpy(), get_required_column(targets, "time", "--split last-order")
    orders = targets["order"].to_numpy() if "order" in names else index_orders(users, timestamps)
    if options.split:
        splits = split_last_order(users, timestamps, orders)
        if (splits == TRAIN).all():
            raise UserError("--split last-order needs users with three orders or more, and there is none.")
    else:
        splits = targets["part"].to_numpy()
        if "order" not in names and is_temporal_split(timestamps, splits):
            return None
        if not is_last_order_split(users, timestamps, orders, splits):
            return None
        if not (splits == VALID).any():
            is_valid = (split_last_order(users, timestamps, orders) == VALID) & (splits == TRAIN)
            is_valid &= np.isin(users, users[splits == TEST])
            if not is_valid.any():
                return None
            splits = np.where(is_valid, VALID, splits).astype(np.int8)
    targets = targets.drop_columns([name for name in ("order", "part") if name in names])
    return targets.append_column("order", pa.array(orders)).append_column("part", pa.array(splits))


def split_by_user_time(events: pa.Table, targets: pa.Table, user_count: int) -> np.ndarray:
    """Return the split of each of `events`, cut where the held-out splits of its user's `targets` begin."""
    users, timestamps, target_splits = (targets[name].to_numpy() for name in ("user", "time", "part"))
    splits = np.full(len(events), TRAIN, np.int8)
    for split in (VALID, TEST):
        starts = compute_minimums(
            users[target_splits >= split], timestamps[target_splits >= split], user_count
        )
        splits += events["time"].to_numpy() >= starts[events["user"].to_numpy()]
    return splits

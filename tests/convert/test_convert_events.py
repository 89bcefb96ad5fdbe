"""Orders, weights, event types and repeats, from a table to the loaded data."""

from collections import Counter
from datetime import date
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from recbole_h2o.convert import Options, Reading, convert_files, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.summary import summarize_dataset
from recbole_h2o.data.timeline import build_user_queries
from recbole_h2o.errors import UserError
from recbole_h2o.experiment.unused_inputs import find_unused_inputs
from recbole_h2o.inference.request import build_query

START, DAY = 1_700_000_000, 86_400
COLUMNS = {"order": "invoice", "weight": "quantity", "event": "action"}
EVENT_OPTIONS = {"target_event": "buy", "event_weights": {"view": 0.5, "cart": 3}}


def generate_log():
    rng, rows = np.random.default_rng(0), []
    for user in range(12):
        for invoice, day in enumerate(rng.choice(60, 1 + user % 6, replace=False)):
            for item in rng.integers(9, size=3):
                rows.append(
                    (f"u{user}", f"i{item}", START + day * DAY, str(invoice), rng.integers(1, 5), "buy")
                )
    for user, item, day in rng.integers([13, 11, 60], size=(150, 3)):
        rows.append((f"u{user}", f"i{item}", START + day * DAY, "", None, ("view", "cart")[day % 2]))
    return pd.DataFrame(rows, columns=["user", "item", "time", "invoice", "quantity", "action"])


LOG = generate_log()
PURCHASES = LOG[LOG["action"] == "buy"]


def convert_log(directory, log=LOG, columns=COLUMNS, name="shop", **options):
    options = Options(**(EVENT_OPTIONS if "event" in columns else {}) | options)
    return convert_frames(log, name, directory, options=options, reading=Reading(columns))


def get_pairs(data, matrix):
    return {(data.users[user], data.items[item]) for user, item in zip(*matrix.nonzero(), strict=True)}


def list_pairs(rows):
    return list(zip(rows["user"], rows["item"], strict=True))


def assign_last_order_splits(log):
    """Return each row's split name, and {split name: {user: its order's timestamp}}."""
    starts = {"valid": {}, "test": {}}
    for user, rows in PURCHASES.groupby("user"):
        if len(timestamps := sorted(set(rows["time"]))) >= 3:
            starts["valid"][user], starts["test"][user] = timestamps[-2:]
    splits = [
        next((name for name in ("test", "valid") if time >= starts[name].get(user, np.inf)), "train")
        for user, time in zip(log["user"], log["time"], strict=True)
    ]
    return np.array(splits), starts


def test_last_order_split_matches_a_reference(tmp_path):
    record = convert_log(tmp_path, split="last-order")
    data, unseen = open_dataset("shop", tmp_path, exclude_seen=False), open_dataset("shop", tmp_path)
    splits, starts = assign_last_order_splits(LOG)
    history, repeat_count, target_count = set(), 0, 0
    for name in ("train", "valid", "test"):
        targets = set(list_pairs(LOG[(splits == name) & (LOG["action"] == "buy")]))
        assert get_pairs(data, data.get_targets(name)) == targets
        assert get_pairs(unseen, unseen.get_targets(name)) == targets - history
        if name != "train":
            assert get_pairs(data, data.get_repeat_targets(name)) == targets & history != set()
            assert get_pairs(unseen, unseen.get_excluded_pairs(name)) == history
            assert not data.get_excluded_pairs(name).nnz
            timestamps = pd.Series(data.get_query_timestamps(name), data.users)
            assert timestamps.dropna().to_dict() == starts[name]
            repeat_count, target_count = repeat_count + len(targets & history), target_count + len(targets)
        history |= targets
    assert record["repeat_fraction"] == pytest.approx(repeat_count / target_count)
    assert summarize_dataset(unseen)["repeat_fraction"] == pytest.approx(repeat_count / target_count)
    assert "retrain: true" in (tmp_path / "shop" / "shop.yaml").read_text()
    assert "next order, repeats included" in data.describe_task()[0] and "later" in data.describe_task()[1]

    for variant, is_training in (
        (data, splits == "train"),
        (data.with_validation_in_training(), splits != "test"),
    ):
        rows, graphs, expected = LOG[is_training], variant.graphs, Counter()
        for row in pd.concat([rows[rows["action"] == "buy"], rows[rows["action"] != "buy"]]).itertuples():
            expected[row.user, row.item] += {"buy": 3 * row.quantity, "view": 0.5, "cart": 3}[row.action]
        matrix = graphs.weighted_interactions.todok()
        assert {
            (data.users[user], data.items[item]): value for (user, item), value in matrix.items()
        } == expected
        assert get_pairs(data, graphs.get_type_counts(1)) == set(list_pairs(rows[rows["action"] == "cart"]))
        orders = (
            rows[rows["action"] == "buy"].groupby(["user", "invoice"])["item"].agg(lambda ids: sorted({*ids}))
        )
        actual = [[data.items[item] for item in items] for items in graphs.order_items.tolil().rows]
        assert sorted(actual) == sorted(orders)

    data.save(tmp_path / "data.safetensors")
    assert (
        PreparedData.load(tmp_path / "data.safetensors").fingerprint == data.fingerprint != unseen.fingerprint
    )


@pytest.mark.parametrize("has_validation", [True, False])
def test_given_last_order_split_equals_the_chosen_one(tmp_path, has_validation):
    splits, _ = assign_last_order_splits(PURCHASES)
    log = PURCHASES[["user", "item", "time"]]
    convert_log(tmp_path, log, {}, "chosen", split="last-order")
    splits = splits if has_validation else np.where(splits == "valid", "train", splits)
    convert_log(tmp_path, log.assign(part=splits), {"part": "part"}, "given")
    chosen, given = (open_dataset(name, tmp_path, exclude_seen=False) for name in ("chosen", "given"))
    assert given.is_last_order_split and given.fingerprint == chosen.fingerprint


@pytest.mark.parametrize("split", ["global-time", "time", "ratio"])
def test_event_columns_keep_the_split_and_leak_no_held_out_event(tmp_path, split):
    convert_log(tmp_path, split=split)
    convert_log(tmp_path, PURCHASES, {}, "plain", split=split)
    data, plain = (open_dataset(name, tmp_path, use_times=True) for name in ("shop", "plain"))
    assert all(
        get_pairs(data, data.splits[name]) == get_pairs(plain, plain.splits[name]) for name in data.splits
    )
    # An item with views alone is a candidate. Otherwise views would reveal the held-out purchases.
    assert {"i9", "i10"} <= set(data.items) and "u12" in data.users
    assert data.get_query_timestamps("test") is None
    training, first_events = data.graphs.event_table, data.event_table.select_interactions()
    held_out = first_events[first_events.splits > 0]
    assert training.event_types.any()
    for user, item, timestamp in zip(held_out.users, held_out.items, held_out.times, strict=True):
        is_later = (training.times >= timestamp) & (training.event_types > 0)
        is_later &= (training.users == user) | (split == "global-time")
        assert not (is_later & ((training.items == item) | (split != "ratio"))).any()


def test_without_timestamps_only_a_given_split_trains_on_views_of_held_out_pairs(tmp_path):
    log, columns = LOG[["user", "item", "action"]], {"event": "action"}
    convert_log(tmp_path, log, columns)
    data = open_dataset("shop", tmp_path)
    assert not data.graphs.weighted_interactions.multiply(data.splits["test"]).nnz
    is_test = (log["action"] == "buy") & (log.index % 5 == 0)
    convert_log(
        tmp_path, log.assign(part=np.where(is_test, "test", "train")), columns | {"part": "part"}, "given"
    )
    data = open_dataset("given", tmp_path, exclude_seen=False)
    assert data.graphs.weighted_interactions.multiply(data.splits["test"]).nnz
    assert get_pairs(data, data.get_targets("test")) == set(list_pairs(log[is_test]))


def test_filters_drop_events_and_a_dropped_view_is_not_seen(tmp_path):
    convert_log(tmp_path, since=date(2023, 11, 30), min_item_count=1)
    data = open_dataset("shop", tmp_path)
    assert data.seen.nnz and get_pairs(data, data.get_seen_pairs()) <= set(list_pairs(PURCHASES))
    assert "i9" not in data.items
    filtered = open_dataset("shop", tmp_path, user_inter_num_interval="[4,inf)")
    assert len(filtered.users) < len(data.users) and filtered.event_table.users.min() > 0


def test_a_loading_filter_keeps_no_view_because_of_a_held_out_purchase(tmp_path):
    late_purchase = pd.DataFrame([("u1", "i9", START + 60 * DAY, "late", 1, "buy")], columns=LOG.columns)
    convert_log(tmp_path, pd.concat([LOG, late_purchase]))
    for interval, expected in (("[0,inf)", {"i9", "i10"}), ("[1,inf)", set())):
        data = open_dataset("shop", tmp_path, item_inter_num_interval=interval)
        assert ("u1", "i9") in get_pairs(data, data.splits["test"])
        assert {data.items[item] for item in data.graphs.event_table.items} & {"i9", "i10"} == expected


def test_the_default_query_follows_a_view_after_the_last_purchase(tmp_path):
    late_view = pd.DataFrame([("u1", "i9", START + 60 * DAY, "", 1, "view")], columns=LOG.columns)
    convert_log(tmp_path, pd.concat([LOG, late_view]))
    data = open_dataset("shop", tmp_path).with_all_splits_in_training()
    assert build_query(data, "exclude").timestamps[1] == START + 60 * DAY + 1
    assert build_user_queries(data.graphs, np.array([1])).timestamps[0] == START + 60 * DAY + 1


def test_a_weighted_row_of_overlapping_files_counts_once(tmp_path):
    log = pd.DataFrame({"user": "u", "item": [*"aab"], "quantity": [2, 2, 5]})
    options, reading = Options(ratios=(1, 0, 0)), Reading({"weight": "quantity"})
    convert_files("table", [log, log[1:]], "shop", tmp_path, options=options, reading=reading)
    assert open_dataset("shop", tmp_path).graphs.weighted_interactions.data.tolist() == [4, 5]


def test_command_takes_the_options_and_shows_repeats(run_convert, write_file):
    orders = write_file("log.csv", LOG.to_csv(index=False))
    links = write_file("links.csv", "from,to,trust\nu1,u2,1\nu1,u3,-1\n")
    result = run_convert(
        *("table", orders, "--links", links, "--split", "last-order", "--weight-column", "quantity"),
        *("--event-column", "action", "--target-event", "buy", "--event-weights", "view=1, buy=5"),
    )
    data = open_dataset("data", result.directory.parent)
    assert "--exclude_seen=false" in result.output and data.links.nnz == 2
    assert data.available_inputs == ["links", "timestamps", "orders", "weights", "event_types"]
    assert list(data.event_weights.items()) == [("buy", 5), ("cart", 1), ("view", 1)]
    assert data.recipe["options"]["target_event"] == "buy"

    path = result.directory / "data.train.inter"
    path.write_text(f"{path.read_text()}u1\tnew\t{START}\n")
    with pytest.raises(UserError, match=r"\.events files lack"):
        open_dataset("data", result.directory.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target_event": None}, "needs --target-event"),
        ({"log": LOG.replace({"action": {"cart": "Buy"}})}, "'Buy' and 'buy' look like one"),
        ({"event_weights": {"veiw": 1}}, "veiw"),
        ({"event_weights": {"view": 0}}, "--event-weights needs a number"),
        ({"columns": {}, "target_event": "buy"}, "need --event-column"),
        ({"log": LOG.assign(quantity=-1)}, "--where 'quantity>0'"),
        ({"log": LOG.assign(quantity=None)}, "empty weight"),
        ({"log": LOG.assign(invoice="1"), "split": "last-order"}, "three orders"),
    ],
)
def test_invalid_event_input_is_rejected(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        convert_log(tmp_path, **arguments)


def test_inputs_that_a_model_does_not_declare_are_unused(tmp_path):
    convert_log(tmp_path)
    model = SimpleNamespace(uses_timestamps=True, uses_weights=True, uses_orders=False, uses_friends=True)
    assert find_unused_inputs(open_dataset("shop", tmp_path), model) == ["orders", "event_types"]

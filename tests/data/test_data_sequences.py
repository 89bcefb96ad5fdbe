"""Ordered histories: the container, which splits give an order, and that no held-out event reaches it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_helpers import write_atomic_file
from sequence_helpers import convert_histories, get_histories, make_histories, write_histories

from recbole_h2o.convert import Options, Reading, convert_frames
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.errors import UserError
from recbole_h2o.inference.request import build_held_out_query, build_query

DAY, START = 86_400, 1_700_000_000


def get_query_histories(data, split_name):
    return get_histories(data, build_held_out_query(data, split_name).sequences)


def drop_last(histories, count):
    return {user: items[:-count] for user, items in histories.items()}


def make_frame(histories):
    """User u starts on day u % 20, and has one item a day. The rows are shuffled."""
    rows = [
        (user, item, START + DAY * (int(user) % 20 + step))
        for user, items in histories.items()
        for step, item in enumerate(items)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "timestamp"]).sample(frac=1, random_state=0)


def convert_frame(frame, reading=Reading(), **options):  # noqa: B008
    convert_frames(frame, "shop", "dataset", options=Options(**options), reading=reading)
    return open_dataset("shop", "dataset")


@given(st.lists(st.lists(st.integers(1, 9), max_size=6), max_size=5), st.integers(1, 4))
def test_operations_match_python_lists(lists, length):
    sequences = Sequences.from_lists(lists)
    assert sequences.to_lists() == lists
    assert sequences[1:3].to_lists() == lists[1:3]
    assert sequences.select_latest(length).to_lists() == [row[-length:] for row in lists]
    assert sequences.pad(length).tolist() == [([0] * length + row)[-length:] for row in lists]
    assert sequences.ages.tolist() == [age for row in lists for age in reversed(range(len(row)))]
    odd_items = sequences.select_items(sequences.items % 2 == 1)
    assert odd_items.to_lists() == [[item for item in row if item % 2] for row in lists]
    appended = sequences.append(sequences[np.arange(len(lists))[::-1]])
    assert appended.to_lists() == [first + second for first, second in zip(lists, lists[::-1], strict=True)]


@pytest.mark.parametrize("source_format", ["adjacency", "table", "atomic"])
def test_leave_one_out_follows_the_published_protocol(source_format):
    histories = make_histories()
    if source_format == "adjacency":
        data = convert_histories(histories)
    elif source_format == "table":
        data = convert_frame(make_frame(histories), split="leave-one-out")
    else:
        header = "user_id:token item_id:token timestamp:float"
        write_atomic_file("raw", "inter", header, make_frame(histories).to_numpy().tolist())
        data = open_dataset("raw", "dataset", eval_args={"split": {"LS": "valid_and_test"}, "order": "TO"})
    assert get_histories(data, data.graphs.sequences) == drop_last(histories, 2)
    assert get_query_histories(data, "valid") == drop_last(histories, 2)
    assert get_query_histories(data, "test") == drop_last(histories, 1)
    assert get_histories(data, build_query(data, "exclude").sequences) == histories
    assert data.get_excluded_pairs("test").nnz == sum(map(len, drop_last(histories, 1).values()))
    assert data.graphs.events is None  # Other users' timestamps would reveal a query's future.
    assert get_histories(data, data.with_all_splits_in_training().graphs.sequences) == histories
    data.save(Path("data.safetensors"))
    assert get_query_histories(PreparedData.load(Path("data.safetensors")), "test") == drop_last(histories, 1)


def test_equal_lengths_do_not_look_like_a_split_by_global_time():
    histories = {user: items[:5] for user, items in make_histories().items()}
    data = convert_histories(histories)
    assert data.graphs.events is None
    assert get_histories(data, data.graphs.sequences) == drop_last(histories, 2)
    assert "retrain" not in Path("dataset/cycle/cycle.yaml").read_text()


def test_query_under_global_time_is_the_history_before_its_window():
    frame = make_frame(make_histories()).sort_values("timestamp")
    data = convert_frame(frame, split="global-time")

    def get_expected(end):
        return frame[frame["timestamp"] < end].groupby("user")["item"].agg(list).to_dict()

    for split_name in ("valid", "test"):
        assert get_query_histories(data, split_name) == get_expected(data.events[split_name].times.min())
    assert get_histories(data, data.graphs.sequences) == get_query_histories(data, "valid")
    for end in (START + 9 * DAY, START + 99 * DAY):
        assert get_histories(data, build_query(data, "exclude", end).sequences) == get_expected(end)


def test_held_out_items_change_no_training_input():
    histories = make_histories()
    donors = [*histories.values()][15:] + [*histories.values()][:15]
    changed = {
        user: items[:-2] + donor[-2:] for (user, items), donor in zip(histories.items(), donors, strict=True)
    }
    first, second = convert_histories(histories), convert_histories(changed, "changed")
    assert first.fingerprint != second.fingerprint
    np.testing.assert_equal(first.graphs.event_table.columns, second.graphs.event_table.columns)
    assert get_query_histories(first, "valid") == get_query_histories(second, "valid")


def test_ties_do_not_follow_item_indices():
    users, items = np.divmod(np.arange(4000), 8)
    sequences = Sequences.from_events(EventTable(users, 1 + items, np.zeros(4000)), 500)
    last_item_counts = np.bincount(sequences.pad(1)[:, 0])[1:]
    assert 35 < last_item_counts.min() <= last_item_counts.max() < 90  # 62.5 are expected.


def test_held_out_item_stays_last_among_ties():
    frame = make_frame(make_histories())
    frame["timestamp"] = frame["timestamp"] // (3 * DAY) * (3 * DAY)
    data = convert_frame(frame, split="leave-one-out")
    for sequences in (
        build_query(data, "exclude").sequences,
        data.with_all_splits_in_training().graphs.sequences,
    ):
        assert sequences.pad(2)[1:].T.tolist() == [
            data.splits[name].indices.tolist() for name in ("valid", "test")
        ]


def test_sequences_hold_only_target_events():
    histories = make_histories()
    purchases = make_frame(histories).assign(event="buy")
    views = purchases.assign(event="view", timestamp=purchases["timestamp"] - 1)
    reading = Reading(columns={"event": "event"})
    data = convert_frame(pd.concat([purchases, views]), reading, split="leave-one-out", target_event="buy")
    assert get_query_histories(data, "test") == drop_last(histories, 1)


def test_repeat_counts_at_its_first_position():
    data = convert_histories({"1": ["7", "8", "7", "9", "5", "8"], "2": ["5", "9", "8", "7"]})
    assert get_histories(data, build_query(data, "exclude").sequences)["1"] == ["7", "8", "9", "5"]


def test_given_test_file_keeps_the_order():
    histories = make_histories()
    test = write_histories({user: items[-1:] for user, items in histories.items()}, "test.txt")
    data = convert_histories(drop_last(histories, 1), options=Options(sequential=True), test=test)
    assert get_query_histories(data, "valid") == drop_last(histories, 2)


def test_random_split_has_no_order():
    data = convert_frame(make_frame(make_histories()), split="ratio")
    assert not data.graphs.has_sequences
    assert build_held_out_query(data, "test").sequences is None
    with pytest.raises(UserError, match="has no order"):
        _ = data.graphs.sequences


def test_order_is_part_of_the_fingerprint_unless_it_is_turned_off():
    data = convert_histories(make_histories())
    unordered = open_dataset("cycle", "dataset", use_times=False)
    assert not unordered.graphs.has_sequences
    assert unordered.fingerprint == data.without_positions().fingerprint != data.fingerprint
    reversed_table = replace(data.event_table, positions=99 - data.event_table.positions)
    assert data.with_event_table(reversed_table).fingerprint != data.fingerprint


def test_adjacency_lists_take_categories():
    Path("categories.csv").write_text("item,category\n1,a\n1,b\n2,b\n")
    data = convert_histories(make_histories(), categories="categories.csv")
    labels = dict(zip(data.items, data.served_categories, strict=True))
    assert (labels["1"], labels["2"], labels["3"]) == (["a", "b"], ["b"], [])

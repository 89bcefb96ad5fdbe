"""The event table, its views in PreparedData, and its stored form."""

import json
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, TRAIN, VALID
from recbole_h2o.errors import UserError
from recbole_h2o.storage.arrays import load_arrays, save_arrays

COLUMNS = ("splits", "users", "items", "timestamps", "orders", "event_types", "weights")
IDS = st.integers(1, 3)
EVENTS = st.lists(st.tuples(st.integers(0, 2), IDS, IDS, IDS, *[st.integers(0, 1)] * 2, IDS), min_size=1)
EXAMPLE_EVENTS = [
    (TRAIN, 1, 1, 10, 0, 0, 2),
    (TRAIN, 1, 2, 11, 1, 1, 1),  # a view
    (TRAIN, 3, 1, 12, 2, 0, 1),
    (VALID, 2, 3, 20, 3, 0, 1),
    (TEST, 1, 1, 30, 4, 0, 5),  # a repeat of a training pair
    (TEST, 1, 2, 30, 4, 0, 1),  # the purchase of the viewed item
]


def make_data(events, columns=COLUMNS):
    arrays = dict(zip(COLUMNS, np.array(events).T, strict=True))
    table = EventTable.from_columns(**{name: arrays[name] for name in columns})
    links = sp.csr_array((4, 4), dtype=np.float32)
    return PreparedData("data", list("_abc"), list("_xyz"), table, links, {}, {})


def list_events(table):
    return list(
        zip(*(table.columns[name].tolist() for name in COLUMNS if name in table.columns), strict=True)
    )


def list_pairs(matrix):
    return list(zip(*(indices.tolist() for indices in matrix.nonzero()), strict=True))


@given(EVENTS)
def test_events_are_sorted_and_duplicates_sum_their_weights(events):
    weights = Counter()
    for *key, weight in events:
        weights[tuple(key)] += weight
    expected = sorted((*key, weight) for key, weight in weights.items())
    assert list_events(make_data(events).event_table) == expected


@given(EVENTS)
def test_a_pair_is_in_the_matrix_of_its_earliest_target_event(events):
    first_splits = {}
    for split, user, item, _, _, event_type, _ in sorted(events):
        if event_type == 0:
            first_splits.setdefault((user, item), split)
    data = make_data(events)
    for split, name in enumerate(SPLIT_NAMES):
        assert list_pairs(data.splits[name]) == sorted(
            pair for pair in first_splits if first_splits[pair] == split
        )


def test_a_training_pair_can_have_a_test_event():
    data = make_data(EXAMPLE_EVENTS)
    assert list_events(data.events["test"]) == [event[1:] for event in EXAMPLE_EVENTS[4:]]
    assert list_pairs(data.splits["test"]) == [(1, 2)]


def test_graphs_hold_only_the_target_events_of_training():
    graphs = make_data(EXAMPLE_EVENTS).graphs
    assert list_pairs(graphs.interactions) == list_pairs(graphs.recency) == [(1, 1), (3, 1)]
    assert graphs.events.times.tolist() == [10, 12]


@given(EVENTS)
def test_merging_validation_into_training_keeps_every_column(events):
    relabelled = [(TRAIN if split == VALID else split, *rest) for split, *rest in events]
    merged = make_data(events).with_validation_in_training()
    assert list_events(merged.event_table) == list_events(make_data(relabelled).event_table)


def test_views_are_cached_and_share_the_tables_memory():
    data = make_data(EXAMPLE_EVENTS[:4], COLUMNS[:4])
    assert replace(data, name="copy").splits["train"] is data.graphs.interactions
    for view in (data.splits["train"].indices, data.graphs.events.items):
        assert np.shares_memory(view, data.event_table.items)


def test_pickling_omits_the_cached_views():
    data = make_data(EXAMPLE_EVENTS)
    expected = pickle.dumps(data)
    assert data.graphs.interactions.nnz == 2
    assert len(pickle.dumps(data)) < len(expected) + 40  # A cached flag is pickled, but no array.
    assert pickle.loads(expected).fingerprint == data.fingerprint


def test_selecting_users_renumbers_their_events_and_later_links():
    data = make_data(EXAMPLE_EVENTS)
    links = build_binary_matrix(np.array([1, 1]), np.array([2, 3]), (4, 4))
    data = replace(data, later_side_information={"valid": data.side_information._replace(links=links)})
    subset = data.select_users(np.array([1, 3]))
    assert subset.users == ["_", "a", "c"]
    expected = [(split, min(user, 2), *rest) for split, user, *rest in EXAMPLE_EVENTS if user != 2]
    assert list_events(subset.event_table) == expected
    assert list_pairs(subset.with_validation_in_training().links) == [(1, 2)]


@pytest.mark.parametrize("optional", [(), *((name,) for name in COLUMNS[3:]), COLUMNS[3:]])
def test_saving_and_loading_preserves_each_optional_column(tmp_path, optional):
    data = make_data(EXAMPLE_EVENTS, (*COLUMNS[:3], *optional))
    data.save(tmp_path / "data")
    loaded = PreparedData.load(tmp_path / "data")
    assert set(loaded.event_table.columns) == {*COLUMNS[:3], *optional}
    assert list_events(loaded.event_table) == list_events(data.event_table)
    assert loaded.fingerprint == data.fingerprint


@pytest.mark.parametrize("column", COLUMNS[3:])
def test_the_fingerprint_covers_each_optional_column_of_non_target_events(column):
    view = list(EXAMPLE_EVENTS[1])
    view[COLUMNS.index(column)] += 1
    changed = make_data([EXAMPLE_EVENTS[0], view, *EXAMPLE_EVENTS[2:]])
    assert changed.fingerprint != make_data(EXAMPLE_EVENTS).fingerprint


def test_format_3_is_migrated_to_an_event_table(tmp_path):
    metadata = {
        "format_version": 3,
        "name": "data",
        "users": list("_abc"),
        "items": list("_xyz"),
        "relations": {},
    }
    pairs = {"train": [[1, 3], [1, 1]], "valid": [[2], [3]], "test": [[1], [2]], "links": [[], []]}
    pairs |= {"events.train": pairs["train"], "events.valid": pairs["valid"], "events.test": [[1, 1], [1, 2]]}
    timestamps = {"times.train": [10, 12], "times.valid": [20], "times.test": [30, 30]}
    arrays = {name: np.array(values, "<i4") for name, values in pairs.items()}
    arrays |= {name: np.array(values, "<f8") for name, values in timestamps.items()}
    save_arrays(tmp_path / "data", arrays | {"text": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})
    loaded = PreparedData.load(tmp_path / "data")
    assert list_events(loaded.event_table) == [event[:4] for event in EXAMPLE_EVENTS if event[5] == 0]
    # The code that wrote format 3 computes this value, and stored runs are matched by it.
    assert loaded.fingerprint == "12b76010b13ff7a8020887d9d16864c5386f566a026cc143631c766ee3a05190"


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("column", ["events.users", "events.items"])
def test_a_stored_index_out_of_range_is_rejected(tmp_path, column, index):
    make_data(EXAMPLE_EVENTS).save(tmp_path / "data")
    arrays = load_arrays(tmp_path / "data")
    arrays[column][0] = index
    save_arrays(tmp_path / "data", arrays)
    with pytest.raises(UserError, match="Delete it"):
        PreparedData.load(tmp_path / "data")

"""The steps that converting and loading share, against references written with sets and sorted lists."""

from collections import Counter
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.preprocessing import deduplicate_pairs, filter_by_count
from recbole_h2o.data.splitting import TRAIN


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), min_size=1))
def test_each_pair_keeps_the_lowest_ranked_event_of_its_earliest_split(events):
    indices, cross_split_count = deduplicate_pairs(*np.array(events).T)
    expected = [min(group) for _, group in groupby(sorted(events), lambda event: event[:2])]
    assert [events[index] for index in indices] == expected
    assert cross_split_count == len({event[:3] for event in events}) - len(expected)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 1)), min_size=8), st.booleans()
)
def test_the_count_filter_keeps_the_k_core_and_all_held_out_interactions(rows, has_splits):
    core = [row for row in rows if row[2] == TRAIN or not has_splits]
    held_out = [row for row in rows if row not in core]
    for _ in rows:
        user_counts, item_counts = (Counter(row[column] for row in core) for column in (0, 1))
        core = [row for row in core if user_counts[row[0]] >= 2 and item_counts[row[1]] >= 3]
    users, items, splits = np.array(rows).T
    mask = filter_by_count(
        users, items, splits if has_splits else None, lambda counts: counts >= 2, lambda counts: counts >= 3
    )
    assert sorted(map(tuple, np.array(rows)[mask].tolist())) == sorted(core + held_out)


@pytest.mark.parametrize(
    ("split", "eval_args"),
    [
        ("ratio", {}),
        ("time", {"order": "TO"}),
        ("leave-one-out", {"order": "TO", "split": {"LS": "valid_and_test"}}),
    ],
)
def test_converting_and_loading_give_the_same_split(tmp_path, split, eval_args):
    values = np.random.default_rng(0).integers([30, 60, 20], size=(400, 3))
    events = pd.DataFrame(values, columns=["user", "item", "time"])
    options = Options(split=split, seed=5, min_user_count=9, min_item_count=4)
    convert_frames(events, "converted", tmp_path, options=options)
    (tmp_path / "raw").mkdir()
    header = ["user_id:token", "item_id:token", "timestamp:float"]
    events.to_csv(tmp_path / "raw" / "raw.inter", sep="\t", index=False, header=header)
    intervals = {"user_inter_num_interval": "[9,inf)", "item_inter_num_interval": "[4,inf)"}
    loaded = open_dataset("raw", tmp_path, eval_args=eval_args, split_seed=5, **intervals)
    assert any("count intervals" in note for note in loaded.notes)
    assert loaded.fingerprint == open_dataset("converted", tmp_path).fingerprint

"""Users and items with no training interaction, and pairs that filters dropped."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_helpers import get_single_pass_settings

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.evaluation.slices import build_slices
from recbole_h2o.storage.results import RANKINGS_FILE, Rankings

ID_HEADER = "user_id:token item_id:token"
# Item n has 12 - n training interactions. `late` and `linked` have none, and nor has the item `new`.
TRAIN_PAIRS = [(f"u{user}", f"i{item}") for item in range(12) for user in range(12 - item)]


def write_atomic_file(suffix, header, rows):
    Path("dataset/d").mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(rows, columns=header.split())
    frame.to_csv(f"dataset/d/d.{suffix}", sep="\t", index=False)


def configure_model(model, **settings):
    defaults = {"epochs": 1, "topk": [10]} | get_single_pass_settings(model)
    return experiment.configure(model, "d", overrides=defaults | settings)


def get_recommended_ids(directory, user, **options):
    return recbole_h2o.load(directory).recommend(user, k=99, **options)["item_id"].tolist()


@pytest.fixture
def split_files():
    write_atomic_file("train.inter", ID_HEADER, TRAIN_PAIRS)
    write_atomic_file("valid.inter", ID_HEADER, [("late", "i1"), ("u9", "i7")])
    write_atomic_file("test.inter", ID_HEADER, [("late", "i3"), ("linked", "i2"), ("u10", "new")])
    write_atomic_file("net", "source_id:token target_id:token", [("u5", "linked")])


@pytest.mark.parametrize("protocol", ["full", "sampled"])
@pytest.mark.parametrize("model", ["EASE", "BPR", "NeuMF", "H2OGNN", "H2OPlus", "CoHet4Rec"])
def test_a_cold_user_is_evaluated_on_the_popular_items(model, protocol, split_files):
    directory = Path(experiment.run(configure_model(model, protocol=protocol)).run_dir)
    data, rankings = open_dataset("d"), Rankings.load(directory / RANKINGS_FILE)
    evaluated = {
        data.users[user]: [data.items[item] for item in items]
        for user, items in zip(rankings.users, rankings.items, strict=True)
    }
    assert evaluated["late"] == [f"i{item}" for item in range(11) if item != 1]
    if model not in ("H2OPlus", "CoHet4Rec"):
        assert evaluated["linked"] == [f"i{item}" for item in range(10)]
    if model != "NeuMF":  # It cannot be served.
        for user in ("late", "linked"):
            assert get_recommended_ids(directory, user, as_evaluated="test")[:10] == evaluated[user]


def test_cold_users_have_a_separate_slice(split_files):
    data = open_dataset("d")
    users = np.array([data.users.index(name) for name in ("late", "linked", "u10")])
    slices = build_slices(data, Rankings(users, None, None, np.ones(3, dtype=int)))
    assert {data_slice.name: data_slice.positives.tolist() for data_slice in slices}[
        "users with no training row"
    ] == [1, 1, 0]


def test_inspect_and_the_slices_call_the_same_items_cold(split_files, command):
    assert "76.9% have under 10 training" in command("inspect", "d")  # all of 13 but i0, i1 and i2


@pytest.mark.parametrize("model", ["H2OGNN", "H2OPlus", "CoHet4Rec"])
def test_an_untrained_item_is_served_last(model, split_files):
    recommender = recbole_h2o.load(experiment.run(configure_model(model)).run_dir)
    for user_options in ({"users": "u7"}, {"history": ["i4"]}):
        frame = recommender.recommend(k=99, **user_options)
        assert frame[["item_id", "score"]].iloc[-1].tolist() == ["new", -1e6]
        if model != "CoHet4Rec":
            attributions = recommender.recommend(items="new", explain=True, **user_options)
            assert attributions[["source", "contribution"]].to_numpy().tolist() == [["no training row", -1e6]]


def test_pairs_in_the_seen_file_are_never_recommended_and_change_nothing_else(split_files, command):
    config = configure_model("Pop")
    before = experiment.run(config)
    experiment.refit(config, before)
    item_ids = get_recommended_ids(before.run_dir, "u11")
    write_atomic_file("seen", ID_HEADER, [("u11", "i1"), ("u11", "unknown"), ("stranger", "i2")])
    after = experiment.run(config, reuse=True)
    assert after == before
    command("export", experiment.refit(config, after).run_dir, "--out", "bundle", "--no-stored-lists")
    assert item_ids[0] == "i1"
    assert get_recommended_ids(after.run_dir, "u11") == item_ids[1:]
    assert set(get_recommended_ids("bundle", "u11")) == set(item_ids[1:])
    assert "i1" in get_recommended_ids("bundle", "u10") + get_recommended_ids("bundle", "linked")
    assert get_recommended_ids(after.run_dir, "u11", as_evaluated="test") == item_ids


@pytest.mark.parametrize("rm_dup_inter", [None, "first"])
def test_pairs_outside_val_interval_are_never_recommended(rm_dup_inter):
    write_atomic_file(
        "inter", f"{ID_HEADER} rating:float", [(*pair, 5) for pair in TRAIN_PAIRS] + [("u11", "i1", 1)]
    )
    config = configure_model("Pop", val_interval={"rating": "[4,inf)"}, rm_dup_inter=rm_dup_inter)
    assert set(get_recommended_ids(experiment.run(config).run_dir, "u11")) == {
        f"i{item}" for item in range(2, 12)
    }


def test_a_reused_run_and_its_refit_serve_the_current_titles(split_files):
    for title in ("Old", "New"):
        write_atomic_file("item", "item_id:token title:token", [("i5", title)])
        config = configure_model("Pop")
        selected = experiment.run(config, reuse=True)
        for result in (selected, experiment.refit(config, selected)):
            assert recbole_h2o.load(result.run_dir).recommend("u11", items="i5")["title"].tolist() == [title]
    assert len(list(Path("saved").iterdir())) == 2

"""How models use timestamps and item descriptions."""
# ruff: noqa: F811 (the imported fixtures are parameters)

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from demo_fixtures import demo_directory, train_on_demo  # noqa: F401
from numpy.testing import assert_allclose
from sklearn.feature_extraction.text import TfidfVectorizer

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import convert_frames
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.inference.cold_items import ColdItemImputer
from recbole_h2o.leaderboard.entries import Setup
from recbole_h2o.leaderboard.planning import build_default_entries
from recbole_h2o.models.h2oplus.folds import iter_folds
from recbole_h2o.ops.scoring import UNSEEN_SCORE
from recbole_h2o.storage.results import Rankings


@pytest.fixture(scope="module")
def data(demo_directory):
    return open_dataset("shop", demo_directory)


def test_recentpop_scores_are_decayed_event_counts_before_the_test_window(
    demo_directory, train_on_demo, data
):
    orders = pd.concat(map(pd.read_csv, demo_directory.glob("orders/*"))).dropna().query("quantity > 0")
    orders = orders[orders["order_date"] < data.windows[2].first]
    timestamps = pd.to_datetime(orders["order_date"])
    expected = (
        (0.5 ** ((timestamps.max() - timestamps) / pd.Timedelta(days=7)))
        .groupby(orders["sku"].to_numpy())
        .sum()
    )
    model = recbole_h2o.load(train_on_demo("RecentPop", half_life_days=7).run_dir)
    for recommendations in (model.recommend(history=[], k=20), model.recommend("C1", k=20)):
        recommendations = recommendations[recommendations["item_id"] != "P200"]
        assert_allclose(recommendations["score"], expected[recommendations["item_id"]], rtol=1e-5)


def test_recentpop_is_a_default_only_with_timestamps_and_requires_them(demo_directory):
    Path("plain").mkdir()
    Path("plain/plain.inter").write_text(
        "user_id:token\titem_id:token\n" + "".join(f"u\t{index}\n" for index in range(9))
    )
    for name, data_path, is_included in (("shop", demo_directory, True), ("plain", ".", False)):
        entries = build_default_entries(name, Setup(Path("runs"), 1, settings={"data_path": str(data_path)}))
        assert ("RecentPop" in [entry.label for entry in entries]) == is_included
    with pytest.raises(UserError, match="need a timestamp"):
        experiment.run(experiment.configure("RecentPop", "plain", overrides={"data_path": "."}))


@pytest.mark.parametrize(
    "arguments, has_timestamps",
    [({}, False), ({"order": "TO"}, False), ({"order": "TO", "group_by": "none"}, True)],
)
def test_models_receive_timestamps_only_under_a_global_temporal_split(arguments, has_timestamps):
    assert (open_dataset("sample", eval_args=arguments).events is not None) == has_timestamps


@pytest.mark.parametrize(
    "settings", [{"eval_args": {"order": "TO", "group_by": "none"}}, {"use_times": True}]
)
@pytest.mark.parametrize("kept_duplicate", [None, "last"])
def test_repeated_pairs_leak_no_held_out_pair_into_training_events(settings, kept_duplicate):
    rows = np.random.RandomState(0).randint([6, 12, 10**4], size=(150, 3))
    Path("a").mkdir()
    header = ["user_id:token", "item_id:token", "timestamp:float"]
    pd.DataFrame(rows, columns=header).to_csv("a/a.inter", sep="\t", index=False)
    data = open_dataset("a", ".", rm_dup_inter=kept_duplicate, **settings)
    for prepared in (data, data.with_validation_in_training()):
        events = prepared.graphs.events
        assert sorted(set(zip(events.users, events.items, strict=True))) == sorted(
            zip(*prepared.splits["train"].nonzero(), strict=True)
        )
    if not kept_duplicate:
        assert sum(map(len, data.events.values())) == len(np.unique(rows, axis=0))
    if "eval_args" in settings:
        assert data.events["train"].latest_timestamp <= data.events["valid"].times.min()


def test_outlier_timestamp_counts_as_the_latest_one(data):
    events = data.graphs.events
    today, mistyped = (
        EventTable.concatenate([events, EventTable.from_columns(*np.array([[1], [7], [int(time)]]))])
        for time in (events.latest_timestamp, 3e9)
    )
    assert_allclose(mistyped.compute_popularity(200), today.compute_popularity(200), rtol=0.05)


def test_count_intervals_apply_to_the_training_window_only(demo_directory, data):
    counts = np.diff(data.splits["train"].indptr)
    filtered = open_dataset("shop", demo_directory, user_inter_num_interval="[10,inf)")
    assert filtered.splits["train"].nnz == counts[counts >= 10].sum()
    assert filtered.splits["test"].nnz == data.splits["test"].nnz


def test_folds_are_masked_if_all_timestamps_are_equal(data):
    events = data.graphs.events
    graphs = replace(
        data.graphs, events=EventTable.from_columns(events.users, events.items, 0 * events.times), _cache={}
    )
    for fold in iter_folds(graphs, 300):
        assert (
            fold.targets.nnz
            and len(fold.graphs.events) == fold.graphs.interactions.nnz < graphs.interactions.nnz
        )


def test_temporal_folds_hold_only_events_before_their_targets(data):
    events, folds = data.graphs.events, list(iter_folds(data.graphs, 10**6))
    first_timestamps = pd.Series(events.times).groupby([events.users, events.items]).min()
    end = np.inf
    for fold in folds:
        latest_timestamp = fold.graphs.events.latest_timestamp
        assert len(fold.graphs.events) == (events.times <= latest_timestamp).sum()
        assert fold.graphs.interactions.nnz == (first_timestamps <= latest_timestamp).sum()
        rows, items = fold.targets.nonzero()
        timestamps = first_timestamps[list(zip(fold.users[rows], items, strict=True))]
        assert latest_timestamp < timestamps.min() and timestamps.max() <= end
        assert 0.08 < len(timestamps) / len(first_timestamps) < 0.11
        end = latest_timestamp
    assert len(folds) == 3


def test_h2oplus_gains_from_training_timestamps_and_ignores_held_out_ones(train_on_demo, data):
    result = train_on_demo("H2OPlus")
    baselines = [train_on_demo("H2OPlus", use_times=False, embeddings_below=0), train_on_demo("RecentPop")]
    assert result.best_valid_score > max(baseline.best_valid_score for baseline in baselines)

    table = data.event_table
    shifted_table = replace(table, timestamps=np.where(table.splits > 0, 2 * table.times, table.times))
    config = experiment.configure_from_settings("H2OPlus", result.settings | {"checkpoint_dir": "."})
    shifted_result = experiment.run(config, data.with_event_table(shifted_table), test=False)
    assert shifted_result.best_valid_result == result.best_valid_result


@pytest.mark.parametrize("settings", [{}, {"rank_new_items": True}])
def test_temporal_run_serves_and_explains_the_evaluated_recommendations(settings, train_on_demo):
    run_directory = Path(train_on_demo("H2OPlus", **settings).run_dir)
    rankings, data = (
        Rankings.load(run_directory / "test_rankings.safetensors"),
        PreparedData.load(run_directory / "data.safetensors"),
    )
    assert ("P200" in data.items) == bool(settings)
    model = recbole_h2o.load(run_directory)
    served = model.recommend([data.users[user] for user in rankings.users], k=20, as_evaluated="test")
    assert np.mean(served["item_id"] == np.array(data.items)[rankings.items.ravel()]) > 0.98
    explanations = model.recommend(["C4", "nobody"], history="P002", k=200, explain=True)
    assert {"recent popularity", "similar descriptions"} <= set(explanations["source"])
    sums = explanations.groupby(["user_id", "item_id"]).agg({"score": "first", "contribution": "sum"})
    assert_allclose(sums["contribution"], sums["score"], atol=1e-4)


def test_item_stays_cold_after_its_first_interaction(demo_directory):
    orders = pd.concat(map(pd.read_csv, demo_directory.glob("orders/*"))).dropna()
    first = pd.DataFrame([("2026-06-30 12:00", "C4", "P200", 1)], columns=orders.columns)
    convert_frames(
        pd.concat([orders, first]), "sold", categories=pd.read_csv(demo_directory / "products.csv")
    )
    data = open_dataset("sold").with_all_splits_in_training()
    assert [data.items[item] for item in np.flatnonzero(ColdItemImputer(data).is_cold)] == ["P200"]


def test_cold_item_gets_the_weighted_mean_score_of_its_content_neighbours(data):
    data = replace(
        data,
        cold_items=data.cold_items._replace(
            ids=["new", "odd"], titles=["Red teapot", "?"], categories=[[], []]
        ),
        _cache={},
    )
    terms = [
        [*title.lower().replace("-", " ").split(), *map("#{}".format, names)]
        for title, names in zip(data.served_titles, data.served_categories, strict=True)
    ]
    vectors = TfidfVectorizer(analyzer=list).fit_transform(terms).toarray()
    weights = (vectors[1:-2] @ vectors[-2]) ** 3
    assert 0 < np.count_nonzero(weights) <= 30
    scores, history = torch.rand(1, len(data.items)), data.splits["train"][[5]]
    item_scores, is_seen = scores[0, 1:].numpy(), history.toarray()[0, 1:] > 0
    expected = (
        weights @ np.where(is_seen, item_scores[~is_seen].max(), item_scores)
        + 0.3 * item_scores[~is_seen].mean()
    ) / (weights.sum() + 0.3)
    assert_allclose(
        ColdItemImputer(data).impute_scores(scores, scores, history)[0, -2:],
        [expected, UNSEEN_SCORE],
        rtol=1e-5,
    )


def test_cold_item_without_content_neighbours_ranks_last(data):
    data = replace(
        data, cold_items=data.cold_items._replace(ids=["odd"], titles=["?"], categories=[[]]), _cache={}
    )
    scores = torch.rand(2, len(data.items))
    imputed = ColdItemImputer(data).impute_scores(scores, scores, data.splits["train"][[5, 6]])
    assert_allclose(imputed[:, -1], UNSEEN_SCORE)
    assert_allclose(imputed[:, :-1], scores)

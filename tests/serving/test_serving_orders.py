"""Repeats, query timestamps, basket completion, and queries about pairs and users, on a small shop."""

import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from model_helpers import get_fast_settings

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.cli.run_display import print_result
from recbole_h2o.convert import Options, Reading, convert_frames
from recbole_h2o.errors import UserError
from recbole_h2o.inference.cold_users import ColdUserFallback
from recbole_h2o.models.base import GraphModel
from recbole_h2o.ops.scoring import Query, Scorer
from recbole_h2o.serving import tables
from recbole_h2o.storage.results import RANKINGS_FILE, Rankings

START, DAY = 1_700_000_000, 86_400
READING = Reading(columns={"order": "order", "event": "event"})


def make_events():
    """Each order has a pair a<n>, b<n> and a staple. A user has four orders, and views one item."""
    rng, rows = np.random.RandomState(0), []
    for user in range(30):
        for order, pair in enumerate(rng.randint(8, size=4)):
            timestamp = START + 10 * DAY * order + 3600 * user
            for item in (f"a{pair}", f"b{pair}", f"staple{user % 5}"):
                rows.append((f"u{user}", item, timestamp, f"o{user}-{order}", "purchase"))
        rows.append((f"u{user}", f"staple{(user + 1) % 5}", START - DAY, "", "view"))
    return pd.DataFrame(rows, columns=["user", "item", "timestamp", "order", "event"])


EVENTS = make_events()
PURCHASES = EVENTS[EVENTS["event"] == "purchase"]
IS_TEST = PURCHASES["order"].str.endswith("-3")


def get_pairs(frame, user="user", item="item"):
    return set(zip(frame[user], frame[item], strict=True))


@dataclass(frozen=True)
class ClockScorer(Scorer):
    item_count: int
    query: Query | None = None

    def for_query(self, query):
        return replace(self, query=query)

    def scores(self, users):
        timestamps = self.query.timestamps[users.numpy()] if self.query else np.zeros(len(users))
        return self.score_timestamps(timestamps)

    def newcomer_scores(self, profile):
        return self.score_timestamps(profile.timestamps)

    def score_timestamps(self, timestamps):
        hours = torch.from_numpy((timestamps[:, None] - START) / 3600)
        best_items = 1 + hours.floor() % (self.item_count - 1)
        return (hours - (torch.arange(self.item_count) != best_items).double()).float()


class Clock(GraphModel):
    """The query's hours since START are the highest score, and select the item that has it."""

    def encode(self):
        return ClockScorer(self.item_count)


@pytest.fixture(scope="module")
def run_on_shop(tmp_path_factory):
    root = tmp_path_factory.mktemp("shop")
    for split, ratios in {"last-order": {}, "global-time": {"ratios": (60, 20, 20)}}.items():
        options = Options(split=split, target_event="purchase", event_weights={"view": 1}, **ratios)
        convert_frames(EVENTS, split, root, options=options, reading=READING)

    @cache
    def run(model, dataset="last-order", **settings):
        overrides = {"data_path": str(root), "checkpoint_dir": str(root), "use_gpu": False, "epochs": 1}
        overrides |= get_fast_settings(model) if isinstance(model, str) else {}
        overrides |= {"exclude_seen": False} | settings
        return experiment.run(experiment.configure(model, dataset, overrides=overrides))

    return run


@pytest.fixture(scope="module")
def bundle(run_on_shop, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    recbole_h2o.load(run_on_shop("EASE").run_dir).export(directory)
    return directory


@pytest.fixture(scope="module")
def shop(bundle):
    return recbole_h2o.load(bundle)


def load_rankings(result):
    return Rankings.load(Path(result.run_dir) / RANKINGS_FILE)


def test_repeats_and_first_purchases_are_measured_apart(run_on_shop, shop, capsys):
    result = run_on_shop("EASE")
    listed = get_pairs(shop.recommend(all_users=True, k=5, as_evaluated="test"), "user_id", "item_id")
    targets, history = get_pairs(PURCHASES[IS_TEST]), get_pairs(PURCHASES[~IS_TEST])

    def compute_recall(pairs):
        return (
            pd.Series([pair in listed for pair in pairs]).groupby([user for user, _ in pairs]).mean().mean()
        )

    by_type = result.test_result_by_target_type
    assert result.test_result["recall@5"] == pytest.approx(compute_recall([*targets]), abs=1e-6)
    assert 0 < by_type["repeats"]["recall@5"] == pytest.approx(compute_recall([*targets & history]), abs=1e-6)
    assert by_type["first purchases"]["recall@5"] == pytest.approx(
        compute_recall([*targets - history]), abs=1e-6
    )
    assert load_rankings(result).repeat_positives.sum() == len(targets & history)
    print_result(result)
    output = capsys.readouterr().out
    assert "next order, repeats included" in output and "first purchases" in output


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_a_custom_model_ranks_repeats_at_the_held_out_orders_timestamp(run_on_shop, protocol):
    result = run_on_shop(Clock, protocol=protocol)
    rankings, model = load_rankings(result), recbole_h2o.load(result.run_dir, Clock)
    assert rankings.positives.sum() == IS_TEST.sum()
    assert (rankings.hits & rankings.repeats).any()
    hours = 720 + np.array([int(model.users[user - 1][1:]) for user in rankings.users])
    best_items = 1 + hours % len(model.items)
    # A sampled list lacks its user's other targets.
    is_candidate = model._data.get_targets("test").toarray()[rankings.users, best_items] == 0
    np.testing.assert_array_equal(rankings.items[is_candidate, 0], best_items[is_candidate])


def test_the_query_is_at_the_cut_the_end_of_training_or_a_given_time(run_on_shop, shop):
    result = run_on_shop(Clock, "global-time", retrain=False)
    model = recbole_h2o.load(result.run_dir, Clock)
    events = model._data.events

    def get_timestamp(*arguments, **options):
        scores = model.recommend(*arguments, k=2, **options)["score"]
        return pytest.approx(START + 3600 * float(scores[0]), abs=10)

    assert get_timestamp("u3", as_evaluated="test") == events["test"].times.min()
    assert get_timestamp("u3") == events["train"].times.max()
    assert get_timestamp("u3", at="2024-01-01T02:00+02:00") == 1_704_067_200
    assert get_timestamp("u3", at="now") == time.time()
    for at in ("yesterday", float("nan"), pd.NaT, [1], 1_704_067_200_000):
        with pytest.raises(UserError, match="at cannot be"):
            model.recommend("u3", at=at)
    with pytest.raises(UserError, match="does not read the query's time"):
        shop.recommend("u3", at="now")


def test_seen_items_are_purchases_and_not_views(shop, run_on_shop):
    def list_pairs(model, **options):
        return get_pairs(model.recommend(all_users=True, k=99, **options), "user_id", "item_id")

    all_pairs = {(user, item) for user in shop.users for item in shop.items}
    assert list_pairs(shop, seen="only") == get_pairs(PURCHASES)
    assert list_pairs(shop, seen="exclude") == all_pairs - get_pairs(PURCHASES)
    assert list_pairs(shop) == all_pairs
    result = run_on_shop("Pop", exclude_seen=True)
    assert list_pairs(recbole_h2o.load(result.run_dir)) == all_pairs - get_pairs(PURCHASES)
    assert load_rankings(result).repeats is None and not result.test_result_by_target_type
    page = shop.recommend("u0", seen="include", items=["staple1", "staple0"])
    expected = shop.recommend("u0", k=99).query("item_id in ['staple0', 'staple1']")
    assert page["item_id"].tolist() == expected["item_id"].tolist() and len(page) == 2
    assert shop.recommend("stranger", seen="only").empty


@pytest.mark.parametrize("model", ["Pop", "H2OGNN"])
def test_a_basket_is_completed_from_orders_and_a_known_users_own_items(run_on_shop, model):
    recommender = recbole_h2o.load(run_on_shop(model).run_dir)
    baskets = {f"visitor{pair}": [f"a{pair}"] for pair in range(8)}
    completed = recommender.recommend(baskets=baskets, k=1)
    assert completed["item_id"].tolist() == [f"b{pair}" for pair in range(8)]
    assert set(completed["basis"]) == {"model"}
    for user in range(5):
        known = recommender.recommend(f"u{user}", history=["a1", "a2"], k=99)
        own_items = PURCHASES.loc[PURCHASES["user"] == f"u{user}", "item"]
        scores = known.set_index("item_id")["score"]
        other_items = scores.drop(["b1", "b2", *own_items], errors="ignore")
        assert scores[["b1", "b2"]].min() > other_items.max() and len(known) == 19
        assert scores.filter(like="staple").idxmax() == f"staple{user}"
    if model == "H2OGNN":
        explained = recommender.recommend("u4", history=["a1", "a2"], k=99, explain=True)
        np.testing.assert_allclose(explained.groupby("rank")["contribution"].sum(), known["score"], atol=1e-5)
        assert explained.query("item_id == 'b2' and source == 'bought together'")["via"].tolist() == ["a2"]


def test_related_items_share_orders(shop):
    related = shop.similar_to("a1", k=99)
    orders = PURCHASES.loc[PURCHASES["item"] == "a1", "order"]
    assert set(related["item_id"]) == set(PURCHASES.loc[PURCHASES["order"].isin(orders), "item"]) - {"a1"}
    assert related["item_id"][0] == "b1" and set(related["basis"]) == {"orders"}


def test_pair_scores_and_best_users_follow_from_the_lists(shop, monkeypatch):
    monkeypatch.setattr(tables, "get_serving_batch_size", lambda item_count: 7)
    lists = shop.recommend([*shop.users, "stranger"], k=99, seen="include")
    sample = lists.sample(300, replace=True, random_state=0).reset_index(drop=True)
    pairs = sample[["user_id", "item_id"]]
    for given in (pairs, pairs.iloc[:, ::-1], pa.Table.from_pandas(pairs), [*pairs.itertuples(index=False)]):
        scored = shop.score_pairs(given)
        pd.testing.assert_frame_equal(scored, sample[scored.columns], atol=1e-5)
    assert shop.score_pairs([("u1", "absent"), ("u1", "a1")])["score"].isna().tolist() == [True, False]
    assert shop.score_pairs([]).empty and shop.recommend_users("absent").empty

    lists["higher_count"] = lists.groupby("user_id")["score"].rank(method="min", ascending=False) - 1
    higher_counts = lists.query("item_id == 'a1' and basis == 'model'").set_index("user_id")["higher_count"]
    scores = pd.Series(shop._data.graphs.recency.sum(axis=1)[1:], shop.users) / (50 + higher_counts)
    best = shop.recommend_users(["a1", "b2"], k=9).query("item_id == 'a1'")
    np.testing.assert_allclose(best["score"], scores.nlargest(9), atol=1e-5)
    np.testing.assert_allclose(best["score"], scores[best["user_id"]], atol=1e-5)
    buyers = set(PURCHASES.loc[PURCHASES["item"] == "a1", "user"])
    assert set(shop.recommend_users("a1", k=99, seen="only")["user_id"]) == buyers
    assert set(shop.recommend_users("a1", k=99, seen="exclude")["user_id"]) == set(shop.users) - buyers


def test_similar_users_follow_the_documented_cosine(shop):
    matrix = pd.crosstab(PURCHASES["user"], PURCHASES["item"]).clip(upper=1)
    counts = matrix.sum(axis=1)
    overlaps = matrix @ (matrix.loc["u0"] / np.sqrt(matrix.sum()))
    expected = (overlaps / np.sqrt(counts * counts["u0"]) * counts / (counts + 5)).drop("u0")
    similar = shop.similar_users("u0", k=99).set_index("user_id")["score"]
    assert similar.to_dict() == pytest.approx(expected[expected > 0].to_dict(), rel=1e-5)
    assert similar.is_monotonic_decreasing and shop.similar_users("stranger").empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda shop: shop.recommend("u1", seen="all"), "seen"),
        (lambda shop: shop.recommend(history=["a1"], seen="only"), "no earlier items"),
        (lambda shop: shop.recommend("u1", seen="only", as_evaluated="test"), "Leave them out"),
        (lambda shop: shop.score_pairs(["u1", "a1"]), "tuples"),
        (lambda shop: shop.score_pairs(EVENTS), "only these two columns"),
        (lambda shop: shop.score_pairs([("u1", None)]), "lacks"),
        (lambda shop: shop.score_pairs([("u1", "absent")], strict=True), "Unknown item"),
    ],
)
def test_invalid_queries_are_rejected(shop, call, message):
    with pytest.raises(UserError, match=message):
        call(shop)


def test_the_command_gives_the_results_of_the_python_calls(bundle, shop, command):
    Path("pairs.csv").write_text("user,item\nu2,a1\nu1,b3\n")
    for arguments, expected, text in (
        (["--pairs", "pairs.csv"], shop.score_pairs([("u2", "a1"), ("u1", "b3")]), "u1    b3"),
        (["--users-for", "a1", "--seen", "only"], shop.recommend_users("a1", seen="only"), "Users for a1"),
        (["--similar-users", "u1,u2"], shop.similar_users(["u1", "u2"]), "Users similar to u2"),
        (["--user", "u1", "--seen", "only"], shop.recommend("u1", seen="only"), "User u1"),
    ):
        assert text in command("recommend", bundle, *arguments)
        command("recommend", bundle, *arguments, "--out", "result.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet("result.parquet"), expected)


def test_a_refresh_keeps_orders_event_types_and_repeats(shop):
    shop.export("refreshed")
    new_rows = [
        (f"u{user}", item, START + 35 * DAY, f"new{user}", "purchase")
        for user in range(6)
        for item in ("a9", "b9")
    ]
    new_rows.append(("u9", "a9", START + 35 * DAY, "", "view"))
    recbole_h2o.refresh("refreshed", pd.concat([EVENTS, pd.DataFrame(new_rows, columns=EVENTS.columns)]))
    refreshed = recbole_h2o.load("refreshed")
    assert refreshed.similar_to("a9")[["item_id", "basis"]].to_numpy().tolist() == [["b9", "orders"]]
    assert len(refreshed.recommend("u0", k=99)) == len(refreshed.items)
    assert "a9" in refreshed.recommend("u9", k=99, seen="exclude")["item_id"].tolist()


def test_a_refresh_keeps_the_orders_that_a_last_order_split_derived():
    purchases = PURCHASES[["user", "item", "timestamp"]]
    convert_frames(purchases, "derived", "dataset", options=Options(split="last-order"))
    recbole_h2o.load(experiment.run(experiment.configure("Pop", "derived")).run_dir).export("derived")
    recbole_h2o.refresh("derived", purchases)
    assert set(recbole_h2o.load("derived").similar_to("a1")["basis"]) == {"orders"}


@pytest.mark.parametrize("uses_event_types", [False, True])
def test_a_user_with_only_views_is_cold_unless_the_model_reads_them(shop, uses_event_types):
    events = shop._data.event_table
    data = shop._data.with_event_table(events[(events.users != 1) | ~events.mark_targets()])
    is_cold = ColdUserFallback(data, SimpleNamespace(uses_event_types=uses_event_types)).is_cold
    assert is_cold.nonzero()[0].tolist() == ([] if uses_event_types else [1])


def test_a_stock_run_rejects_repeats():
    with pytest.raises(UserError, match="exclude_seen=false needs"):
        experiment.configure("Pop", "sample", overrides={"exclude_seen": False}, stock=True)

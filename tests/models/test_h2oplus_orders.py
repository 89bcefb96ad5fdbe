"""H2OPlus on orders, weights and event types."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from model_helpers import make_settings, set_seed, to_csr
from numpy.testing import assert_allclose
from order_helpers import ALL_COLUMNS, DAY, ITEM_COUNT, USER_COUNT, build_graphs, draw_events
from torch.testing import assert_close

from recbole_h2o.data.timeline import UserQueries
from recbole_h2o.models.h2oplus import H2OPlus
from recbole_h2o.models.h2oplus.folds import iter_folds
from recbole_h2o.models.h2oplus.pipeline import FeaturePipeline, fit_sources
from recbole_h2o.models.h2oplus.sources.event_base import EventSource
from recbole_h2o.models.h2oplus.sources.sales import PersonalPopularity
from recbole_h2o.models.h2oplus.sources.trends import Trends
from recbole_h2o.ops.scoring import Profile, Query

SMALL_SETTINGS = {"candidates": 16, "spectral_rank": 4, "als_factors": 2, "ranker_lists": 60}
EVENTS, USERS = draw_events(), np.arange(USER_COUNT)
PURCHASES = EVENTS[EVENTS["event_types"] == 0]


def build_pipeline(events, last_order_folds=True):
    graphs = build_graphs(events)
    settings = make_settings("H2OPlus", **SMALL_SETTINGS, last_order_folds=last_order_folds)
    pipeline = FeaturePipeline(graphs, settings, fit_sources(graphs, settings, torch.device("cpu"), False))
    return pipeline, graphs.recency, graphs.friends


def make_queries(day):
    return UserQueries(USERS, np.full(USER_COUNT, float(day * DAY)))


def replace_later_events(day, seed):
    other = draw_events(seed)
    return pd.concat([EVENTS[EVENTS["timestamps"] < day * DAY], other[other["timestamps"] >= day * DAY]])


@cache
def fit_model(columns=ALL_COLUMNS, is_last_order_split=True):
    set_seed()
    model = H2OPlus(
        make_settings("H2OPlus", **SMALL_SETTINGS), build_graphs(EVENTS, columns, is_last_order_split)
    )
    model.set_fitted(model.fit())
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(("day", "seed"), [(0, 1), (7, 2), (20, 3), (33, 4)])
def test_events_at_or_after_a_query_change_no_candidate_and_no_feature(day, seed):
    def build_batch(events, query_day):
        pipeline, histories, friends = build_pipeline(events)
        batch = pipeline.build_candidate_batch(histories, friends, None, make_queries(query_day))
        items, order = batch.items.sort(dim=1)
        return items, batch.features.take_along_dim(order[:, :, None], dim=1)

    changed = replace_later_events(day, seed)
    assert_close(build_batch(changed, day), build_batch(EVENTS, day))
    assert not torch.allclose(build_batch(changed, day + 1)[1], build_batch(EVENTS, day + 1)[1])


def test_with_window_folds_later_events_change_no_feature_of_an_event_source():
    outputs, candidates = [], None
    for events in (EVENTS, replace_later_events(20, seed=5)):
        pipeline, histories, friends = build_pipeline(events, last_order_folds=False)
        users = pipeline.build_user_batch(histories, friends, make_queries(20))
        candidates = candidates or pipeline.select_candidates(users)
        sources = [source for source in pipeline.sources if isinstance(source, EventSource)]
        outputs.append([vars(source.compute_features(users, candidates)) for source in sources])
    assert len(outputs[0]) == 7
    assert_close(*outputs)


@pytest.mark.parametrize("last_order_folds", [True, False])
def test_only_window_folds_use_ages_from_the_end_of_training(last_order_folds):
    sources = build_pipeline(EVENTS, last_order_folds)[0].sources
    assert sources[0].statistics.has_timestamps != last_order_folds
    assert any(isinstance(source, Trends) for source in sources) != last_order_folds
    assert isinstance(sources[-1], PersonalPopularity)  # `RankerNetwork` adds the last column to the logit.


def test_event_features_match_their_definitions():
    pipeline, histories, friends = build_pipeline(EVENTS)
    users = pipeline.build_user_batch(histories, friends, make_queries(30))
    candidates = pipeline.select_candidates(users)
    features = {source.name: source.compute_features(users, candidates) for source in pipeline.sources}
    earlier = EVENTS.assign(days=30 - EVENTS["timestamps"] / DAY).query("days > 0")
    purchases, views = (earlier[earlier["event_types"] == event_type] for event_type in (0, 1))
    purchases = purchases.assign(later=purchases.groupby("users")["days"].rank(method="dense") - 1)

    def check(actual, values, events=purchases, aggregation="sum"):
        pairs, dense = (
            values.groupby([events["users"], events["items"]]).agg(aggregation),
            histories.toarray() * 0,
        )
        dense[pairs.index.get_level_values(0), pairs.index.get_level_values(1)] = pairs
        assert_allclose(np.expm1(actual), np.take_along_axis(dense, candidates.items, axis=1), atol=1e-4)

    own = features["own purchases"].trend
    check(own[0], purchases["days"], aggregation="count")
    check(own[2], purchases["days"], aggregation="max")
    check(own[3], purchases["days"], aggregation="min")
    check(own[6], purchases["later"], aggregation="min")
    check(own[7], 0.5 ** (purchases["days"] / 7))
    check(own[10], 0.5 ** (purchases["later"] / 2))
    check(features["weights"].trend[0], 4 * purchases["weights"], aggregation="mean")
    check(features["other events"].trend[2], 0.5 ** views["days"], views)
    decays = 0.5 ** ((purchases["days"] - purchases["days"].min()) / 7)
    shares = (np.bincount(purchases["items"], decays, ITEM_COUNT) + 0.1) / (decays.sum() + 1)
    assert_allclose(features["recent popularity"].trend[-1], np.log(shares[candidates.items]), atol=1e-5)


def test_only_items_of_one_order_count_as_bought_together():
    orders = {(1, 0): [1], (2, 1): [1, 2], (2, 2): [3], (3, 3): [1, 4]}
    rows = [(user, item, day * DAY, day, 1, 0) for (user, day), items in orders.items() for item in items]
    pipeline, histories, friends = build_pipeline(pd.DataFrame(rows, columns=EVENTS.columns))
    users = pipeline.build_user_batch(histories, friends, make_queries(3))
    sources = {source.name: source for source in pipeline.sources}
    for name, expected in (("bought together", {1, 2}), ("users with similar events", {1, 2, 3})):
        assert set(sources[name].compute_votes(users)[[1]].indices) == expected


def test_last_order_fold_has_the_latest_orders_and_no_first_order():
    (fold,) = iter_folds(build_graphs(EVENTS), 30, uses_last_orders=True)
    orders = PURCHASES.groupby(["users", "timestamps"])["items"].agg(set)
    queries = list(zip(fold.users[1:], fold.timestamps[1:], strict=True))
    assert [set(fold.targets[[row]].indices) for row in range(1, 31)] == orders[queries].tolist()
    spans = PURCHASES.groupby("users")["timestamps"].agg(["min", "max"])
    assert set(spans.query("min < max")["max"].items()) <= set(queries)
    assert not set(spans["min"].items()) & set(queries)


@pytest.mark.parametrize(
    "columns", [ALL_COLUMNS, ALL_COLUMNS[1:], ("event_types",), ("timestamps", "weights")]
)
def test_other_folds_hold_no_target_event(columns):
    graphs = build_graphs(EVENTS, columns)
    for fold in iter_folds(graphs, 60):
        rows, items = fold.targets.nonzero()
        all_counts, fold_counts = (
            np.histogram2d(events.users, events.items, (range(USER_COUNT + 1), range(ITEM_COUNT + 1)))[0]
            for events in (graphs.event_table.select_targets(), fold.graphs.event_table.select_targets())
        )
        assert_allclose(fold_counts > 0, fold.graphs.interactions.toarray())
        assert len(rows) and (fold_counts < all_counts)[fold.users[rows], items].all()
        assert fold_counts[fold.users[rows], items].any() == graphs.has_orders


@pytest.mark.parametrize("arguments", [(), (ALL_COLUMNS, False), (("orders",), False)])
def test_own_staples_are_learned_and_new_items_keep_half_of_the_candidates(arguments):
    encoded, users = fit_model(*arguments).encode(), torch.arange(1, USER_COUNT - 1)
    scores = encoded.scores(users)
    assert (scores.topk(3).indices == users[:, None]).any(dim=1).float().mean() > 0.7
    items, _ = encoded.ranker.compute_user_residuals(users.numpy(), None)
    is_own = torch.from_numpy(encoded.ranker.graphs.interactions.toarray())[users].gather(1, items)
    assert is_own.sum(dim=1).max() == 8 and is_own.any(dim=1).all()


@pytest.mark.parametrize("arguments", [(), (ALL_COLUMNS, False), (("event_types",), False)])
def test_fold_in_scores_and_explanations_match_a_training_user(arguments):
    model, user, items = fit_model(*arguments), np.array([3]), torch.arange(1, ITEM_COUNT)
    graphs, timestamps = model.graphs, model.graphs.events and np.full(USER_COUNT, 25.0 * DAY)
    encoded = model.encode().for_query(Query(timestamps, "include")).among(np.arange(ITEM_COUNT) % 2 == 1)
    history, friends = graphs.interactions[user], graphs.friends[user]
    profile = Profile(history, friends, friends, users=user, timestamps=graphs.events and timestamps[user])
    scores = encoded.scores(torch.from_numpy(user))
    assert_close(model.newcomer_scores(encoded, profile), scores)
    contributions = sum(part.contributions.sum(dim=1) for part in model.explain(encoded, profile, items))
    assert_close(contributions, scores[0, items], atol=1e-4, rtol=0)


def test_cached_residuals_follow_the_query_timestamp():
    encoded, users = fit_model().encode(), torch.from_numpy(USERS)
    for day in (20, 30, -5, 99_999):
        scorer = encoded.for_query(Query(make_queries(day).timestamps, "include"))
        assert scorer.scores(users).isfinite().all()
        assert_close(scorer.scores(users), scorer.among(np.ones(ITEM_COUNT, bool)).scores(users))


def test_an_unknown_user_gets_residuals_from_a_basket():
    model, no_users = fit_model(), to_csr(np.zeros((1, USER_COUNT)))
    first, second = (
        model.ranker.explain(
            Profile(to_csr(np.eye(ITEM_COUNT)[[item]]), no_users, no_users), None, torch.tensor([3])
        )
        for item in (3, 4)
    )
    assert sum(part.contributions for part in first) > sum(part.contributions for part in second)


@pytest.mark.parametrize("is_last_order_split", [True, False])
def test_the_fold_type_follows_the_split_and_is_kept_for_a_refit(is_last_order_split):
    model = fit_model(*(() if is_last_order_split else (ALL_COLUMNS, False)))
    assert ("factors" in [source.name for source in model.ranker.pipeline.sources]) != is_last_order_split
    assert H2OPlus.settled(dict(model.settings), model.graphs)["last_order_folds"] == is_last_order_split

"""PersonalPop, RecentPop and TIFUKNN against their literal equations, at each query's timestamp."""

import numpy as np
import pytest
import torch
from model_helpers import make_settings, to_csr
from numpy.testing import assert_allclose
from order_helpers import DAY, ITEM_COUNT, USER_COUNT, build_graphs, draw_events

from recbole_h2o.models.registry import import_graph_model
from recbole_h2o.ops.scoring import Profile, Query

EVENTS = draw_events()
PURCHASES = EVENTS[EVENTS["event_types"] == 0]
TIMESTAMPS = DAY * np.r_[50, 0, np.random.RandomState(1).randint(10, 45, USER_COUNT - 2)].astype(float)


def fit_model(name, events=EVENTS, **settings):
    model = import_graph_model(name)(make_settings(name, **settings), build_graphs(events))
    model.set_fitted(model.fit())
    return model


def score_users(model, timestamps=TIMESTAMPS):
    return model.encode().for_query(Query(timestamps, "include")).scores(torch.arange(USER_COUNT)).numpy()


def sum_decays(events, half_life_days):
    decays = 0.5 ** ((events["timestamps"].max() - events["timestamps"]) / DAY / half_life_days)
    return np.bincount(events["items"], decays, ITEM_COUNT)


@pytest.mark.parametrize("half_life_days", [0.01, 3])
def test_recentpop_counts_only_the_events_before_each_query(half_life_days):
    expected = [sum_decays(PURCHASES[PURCHASES["timestamps"] < time], half_life_days) for time in TIMESTAMPS]
    assert_allclose(score_users(fit_model("RecentPop", half_life_days=half_life_days)), expected, atol=1e-5)


@pytest.mark.parametrize("timestamps", [TIMESTAMPS, TIMESTAMPS + 9999 * DAY], ids=["during", "years later"])
def test_personalpop_ranks_own_decayed_counts_above_recent_bestsellers(timestamps):
    scores = score_users(fit_model("PersonalPop", half_life_days=9, popularity_half_life_days=2), timestamps)
    for user, timestamp in enumerate(timestamps):
        earlier = PURCHASES[PURCHASES["timestamps"] < timestamp]
        counts, popularity = sum_decays(earlier[earlier["users"] == user], 9), sum_decays(earlier, 2)
        popularity = popularity / max(popularity.max(), 1)
        assert_allclose(
            scores[user], np.where(counts > 0, 2 + counts + popularity / 1000, popularity), atol=1e-6
        )


def compute_tifu_vector(events, group_count, within_decay_rate=0.9, group_decay_rate=0.7):
    orders = [np.isin(np.arange(ITEM_COUNT), order["items"]) for _, order in events.groupby("timestamps")]
    if not orders:
        return np.zeros(ITEM_COUNT)
    decayed = np.array([order * within_decay_rate**age for age, order in enumerate(reversed(orders))])
    groups = np.array_split(decayed, min(group_count, len(orders)))  # the latest first, and the largest
    return np.mean([group.mean(axis=0) * group_decay_rate**age for age, group in enumerate(groups)], axis=0)


@pytest.mark.parametrize(("group_count", "user_neighbours"), [(3, 4), (7, 300)])
def test_tifuknn_mixes_the_vector_of_the_earlier_orders_with_its_nearest_ones(group_count, user_neighbours):
    settings = {"within_decay_rate": 0.9, "group_decay_rate": 0.7, "alpha": 0.7, "group_count": group_count}
    scores = score_users(fit_model("TIFUKNN", user_neighbours=user_neighbours, **settings))
    vectors = {user: compute_tifu_vector(events, group_count) for user, events in PURCHASES.groupby("users")}
    for user, events in PURCHASES.groupby("users"):
        vector = compute_tifu_vector(events[events["timestamps"] < TIMESTAMPS[user]], group_count)
        others = np.array([vectors[other] for other in vectors if other != user])
        nearest = others[np.linalg.norm(others - vector, axis=1).argsort()[:user_neighbours]]
        assert_allclose(scores[user], 0.7 * vector + 0.3 * nearest.mean(axis=0), atol=1e-6)


def test_tifuknn_treats_a_basket_as_the_latest_order():
    model, no_users = fit_model("TIFUKNN", user_neighbours=4), to_csr(np.zeros((1, USER_COUNT)))
    basket = to_csr(np.isin(np.arange(ITEM_COUNT), [3, 30])[None])
    profile = Profile(basket, no_users, no_users, users=np.array([3]), baskets=basket)
    events = EVENTS.copy()
    for item in (3, 30):
        events.loc[len(events)] = 3, item, 41 * DAY, 9999, 1, 0
    expected = score_users(fit_model("TIFUKNN", events, user_neighbours=4), None)[[3]]
    assert_allclose(model.newcomer_scores(model.encode(), profile), expected, atol=1e-6)

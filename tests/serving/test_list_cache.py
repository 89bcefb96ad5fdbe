from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from run_helpers import run_python

import recbole_h2o
from recbole_h2o.errors import UserError
from recbole_h2o.inference import reranking
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.serving import frames, list_cache, tables
from recbole_h2o.serving.frames import convert_to_frame


@pytest.fixture(scope="module")
def load_recommenders(train_on_demo, tmp_path_factory):
    """A cached function that returns a model with stored lists, with computed ones, and with no cache."""

    @cache
    def load(model):
        run, bundle = train_on_demo(model).run_dir, tmp_path_factory.mktemp("lists")
        recbole_h2o.load(run).export(bundle)
        stored, computed, uncached = map(recbole_h2o.load, (bundle, run, run))
        uncached._list_cache.select_top_k = lambda *_: None
        return stored, computed, uncached

    return load


def assert_same_list(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    assert actual.attrs == expected.attrs


@pytest.mark.parametrize("model", ["H2OPlus", "RecentPop", "ItemKNN"])
@settings(max_examples=40)
@given(random=st.randoms(use_true_random=True))
def test_a_cached_list_equals_a_computed_one(model, load_recommenders, random):
    *cached, uncached = load_recommenders(model)
    user = random.choice(uncached.users) if random.random() < 0.9 else "unknown"
    seen = random.choice([None, None, "exclude", "include", "only"])
    top_items = list(uncached.recommend(user, k=100, seen=seen)["item_id"])

    def sample(items):
        return random.sample(items, round(len(items) * random.choice([0.05, 0.5, 0.95])))

    choices = {
        "items": sample(uncached.items),
        "exclude_items": sample(top_items),
        "exclusions": {user: sample(top_items)},
        "rules": random.choice(
            [{"max_per": {"category": 1}}, {"max_per": {"category": 4}}, {"diversity": 1}]
        ),
        "columns": ["category"],
        **({"at": "2100-01-01"} if model == "H2OPlus" else {}),
    }
    options = {name: value for name, value in choices.items() if random.random() < 0.25}
    options |= {"k": random.choice([1, 5, 10, 60, 100, 101]), "seen": seen}
    expected = uncached.recommend(user, **options)
    for recommender in cached:
        assert_same_list(recommender.recommend(user, **options), expected)
    users = [*random.sample(uncached.users, 8), user, "unknown_user"]
    assert_same_list(cached[0].recommend(users, **options), uncached.recommend(users, **options))


@pytest.mark.parametrize("model", ["H2OPlus", "ItemKNN"])
def test_the_model_runs_only_if_the_stored_list_is_insufficient(model, load_recommenders, monkeypatch):
    recommender, calls, iter_top_k = load_recommenders(model)[0], [], InferencePipeline.iter_top_k
    monkeypatch.setattr(InferencePipeline, "iter_top_k", lambda *args: calls.append(1) or iter_top_k(*args))
    user = recommender.users[7]
    top_items = list(recommender.recommend(user, k=100)["item_id"])
    recommender.recommend(user, exclusions={user: top_items[:90]})
    recommender.recommend(user, k=3, rules={"max_per": {"category": 2}})
    assert not calls
    assert list(recommender.recommend(user, k=1, exclude_items=top_items[:1])["item_id"]) == top_items[1:2]
    assert not calls
    recommender.recommend(user, exclude_items=top_items[:85])
    assert len(calls) == (model == "H2OPlus")  # A filter can change its low scores.
    calls.clear()
    assert len(recommender.recommend(user, exclusions={user: top_items[:91]})) == 10
    assert len(calls) == 1


@pytest.mark.parametrize("model", ["H2OPlus", "RecentPop", "ItemKNN"])
def test_only_users_whose_stored_list_is_insufficient_are_scored(model, load_recommenders, monkeypatch):
    stored, computed, _ = load_recommenders(model)
    user_counts, iter_top_k = [], InferencePipeline.iter_top_k

    def record_user_count(pipeline, request, *arguments):
        user_counts.append(len(request))
        return iter_top_k(pipeline, request, *arguments)

    monkeypatch.setattr(InferencePipeline, "iter_top_k", record_user_count)
    monkeypatch.setattr(tables, "get_serving_batch_size", lambda _: 3)
    monkeypatch.setattr(list_cache, "_MIN_BLOCK_SIZE", 5)
    monkeypatch.setattr(reranking, "_MAX_CANDIDATES_PER_CHUNK", 400)
    users = [*stored.users[20:2:-1], "unknown"]
    top_items = list(stored.recommend(users[7], k=100)["item_id"])
    requests = [
        (0, {"k": 1}),
        (0, {"k": 100}),
        (0, {"columns": ["category"]}),
        (0, {"k": 1, "exclude_items": top_items[:1]}),
        (0, {"k": 3, "rules": {"diversity": 1}}),
        (0, {"exclusions": {users[7]: top_items[:90]}}),
        (1, {"exclusions": {users[7]: top_items[:91]}}),
        (len(users), {"k": 101}),
        (len(users), {"seen": "include"}),
        (len(users), {"history": top_items[:1]}),
    ]
    for expected_count, options in requests:
        user_counts.clear()
        actual = stored.recommend(users, **options)
        assert sum(user_counts) == expected_count
        assert_same_list(actual, computed.recommend(users, **options))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_computed_lists_of_another_dtype_join_stored_ones(dtype, load_recommenders, monkeypatch):
    stored, computed, _ = load_recommenders("ItemKNN")
    users, iter_top_k = stored.users[:3], InferencePipeline.iter_top_k
    exclusions = {users[1]: list(stored.recommend(users[1], k=95)["item_id"])}
    expected = computed.recommend(users, exclusions=exclusions)

    def iter_converted_top_k(*arguments):
        return (top_k._replace(scores=top_k.scores.to(dtype)) for top_k in iter_top_k(*arguments))

    monkeypatch.setattr(InferencePipeline, "iter_top_k", iter_converted_top_k)
    pd.testing.assert_frame_equal(stored.recommend(users, exclusions=exclusions), expected, rtol=1e-3)


def test_a_bundle_loads_only_what_a_request_needs(load_recommenders):
    load_recommenders("H2OPlus")[0].export("bundle")
    code = """
import sys, recbole_h2o
recommender = recbole_h2o.load("bundle")
recommender.similar_to(), recommender.similar_users()
recommender.recommend(recommender.users[0]), recommender.recommend(all_users=True)
assert "numba" not in sys.modules
recommender.item_vectors()
assert "pipeline" not in vars(recommender._model.ranker)
recommender.recommend(history=recommender.items[-3:])
assert "numba" in sys.modules and "sklearn" not in sys.modules
"""
    process = run_python(code)
    assert process.returncode == 0, process.stderr


def test_threads_get_the_same_lists_from_a_bounded_cache(train_on_demo, load_recommenders, monkeypatch):
    monkeypatch.setattr(list_cache, "_MAX_COMPUTED_LISTS", 3)
    recommender, uncached = (
        recbole_h2o.load(train_on_demo("H2OPlus").run_dir),
        load_recommenders("H2OPlus")[2],
    )
    users = recommender.users[:5] * 4
    with ThreadPoolExecutor(4) as pool:
        for user, frame in zip(users, pool.map(recommender.recommend, users), strict=True):
            assert_same_list(frame, uncached.recommend(user))
            frame.loc[:, "score"] = 0  # The caller's frame shares no memory with the cache.
    assert recommender._list_cache._get_computed_list.cache_info().currsize == 3


def test_lists_can_be_left_out_of_a_bundle_and_added_again(load_recommenders, command):
    stored = load_recommenders("ItemKNN")[0]
    stored.export("small", store_lists=False)
    command("export", "small", "--out", "full")
    command("export", "full", "--out", "small-again", "--no-stored-lists")
    for directory in ("small", "full", "small-again"):
        recommender = recbole_h2o.load(directory)
        assert (recommender._snapshot.stored_lists is not None) == (directory == "full")
        assert_same_list(recommender.recommend(stored.users[0]), stored.recommend(stored.users[0]))


@pytest.mark.parametrize("is_pandas_2", [frames._IS_PANDAS_2, True])
@pytest.mark.parametrize("row_count", [0, 1, 4])
def test_a_converted_table_equals_to_pandas(row_count, is_pandas_2, monkeypatch):
    monkeypatch.setattr(frames, "_IS_PANDAS_2", is_pandas_2)
    columns = {"text": pa.array(["a", None], pa.large_string()), "rank": [1, 2], "count": [1, None]}
    table = pa.table(columns | {"short": ["a", "b"], "score": pa.array([None, 1.5], pa.float32())})
    table = pa.concat_tables([table, table])[:row_count]
    frame = convert_to_frame(table)
    pd.testing.assert_frame_equal(frame, table.to_pandas())
    frame.loc[:, "rank"] = 0  # Arrow's buffers are read-only.
    frame.columns.name = "changed"
    assert convert_to_frame(table).columns.name is None


def test_a_model_that_cannot_be_exported_is_rejected_before_any_list(train_on_demo, monkeypatch):
    recommender = recbole_h2o.load(train_on_demo("ENMF").run_dir)
    monkeypatch.delattr(InferencePipeline, "iter_top_k")
    with pytest.raises(UserError, match="cannot be exported"):
        recommender.export("bundle")


@pytest.mark.parametrize("store_lists", [True, False])
def test_a_refresh_keeps_the_choice_and_stores_the_new_lists(store_lists, load_recommenders, demo_directory):
    load_recommenders("RecentPop")[0].export("bundle", store_lists=store_lists)
    recbole_h2o.refresh("bundle", dataset="shop", data_path=demo_directory)
    refreshed = recbole_h2o.load("bundle")
    assert (refreshed._snapshot.stored_lists is not None) == store_lists
    users = refreshed.users[:2]
    computed = refreshed.recommend(users, k=list_cache.LIST_LENGTH + 1)
    assert_same_list(refreshed.recommend(users[0]), computed[:10])

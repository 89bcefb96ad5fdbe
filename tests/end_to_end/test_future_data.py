"""Nothing that is dated after the training window changes a model's validation scores."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_h2o import experiment
from recbole_h2o.convert import Options, Reading, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.inference.request import Request
from recbole_h2o.models import registry

USER_COUNT, ITEM_COUNT = 30, 40
VALID_FROM, TEST_FROM = date(2026, 5, 1), date(2026, 6, 1)
SMALL_SETTINGS = {
    "H2OPlus": {
        "candidates": 12,
        "spectral_rank": 4,
        "als_factors": 4,
        "ranker_lists": 70,
        "embedding_size": 4,
    }
}


def draw_tables(seed, first_day, day_count, user_count, item_count):
    """Return orders, links and product lines. Every user and every item has an order."""
    rng = np.random.default_rng(seed)

    def draw_dates(count):
        return pd.Timestamp(first_day) + pd.to_timedelta(rng.integers(day_count * 24, size=count), unit="h")

    def draw_ids(prefix, id_count, count):
        return [f"{prefix}{index}" for index in rng.permutation(np.arange(count) % id_count)]

    def draw_descriptions(items):
        labels = {item: rng.integers(8, size=3) for item in sorted(set(items))}
        return {
            "item": items,
            "title": [f"word{labels[item][0]} word{labels[item][1]} {item}" for item in items],
            # The first label is unique to this draw, so it would change the set and the order of the labels.
            "category": [f"label{labels[item][2] or -seed}" for item in items],
            "date": draw_dates(len(items)),
        }

    order_count = 200 + seed
    orders = {"user": draw_ids("u", user_count, order_count)}
    orders |= draw_descriptions(draw_ids("i", item_count, order_count))
    links = {end: draw_ids("u", user_count, 50) for end in ("source", "target")} | {"date": draw_dates(50)}
    products = draw_descriptions(draw_ids("i", item_count + 3, item_count + 3))
    return [pd.DataFrame(table) for table in (orders, links, products)]


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    """Datasets that share their past and their id sets, and differ in all that comes later."""
    directory = tmp_path_factory.mktemp("future")
    past = draw_tables(1, "2026-03-02", 60, USER_COUNT - 4, ITEM_COUNT - 8)
    arguments = {
        "options": Options(valid_from=VALID_FROM, test_from=TEST_FROM),
        "reading": Reading(columns={"title": "title", "category": "category"}),
    }
    for seed in (2, 3):
        future = draw_tables(seed, VALID_FROM, 60, USER_COUNT, ITEM_COUNT)
        orders, links, products = map(pd.concat, zip(past, future, strict=True))
        convert_frames(orders, f"orders{seed}", directory, links=links, **arguments)
        convert_frames(orders, f"products{seed}", directory, links=links, categories=products, **arguments)
    return directory


def compute_validation_scores(model_name, dataset, data_path, rank_new_items):
    settings = {"data_path": str(data_path), "checkpoint_dir": dataset, "rank_new_items": rank_new_items}
    settings |= {"epochs": 1, "retrain": False, "use_gpu": False, "check_memory": False}
    config = experiment.configure(
        model_name, dataset, overrides=settings | SMALL_SETTINGS.get(model_name, {})
    )
    model, data, _ = experiment.open_run(Path(experiment.run(config, test=False).run_dir))
    scorer, users = build_scorer(model), torch.arange(1, len(data.users))
    request = Request(users.numpy(), impute_cold_items=data.ranks_new_items)
    with torch.no_grad():
        return scorer.scores(users), InferencePipeline(data, model, lambda: scorer).compute_scores(request)


@pytest.mark.parametrize("source", ["orders", "products"])
def test_the_datasets_differ_in_every_kind_of_later_data(data_path, source):
    first, second = (
        open_dataset(f"{source}{seed}", data_path).with_all_splits_in_training() for seed in (2, 3)
    )
    assert (first.users, first.served_items) == (second.users, second.served_items)
    assert first.titles != second.titles
    assert first.relations["categories"].labels != second.relations["categories"].labels
    assert (first.links != second.links).nnz
    assert (first.get_all_interactions() != second.get_all_interactions()).nnz


@pytest.mark.parametrize(
    ("model_name", "source", "rank_new_items"),
    [
        *((model_name, "orders", True) for model_name in (*registry.GRAPH_MODELS, "Pop", "EASE", "LightGCN")),
        ("SASRec", "orders", True),
        ("GRU4Rec", "orders", True),
        ("H2OPlus", "products", False),
        ("Pop", "products", True),
    ],
)
def test_later_data_does_not_change_validation_scores(data_path, model_name, source, rank_new_items):
    first, second = (
        compute_validation_scores(model_name, f"{source}{seed}", data_path, rank_new_items) for seed in (2, 3)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)

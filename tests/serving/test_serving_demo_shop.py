"""Stock lists, unknown ids, baskets, related items, vectors and refreshes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Options, Reading, convert_files, convert_frames
from recbole_h2o.errors import UserError
from recbole_h2o.serving import bundle as bundle_module
from recbole_h2o.serving.id_files import read_ids
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.storage.files import lock_directory


@pytest.fixture
def write_file():
    def write(name, text):
        Path(name).write_text(text)
        return name

    return write


@pytest.fixture
def load_demo_model(train_on_demo):
    return lambda model: recbole_h2o.load(train_on_demo(model).run_dir)


@pytest.mark.parametrize(
    "text",
    [
        "P1\nRed mug\n007\n",
        "sku\nP1\nRed mug\n\n007\n",
        '\ufeffStock Code\r\n"P1"\r\n"Red mug"\r\n007',
        "Stock list\n\nname;SKU;stock\nx;P1;1\ny;Red mug;2\nz;007;3\n",
        ",sku\n0,P1\n1,Red mug\n2,007\n",
        "In stock today\n\nsku\nP1\nRed mug\n007\n",
        "P1,\nRed mug,\n007,\n",
        "id,stock\nP1,1\nRed mug,2\n007,3\n,\n",
    ],
)
def test_a_list_of_ids_is_read_in_its_usual_forms(text, write_file):
    assert read_ids(Path(write_file("stock.csv", text)), "item", Reading()) == ["P1", "Red mug", "007"]


@pytest.mark.parametrize("text", ["1,5\n2,0\n3,4\n", "ref,stock\na,1\nb,2\n"])
def test_a_list_whose_column_is_ambiguous_is_rejected(text, write_file):
    with pytest.raises(UserError, match="--item-column"):
        read_ids(Path(write_file("stock.csv", text)), "item", Reading())


def test_unknown_ids_are_skipped_and_counted_unless_strict(load_demo_model):
    model, request = load_demo_model("H2OPlus"), {"items": ["P001", "P002", "P050"], "history": ["P003"]}
    with_unknown_ids = model.recommend(
        **{key: [*ids, "x", "y", "x"] for key, ids in request.items()}, exclude_items="z"
    )
    assert_frame_equal(with_unknown_ids, model.recommend(**request))
    assert with_unknown_ids.attrs["unknown"] == {"items": 2, "exclude_items": 1, "history": 2}

    lists = model.recommend(["nobody", "C1"])
    assert lists.drop_duplicates("user_id")[["user_id", "basis"]].values.tolist() == [
        ["nobody", "popularity"],
        ["C1", "model"],
    ]
    assert lists["item_id"].tolist() == [
        *model.recommend(history=[])["item_id"],
        *model.recommend("C1")["item_id"],
    ]
    for invalid_options in (
        {"users": "nobody"},
        {"users": "C1", "exclude_items": "x"},
        {"baskets": {"a": "x"}},
    ):
        with pytest.raises(UserError, match="Unknown"):
            model.recommend(**invalid_options, strict=True)


@pytest.mark.parametrize("name", ["H2OPlus", "EASE", "LightGCN", "H2OGNN"])
def test_batched_baskets_equal_single_requests(name, load_demo_model):
    model = load_demo_model(name)
    top_item = model.recommend("C1")["item_id"][0]
    baskets = {"a": ["P001", "P200"], "C1": [top_item], "b": [], "C2": [], "c": ["P090"]}
    batched = model.recommend(baskets=baskets, k=200)
    for user_id, basket in baskets.items():
        single = model.recommend(user_id if user_id[0] == "C" else None, history=basket, k=200)
        scores = batched[batched["user_id"] == user_id].set_index("item_id")["score"]
        assert_allclose(scores[single["item_id"]], single["score"], atol=1e-4)
        assert not set(basket) & set(scores.index)
    without_basket, with_basket = (
        model.recommend("C1", k=200, **options).set_index("item_id")["score"]
        for options in ({}, {"history": top_item})
    )
    assert set(with_basket.index) == set(without_basket.index) - {top_item}
    assert not np.allclose(with_basket, without_basket[with_basket.index], atol=1e-6)


def test_a_basket_extends_its_users_history(load_demo_model, train_on_demo):
    data = load_snapshot(Path(train_on_demo("EASE").run_dir)).data
    history = [data.items[item] for item in data.splits["train"][[data.users.index("C1")]].indices]
    known = load_demo_model("EASE").recommend("C1", history="P090").set_index("item_id")["score"]
    as_newcomer = (
        load_demo_model("EASE").recommend(history=[*history, "P090"], k=200).set_index("item_id")["score"]
    )
    assert_allclose(known, as_newcomer[known.index], atol=1e-6)


def test_a_cold_items_score_depends_on_the_users_categories_and_not_on_filters(load_demo_model):
    model = load_demo_model("H2OPlus")
    full_list, single = (
        model.recommend(all_users=True, k=200, **options) for options in ({}, {"items": "P200"})
    )
    full_list = full_list[full_list["item_id"] == "P200"]
    assert_allclose(single["score"], full_list["score"], atol=1e-5)
    likes_kitchen = full_list["user_id"].str[1:].astype(int) % 4 == 0
    assert full_list["rank"][likes_kitchen].mean() < full_list["rank"][~likes_kitchen].mean() - 5
    assert "P200" in set(model.recommend("C4", categories="Kitchen", k=200)["item_id"])


def test_related_items_share_users_and_are_not_the_bestseller():
    rows = [(user, item) for user in range(40) for item in ("hit", f"left {user % 4}", f"right {user % 4}")]
    convert_frames(pd.DataFrame(rows, columns=["user", "item"]), "pairs")
    model = recbole_h2o.load(experiment.run(experiment.configure("Pop", "pairs")).run_dir)
    lists = model.similar_to()
    assert lists[lists["similar_to"] == "left 2"]["item_id"].tolist() == ["right 2", "hit"]
    assert_frame_equal(
        model.similar_to(["hit", "x"]), lists[lists["similar_to"] == "hit"].reset_index(drop=True)
    )
    assert model.similar_to("left 2", exclude_items="right 2")["item_id"].tolist() == ["hit"]
    # Ten users of three items each, and ten users for either item.
    assert model.similar_to("left 2")["score"][0] == pytest.approx(10 / 3**0.5 / 10 * 10 / 15)


def test_vectors_give_the_scores_by_id(train_on_demo, load_demo_model, command):
    command(
        "export", train_on_demo("LightGCN").run_dir, "--user-vectors", "u.csv", "--item-vectors", "i.parquet"
    )
    users, items = (
        pd.read_csv("u.csv", index_col="user_id"),
        pd.read_parquet("i.parquet").set_index("item_id"),
    )
    lists = load_demo_model("LightGCN").recommend("C9", exclude_items="P200")
    assert_allclose(items.loc[lists["item_id"]] @ users.loc["C9"], lists["score"], atol=1e-5)
    for name in ("H2OPlus", "H2OGNN"):
        assert (
            load_demo_model(name).user_vectors().loc[["C9"]].filter(like="v").shape[1]
            == load_demo_model(name).item_vectors().shape[1]
        )
    with pytest.raises(UserError, match="does not score with vectors"):
        load_demo_model("EASE").item_vectors()


def test_ids_of_one_column_may_contain_pipes_and_have_any_header(write_file):
    pd.DataFrame({"code": ["auth0|1"]}).to_parquet("a.parquet")
    for name in ("a.parquet", write_file("a.csv", "auth0|1\n")):
        assert read_ids(Path(name), "user", Reading()) == ["auth0|1"]


def test_a_bundle_keeps_its_models_popularity_scores(train_on_demo):
    run = recbole_h2o.load(train_on_demo("RecentPop", half_life_days=60).run_dir)
    run.export("bundle")
    assert_frame_equal(recbole_h2o.load("bundle").recommend(history=[]), run.recommend(history=[]))


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("name", ["H2OPlus", "LightGCN"])
def test_a_refresh_equals_a_refit_on_the_newer_orders(name, demo_directory, train_on_demo, load_demo_model):
    orders, products = sorted(demo_directory.glob("*/2026-*.csv")), demo_directory / "products.csv"
    load_demo_model(name).export("bundle", store_lists=False)
    recbole_h2o.refresh("bundle", orders, categories=products)
    reading, options = Reading(drop_incomplete=True), Options(where=("quantity>0",))
    convert_files("table", orders, "newer", categories=products, options=options, reading=reading)
    selected = train_on_demo(name)
    settings = selected.settings | {
        "dataset": "newer",
        "data_path": "atomic_data",
        "epochs": selected.best_epoch,
    }
    config = experiment.configure_from_settings(name, settings | {"checkpoint_dir": "saved", "eval_step": 0})
    data = experiment.runner.load_data(config.final_config_dict).with_all_splits_in_training()
    expected = recbole_h2o.load(experiment.run(config, data, test=False).run_dir).recommend(all_users=True)
    assert_frame_equal(recbole_h2o.load("bundle").recommend(all_users=True), expected)
    if name == "LightGCN":
        recbole_h2o.refresh("bundle", dataset="newer")
        assert_frame_equal(recbole_h2o.load("bundle").recommend(all_users=True), expected)
    assert len(read_files("bundle")) == 5  # the manifest, and two files for each of two versions


def test_a_failed_refresh_leaves_the_bundle_unchanged(demo_directory, load_demo_model, monkeypatch):
    load_demo_model("RecentPop").export("bundle")
    before, orders, products = (
        read_files("bundle"),
        sorted(demo_directory.glob("orders/*")),
        demo_directory / "products.csv",
    )
    with pytest.raises(UserError, match="Give today's with --categories"):
        recbole_h2o.refresh("bundle", orders)
    with pytest.raises(UserError, match="needs the earlier orders too"):
        recbole_h2o.refresh("bundle", orders[-1], categories=products)
    with pytest.raises(UserError, match="ends at 2026-05"):
        recbole_h2o.refresh("bundle", orders[:-1], categories=products)
    pd.read_csv(products).drop(columns="category").to_csv("bare.csv", index=False)
    with pytest.raises(UserError, match="has no categories"):
        recbole_h2o.refresh("bundle", orders, categories="bare.csv")
    with lock_directory(Path("bundle")), pytest.raises(UserError, match="Another command"):
        recbole_h2o.refresh("bundle", orders, categories=products)

    def raise_disk_full(*arguments):
        raise OSError("No space left")

    monkeypatch.setattr(bundle_module, "write_json", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        recbole_h2o.refresh("bundle", orders, categories=products)
    assert read_files("bundle") == before


@pytest.mark.parametrize("step", ["_verify_checksum", "_require_file"])
def test_a_read_during_a_refresh_returns_the_new_version(step, train_on_demo, load_demo_model, monkeypatch):
    load_demo_model("RecentPop").export("bundle")
    newer, original, calls = (
        load_snapshot(Path(train_on_demo("EASE").run_dir)),
        getattr(bundle_module, step),
        [],
    )

    def call_and_refresh(*arguments):
        result = original(*arguments)
        calls.append(arguments)
        if len(calls) == 2:
            for _ in range(2):  # The second one deletes the files that the reader was about to open.
                bundle_module.replace_bundle(newer, Path("bundle"))
        return result

    monkeypatch.setattr(bundle_module, step, call_and_refresh)
    assert_frame_equal(recbole_h2o.load("bundle").recommend("C1"), load_demo_model("EASE").recommend("C1"))

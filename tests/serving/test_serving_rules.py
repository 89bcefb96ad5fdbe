"""Business rules, exclusions and product columns, from the demo's product file to a refreshed bundle."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from demo_fixtures import FAST_H2OPLUS_SETTINGS, convert_demo
from http_helpers import assert_same_list, create_client
from rules_reference import rerank

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.errors import UserError
from recbole_h2o.storage.results import RANKINGS_FILE, Rankings

RULES = {"max_per": {"category": 2, "brand": 2}, "boost": {"margin": 1}, "diversity": 0.5}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return convert_demo(tmp_path_factory.mktemp("rules"), product_columns=("brand", "margin"))


def run_model(shop, model, **settings):
    settings |= {"epochs": 1, "use_gpu": False, "retrain": False, "checkpoint_dir": str(shop / "runs")}
    config = experiment.configure(model, "shop", overrides={"data_path": shop} | settings)
    return experiment.run(config, reuse=True)


@pytest.fixture(scope="module")
def bundle(shop):
    recbole_h2o.load(run_model(shop, "ItemKNN").run_dir).export(shop / "bundle")
    return shop / "bundle"


@pytest.fixture(scope="module", params=["ItemKNN", "H2OPlus"])
def recommender(request, shop, bundle):
    is_bundled = request.param == "ItemKNN"
    return recbole_h2o.load(
        bundle if is_bundled else run_model(shop, "H2OPlus", **FAST_H2OPLUS_SETTINGS).run_dir
    )


def get_lists(frame):
    return frame.groupby(frame.columns[0], dropna=False, sort=False)["item_id"].agg(list).tolist()


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("recommend", {"users": ["C7", "C8", "unknown"]}),
        ("recommend", {"users": ["C7", "C8"], "seen": "only"}),
        ("recommend", {"users": ["C7"], "items": [f"P{number:03}" for number in range(1, 120, 7)]}),
        ("recommend", {"baskets": {"C7": ["P006"], "web": ["P061"]}, "exclusions": {"web": ["P066"]}}),
        ("recommend", {"history": ["P006"]}),
        ("similar_to", {"ids": ["P006", "P200"]}),
    ],
)
def test_each_type_of_list_equals_the_reference(shop, recommender, method, arguments):
    products = pd.read_csv(shop / "products.csv", index_col="sku")
    columns = {
        name: {item: [cell] for item, cell in products[name].items()} for name in ("category", "brand")
    }
    columns["margin"] = products["margin"].to_dict()
    full = getattr(recommender, method)(k=1000, **arguments)
    expected = [
        rerank(dict(zip(rows["item_id"], rows["score"], strict=True)), 6, columns, **RULES)
        for _, rows in full.groupby(full.columns[0], dropna=False, sort=False)
    ]
    actual = getattr(recommender, method)(k=6, rules=RULES, columns=["margin", "Brand"], **arguments)
    assert get_lists(actual) == expected != [items[:6] for items in get_lists(full)]
    assert (
        actual[["margin", "brand"]].values.tolist()
        == products.loc[actual["item_id"], ["margin", "brand"]].values.tolist()
    )
    scores = actual.merge(full, on=[full.columns[0], "item_id"])
    np.testing.assert_allclose(scores["score_x"], scores["score_y"], rtol=1e-5)


@pytest.mark.parametrize("form", ["dict", "pairs", "frame", "arrow"])
def test_exclusions_remove_items_for_their_user_only(recommender, form):
    first, second = get_lists(recommender.recommend(["C7", "C8"], k=7))
    pairs = [("C7", first[0]), ("C7", first[2]), ("C9", second[0]), ("C7", "gone"), ("nobody", second[0])]
    frame = pd.DataFrame(pairs, columns=["Customer ID", "sku"]).assign(reason="returned").iloc[:, ::-1]
    forms = {"dict": frame.groupby("Customer ID")["sku"].agg(list).to_dict(), "pairs": pairs, "frame": frame}
    result = recommender.recommend(["C7", "C8"], k=5, exclusions=forms.get(form, pa.table(frame)))
    assert get_lists(result) == [[first[1], *first[3:]], second[:5]]
    assert result.attrs["unknown"] == {"exclusions": 1, "exclusions' users": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rules": {"max_per": {"bran": 1}}}, "nearest match is 'brand'"),
        ({"rules": {"boost": {"brand": 1}}}, "numeric product column, and 'brand' has the value 'Alder'"),
        ({"columns": "colour"}, "Unknown product column 'colour'"),
        ({"columns": "score"}, "cannot include 'score'"),
        ({"exclusions": ["P001"]}, "exclusions contains 'P001'"),
        ({"exclusions": {"C7": "gone"}, "strict": True}, "Unknown item 'gone'"),
        ({"users": None, "history": [], "exclusions": {}}, "Give exclude_items"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_list(bundle, arguments, message):
    with pytest.raises(UserError, match=message):
        recbole_h2o.load(bundle).stream(**{"users": "C7"} | arguments)


def test_attributions_follow_the_reranked_list(shop):
    recommender = recbole_h2o.load(run_model(shop, "H2OPlus", **FAST_H2OPLUS_SETTINGS).run_dir)
    expected = recommender.recommend("C7", rules=RULES)
    explained = recommender.recommend("C7", rules=RULES, explain=True, columns="brand")
    totals = explained.groupby("item_id", sort=False)["contribution"].sum()
    assert totals.index.tolist() == expected["item_id"].tolist()
    np.testing.assert_allclose(totals, expected["score"], atol=1e-4)


def test_the_command_equals_python(bundle, shop, command):
    recommender = recbole_h2o.load(bundle)
    item = recommender.recommend("C7", rules=RULES)["item_id"][0]
    Path("exclusions.csv").write_text(f"sku,customer_id\n{item},C7\n")
    options = "--max-per category=2 --max-per brand=2 --boost margin=1 --diversity 0.5 --columns brand,margin"
    options += " --exclusions exclusions.csv"
    command("recommend", bundle, "--all", *options.split(), "--out", "lists.csv")
    expected = recommender.recommend(
        all_users=True, rules=RULES, exclusions={"C7": item}, columns=["brand", "margin"]
    )
    columns = ["user_id", "item_id", "brand", "margin"]
    assert pd.read_csv("lists.csv")[columns].values.tolist() == expected[columns].values.tolist()
    assert "brand  margin  title" in command("recommend", bundle, "--user", "C7", *options.split())
    command("export", bundle, "--product-table", "table.parquet")
    assert (
        pd.read_parquet("table.parquet").values.tolist() == pd.read_csv(shop / "products.csv").values.tolist()
    )


def test_http_equals_python(bundle):
    (client, _), recommender = create_client(bundle), recbole_h2o.load(bundle)
    options, items = {"rules": RULES, "columns": ["brand", "margin"]}, recommender.items[:40]
    for path, body, expected in [
        ("/recommendations", {"user_id": "C7"}, recommender.recommend("C7", **options)),
        ("/basket", {"basket": items[:2]}, recommender.recommend(history=items[:2], **options)),
        ("/buy-again", {"user_id": "C7"}, recommender.recommend("C7", seen="only", **options)),
        ("/rank", {"items": items}, recommender.recommend(history=[], items=items, k=40, **options)),
        ("/related", {"item_id": items[0]}, recommender.similar_to(items[0], **options)),
    ]:
        assert_same_list(client.post(path, json=body | options), expected)


def test_a_run_with_rules_evaluates_the_lists_that_it_serves(shop, bundle):
    plain, result = run_model(shop, "ItemKNN"), run_model(shop, "ItemKNN", rules=RULES)
    assert result.run_dir != plain.run_dir
    assert result.test_result != plain.test_result
    rankings, recommender = (
        Rankings.load(Path(result.run_dir, RANKINGS_FILE)),
        recbole_h2o.load(result.run_dir),
    )
    users = [recommender.users[user - 1] for user in rankings.users]
    expected = [[recommender.items[item - 1] for item in items if item] for items in rankings.items]
    assert get_lists(recommender.recommend(users, k=20, as_evaluated="test")) == expected
    recommender.export("with-rules")
    served, unruled = recbole_h2o.load("with-rules"), recbole_h2o.load(bundle)
    assert served.recommend("C7").equals(unruled.recommend("C7", rules=RULES))
    assert served.recommend("C7", rules={}).equals(unruled.recommend("C7"))


def test_a_run_with_rules_is_not_reused_after_its_columns_change(shop):
    shutil.copytree(shop / "shop", "changed/shop")
    path = Path("changed/shop/shop.item")
    path.write_text(path.read_text().replace("Alder", "Birch"))
    for settings, is_reused in (({}, True), ({"rules": RULES}, False)):
        original, changed = (
            run_model(shop, "ItemKNN", data_path=root, **settings) for root in (shop, "changed")
        )
        assert (original.run_dir == changed.run_dir) == is_reused


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": RULES, "protocol": "sampled"}, "rules needs protocol: full"),
        ({"rules": RULES, "stock": True}, "rules needs a general model"),
        ({"rules": {"boost": {"price": 1}}}, "Unknown field 'price'"),
        ({"rules": {"boost": {"brand": 1}}}, "numeric product column"),
    ],
)
def test_rules_that_cannot_be_evaluated_are_rejected(shop, settings, message):
    with pytest.raises(UserError, match=message):
        run_model(shop, "ItemKNN", **settings)


def test_a_refresh_updates_the_product_columns_and_keeps_them_numeric(shop, bundle):
    shutil.copytree(bundle, "bundle")
    orders, products = sorted(shop.glob("orders/*")), pd.read_csv(shop / "products.csv")
    with pytest.raises(UserError, match="no numbers in the product column margin"):
        recbole_h2o.refresh(
            "bundle", orders, categories=products.assign(margin=["ask", *products["margin"][1:]])
        )
    recbole_h2o.refresh("bundle", orders, categories=products.assign(margin=-products["margin"]))
    assert recbole_h2o.load("bundle").products["margin"].tolist() == (-products["margin"]).tolist()

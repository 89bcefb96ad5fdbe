"""Features and title embeddings in H2OPlus, new products, related items, bundles and refresh."""

import json
import os
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from demo_fixtures import FAST_H2OPLUS_SETTINGS
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from recbole.utils import FeatureType
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.convert.title_embeddings import embed_titles
from recbole_h2o.data.features import compute_content_vectors, normalize_rows
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError
from recbole_h2o.inference import content_similarity
from recbole_h2o.inference.content_similarity import ContentSimilarity
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.models.h2oplus.sources.base import Candidates, GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.content import Content

# User u buys in group u % 3, and item i is in group i % 3. Items 60 to 62 are new.
RNG = np.random.default_rng(0)
ORDERS = pd.DataFrame(
    [(user, 3 * index + user % 3) for user in range(60) for index in RNG.choice(20, 8, replace=False)],
    columns=["user", "item"],
)
VECTORS = RNG.normal(size=(3, 40))[np.arange(63) % 3] + 0.5 * RNG.normal(size=(63, 40))
FEATURES = pd.DataFrame({"item": range(63), "vector": list(VECTORS)}).drop(index=7)
PRODUCTS = pd.DataFrame({"item": range(63), "title": [f"Title{index}" for index in range(63)]})


def train_model(name, **settings):
    settings = (FAST_H2OPLUS_SETTINGS if name == "H2OPlus" else {}) | settings
    overrides = {"data_path": ".", "checkpoint_dir": "runs", "epochs": 1, "use_gpu": False} | settings
    return experiment.run(experiment.configure(name, "shop", overrides=overrides)).run_dir


@pytest.fixture
def data():
    convert_frames(ORDERS, "shop", ".", item_features=FEATURES)
    return open_dataset("shop", ".")


def test_vectors_rank_new_products_in_a_run_and_its_bundle(data, command):
    run_directory = train_model("H2OPlus")
    command("export", run_directory, "--out", "bundle", "--no-stored-lists")
    model = recbole_h2o.load("bundle")
    assert model.recommend([0, 1, 2], items=[60, 61, 62], k=1)["item_id"].tolist() == ["60", "61", "62"]
    assert (model.similar_to([61], k=5)["item_id"].astype(int) % 3 == 1).all()
    assert_frame_equal(model.recommend([0, 1]), recbole_h2o.load(run_directory).recommend([0, 1]))


def test_the_ranker_learns_from_prices_and_explains_with_them():
    """Each user buys within one price range, and the data is too sparse to show that by co-occurrence."""
    rng = np.random.default_rng(0)
    prices = np.repeat(rng.integers(560, size=200), 6) + rng.integers(40, size=1200)
    orders = pd.DataFrame({"user": np.repeat(range(200), 6), "item": prices})
    convert_frames(orders, "shop", ".", item_features=pd.DataFrame({"item": range(600), "price": range(600)}))
    model = recbole_h2o.load(
        train_model("H2OPlus", rank_new_items=True, ranker_passes=10, embeddings_below=0)
    )
    contributions = model.recommend([0, 1, 2], explain=True).groupby("source")["contribution"].sum()
    assert contributions["similar content"] > 0


def test_recbole_models_get_the_features(data):
    dataset = GraphDataset(experiment.configure("Pop", "shop", overrides={"data_path": "."}), data)
    vector = dataset.get_item_feature()["features_vector"][dataset.token2id("item_id", "5")]
    assert_allclose(vector, VECTORS[5], rtol=1e-6)
    assert dataset.field2type["features_vector"] is FeatureType.FLOAT_SEQ
    assert dataset.num("features_vector") == VECTORS.shape[1]


def test_a_single_column_has_the_shape_of_a_recbole_float_field():
    convert_frames(ORDERS, "shop", ".", item_features=pd.DataFrame({"item": range(60), "price": range(60)}))
    dataset = GraphDataset(experiment.configure("Pop", "shop", overrides={"data_path": "."}))
    assert dataset.field2type["features"] is FeatureType.FLOAT
    assert dataset.get_item_feature()["features"].tolist() == [0, *map(int, dataset.prepared.items[1:])]


def test_refresh_needs_the_features_again(data, command):
    command("export", train_model("EASE"), "--out", "bundle")
    with pytest.raises(UserError, match="with --item-features"):
        recbole_h2o.refresh("bundle", ORDERS)
    with pytest.raises(UserError, match=r"has 9 values of item\.features_vector"):
        recbole_h2o.refresh("bundle", ORDERS, item_features=FEATURES.head(9))
    recbole_h2o.refresh("bundle", ORDERS, item_features=FEATURES.replace({"item": {62: 99}}))
    assert recbole_h2o.load("bundle").recommend([2], items=[60, 61, 99], k=1)["item_id"].item() == "99"


@pytest.mark.parametrize("prices", [[5] * 60, range(60)])
def test_constant_and_single_column_features_give_finite_scores(prices):
    convert_frames(ORDERS, "shop", ".", item_features=pd.DataFrame({"item": range(1, 61), "price": prices}))
    model = recbole_h2o.load(train_model("H2OPlus", embeddings_below=0))
    assert np.isfinite(model.recommend([0, 1], k=60)["score"]).all()


def test_neighbour_weights_match_kernel_ridge_regression(data):
    is_trained = np.pad(data.splits["train"].sum(axis=0) > 0, (0, 3))
    vectors = normalize_rows(compute_content_vectors(data.features.values(), is_trained))
    (weights,) = ContentSimilarity(data, is_trained).regress_on_neighbours(np.array([61]), 10).toarray()
    neighbours = np.argsort(-(vectors @ vectors[61]) * is_trained)[:10]
    regression = KernelRidge(alpha=0.2, kernel=lambda left, right: (left @ right + (left @ right) ** 2) / 2)
    expected = regression.fit(vectors[neighbours], np.eye(len(vectors))[neighbours]).predict(vectors[[61]])
    assert_allclose(weights, expected[0], atol=1e-5)


def test_a_large_catalog_compares_each_item_with_a_bounded_number_of_candidates(data, monkeypatch):
    items = np.flatnonzero(data.features["item.features_vector"].is_present)
    is_candidate = np.arange(len(data.served_items)) % 4 > 0
    expected = ContentSimilarity(data, is_candidate).find_neighbours(items, 5).toarray()
    monkeypatch.setattr(content_similarity, "_MAX_COMPARED_ITEMS", 25)
    similarity = ContentSimilarity(data, is_candidate)
    assert_allclose(similarity.find_neighbours(items, 5).toarray(), expected, atol=1e-6)
    monkeypatch.setattr(content_similarity, "_MAX_COMPARED_ITEMS", 4)
    assert similarity.find_neighbours(items, 5).count_nonzero(axis=1).max() == 4


def test_content_features_are_cosines_to_the_history(data, gpu):
    graphs, items = data.graphs, np.arange(1, 61)[None]
    fitted = Content.fit(graphs, None, gpu)
    history = graphs.interactions[[1]]
    source = Content(GraphStatistics(graphs), None, fitted)
    users, candidates = UserBatch(history, history, graphs.links[[1]]), Candidates(items, None, None, None)
    pair, vectors = source.compute_features(users, candidates).pair, source.keys.cpu().numpy()
    cosines = vectors[1:] @ vectors[history.indices].T
    assert_allclose(pair["max"][0], cosines.max(axis=1).clip(min=0), atol=1e-5)
    expected = cosines.sum(axis=1) / np.linalg.norm(vectors[history.indices].sum(axis=0))
    assert_allclose(pair["cosine"][0], expected, atol=1e-5)


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path):
    """huggingface_hub reads XDG_CACHE_HOME too, and its models stay cached between test runs."""
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def encoded_titles(monkeypatch):
    """Replace sentence-transformers by a hash of each title, and collect the titles that it encodes."""
    titles = []

    class HashingModel(torch.nn.Module):
        max_seq_length, default_prompt_name = 8, None

        def __init__(self, name, trust_remote_code):
            super().__init__()
            assert trust_remote_code is False
            self.prompts, self.weight = {}, torch.nn.Buffer(torch.tensor(len(name)))

        def encode(self, batch, **options):
            titles.extend(batch)
            return np.stack([np.random.default_rng(zlib.crc32(title.encode())).random(6) for title in batch])

    monkeypatch.setitem(
        sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=HashingModel)
    )
    return titles


def test_refresh_embeds_only_new_titles(encoded_titles, command):
    convert_frames(ORDERS, "shop", ".", categories=PRODUCTS, options=Options(embed_titles="model"))
    command("export", train_model("EASE"), "--out", "bundle")
    assert sorted(encoded_titles) == sorted(PRODUCTS["title"])
    encoded_titles.clear()
    recbole_h2o.refresh("bundle", ORDERS, categories=PRODUCTS.replace({"Title5": "Renamed", "Title6": ""}))
    assert encoded_titles == ["Renamed"]
    assert embed_titles(["Renamed"], "other weights")[1] == 1


def test_a_later_title_is_not_embedded_in_training_data(encoded_titles):
    orders = ORDERS.sample(frac=1, random_state=0).assign(timestamp=1.6e9 + 3600 * np.arange(len(ORDERS)))
    orders["title"] = "Title" + orders["item"].astype(str)
    orders.iloc[-1] = [0, 999, orders["timestamp"].max(), "Late"]
    convert_frames(orders, "shop", ".", options=Options(embed_titles="model"))
    data = open_dataset("shop", ".")
    for version, is_expected in ((data, False), (data.with_all_splits_in_training(), True)):
        is_present = version.features["item.title_embedding"].is_present
        assert is_present[data.items.index("999")] == is_expected
        assert is_present.tolist() == list(map(bool, version.titles))


def test_embedding_names_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match="needs titles"):
        convert_frames(ORDERS, "shop", ".", options=Options(embed_titles="model"))
    with pytest.raises(UserError, match=r"recbole-h2o\[embeddings\]"):
        convert_frames(ORDERS, "shop", ".", categories=PRODUCTS, options=Options(embed_titles="model"))


def test_embeddings_match_sentence_transformers_by_name_and_by_directory():
    name, titles = "sentence-transformers/all-MiniLM-L6-v2", ["Coffee mug", "Espresso cup", "Garden hose"]
    hub = pytest.importorskip("huggingface_hub")
    try:
        # Offline, this fails at once, where loading even a cached model retries for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "model.safetensors"))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(name)
    products = pd.DataFrame({"item": [0, 1, 10], "title": titles})
    convert_frames(ORDERS, "shop", ".", categories=products, options=Options(embed_titles=name))
    vectors = open_dataset("shop", ".").features["item.title_embedding"].values[1:4]
    assert_allclose(vectors, model.encode(titles), atol=1e-4)

    model.save("model")
    assert_allclose(embed_titles(titles, "model")[0], vectors, atol=2e-4)
    modules = json.loads(Path("model/modules.json").read_text())
    modules[0]["type"] = "custom.Module"
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/custom.py").write_text("open('executed', 'w')")
    with pytest.raises(UserError, match="never runs a model's own code"):
        embed_titles(titles, "model")
    assert not Path("executed").exists()


def test_tf_idf_equals_scikit_learn():
    words = ["Tea", "tea,", "GREEN", "café", "İstanbul", "2kg", "a_b", "x-ray", "茶", "", "category"]
    rng = np.random.default_rng(0)
    titles = [" ".join(rng.choice(words, rng.integers(7))) for _ in range(200)]
    categories = [list(rng.choice(["Tea", "Hot drinks"], rng.integers(3), replace=False)) for _ in titles]
    tokenize = TfidfVectorizer(token_pattern=r"\w+").build_analyzer()
    terms = [
        tokenize(title) + [f"category {name}" for name in names]
        for title, names in zip(titles, categories, strict=True)
    ]
    expected = TfidfVectorizer(analyzer=list, dtype=np.float32).fit_transform([["the padding"], *terms[1:]])
    data = SimpleNamespace(served_titles=titles, served_categories=categories)
    actual = content_similarity._compute_tf_idf(data)
    assert actual.dtype == np.float32
    assert_allclose(actual.toarray(), expected.toarray(), rtol=1e-6)

"""Item and user features, from users' files to the arrays that a model gets."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from run_helpers import ID_HEADER, make_id_pairs, write_atomic_file

from recbole_h2o.convert import Options, Reading, convert_files, convert_frames
from recbole_h2o.data.features import Feature, compute_content_vectors
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError

ORDERS = pd.DataFrame({"user": list("uuvvw"), "item": list("abbca")})
VECTORS = {"c": [1.5, -2], "a": [0.25, 1e-5], "new": [3, 4]}
EXPECTED = [[0, 0], [0.25, 1e-5], [0, 0], [1.5, -2], [3, 4]]  # the padding, a, b, c and new


def convert(**arguments):
    options = Options(ratios=(100, 0, 0))
    record = convert_files("table", ORDERS, "data", ".", options=options, overwrite=True, **arguments)
    return record, open_dataset("data", ".")


def assert_expected_vectors(data):
    (feature,) = data.features.values()
    assert data.served_items[1:] == ["a", "b", "c", "new"]
    assert_array_equal(feature.values, np.float32(EXPECTED))
    assert feature.is_present.tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(
    "text",
    [
        "item_id,x,y\nc,1.5,-2\na,.25,1e-5\nb,,\nnew,3,4\n,,\n",
        ",sku,name,x,y\n0,c,Cup,1.5,-2\n1,a,1984,.25,1e-5\n2,new,Hat,3,4\n",
        "id;x;y\nc;1,5;-2\na;0,25;0,00001\nnew;3;4\n",
        'id,v\nc,"[1.5, -2]"\na,"[0.25, 1e-05]"\nb,[]\nnew,"[3, 4]"\n',
        'id,v\nc,"[ 1.5\n -2. ]"\na,[2.5e-01 1.0e-05]\nb,\nnew,[3. 4.]\n',
        "id\tv\nc\t{1.5,-2}\na\t{0.25,0.00001}\nnew\t{3,4}\n",
        "id;v\nc;1,5 -2\na;0,25 0,00001\nnew;3 4\n",
        "id;v\nc;['1.5', '-2']\na;['0.25', '1e-5']\nnew;['3', '4']\n",
        "id,v\nc,1.5|-2\na,0.25|0.00001\nnew,3|4\n",
        "item_id:token\tv:float_seq\nc\t1.5 -2\na\t0.25 1e-5\nnew\t3 4\n",
    ],
)
def test_text_forms_give_the_same_vectors(write_file, text):
    assert_expected_vectors(convert(item_features=write_file("features.csv", text))[1])


@pytest.mark.parametrize("suffix", [None, "parquet", "jsonl"])
@pytest.mark.parametrize("has_vector_column", [True, False])
def test_typed_tables_give_the_same_vectors(suffix, has_vector_column):
    vectors = pd.Series({item: np.float32(vector) for item, vector in VECTORS.items()} | {"b": None})
    frame = vectors.to_frame("v") if has_vector_column else pd.DataFrame(VECTORS).T.reindex(vectors.index)
    source = frame = frame.rename(columns=str).rename_axis("item")
    if suffix == "parquet":
        frame.to_parquet(source := "features.parquet")
    elif suffix:
        frame.reset_index().to_json(source := "features.jsonl", orient="records", lines=True)
    assert_expected_vectors(convert(item_features=source)[1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("id,x,y\na,1,2\nb,NaN,3\n", "line 3, column 'x': 'NaN' of the id 'b' is not a finite"),
        ("id,x,y\na,1,2\nb,,3\n", "line 3, column 'x': '' of the id 'b' is not a finite"),
        ("id,x\na,1\nb,1e99\n", "of the id 'b' is too large"),
        ("id,x\na,1\nb,2\nc,2o\n", "line 4, column 'x': '2o' is not a number"),
        ("id,v\na,1 2\nb,1 2 3\nc,3 4\n", "of the id 'b' has 3 numbers, and most vectors have 2"),
        ("id,v\na,[1 2]\nb,[nan 2]\n", "line 3, column 'v': 'nan' of the id 'b'"),
        ("id,v\na,[1 2 ... 8 9]\n", "'...' is not a number"),
        ("id,x\na,1\nb,2\na,3\n", "line 4, column 'id': 'a' is listed again"),
        ("id,x\na,1\n,2\n", "line 3, column 'id': '' is an empty item id"),
        ("id,x\na,1\nTotal,1\n", "'Total' looks like a row of totals"),
        ("id,x,y\na,$1.50,2\nb,$3,4\n", "'$1.50' is not a number"),
        ("id,name\na,Cup\n", "no column of numbers or vectors"),
        ("id,x\nA,1\nB,2\n", "name no item of the interactions"),
        ({"id": ["a", "b"], "v": [[1, 2], [np.nan, 2]]}, "of the id 'b' is NaN"),
        ({"id": ["a", "b"], "v": [[1, 2], [np.inf, 2]]}, "of the id 'b' is too large"),
        ({"id": ["a", "b"], "x": [1, np.nan], "y": [1, 2]}, "of the id 'b' is NaN"),
        ({"id": ["a", "b", "c"], "v": [[1, 2], [1], [3, 4]]}, "of the id 'b' has 1 numbers"),
    ],
)
def test_invalid_features_are_rejected_by_name(write_file, source, message):
    source = write_file("features.csv", source) if isinstance(source, str) else pd.DataFrame(source)
    with pytest.raises(UserError, match=re.escape(message)):
        convert(item_features=source)


def test_models_get_aligned_z_scores_and_ids():
    users = pd.DataFrame({"login": ["w", "u", "x"], "age": [20, 40, 99], "member": [True, False, True]})
    items = pd.DataFrame({"item": list("abcd"), "price": [1e6, 2e6, 3e6, 9e9], "title": list("wxyz")})
    reading = Reading(columns={"user-features-id": "login"})
    record, data = convert(item_features=items, user_features=users, reading=reading)
    graphs = data.graphs
    assert (graphs.user_ids[1:], graphs.item_ids[1:]) == (list("uvw"), list("abc"))
    assert_array_equal(graphs.features["user.features"].values, [[0, 0], [40, 0], [0, 0], [20, 1]])
    assert_allclose(graphs.user_features, [[0, 0], [1, -1], [0, 0], [-1, 1]])
    assert_allclose(graphs.item_features[:, 0], [0, -(1.5**0.5), 0, 1.5**0.5], rtol=1e-6)
    assert data.available_inputs == ["item_features", "user_features"]
    assert record["sources"][1]["unused_columns"] == ["title"]
    assert data.select_users(np.array([3])).features["user.features"].values[1].tolist() == [20, 1]


def test_a_product_file_decides_which_items_are_new():
    products = pd.DataFrame({"item": ["a", "new"], "title": ["Cup", "Hat"]})
    features = pd.DataFrame({"item": ["a", "new", "discontinued"], "price": [1, 2, 3]})
    assert convert(item_features=features, categories=products)[1].cold_items.ids == ["new"]


def test_features_are_fingerprinted_and_stored(tmp_path):
    _, data = convert(item_features=pd.DataFrame({"item": ["a", "b"], "price": [1, 2]}))
    without_features = open_dataset("data", ".", feature_fields=[])
    changed = convert(item_features=pd.DataFrame({"item": ["a", "b"], "price": [1, 3]}))[1]
    assert len({data.fingerprint, without_features.fingerprint, changed.fingerprint}) == 3
    assert without_features.fingerprint == convert()[1].fingerprint
    data.save(tmp_path / "data.safetensors")
    assert PreparedData.load(tmp_path / "data.safetensors").fingerprint == data.fingerprint


def test_the_command_adds_features_to_any_format(run_convert, write_file):
    features = write_file("features.txt", "7 0.5 1.5\n8 2.5 3.5\n")
    result = run_convert("adjacency", write_file("train.txt", "1 7 8\n2 8\n"), "--item-features", features)
    assert result.get_rows("item") == [("7", "0.5|1.5"), ("8", "2.5|3.5")]


def test_undated_features_are_named_under_a_temporal_split():
    orders = pd.DataFrame(make_id_pairs(), columns=["user", "item"]).sample(frac=1, random_state=0)
    orders["timestamp"] = 1.6e9 + 3600 * np.arange(len(orders))
    convert_frames(orders, "data", ".", item_features=pd.DataFrame({"item": ["i1"], "sales": [5]}))
    assert open_dataset("data", ".").undated_side_information == ["item.features"]


def open_atomic_dataset(rows, fields=("price", "v")):
    write_atomic_file("atomic", "inter", ID_HEADER, make_id_pairs())
    write_atomic_file("atomic", "item", "item_id:token price:float v:float_seq brand:token", rows)
    return open_dataset("atomic", "dataset", feature_fields=list(fields))


def test_float_fields_of_atomic_files_are_features_once_named():
    rows = [("i1", 2.5, "1 2", "x"), ("i1", 2.5, "1 2", "y"), ("i0", "", "3  4", "x")]
    data = open_atomic_dataset(rows)
    assert data.items[1:3] == ["i0", "i1"]
    assert data.features["item.price"].is_present[1:4].tolist() == [False, True, False]
    assert data.features["item.v"].values[1:4].tolist() == [[3, 4], [1, 2], [0, 0]]
    assert not open_atomic_dataset(rows, ()).features
    with pytest.raises(UserError, match="brand has the type token"):
        open_atomic_dataset(rows, ["brand"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("i3", "nan", "1 2", ""), "line 4: price of the item 'i3' is not finite"),
        (("i3", 1, "1,2", ""), "line 4: v of the item 'i3' is not finite"),
        (("i3", 1, "1 2 3", ""), "line 4: v of the item 'i3' does not have 2 numbers"),
        (("i1", 9, "1 2", ""), "line 4: price of the item 'i1' is given again"),
    ],
)
def test_invalid_atomic_fields_are_rejected_by_name(row, message):
    with pytest.raises(UserError, match=message):
        open_atomic_dataset([("i1", 1, "1 2", ""), ("i2", 1, "1 2", ""), row])


@pytest.mark.parametrize("column_count", [1, 5, 40])
def test_content_cosines_ignore_units_and_untrained_rows(column_count):
    rng = np.random.default_rng(0)
    values, is_trained = rng.normal(size=(90, column_count)), np.arange(90) < 80
    rescaled = (values + 5) * 10.0 ** rng.integers(-6, 7, column_count)
    rescaled[-1] = 1e12

    def compute_products(values):
        vectors = compute_content_vectors([Feature(np.float32(values), np.arange(90) > 0)], is_trained)[:-1]
        return vectors @ vectors.T

    products = compute_products(values)
    assert_allclose(compute_products(rescaled), products, atol=1e-4)
    assert not products[0].any()
    assert_allclose(products.diagonal()[1:], (column_count / 64) ** 0.5, rtol=1e-4)


def test_one_column_orders_neighbours_by_value():
    is_present = np.ones(50, dtype=bool)
    vectors = compute_content_vectors(
        [Feature(np.float32(1.5 ** np.arange(50))[:, None], is_present)], is_present
    )
    assert (np.diff(vectors[:20] @ vectors[0]) < 0).all()

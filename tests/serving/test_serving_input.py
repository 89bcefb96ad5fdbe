"""Every form of input to `recommend` is used or rejected."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import recbole_h2o
from recbole_h2o.convert import convert_frames
from recbole_h2o.errors import UserError

pl = pytest.importorskip("polars")

DRINKS, TOYS = ["tea", "book", "jam", "cocoa", "coffee", "juice"], [str(number) for number in range(1, 7)]


@pytest.fixture(scope="module")
def train_on_orders(train_run, tmp_path_factory):
    """Odd users order drinks and even users toys. An empty cell makes the user column float."""
    rows = [
        (user, (TOYS, DRINKS)[user % 2][(user // 2 + step) % 6]) for user in range(1, 61) for step in range(4)
    ]
    orders = pd.DataFrame(rows, columns=["user_id", "item_id"]).astype({"user_id": float})
    products = pd.DataFrame(
        [(item, f"Fresh {item}", "Drinks") for item in DRINKS]
        + [(item, f"Robot {item}", "Toys") for item in TOYS]
        + [
            ("new tea", "Green tea", "Drinks"),
            ("new toy", "Robot 3 deluxe", "Toys"),
            ("odd", "Xyz", "Other"),
        ],
        columns=["item_id", "title", "category"],
    )
    directory = tmp_path_factory.mktemp("input")
    convert_frames(orders, "input", directory, categories=products)
    return lambda model: train_run(model, "input", data_path=str(directory))


@pytest.fixture(scope="module")
def model(train_on_orders):
    return recbole_h2o.load(train_on_orders("EASE"))


@pytest.fixture
def recommend(train_on_orders, command):
    def run_command(*arguments, **files):
        for name, content in files.items():
            Path(name).write_text(content)
        command("recommend", train_on_orders("EASE"), *arguments, "--k", 99, "--out", "out.parquet")
        return pd.read_parquet("out.parquet")

    return run_command


@pytest.mark.parametrize(
    "ids",
    [
        [1.0, 2],
        [np.float32(1), " 2 ", None],
        np.array([1, np.nan, 2]),
        np.array([[1], [2]]),
        pd.Series([1, None, 2], dtype="Int64").unique(),
        pd.Series([1.0, 2.0], index=[5, 6]),
        pd.DataFrame({"id": [1, 2]}),
        pl.DataFrame({"id": [1.0, None, 2.0]}),
        pl.Series(["1", "2"]),
        pa.table({"id": [1, 2]}),
        pa.record_batch({"id": ["1", "2"]}),
        pa.chunked_array([[1.0, None], [2.0]]),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_containers_give_their_values_as_convert_frames_stores_them(ids, model):
    for request in (
        lambda ids: model.recommend(ids, strict=True),
        lambda ids: model.recommend(history=ids, strict=True),
        lambda ids: model.recommend(baskets={3.0: ids}, strict=True),
        lambda ids: model.recommend("3", exclude_items=ids, k=99, strict=True),
        lambda ids: model.recommend("3", items=ids, strict=True),
        lambda ids: model.similar_to(ids, strict=True),
    ):
        assert_frame_equal(request(ids), request(["1", "2"]))


@pytest.mark.parametrize(
    "ids, message",
    [
        *(
            (create_table({"id": [1], "stock": [2]}), "has 2 columns")
            for create_table in (pd.DataFrame, pl.DataFrame, pa.table)
        ),
        ({"id": [1]}, "cannot be a dict"),
        ([("1",), ("2",)], "contains a tuple"),
    ],
)
def test_ambiguous_containers_are_rejected(ids, message, model):
    with pytest.raises(UserError, match=f"exclude_items {message}"):
        model.recommend("1", exclude_items=ids)


def test_repeated_id_and_file_options_accumulate(recommend):
    frame = recommend(
        *("--user", "1,3", "--user", "5", "--users-file", "a", "--users-file", "b"),
        *("--items", "5", "--items-file", "c", "--items-file", "d"),
        *("--exclude-items-file", "e", "--exclude-items-file", "f"),
        **{"a": "7\n", "b": "9\n", "c": "1\n2\n", "d": "3\n4\n", "e": "1\n", "f": "3\n"},
    )
    assert list(frame["user_id"].unique()) == ["1", "3", "5", "7", "9"]
    assert set(frame["item_id"]) == {"2", "4", "5"}


def test_repeated_basket_files_accumulate(recommend, model):
    frame = recommend("--baskets", "a", "--baskets", "b", a="user,item\nx,1\ny,2\n", b="user,item\nx,tea\n")
    assert_frame_equal(frame, model.recommend(baskets={"x": ["1", "tea"], "y": ["2"]}, k=99))


@pytest.mark.parametrize(
    "content", ["tea\nbook\njam\n", "book\ntea\njam\n", "sku\ntea\nbook\njam\n", "tea\nsku\nbook\njam\n"]
)
def test_a_known_id_is_never_a_header(content, recommend):
    assert set(recommend("--new", "--items-file", "a", a=content)["item_id"]) == {"tea", "book", "jam"}


def test_a_known_id_is_never_a_header_of_several_columns(recommend):
    frame = recommend("--new", "--items-file", "a", "--item-column", 1, a="book,3\ntea,5\n")
    assert set(frame["item_id"]) == {"book", "tea"}
    with pytest.raises(UserError, match="--item-column"):
        recommend("--new", "--items-file", "a", a="book,red\ntea,green\n")
    with pytest.raises(UserError, match="--item-column"):
        recommend("--baskets", "a", a="visitor,book\nann,tea\n")
    frame = recommend("--new", "--items-file", "a", "--item-column", "book", a="book,colour\ntea,green\n")
    assert set(frame["item_id"]) == {"tea"}


@pytest.mark.parametrize("name", ["EASE", "H2OPlus", "H2OGNN"])
def test_a_product_with_no_order_counts_through_its_description(name, train_on_orders):
    model = recbole_h2o.load(train_on_orders(name))
    frame = model.recommend(
        baskets={"x": ["new tea"], "y": ["new toy"], "2": ["new tea"], "z": ["odd"]}, k=99
    )
    expected = model.recommend(baskets={"x": ["tea"], "y": ["3"], "2": ["tea"], "z": []}, k=99)
    merged = frame.merge(expected, on=["user_id", "item_id"])
    np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=1e-5)
    assert frame.groupby("user_id")["basis"].first().to_dict() == {
        **dict.fromkeys("xy2", "model"),
        "z": "popularity",
    }
    items = set(frame["item_id"][frame["user_id"] == "x"])
    assert "tea" in items and "new tea" not in items
    if name != "EASE":
        attributions = model.recommend(history="new tea", explain=True, k=99).groupby("item_id")
        np.testing.assert_allclose(
            attributions["contribution"].sum(), attributions["score"].first(), atol=1e-4
        )


@pytest.mark.parametrize("name", ["EASE", "H2OPlus"])
def test_no_match_gives_an_empty_result_and_a_count_unless_strict(name, train_on_orders, caplog):
    model, filters = recbole_h2o.load(train_on_orders(name)), {"categories": "Toys", "items": ["tea"]}
    frame = model.similar_to("absent")
    assert_frame_equal(frame, model.similar_to("tea").iloc[:0])
    assert frame.attrs == {"unknown": {"similar_to": 1}, "allowed_item_count": 15}
    for request in (model.recommend, model.similar_to):
        frame = request("1", **filters)
        assert_frame_equal(frame, request("1").iloc[:0])
        assert frame.attrs["allowed_item_count"] == 0
        with pytest.raises(UserError, match="No item passes"):
            request("1", **filters, strict=True)
    assert "0 of 15 items pass" in caplog.text
    with pytest.raises(UserError, match="Unknown item 'absent'"):
        model.similar_to("absent", strict=True)


@pytest.mark.parametrize("option", ["--users-file", "--baskets", "--items-file", "--exclude-items-file"])
def test_an_input_file_is_never_overwritten(option, train_on_orders, command):
    Path("ids.csv").write_text("user,item\n1,tea\n")
    with pytest.raises(UserError, match="input"):
        command(
            "recommend",
            train_on_orders("EASE"),
            option,
            "ids.csv",
            *["--all"] * ("items" in option),
            "--out",
            "ids.csv",
        )
    assert Path("ids.csv").read_text() == "user,item\n1,tea\n"


def test_the_command_writes_an_empty_result(recommend):
    assert recommend("--all", "--category", "Toys", "--items", "tea").empty
    assert recommend("--similar-to", "").empty


def test_titles_and_category_filters_include_the_held_out_windows(train_run, tmp_path):
    rows = [(day % 10, f"i{day % 7}", 1.7e9 + day * 86400, "Old title", "Old") for day in range(60)]
    rows.append((0, "late", 1.7e9 + 60 * 86400, "Late title", "Late"))
    orders = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "title", "category"])
    convert_frames(orders, "dated", tmp_path)
    model = recbole_h2o.load(train_run("Pop", "dated", data_path=str(tmp_path)))
    assert model.recommend("1", categories="Late")["title"].tolist() == ["Late title"]

"""Under a split by time, side information counts from its timestamp."""

from datetime import date

import pandas as pd
import pytest

from recbole_h2o.convert.conversion import convert_frames
from recbole_h2o.convert.options import Options, Reading
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError

DATES = Options(valid_from=date(2026, 5, 1), test_from=date(2026, 6, 1))
ORDERS = pd.DataFrame(
    [
        ("a", "tea", "2026-04-01", "Tea", "Drinks"),
        ("b", "tea", "2026-04-02", "Tea", "Drinks"),
        ("c", "jam", "2026-04-03", "Jam", "Food"),
        ("a", "jam", "2026-05-10", "Red jam", "Breakfast"),
        ("b", "jam", "2026-05-11", "Red jam", "Breakfast"),
        ("c", "mug", "2026-06-10", "Mug", "Accessories"),
    ],
    columns=["user", "item", "date", "title", "category"],
)
PLAIN_ORDERS = ORDERS[["user", "item", "date"]]


def list_stages(data):
    """Return the data that selection, retraining and a refit learn from."""
    return [data, data.with_validation_in_training(), data.with_all_splits_in_training()]


def list_links(data):
    return {
        data.users[source] + data.users[target] for source, target in zip(*data.links.nonzero(), strict=True)
    }


def write_atomic_files(directory, **contents):
    (directory / "data").mkdir()
    interactions = "user_id:token item_id:token timestamp:float\n"
    splits = {"train": "a x 1\nb x 2\nc y 3\n", "valid": "a y 10\n", "test": "b y 20\n"}
    contents |= {f"{split_name}.inter": interactions + lines for split_name, lines in splits.items()}
    for suffix, text in contents.items():
        (directory / "data" / f"data.{suffix}").write_text(text.replace(" ", "\t"))


def test_descriptions_among_the_interactions_count_from_their_timestamps(tmp_path):
    reading = Reading(columns={"title": "title", "category": "category"})
    convert_frames(ORDERS, "data", tmp_path, options=DATES, reading=reading)
    loaded = open_dataset("data", tmp_path)
    loaded.save(tmp_path / "saved")
    for data in (loaded, PreparedData.load(tmp_path / "saved")):
        assert data.fingerprint == loaded.fingerprint
        assert data.undated_side_information == []
        assert [stage.titles[1:] for stage in list_stages(data)] == [
            ["Jam", "", "Tea"],
            ["Red jam", "", "Tea"],
            ["Red jam", "Mug", "Tea"],
        ]
        assert [stage.relations["categories"].labels for stage in list_stages(data)] == [
            ["Drinks", "Food"],
            ["Breakfast", "Drinks", "Food"],
            ["Accessories", "Breakfast", "Drinks", "Food"],
        ]


def test_later_lines_do_not_decide_whether_a_column_describes_items(tmp_path):
    noise = [(f"u{index}", "tea", "2026-06-20", f"Review {index}", f"Label {index}") for index in range(20)]
    convert_frames(
        pd.concat([ORDERS, pd.DataFrame(noise, columns=ORDERS.columns)]), "data", tmp_path, options=DATES
    )
    data = open_dataset("data", tmp_path)
    assert data.relations["categories"].labels == ["Drinks", "Food"]
    assert data.titles[1:] == ["Jam", "", "Tea"]
    assert data.with_all_splits_in_training().titles[-1] == "Tea"


def test_descriptions_after_until_are_dropped(tmp_path):
    late = pd.DataFrame([("a", "tea", "2026-08-01", "Tea", "Sale")], columns=ORDERS.columns)
    options = Options(valid_from=DATES.valid_from, test_from=DATES.test_from, until=date(2026, 6, 30))
    reading = Reading(columns={"category": "category"})
    convert_frames(pd.concat([ORDERS, late]), "data", tmp_path, options=options, reading=reading)
    labels = open_dataset("data", tmp_path).with_all_splits_in_training().relations["categories"].labels
    assert labels == ["Accessories", "Breakfast", "Drinks", "Food"]


def test_converted_links_count_from_their_earliest_timestamp(tmp_path):
    links = pd.DataFrame(
        # The first is later than every training interaction, and the third precedes every validation one.
        [
            ("a", "b", "2026-04-30"),
            ("b", "a", "2026-06-15"),
            ("a", "c", "2026-05-01"),
            ("b", "c", "2026-06-01"),
        ],
        columns=["source", "target", "date"],
    )
    record = convert_frames(PLAIN_ORDERS, "data", tmp_path, links=links, options=DATES)
    assert record["undated_side_information"] == []
    assert [list_links(stage) for stage in list_stages(open_dataset("data", tmp_path))] == [
        {"ab", "ba"},
        {"ab", "ba", "ac", "ca"},
        {"ab", "ba", "ac", "ca", "bc", "cb"},
    ]


def test_a_dated_product_file_counts_from_its_timestamps(tmp_path):
    products = pd.DataFrame(
        [("tea", "Drinks", ""), ("jam", "Food", "2026-05-20"), ("pot", "Pots", "2026-06-20")],
        columns=["item", "category", "created_at"],
    )
    convert_frames(PLAIN_ORDERS, "data", tmp_path, categories=products, options=DATES)
    data = open_dataset("data", tmp_path)
    assert data.undated_side_information == ["categories"]
    assert data.served_items[1:] == ["jam", "mug", "tea", "pot"]
    assert [stage.served_categories[1:] for stage in list_stages(data)] == [
        [[], [], ["Drinks"], []],
        [["Food"], [], ["Drinks"], []],
        [["Food"], [], ["Drinks"], ["Pots"]],
    ]


@pytest.mark.parametrize(
    ("options", "expected"), [(DATES, ["links", "categories"]), (Options(split="ratio"), [])]
)
def test_undated_side_information_is_reported_under_a_split_by_time(tmp_path, options, expected):
    links = pd.DataFrame({"source": ["a"], "target": ["b"]})
    products = pd.DataFrame({"item": ["tea"], "category": ["Drinks"]})
    record = convert_frames(PLAIN_ORDERS, "data", tmp_path, links=links, categories=products, options=options)
    data = open_dataset("data", tmp_path)
    assert data.undated_side_information == expected
    assert data.later_side_information == {}
    for notes in (record["notes"], data.notes):
        assert any("no timestamps: links, categories." in note for note in notes) == bool(expected)


def test_timestamp_fields_of_handmade_files_are_applied(tmp_path):
    write_atomic_files(
        tmp_path,
        net="source_id:token target_id:token timestamp:float\na b 9\na c 10\nb c 20\nc a \n",
        item="item_id:token genre:token timestamp:float\nx old 0\ny new 15\n",
    )
    data = open_dataset("data", tmp_path)
    assert data.undated_side_information == ["links"]
    assert [list_links(stage) for stage in list_stages(data)] == [
        {"ab", "ca"},
        {"ab", "ca", "ac"},
        {"ab", "ca", "ac", "bc"},
    ]
    labels = [stage.relations["categories"].labels for stage in list_stages(data)]
    assert labels == [["old"], ["new", "old"], ["new", "old"]]


@pytest.mark.parametrize("field_type", ["float", "float_seq"])
@pytest.mark.parametrize("settings", [{"extra_relations": ["text_emb"]}, {"CATEGORY_FIELD": "text_emb"}])
def test_a_float_field_is_rejected_as_a_relation(tmp_path, field_type, settings):
    write_atomic_files(tmp_path, item=f"item_id:token text_emb:{field_type}\nx 0.25\ny 0.5\n")
    with pytest.raises(UserError, match=f"data.item: text_emb has the type {field_type},"):
        open_dataset("data", tmp_path, **settings)


def test_ambiguous_product_timestamps_name_the_option_that_ignores_them(tmp_path):
    products = pd.DataFrame({"item": ["tea"], "category": ["Drinks"], "created_at": ["03/04/2020"]})
    with pytest.raises(UserError, match="--category-time-column none"):
        convert_frames(PLAIN_ORDERS, "data", tmp_path, categories=products, options=DATES)

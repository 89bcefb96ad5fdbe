import hashlib
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError

IDS = st.sampled_from(["007", "7", "NA", "null", '"q', '"q"', 'a"b', "東", "a b", "90000000000000001"])
ROWS = st.lists(st.tuples(IDS, IDS, st.integers(1, 5), st.integers(1, 4)), min_size=15, max_size=60)
NAMES = st.text('a |;^~,"', min_size=1, max_size=4).map(str.strip).filter(bool)
# Two users who each rate items 0 to 9, one a day; b starts after a has finished.
TWO_USERS = "user,item,time\n" + "".join(f"{'ab'[day // 10]},{day % 10},{day}\n" for day in range(20))


def compute_expected_pairs(rows, min_rating, min_user_count, min_item_count):
    pairs = {(user, item) for user, item, rating, _ in rows if rating >= min_rating}
    while True:
        users, items = Counter(user for user, _ in pairs), Counter(item for _, item in pairs)
        kept = {
            (user, item)
            for user, item in pairs
            if users[user] >= min_user_count and items[item] >= min_item_count
        }
        if kept == pairs:
            return pairs
        pairs = kept


def list_entries(matrix, rows, columns):
    return [(rows[row], columns[column]) for row, column in zip(*matrix.nonzero(), strict=True)]


@given(
    ROWS, st.lists(st.tuples(IDS, IDS)), st.lists(st.tuples(IDS, NAMES)), st.integers(1, 3), st.integers(0, 2)
)
def test_loaded_data_equals_a_set_based_reference_in_any_row_order(
    rows, links, item_categories, min_rating, min_count
):
    user, item, *_ = rows[0]
    links, item_categories = [*links, (user, user)], [*item_categories, (item, "x")]
    expected = compute_expected_pairs(rows, min_rating, min_count, 3 - min_count)
    options = Options(
        min_rating=min_rating, min_user_count=min_count, min_item_count=3 - min_count, split="ratio"
    )

    def run_conversion(out, step):
        category_lists = [(item, [name]) for item, name in item_categories[::step]]
        return convert_frames(
            pd.DataFrame(rows[::step], columns=["user", "item", "rating", "time"]),
            "data",
            out,
            links=pd.DataFrame(links[::step], columns=["source", "target"]),
            categories=pd.DataFrame(category_lists, columns=["item", "category"]),
            options=options,
        )

    with tempfile.TemporaryDirectory() as out:
        if not expected:
            with pytest.raises(UserError, match="No interactions are left"):
                run_conversion(out, 1)
            return
        record = run_conversion(out, 1)
        assert run_conversion(Path(out) / "reversed", -1) == record
        data = open_dataset("data", out)
    loaded_pairs = [
        pair for split in data.splits.values() for pair in list_entries(split, data.users, data.items)
    ]
    assert sorted(loaded_pairs) == sorted(expected)
    assert not any("Dropped" in note for note in data.notes)
    users, items = map(set, zip(*expected, strict=True))
    valid_links = {(a, b) for a, b in links if a != b and {a, b} <= users}
    assert set(list_entries(data.links, data.users, data.users)) == valid_links | {
        (b, a) for a, b in valid_links
    }
    relation = data.relations["categories"]
    assert set(list_entries(relation.members, data.items, relation.labels)) == {
        pair for pair in item_categories if pair[0] in items
    }
    final_row_counts = {step["table"]: step["rows"] for step in record["steps"]}
    assert final_row_counts == {
        "interactions": len(loaded_pairs),
        "links": data.links.nnz,
        "categories": sum(map(len, data.served_categories)),
    }


def test_each_step_reports_what_it_dropped(write_file, run_convert):
    rows = "a,x,1,1\na,x,3,2\na,x,4,2\na,x,5,3\na,y,5,1\nb,x,5,1\nb,y,5,1\nc,x,5,1\n"
    source = write_file("rows.csv", "user,item,rating,time\n" + rows)
    links = write_file("links.csv", "from,to\na,b\na,b\na,a\na,c\n")
    arguments = [
        "table",
        source,
        "--links",
        links,
        "--min-rating",
        2,
        "--min-user-count",
        2,
        "--split",
        "ratio",
    ]
    result = run_convert(*arguments)
    assert result.interactions[0] == ("a", "x", "4", "2")
    assert [result.get_dropped_count("interactions", step) for step in ("below 2", "repeat", "under 2")] == [
        1,
        2,
        1,
    ]
    assert [result.get_dropped_count("links", step) for step in ("no interactions", "self", "repeat")] == [
        1,
        1,
        1,
    ]
    assert "-2  repeating a user and item" in result.output
    assert result.record["sources"][0]["sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert result.get_rows("net") == [("a", "b"), ("b", "a")]
    assert run_convert(*arguments, "--directed-links").get_rows("net") == [("a", "b")]


@pytest.mark.parametrize(
    ("options", "valid", "test"),
    [
        ("--split time", [8, 18], [9, 19]),
        ("--split time --ratios 60/20/20", [6, 7, 16, 17], [8, 9, 18, 19]),
        ("--split global-time", [16, 17], [18, 19]),
        ("--split leave-one-out", [8, 18], [9, 19]),
    ],
)
def test_temporal_splits_hold_out_the_latest_interactions(options, valid, test, write_file, run_convert):
    result = run_convert("table", write_file("rows.csv", TWO_USERS), *options.split())
    assert [
        [int(row[2]) for row in result.get_rows(f"{split_name}.inter")] for split_name in ("valid", "test")
    ] == [
        valid,
        test,
    ]


def test_the_seed_alone_decides_a_random_split(write_file, run_convert):
    first, second = (
        run_convert("table", write_file(f"{directory}/rows.csv", TWO_USERS), "--split", "ratio")
        for directory in "ab"
    )
    assert (first.files, first.record) == (second.files, second.record)
    assert Counter(row[0] for row in first.get_rows("train.inter")) == {"a": 8, "b": 8}
    assert (
        run_convert("table", write_file("rows.csv", TWO_USERS), "--split", "ratio", "--seed", 1).files
        != first.files
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--min-rating 3", "needs a rating column"),
        ("--split time --time-column none", "needs a time column"),
        ("--until 2018-01-01", "needs dates or Unix times"),
        (
            "--min-user-count 11",
            "No training rows are left: 20 read.*16 of a user with under 11 training rows",
        ),
        ("--split leave-on-out", "nearest match is 'leave-one-out'"),
        ("--ratios 80/20", "--ratios takes"),
        ("--link-weight-column time", "--link-weight-column applies to none of the files"),
        ("--top-tags 5", "for the format lastfm"),
        ("--encoding utf-99", "Unknown --encoding"),
    ],
)
def test_invalid_options_are_rejected(options, message, write_file, run_convert):
    with pytest.raises(UserError, match=message):
        run_convert("table", write_file("rows.csv", TWO_USERS), *options.split())


def test_a_side_file_whose_ids_match_nothing_is_rejected(write_file, run_convert):
    with pytest.raises(UserError, match=r"categories name no item.*'1\.0'"):
        run_convert(
            "table",
            write_file("a.csv", TWO_USERS),
            "--categories",
            write_file("b.csv", "item,genre\n1.0,Drama\n"),
        )


def test_pairs_that_only_dropped_rows_hold_are_written_as_seen(write_file, run_convert):
    kept = "a,x,5,2020-01-01\nb,y,5,2020-01-01\nc,z,5,2020-01-01\n"
    seen = "a,y,1,2020-01-01\na,y,2,2020-01-02\nb,x,5,2019-01-01\nc,x,,2020-01-01\n"
    neither = "a,x,1,2020-01-01\ngone,x,1,2020-01-01\na,gone,1,2020-01-01\n"
    options = ["--min-rating", 4, "--since", "2020-01-01", "--drop-incomplete", "--split", "ratio"]
    result = run_convert(
        "table", write_file("a.csv", "user,item,rating,date\n" + kept + seen + neither), *options
    )
    assert result.files["data.seen"] == b"user_id:token\titem_id:token\na\ty\nb\tx\nc\tx\n"
    assert result.record["files"]["data.seen"] == hashlib.sha256(result.files["data.seen"]).hexdigest()
    source = write_file("a.csv", "user,item,rating,date\n" + kept + neither)
    assert (
        "data.seen"
        not in run_convert("table", source, *options, "--overwrite", out=result.directory.parent).files
    )

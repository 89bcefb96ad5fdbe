"""Order exports: temporal splits, repeated orders, conditions, multiple files and products."""

import tempfile
from collections import Counter
from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.splitting import SPLIT_NAMES, find_time_cuts, split_by_ratio, split_by_time
from recbole_h2o.errors import UserError

START_TIMESTAMP = 1_704_067_200  # 2024-01-01 00:00 UTC
ORDERS = "customer,sku,order_date\n" + "".join(
    f"c{day % 3},p{day},2024-01-{day:02}\n" for day in range(1, 21)
)
SPLIT_DATES = {"valid_from": date(2024, 1, 5), "test_from": date(2024, 1, 7)}


def get_days(result, split):
    return [1 + (int(row[-1]) - START_TIMESTAMP) // 86_400 for row in result.get_rows(f"{split}.inter")]


@pytest.mark.parametrize(
    "options, valid, test",
    [
        ("", {17, 18}, {19, 20}),
        ("--ratios 50/25/25", {11, 12, 13, 14, 15}, {16, 17, 18, 19, 20}),
        ("--valid-from 2024-01-15 --test-from 2024-01-20", {15, 16, 17, 18, 19}, {20}),
        ("--test-from 2024-01-19", {17, 18}, {19, 20}),
        ("--valid-from 2024-01-15", {15, 16, 17}, {18, 19, 20}),
    ],
)
def test_table_with_timestamps_defaults_to_temporal_split(options, valid, test, write_file, run_convert):
    result = run_convert("table", write_file("orders.csv", ORDERS), *options.split())
    assert (set(get_days(result, "valid")), set(get_days(result, "test"))) == (valid, test)
    assert b"retrain: true" in result.files["data.yaml"]
    assert (
        f"to 2024-01-20, {len(test)} rows of {min(len(test), 3)} returning and 0 new users" in result.output
    )


def test_published_format_and_constant_timestamps_default_to_ratio_split(write_file, run_convert):
    ratings = write_file(
        "ml/u.data", "".join(f"{index % 3}\t{index}\t5\t{START_TIMESTAMP + index}\n" for index in range(30))
    )
    constant = write_file("a.csv", "user,item,time\n" + "".join(f"u,{index},0\n" for index in range(9)))
    for result in (run_convert("movielens", ratings), run_convert("table", constant)):
        assert result.record["options"]["split"] == "ratio"
        assert b"retrain" not in result.files["data.yaml"]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40))
def test_temporal_split_is_as_even_as_distinct_timestamps_allow(timestamps):
    timestamps = np.array(timestamps, dtype=float)
    split_indices = split_by_time(timestamps, find_time_cuts(timestamps, (80, 10, 10)))
    assert len(set(split_indices)) == min(len(set(timestamps)), 3)
    if len(set(timestamps)) == len(timestamps):
        assert (
            split_indices == split_by_ratio(np.zeros(len(timestamps), dtype=int), (80, 10, 10), 0, timestamps)
        ).all()


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 7)), min_size=20, max_size=50),
    st.integers(0, 2),
)
def test_k_core_filter_uses_only_the_training_window(orders, min_count):
    orders = [*orders, *((user, item, 0) for user in (0, 9) for item in (8, 9)), (9, 0, 4), (9, 1, 6)]
    pairs = training_pairs = {(user, item) for user, item, day in orders if day < 4}
    while True:
        users, items = Counter(user for user, _ in pairs), Counter(item for _, item in pairs)
        core_pairs = {(user, item) for user, item in pairs if min(users[user], items[item]) >= min_count}
        if core_pairs == pairs:
            break
        pairs = core_pairs
    expected = {row for row in orders if row[:2] in pairs or row[:2] not in training_pairs}

    frame = pd.DataFrame(orders, columns=["user", "item", "time"]).eval(
        f"time = {START_TIMESTAMP} + 86400 * time"
    )
    with tempfile.TemporaryDirectory() as output_directory:
        convert_frames(
            frame,
            "a",
            output_directory,
            options=Options(min_user_count=min_count, min_item_count=min_count, **SPLIT_DATES),
        )
        data = open_dataset("a", output_directory)

    def get_events(data, split):
        events = data.events[split]
        rows = zip(events.users, events.items, (events.times - START_TIMESTAMP) // 86_400, strict=True)
        return sorted((int(data.users[user]), int(data.items[item]), day) for user, item, day in rows)

    for split, day_range in zip(SPLIT_NAMES, (range(4), range(4, 6), range(6, 8)), strict=True):
        assert get_events(data, split) == sorted(row for row in expected if row[2] in day_range)
    assert data.splits["train"].nnz == len(pairs)
    assert get_events(data.with_validation_in_training(), "train") == sorted(
        row for row in expected if row[2] < 6
    )
    assert sum(window.rows for window in data.windows) == len({row[:2] for row in expected})


@pytest.mark.parametrize(
    "conditions, expected_items",
    [
        (["Event Type=purchase"], "abde"),
        (["event_type = view|cart"], "c"),
        (["event_type!=view", "Quantity>0"], "ad"),
        (["quantity<=-1"], "b"),
        (["quantity=2.00"], "ad"),
        (["quantity!="], "abcd"),
    ],
)
def test_conditions_filter_rows_before_validation(conditions, expected_items, write_file, run_convert):
    rows = "u,a,purchase,2\nu,b,Purchase,-1\nu,c,view,1\nu,d,purchase,2.0\nu,e,purchase,\n"
    source = write_file(
        "a.csv", "user,item,event_type,Quantity\n" + rows + ",a,view,\n" * (expected_items != "c")
    )
    result = run_convert("table", source, *(f"--where={condition}" for condition in conditions))
    assert "".join(item for _, item in result.interactions) == expected_items
    assert result.record["steps"][-1]["rows"] == len(expected_items)
    assert "data.seen" not in result.files


def test_accounting_notation_is_read_as_negative(write_file, run_convert):
    source = write_file("a.csv", "user;item;n\nu;a;(1)\nu;b;2-\nu;c;\N{MINUS SIGN}1,5\nu;d;-1\nu;e;3\n")
    assert [item for _, item in run_convert("table", source, "--where=n<=-1").interactions] == list("abcd")


def test_multiple_files_equal_their_concatenation(write_file, run_convert, tmp_path):
    header, *lines = ORDERS.splitlines(keepends=True)
    expected = run_convert("table", write_file("all.csv", ORDERS))
    pd.read_csv("all.csv")[8:].iloc[:, ::-1].to_parquet("later.parquet")
    files = [
        write_file("first.csv", header + "".join(lines[:12])),
        write_file("quiet day.csv", header),
        "later.parquet",
    ]
    assert run_convert("table", *files).files == expected.files
    with pytest.raises(UserError, match="do not both have a time column"):
        run_convert("table", "all.csv", write_file("timeless.csv", "customer,sku\nc,p\n"))


def test_date_format_is_inferred_across_files(write_file, run_convert):
    files = [
        write_file(f"{day}.csv", f"user,item,date\nu,{day},{day}/01/2024\n") for day in ("02", "03", "25")
    ]
    result = run_convert("table", *files)
    assert [get_days(result, split) for split in SPLIT_NAMES] == [[2], [3], [25]]


def test_inline_metadata_supplements_product_file(write_file, run_convert):
    lines = "".join(f"u{user},p{item},Mr,Thing {item}\n" for user in range(3) for item in range(9))
    categories = write_file("kinds.csv", "item,group\np0,Toys\n")
    orders = write_file("a.csv", "user,item,x,product_name\n" + lines)
    assert run_convert("table", orders, "--products", categories, "--category-column=group").get_rows("item")[
        0
    ] == (
        "p0",
        "Toys",
        "Thing 0",
    )
    assert "data.item" not in run_convert("table", write_file("b.csv", "user,item,title,x\n" + lines)).files
    ambiguous = run_convert("table", write_file("c.csv", 'user,item,category\nu,a,"Home, Garden"\n'))
    assert "data.item" not in ambiguous.files and "--category-separator" in ambiguous.output


def test_titles_and_categories_are_read_from_interaction_file(write_file, run_convert):
    rows = [*["a,Red mug,Kitchen,Ann"] * 4, "a,damaged,Kitchen,Bob", "b,,Toys|Wood,Cy", "b,Kite,Toys|Wood,Di"]
    lines = "".join(f"u{index},{row}\n" for index, row in enumerate(rows))
    result = run_convert("table", write_file("a.csv", "user,StockCode,Description,category,name\n" + lines))
    assert result.get_rows("item") == [("a", "Kitchen", "Red mug"), ("b", "Toys|Wood", "Kite")]

    reviews = write_file(
        "b.csv", "user,item,title\n" + "".join(f"u{index},a,Review {index}\n" for index in range(5))
    )
    assert "data.item" not in run_convert("table", reviews).files
    assert run_convert("table", reviews, "--title-column", "title").get_rows("item") == [("a", "Review 0")]


def test_cold_items_do_not_change_data_fingerprint(write_file, run_convert):
    orders = write_file("a.csv", "user,item,rating\nu,a,5\nv,a,5\nv,b,5\nv,disliked,1\n")
    products = "item,title\na,Mug\nb,Jug\ndisliked,Pan\n"
    with_new, without_new = (
        open_dataset(
            "data",
            run_convert(
                "table", orders, "--min-rating=2", "--products", write_file("b.csv", text)
            ).directory.parent,
        )
        for text in (products + "new,Cup\n", products)
    )
    assert (with_new.cold_items, without_new.cold_items) == ((["new"], ["Cup"], [[]]), None)
    assert with_new.fingerprint == without_new.fingerprint


@pytest.mark.parametrize(
    "options, message",
    [
        ("--test-from 2024-02-01", "leaves no rows on one side: they run from 2024-01-01 to 2024-01-20"),
        ("--test-from 2024-01-02", "no validation rows"),
        ("--valid-from 2024-01-09 --test-from 2024-01-09", "must be before"),
        ("--test-from 2024-01-09 --split ratio", "cannot go with"),
        ("--test-from 2024-01-09 --time-column none", "needs a time column"),
        ("--where price>0", "needs one column 'price'"),
        ("--where sku>0", "line 2, column 'sku': 'p1' is not a number"),
        ("--where order_date>2024-01-01", "use --since"),
        ("--where sku", "is not a condition"),
        ("--where sku=none", "no row has 'none' in column 'sku'"),
    ],
)
def test_invalid_split_dates_and_conditions_are_rejected(options, message, write_file, run_convert):
    with pytest.raises(UserError, match=message):
        run_convert("table", write_file("orders.csv", ORDERS), *options.split())


def test_unrecognized_time_column_is_rejected(write_file, run_convert):
    with pytest.raises(UserError, match="'bought' could be the time"):
        run_convert("table", write_file("orders.csv", ORDERS.replace("order_date", "bought")))

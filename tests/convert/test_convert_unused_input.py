"""No input is silently ignored: repeated files, joins, empty cells, and row order as timestamps."""

import random

import pandas as pd
import pytest

from recbole_h2o.convert import Options, convert_files, convert_frames
from recbole_h2o.data.conversion_record import read_conversion_record
from recbole_h2o.errors import UserError

ORDERS = "user,item\nann,tea\nann,jam\nbob,tea\ncat,oil\n"
ORDER_LINES = (
    "number,user,item,status,returned\n"
    "1,ann,tea,paid,\n1,,jam,,yes\n1,,oil,,\n2,bob,tea,refunded,yes\n2,,jam,,\n3,cat,oil,paid,\n"
)


def get_notes(converted):
    return " ".join(converted.record["notes"])


@pytest.fixture
def monthly_files(write_file):
    return [
        write_file(
            f"{month}.csv", f"user,item,date\nann,a{month},2024-0{month}-01\nbob,b{month},2024-0{month}-02\n"
        )
        for month in range(1, 5)
    ]


@pytest.mark.parametrize("option", ["--test", "--links", "--products", "--users"])
def test_second_file_after_an_option_is_rejected(run_convert, monthly_files, option):
    with pytest.raises(UserError, match=rf"4\.csv follows {option} .*3\.csv"):
        run_convert("table", *monthly_files[:2], option, *monthly_files[2:])
    with pytest.raises(UserError, match=r"4\.csv follows"):
        run_convert(
            "table", f"{option}={monthly_files[2]}", monthly_files[3], "--overwrite", *monthly_files[:2]
        )


def test_repeated_test_files_are_concatenated(run_convert, monthly_files):
    converted = run_convert(
        "table", "--test", monthly_files[2], "--test", monthly_files[3], *monthly_files[:2]
    )
    assert {row[1] for row in converted.get_rows("test.inter")} == {"a3", "b3", "a4", "b4"}
    assert "time order" not in get_notes(converted)


def test_predefined_split_reports_training_on_later_timestamps(run_convert, monthly_files):
    converted = run_convert(
        "table", monthly_files[0], monthly_files[3], "--valid", monthly_files[1], "--test", monthly_files[2]
    )
    assert "2 train interaction(s) are later than the first test interaction (2024-03-01)" in converted.output


def test_predefined_split_reports_unread_timestamp_column(run_convert, write_file):
    train, test = (
        write_file(f"{item}.csv", f"user,item,order_date\nann,{item},2024-01-01\n") for item in "ab"
    )
    assert "--time-column order_date" in get_notes(run_convert("table", train, "--test", test))


def test_repeated_side_files_are_concatenated_with_join_counts(run_convert, write_file):
    converted = run_convert(
        *("table", write_file("a.csv", ORDERS)),
        *("--products", write_file("b.csv", "item,category\ntea,drink\n")),
        *("--products", write_file("c.csv", "item,category,title\njam,spread,Jam\nnew,spread,New\n")),
        *("--links", write_file("d.csv", "from,to\nann,bob\n")),
        *("--links", write_file("e.csv", "from,to\nbob,cat\nbob,dan\n")),
        *("--users", write_file("f.csv", "user,age\nann,30\neve,40\n")),
    )
    assert {row[:2] for row in converted.get_rows("item")} == {
        *(("tea", "drink"), ("jam", "spread"), ("new", "spread"), ("oil", ""))
    }
    assert set(converted.get_rows("net")) == {("ann", "bob"), ("bob", "ann"), ("bob", "cat"), ("cat", "bob")}
    counts = {
        join["table"]: (join["matched_ids"], join["interaction_ids"], join["table_ids"])
        for join in converted.record["joins"]
    }
    assert counts == {"links": (3, 3, 4), "categories": (2, 3, 3), "titles": (1, 3, 2), "users": (1, 3, 2)}
    assert "2  of the 3 item ids" in converted.output


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--products", "item,category\n7,a\n8,a\n10,b\n"),
        ("--users", "user,age\n7,1\n8,1\n10,1\n"),
        ("--links", "from,to\n7,10\n10,8\n"),
    ],
)
def test_ids_without_leading_zeros_are_rejected(run_convert, write_file, option, text):
    with pytest.raises(UserError, match=r"matches 1 of the 3 .* leading zeros, such as '07' .* '7'"):
        run_convert(
            "table",
            write_file("a.csv", "user,item\n07,07\n08,08\n10,10\n"),
            option,
            write_file("b.csv", text),
        )


def test_column_named_like_join_key_requires_an_option(run_convert, write_file):
    reviews = write_file("a.csv", "user,sku,family\nann,v1,p1\nann,p2,p2\nbob,v3,p3\n")
    products = write_file("b.csv", "family,category\np1,a\np2,a\np3,b\n")
    arguments = ["table", reviews, "--products", products, "--category-item-column", "family"]
    with pytest.raises(UserError, match=r"matches 1 of the 3 .*--item-column family"):
        run_convert(*arguments)
    assert "--item-column family" in get_notes(run_convert(*arguments, "--item-column", "sku"))
    assert "matches" not in get_notes(run_convert(*arguments, "--item-column", "family"))


def test_better_matching_side_column_is_suggested(run_convert, write_file):
    products = "item,handle,category\n{},tea,a\n2,jam,a\n3,oil,b\n"
    arguments = ["table", write_file("a.csv", ORDERS), "--products"]
    assert "--category-item-column handle" in get_notes(
        run_convert(*arguments, write_file("b.csv", products.format("tea")))
    )
    with pytest.raises(UserError, match=r"matches 0 of the 3 .*--category-item-column handle"):
        run_convert(*arguments, write_file("b.csv", products.format(1)))


@pytest.mark.parametrize(
    ("missing_value", "options"), [("", []), ("", ["--drop-incomplete"]), ("NULL", ["--missing=NULL"])]
)
def test_empty_optional_cell_drops_no_row(run_convert, write_file, missing_value, options):
    source = write_file(
        "a.csv",
        f"user,item,stars,date\nann,tea,5,2024-01-01\nann,jam,{missing_value},{missing_value}\nbob,tea,{missing_value},2024-01-02\n",
    )
    converted = run_convert("table", source, "--split", "ratio", *options)
    assert converted.interactions == [("ann", "jam"), ("ann", "tea"), ("bob", "tea")]
    assert "'stars' has no value in 2 row(s)" in get_notes(converted)


@pytest.mark.parametrize("option", ["--min-rating=1", "--rating-column=stars"])
def test_dropped_row_count_names_the_empty_column(run_convert, write_file, option):
    source = write_file("a.csv", "user,item,stars\nann,tea,5\nann,jam,\n,tea,4\nbob,oil,\n")
    converted = run_convert("table", source, option, "--drop-incomplete")
    assert converted.interactions == [("ann", "tea", "5")]
    assert converted.get_dropped_count("interactions", "empty.*'stars'") == 2


@pytest.mark.parametrize("condition", ["status=paid", "status!=refunded"])
def test_order_level_cells_are_copied_to_all_order_lines(run_convert, write_file, condition):
    arguments = ["table", write_file("a.csv", ORDER_LINES), "--where", condition, "--drop-incomplete"]
    converted = run_convert(*arguments, "--order-column", "number")
    assert converted.interactions == [("ann", "jam"), ("ann", "oil"), ("ann", "tea"), ("cat", "oil")]
    assert read_conversion_record(converted.directory).recipe["reading"]["columns"] == {"order": "number"}
    notes = get_notes(run_convert(*arguments))
    assert "'status' is empty in 3 of 6 rows" in notes and "--order-column" in notes


def test_line_level_cells_are_not_copied(run_convert, write_file):
    converted = run_convert(
        "table", write_file("a.csv", ORDER_LINES), "--where", "returned!=yes", "--order-column", 1
    )
    assert converted.interactions == [("ann", "oil"), ("ann", "tea"), ("bob", "jam"), ("cat", "oil")]


@pytest.mark.parametrize("source_format", ["table", "adjacency", "frames"])
def test_sequential_holds_out_each_users_last_items(
    run_convert, write_file, read_converted, tmp_path, source_format
):
    rng = random.Random(3)
    histories = {str(user): list(map(str, rng.sample(range(50), rng.randint(3, 9)))) for user in range(20)}
    pairs = [(user, items[index]) for index in range(9) for user, items in histories.items() if items[index:]]
    if source_format == "frames":
        options = Options(sequential=True, split="leave-one-out")
        convert_frames(pd.DataFrame(pairs, columns=["user", "item"]), "d", tmp_path, options=options)
        converted = read_converted(tmp_path / "d")
    else:
        lines = pairs if source_format == "table" else [(user, *items) for user, items in histories.items()]
        arguments = [
            source_format,
            write_file("a.txt", "\n".join(map(" ".join, lines))),
            "--split=leave-one-out",
        ]
        assert "chosen at random, by --seed 2020" in run_convert(*arguments).output
        converted = run_convert(*arguments, "--sequential")
    for split, index in (("valid", -2), ("test", -1)):
        expected = {(user, items[index]) for user, items in histories.items()}
        assert {row[:2] for row in converted.get_rows(f"{split}.inter")} == expected
    assert converted.record["random_holdout"] is None
    assert read_conversion_record(converted.directory).recipe["options"]["sequential"] is True


def test_sequential_splits_each_user_by_default(run_convert, write_file):
    converted = run_convert(
        "table", write_file("a.csv", "user,item\na,z\na,y\na,x\nb,x\nb,z\nb,y\n"), "--sequential"
    )
    assert converted.get_rows("test.inter") == [("a", "x", "3"), ("b", "y", "3")]


def test_random_tie_breaks_are_reported(run_convert, write_file):
    source = write_file("a.csv", "user,item,time\na,x,1\na,y,2\na,z,2\nb,x,1\nb,y,2\nb,z,3\n")
    assert "For 1 user(s), equal timestamps" in run_convert("table", source, "--split=leave-one-out").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table", "'date' and --sequential both give the time"),
        ("table --split global-time", "gives no dates"),
        ("table --since 2024-01-01", "gives no dates"),
        ("movielens", "is for the format adjacency or table"),
    ],
)
def test_sequential_is_rejected_with_incompatible_input(run_convert, monthly_files, arguments, message):
    with pytest.raises(UserError, match=message):
        run_convert(*arguments.split(), monthly_files[0], "--sequential")


def test_overwrite_keeps_a_symbolic_link_and_file_modes(run_convert, write_file, tmp_path):
    target = run_convert("table", write_file("a.csv", ORDERS)).directory
    (target / "data.train.inter").chmod(0o600)
    (tmp_path / "data").symlink_to(target)
    run_convert("table", write_file("a.csv", "user,item\ndan,tea\n"), "--overwrite", out=tmp_path)
    assert (tmp_path / "data").is_symlink()
    assert "dan" in (target / "data.train.inter").read_text()
    assert (target / "data.train.inter").stat().st_mode & 0o777 == 0o600


def test_product_files_with_and_without_timestamps_are_combined(run_convert, write_file, monthly_files):
    dated = write_file("a.csv", "item,category,date\na1,early,2023-01-01\na1,late,2024-04-01\n")
    undated = write_file("b.csv", "item,category\nb1,always\n")
    dates = ["--valid-from", "2024-03-01", "--test-from", "2024-04-01"]
    converted = run_convert("table", *monthly_files, "--products", dated, "--products", undated, *dates)
    assert {row for row in converted.get_rows("train.item") if row[1]} == {("a1", "early"), ("b1", "always")}


def test_frames_and_files_can_be_mixed(write_file, tmp_path):
    sources = [write_file("a.csv", ORDERS), pd.DataFrame({"user": ["dan"], "item": ["tea"]})]
    record = convert_files(
        "table", sources, "d", tmp_path, categories=write_file("b.csv", "item,category\ntea,a\n")
    )
    assert (record["counts"]["interactions"], record["counts"]["categories"]) == (5, 1)

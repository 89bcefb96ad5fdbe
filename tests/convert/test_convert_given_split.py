"""Predefined splits: adjacency lists, one table for each split, or a column of split names."""

import gzip
import random

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o.cli.app import app
from recbole_h2o.convert import Options, Reading, convert_files, convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError

LISTS = {"train": "0 1 2 3\n1 2 10\n2\n", "valid": "0 4\n", "test": "0 10\n1\n3 7\n"}
ROWS = {
    "train": [("0", "1"), ("0", "2"), ("0", "3"), ("1", "10"), ("1", "2")],
    "valid": [("0", "4")],
    "test": [("0", "10"), ("3", "7")],
}


def get_split_rows(converted):
    return {split_name: converted.get_rows(f"{split_name}.inter") for split_name in SPLIT_NAMES}


def make_frame(rows):
    return pd.DataFrame(rows, columns=["user", "item"])


@pytest.fixture
def convert_adjacency(write_file, run_convert):
    def convert_adjacency(*options, **lists):
        train, valid, test = (
            write_file(f"{split_name}.txt", text) for split_name, text in (LISTS | lists).items()
        )
        return run_convert("adjacency", train, "--valid", valid, "--test", test, *options)

    return convert_adjacency


def test_adjacency_lists_keep_their_splits_and_links(convert_adjacency, write_file):
    converted = convert_adjacency("--links", write_file("links.txt.gz", gzip.compress(b"0 1\n0 9\n")))
    assert get_split_rows(converted) == ROWS
    assert converted.get_rows("net") == [("0", "1"), ("1", "0")]
    assert converted.record["split_was_given"] is True
    assert converted.record["options"]["ratios"] is None
    assert "retrain" not in yaml.safe_load(converted.files["data.yaml"])


@pytest.mark.parametrize(("old", "new"), [("\n", " \r\n"), ("\n", "\r"), ("\n", "\n\n "), (" ", "\t")])
def test_line_endings_and_whitespace_do_not_matter(convert_adjacency, old, new):
    assert get_split_rows(convert_adjacency(train="\ufeff" + LISTS["train"].replace(old, new))) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user items\n0 1\n", "line 1: 'user' is not an integer"),
        ("\n0,1\n", "line 2: '0,1' is not an integer"),
        ("0 1 5\n\n0 2 3\n", "line 3: user 0 has an earlier line"),
        ("0\n1\n", "holds no items"),
        ("", "holds no items"),
    ],
)
def test_a_table_is_rejected_as_adjacency_lists(write_file, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        convert_files("adjacency", write_file("a.txt", text), "d", tmp_path, test=write_file("b.txt", "0 9"))


def test_files_frames_and_a_split_column_give_the_same_split(
    run_convert, write_file, read_converted, tmp_path
):
    train, valid, test = (
        write_file(f"{split_name}.csv", make_frame(rows).to_csv(index=False))
        for split_name, rows in ROWS.items()
    )
    assert get_split_rows(run_convert("table", train, "--valid", valid, "--test", test)) == ROWS

    convert_frames(
        make_frame(ROWS["train"]),
        "d",
        tmp_path,
        valid=make_frame(ROWS["valid"]),
        test=make_frame(ROWS["test"]),
    )
    assert get_split_rows(read_converted(tmp_path / "d")) == ROWS

    names = {"train": "Training", "valid": "dev", "test": "TEST"}
    table = pd.concat(make_frame(rows).assign(fold=names[split_name]) for split_name, rows in ROWS.items())
    with_header, without_header = (
        write_file("a.csv", table.to_csv(index=False)),
        write_file("b.csv", table.to_csv(index=False, header=False)),
    )
    assert get_split_rows(run_convert("table", with_header, "--part-column", "fold")) == ROWS
    assert get_split_rows(run_convert("table", without_header, "--part-column", "3", "--no-header")) == ROWS


def test_a_pair_stays_in_its_earliest_split_whatever_its_timestamps(read_converted, tmp_path):
    rows = [("a", "x", 9, "train"), ("a", "x", 1, "test"), ("a", "x", 2, "test"), ("a", "y", 5, "test")]
    rows += [("a", "y", 6, "valid"), ("a", "z", 7, "test")]
    table = pd.DataFrame(rows, columns=["user", "item", "time", "set"])
    convert_frames(table, "d", tmp_path, reading=Reading(columns={"part": "set"}))
    converted = read_converted(tmp_path / "d")
    assert list(get_split_rows(converted).values()) == [
        [("a", "x", "9")],
        [("a", "y", "6")],
        [("a", "z", "7")],
    ]
    assert converted.get_dropped_count("interactions", "earlier split") == 2
    assert converted.get_dropped_count("interactions", "repeating a user") == 1


def test_count_filters_count_training_interactions_only(convert_adjacency):
    converted = convert_adjacency("--min-user-count", 3, test="0 10\n1 5 6 7\n")
    assert get_split_rows(converted) == {
        "train": ROWS["train"][:3],
        "valid": [("0", "4")],
        "test": [("0", "10")],
    }
    converted = convert_adjacency("--min-item-count", 1, valid="1 3 4\n")
    assert get_split_rows(converted) == {"train": ROWS["train"], "valid": [("1", "3")], "test": [("0", "10")]}


def test_converting_and_loading_sample_the_same_validation_split(tmp_path):
    rng = random.Random(0)
    pairs = [(str(user), str(item)) for user in range(30) for item in rng.sample(range(120), 1 + user)]
    rng.shuffle(pairs)
    frames = {"train": make_frame(pairs[80:]), "test": make_frame(pairs[:90])}
    (tmp_path / "two").mkdir()
    for split_name, rows in frames.items():
        path = tmp_path / "two" / f"two.{split_name}.inter"
        rows.to_csv(path, sep="\t", index=False, header=["user_id:token", "item_id:token"])
    record = convert_frames(frames["train"], "three", tmp_path, test=frames["test"], options=Options(seed=7))
    converted, loaded = (
        open_dataset("three", data_path=tmp_path),
        open_dataset("two", data_path=tmp_path, split_seed=7),
    )
    assert converted.splits["valid"].nnz == record["counts"]["valid"] > 0
    assert all(
        (converted.splits[split_name] != loaded.splits[split_name]).nnz == 0 for split_name in SPLIT_NAMES
    )
    assert yaml.safe_load((tmp_path / "three" / "three.yaml").read_text())["retrain"] is True
    assert "retrain: true" in record["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table a.csv --test a.csv --split ratio", "cannot change a split"),
        ("table a.csv --part-column set --ratios 80/10/10", "cannot change a split"),
        ("table a.csv --test b.csv --valid c.csv --seed 1", "--seed cannot change"),
        ("table a.csv --test a.csv --part-column set", "both give a split"),
        ("table a.csv --valid a.csv", "with --test"),
        ("adjacency a.csv --valid a.csv", "with --test"),
        ("adjacency a.csv --test a.csv --users a.csv", "--users is for the format table"),
        ("steam a.csv --test a.csv", "--test is for the format adjacency or table"),
        ("table a.csv --part-column set", "line 3, column 'set': 'eval' is not a split name"),
        ("table a.csv --test a.csv", "No test rows are left"),
        ("table a.csv --test rated.csv", "do not both have a rating column"),
        ("table a.csv --test b.csv --valid none.csv", "none.csv has no rows"),
    ],
)
def test_conflicting_or_invalid_split_arguments_are_rejected(
    write_file, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_file("a.csv", "user,item,set\nu,i,train\nu,j,eval\n")
    write_file("rated.csv", "user,item,rating\nu,k,5\n")
    for name, rows in {"b": "u,k\n", "c": "u,l\n", "none": ""}.items():
        write_file(f"{name}.csv", "user,item\n" + rows)
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, ["convert", *arguments.split(), "--name", "d"], catch_exceptions=False)


def test_the_python_api_rejects_invalid_split_arguments(tmp_path):
    train, test = make_frame(ROWS["train"]), make_frame(ROWS["test"])
    with pytest.raises(UserError, match="cannot change a split"):
        convert_frames(train, "d", tmp_path, test=test, options=Options(split="leave-one-out"))
    with pytest.raises(UserError, match="as `test_rows`"):
        recbole_h2o.compare(train, test=test)
    with pytest.raises(UserError, match="The valid DataFrame has no item column"):
        recbole_h2o.compare(train, valid_rows=test[["user"]], test_rows=test, out=tmp_path)


def test_an_unnamed_split_column_is_rejected(tmp_path):
    rows = pd.concat(make_frame(pairs).assign(fold=split_name) for split_name, pairs in ROWS.items())
    with pytest.raises(UserError, match="--part-column fold, or --part-column none"):
        convert_frames(rows, "d", tmp_path)
    convert_frames(rows, "d", tmp_path, reading=Reading(columns={"part": "none"}))
    convert_frames(rows.assign(fold=["Training", *["Shoes"] * 7]), "sports", tmp_path)


def test_adjacency_lists_of_links_are_not_read_as_weighted_pairs(write_file, tmp_path):
    train, test = (write_file(f"{split_name}.txt", LISTS[split_name]) for split_name in ("train", "test"))
    with pytest.raises(UserError, match="one pair of users"):
        convert_files(
            "adjacency", train, "d", tmp_path, test=test, links=write_file("l.txt", "0 1 2\n2 0 1\n")
        )
    convert_files("adjacency", train, "d", tmp_path, test=test, links=write_file("l.txt", "0 1 1\n1 3 1\n"))

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import recbole_h2o
from recbole_h2o.errors import UserError
from recbole_h2o.ops.regression import ItemRegression
from recbole_h2o.serving import bundle as bundle_module
from recbole_h2o.serving.writers import write_tables
from recbole_h2o.storage.files import lock_directory, make_temporary_path

SPECIAL_IDS = [
    "a,b",
    "NA",
    "007",
    "7",
    "=1+1",
    "-2",
    "null",
    "é 漢",
    'say "hi"',
    "[bold]x",
    "1e3",
    "esc\x1b[31m",
]


@pytest.fixture
def bundle(train_run):
    recbole_h2o.load(train_run("H2OPlus")).export("bundle")
    return Path("bundle")


@pytest.fixture(scope="module")
def special_ids_run(train_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "odd"
    directory.mkdir()
    rows = [
        (user, SPECIAL_IDS[(index + step) % 12])
        for index, user in enumerate(SPECIAL_IDS)
        for step in range(5)
    ]
    pd.DataFrame(rows, columns=["user_id:token", "item_id:token"]).to_csv(
        directory / "odd.inter", sep="\t", index=False
    )
    return train_run("EASE", "odd", data_path=str(directory.parent))


def test_a_bundle_needs_neither_recbole_nor_ray(bundle):
    script = """
import sys, recbole_h2o
from recbole_h2o.cli.app import app
app("recommend bundle --history i1,i2 --explain --out a.csv".split(), standalone_mode=False)
print(*recbole_h2o.load("bundle").recommend("u1")["item_id"], *{"recbole", "ray"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == recbole_h2o.load(bundle).recommend("u1")["item_id"].tolist()
    assert {path.name for path in bundle.iterdir()} == {
        "bundle.json",
        "data.safetensors",
        "weights.safetensors",
    }
    assert "/" not in (bundle / "bundle.json").read_text()


def test_a_bundle_stores_the_regression(bundle, monkeypatch):
    monkeypatch.delattr(ItemRegression, "fit")
    assert len(recbole_h2o.load(bundle).recommend("u1")) == 10


@pytest.mark.parametrize("name", ["bundle.json", "data.safetensors", "weights.safetensors"])
@pytest.mark.parametrize("corruption", ["cut off", "altered", "incomplete"])
def test_a_corrupt_bundle_is_rejected_with_the_cause(name, corruption, bundle):
    content = (bundle / name).read_bytes()
    (bundle / name).unlink()
    if corruption == "cut off":
        (bundle / name).write_bytes(content[: len(content) // 2])
    elif corruption == "altered":
        flipped = content[:-1] + bytes([content[-1] ^ 1])
        (bundle / name).write_bytes(
            content.replace(b'"temperature": ', b'"temperature": -') if "json" in name else flipped
        )
    with pytest.raises(UserError, match=corruption) as error_info:
        recbole_h2o.load(bundle)
    assert name in str(error_info.value)


def test_a_newer_bundle_is_rejected_before_its_files_are_read(bundle):
    (bundle / "bundle.json").write_text('{"format_version": 99}')
    (bundle / "data.safetensors").unlink()
    with pytest.raises(UserError, match="format version 99"):
        recbole_h2o.load(bundle)


def test_export_does_not_replace_a_bundle(bundle):
    with pytest.raises(UserError, match="already exists"):
        recbole_h2o.load(bundle).export(bundle)


def test_a_failed_export_leaves_no_file(bundle, monkeypatch, tmp_path):
    recommender = recbole_h2o.load(bundle)
    shutil.rmtree(bundle)

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(bundle_module, "write_json", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        recommender.export(bundle)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_a_file_is_replaced_only_by_a_complete_one(name, bundle, tmp_path):
    def iter_until_interrupt():
        yield from recbole_h2o.load(bundle).stream(all_users=True)
        raise KeyboardInterrupt

    Path(name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_tables(iter_until_interrupt(), Path(name))
    assert Path(name).read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {name, "bundle"}


def test_ids_survive_every_format(special_ids_run, command):
    command("export", special_ids_run, "--out", "bundle")
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        command("recommend", "bundle", "--all", "--k", 99, "--out", name)
    expected = {
        (user, SPECIAL_IDS[(index + step) % 12])
        for index, user in enumerate(SPECIAL_IDS)
        for step in range(5, 12)
    }
    lines = Path("a.csv").read_text(encoding="utf-8")
    assert '"=' not in lines
    for rows in (
        csv.DictReader(lines.replace("'=1+1", "=1+1").splitlines()),
        pd.read_parquet("a.parquet").to_dict("records"),
        map(json.loads, Path("a.jsonl").read_text().splitlines()),
        recbole_h2o.load("bundle").recommend(all_users=True, k=99).to_dict("records"),
    ):
        assert {(row["user_id"], row["item_id"]) for row in rows} == expected


def test_only_ids_that_a_spreadsheet_would_run_are_changed_in_csv():
    formulas = ["=A1", "@SUM(A1)", "+1+1", "-2+cmd|' /C calc'!A0", " =1", "\t=1", "-a\n(1)"]
    harmless = ["-9e1_Rw", "--1Uh-x", "-2.5", "+4930123", "@ann", "a=b", "'a", "-"]
    ids = pa.array(formulas + harmless, pa.large_string())
    write_tables(iter([pa.table({"user_id": ids, "item_id": ids, "via": ids})]), Path("a.csv"))
    for _, column in pd.read_csv("a.csv", dtype=str).items():
        assert column.tolist() == [f"'{text}" for text in formulas] + harmless


def test_special_ids_stay_text_in_options_and_on_a_terminal(special_ids_run, command):
    command(
        "recommend", special_ids_run, "--history", '"a,b",007', "--history", "NA", "--k", 99, "--out", "a.csv"
    )
    frame = pd.read_csv("a.csv", dtype=str, keep_default_na=False)
    assert set(frame["item_id"]) == {name.replace("=", "'=") for name in SPECIAL_IDS[3:]}
    assert set(frame["basis"]) == {"model"}
    output = command("recommend", special_ids_run, "--user", "a,b")
    assert "User a,b" in output and "[bold]x" in output and "\x1b" not in output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "Give exactly one of"),
        (["--all", "--user", "u1"], "Give exactly one of"),
        (["--all", "--out", "a.xlsx"], "--out must name"),
        (["--history", '"a'], "Cannot read the ids"),
        (["--all"], "neither a finished run"),
    ],
)
def test_invalid_arguments_raise_user_errors(arguments, message, command):
    with pytest.raises(UserError, match=message):
        command("recommend", ".", *arguments)


def test_only_a_dead_writers_temporary_files_are_deleted(bundle, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 2**22 + 1)  # above any real process id
        stale_file, stale_directory = make_temporary_path(Path("a[1].csv")), make_temporary_path(Path("copy"))
    live_file = make_temporary_path(Path("a[1].csv"))
    stale_directory.mkdir()
    for path in (stale_file, stale_directory / "weights.safetensors", live_file):
        path.touch()
    recommender = recbole_h2o.load(bundle)
    write_tables(recommender.stream(all_users=True), Path("a[1].csv"))
    recommender.export("copy")
    assert list(Path().glob(".*")) == [live_file]
    with lock_directory(Path()):
        assert live_file.exists()

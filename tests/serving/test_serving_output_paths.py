"""Outputs that name a link, a pipe, a private file, an input or an existing directory."""

import errno
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import recbole_h2o
from recbole_h2o.errors import UserError
from recbole_h2o.serving.writers import write_tables
from recbole_h2o.storage.files import validate_output_path, write_text


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_symlink_is_written_through(target_exists):
    if target_exists:
        Path("target").write_text("old")
    Path("link").symlink_to("target")
    write_text(Path("link"), "new")
    assert Path("link").is_symlink()
    assert Path("target").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(mode):
    (path := Path("output")).touch()
    path.chmod(mode)
    write_text(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


@pytest.mark.parametrize("name", ["pipe.csv", "pipe.jsonl", "pipe.parquet"])
def test_a_special_file_is_written_directly(name):
    table, path = pa.table({"item_id": ["a"]}), Path(name)
    write_tables(iter([table]), regular_path := path.with_stem("regular"))
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_tables(iter([table]), path)
        assert reader.read() == regular_path.read_bytes()
    assert path.is_fifo()


def test_a_bind_mounted_file_is_written_in_place(monkeypatch):
    def raise_busy(*arguments):
        raise OSError(errno.EBUSY, "Device or resource busy")

    Path("output").write_text("old")
    monkeypatch.setattr(Path, "replace", raise_busy)
    write_text(Path("output"), "new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"output": "new"}


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_an_input_is_rejected_as_the_output_under_any_name(create_link):
    Path("input").touch()
    Path("other").touch()
    create_link("input", "link")
    validate_output_path(Path("other"), [None, "input", "missing"])
    with pytest.raises(UserError, match="would overwrite the input"):
        validate_output_path(Path("link"), [None, "other", "input"])


def test_export_fills_an_existing_directory_without_replacing_it(train_on_demo, command):
    (directory := Path("volume")).mkdir(mode=0o700)
    (directory / "lost+found").mkdir()
    original = directory.stat()
    command("export", train_on_demo("EASE").run_dir, "--out", directory)
    assert (directory.stat().st_ino, directory.stat().st_mode) == (original.st_ino, original.st_mode)
    assert len(recbole_h2o.load(directory).recommend("C1")) == 10


def test_export_writes_vectors_into_the_new_bundle_directory(train_on_demo, command):
    command(
        "export", train_on_demo("LightGCN").run_dir, "--out", "bundle", "--item-vectors", "bundle/items.csv"
    )
    expected_ids = recbole_h2o.load("bundle").item_vectors().index.tolist()
    assert pd.read_csv("bundle/items.csv")["item_id"].tolist() == expected_ids


def test_export_writes_nothing_if_the_model_has_no_vectors(train_on_demo, command):
    with pytest.raises(UserError, match="does not score with vectors"):
        command("export", train_on_demo("EASE").run_dir, "--out", "bundle", "--item-vectors", "items.csv")
    assert not Path("bundle").exists()

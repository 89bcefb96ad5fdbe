import errno
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from recbole_h2o.convert import convert_files, destination
from recbole_h2o.errors import UserError


@pytest.fixture
def old_dataset(write_file, run_convert, tmp_path):
    links = write_file("links.csv", "source,target\na,b\n")
    return run_convert(
        "table", write_file("old.csv", "user,item\na,x\nb,x\n"), "--links", links, out=tmp_path / "out"
    )


@pytest.fixture
def replace_old(old_dataset, write_file, run_convert):
    source = write_file("new.csv", "user,item\nc,y\n")
    return lambda *options: run_convert("table", source, *options, out=old_dataset.directory.parent)


def test_only_overwrite_replaces_a_dataset_and_leaves_none_of_it(old_dataset, replace_old, read_converted):
    with pytest.raises(UserError, match="--overwrite"):
        replace_old()
    assert read_converted(old_dataset.directory).files == old_dataset.files
    new = replace_old("--overwrite")
    assert new.interactions == [("c", "y")]
    assert "data.net" not in new.files


def test_overwrite_never_deletes_other_files_or_its_own_source(old_dataset, replace_old, run_convert):
    with pytest.raises(UserError, match="would delete"):
        run_convert(
            "table",
            old_dataset.directory / "data.train.inter",
            "--overwrite",
            out=old_dataset.directory.parent,
        )
    (old_dataset.directory / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        replace_old("--overwrite")


@pytest.mark.parametrize("name", ["data.inter", "data.test.negatives", "data.item"])
def test_overwrite_preserves_atomic_files_that_convert_did_not_write(name, old_dataset, replace_old):
    (old_dataset.directory / name).write_text("mine")
    with pytest.raises(UserError, match=f"holds {name}, which convert did not write"):
        replace_old("--overwrite")
    assert (old_dataset.directory / name).read_text() == "mine"


def test_overwrite_preserves_a_dataset_with_no_conversion_record(old_dataset, replace_old):
    (old_dataset.directory / "conversion.json").unlink()
    with pytest.raises(UserError, match="did not write"):
        replace_old("--overwrite")


@pytest.mark.parametrize("content", [b'{"files": {"da', b"", b"[]", b"{}", b'{"files": 1}', b"\xff"])
def test_a_corrupt_conversion_record_is_rejected(content, old_dataset, replace_old):
    (old_dataset.directory / "conversion.json").write_bytes(content)
    with pytest.raises(UserError, match=r"conversion\.json is damaged.*Delete"):
        replace_old("--overwrite")


def test_overwrite_replaces_what_an_earlier_release_converted(write_file, tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "storage" / "0.1.1.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith("atomic_data/")])
    source = write_file("new.csv", "user,item\nc,y\n")
    assert (
        convert_files("table", source, "tiny", tmp_path / "atomic_data", overwrite=True)["counts"]["users"]
        == 1
    )


def test_a_full_disk_leaves_the_old_dataset_unchanged(old_dataset, replace_old, read_converted, monkeypatch):
    remaining_writes = [None, None]

    def fsync(_):
        if not remaining_writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        remaining_writes.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        replace_old("--overwrite")
    assert read_converted(old_dataset.directory).files == old_dataset.files
    assert len(list(old_dataset.directory.parent.rglob("*.inter"))) == 3


def test_the_next_command_restores_a_dataset_after_a_kill_between_the_renames(
    old_dataset, replace_old, read_converted
):
    script = f"""
import os
from pathlib import Path
from recbole_h2o.convert.destination import stage_directory
def rename_and_exit(path, target):
    os.rename(path, target)
    os._exit(9)
Path.rename = rename_and_exit
with stage_directory(Path({str(old_dataset.directory)!r}), overwrite=True):
    pass
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    with pytest.raises(UserError, match="--overwrite"):
        replace_old()
    assert read_converted(old_dataset.directory).files == old_dataset.files


def test_a_failed_last_rename_restores_the_old_dataset(old_dataset, replace_old, read_converted, monkeypatch):
    def rename(path, target):
        if path.name == "new":
            raise PermissionError
        os.rename(path, target)  # noqa: PTH104

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(PermissionError):
        replace_old("--overwrite")
    assert read_converted(old_dataset.directory).files == old_dataset.files


def test_a_concurrent_conversion_of_the_same_name_is_rejected(old_dataset, replace_old):
    with (
        destination.stage_directory(old_dataset.directory, overwrite=True),
        pytest.raises(UserError, match="Another command"),
    ):
        replace_old("--overwrite")


def test_help_and_argument_errors_load_no_heavy_library():
    script = """
import sys
from typer.testing import CliRunner
from recbole_h2o.cli.app import app
for arguments, exit_code in (("convert --help", 0), ("inspect --help", 0), ("convert tabel x --name x", 1)):
    assert CliRunner().invoke(app, arguments).exit_code == exit_code
assert not {"pandas", "torch", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

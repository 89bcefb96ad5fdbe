"""Replaces a dataset's directory atomically, so that it never holds an incomplete dataset or a mix of two."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from recbole_h2o.data.conversion_record import RECORD_FILE
from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import copy_permissions, lock_directory

_STAGING_DIRECTORY = ".converting"


@contextmanager
def stage_directory(directory: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` if the block ends without an exception."""
    directory = directory.resolve()  # A symbolic link stays, and its target is replaced.
    if os.path.ismount(directory):
        raise UserError(f"{directory} is a mount point, which cannot be replaced. Give it as --out instead.")
    staging_directory = directory.parent / _STAGING_DIRECTORY / directory.name
    temporary_directory = staging_directory / "scratch"
    new_directory, old_directory = temporary_directory / "new", temporary_directory / "old"

    def clean_up() -> None:
        # A process that stopped between the two renames left the dataset in `old_directory`.
        if old_directory.exists() and new_directory.exists() and not directory.exists():
            old_directory.rename(directory)
        if temporary_directory.exists():
            shutil.rmtree(temporary_directory)

    with lock_directory(staging_directory):
        clean_up()
        _validate_replaceable(directory, overwrite)
        try:
            new_directory.mkdir(parents=True)
            yield new_directory
            _validate_replaceable(directory, overwrite)
            if directory.exists():
                for path in new_directory.iterdir():
                    copy_permissions(directory / path.name, path)
                copy_permissions(directory, new_directory)
                directory.rename(old_directory)
            new_directory.rename(directory)
        finally:
            clean_up()


def reject_sources_inside(directory: Path, sources: Iterable[object]) -> None:
    """Raise UserError if replacing `directory` would delete one of `sources`."""
    for source in sources:
        if Path(str(source)).resolve().is_relative_to(directory.resolve()):
            raise UserError(f"Replacing {directory} would delete {source}. Choose another --name or --out.")


def _validate_replaceable(directory: Path, overwrite: bool) -> None:
    if not directory.exists():
        return
    names = {entry.name for entry in directory.iterdir()} - {".DS_Store"}
    if unrecorded_names := sorted(names - _read_recorded_names(directory / RECORD_FILE)):
        raise UserError(
            f"{directory} holds {unrecorded_names[0]}, which convert did not write and would be lost. "
            "Move it, or choose another --name or --out."
        )
    if names and not overwrite:
        raise UserError(f"{directory} already exists. Add --overwrite to replace it.")


def _read_recorded_names(record_path: Path) -> set[str]:
    """Return the names of the files that an earlier conversion wrote."""
    if not record_path.is_file():
        return set()
    try:
        return {record_path.name, *json.loads(record_path.read_bytes())["files"].keys()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UserError(
            f"{record_path} is damaged, so the files that convert wrote are unknown. "
            f"Delete {record_path.parent}, or choose another --name or --out."
        ) from None

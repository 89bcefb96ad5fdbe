"""Writes that a kill, a full disk or a second process cannot damage."""

import errno
import glob
import json
import os
import platform
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import FileLock, Timeout

from recbole_h2o.errors import UserError

# Where process ids mean the same. Containers can share a host's name, but not this namespace.
_HOST = f"{zlib.crc32((platform.node() + Path('/proc/self/ns/pid').resolve().name).encode()):x}"


class DirectoryInUseError(UserError):
    """Another process holds the directory's lock."""


def make_temporary_path(path: Path) -> Path:
    """Return an unused hidden path beside `path`, and remove those that killed processes left."""
    _remove_abandoned_files(path.parent.glob(f".{glob.escape(path.name)}.{_HOST}-*.partial"))
    return path.with_name(f".{path.name}.{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def _remove_abandoned_files(temporary_paths: Iterable[Path]) -> None:
    """Remove `temporary_paths`, except those of live processes on this host."""
    for path in temporary_paths:
        writer = re.search(rf"\.{_HOST}-(\d+)-\w+\.partial$", path.name)
        if writer and psutil.pid_exists(int(writer[1])):
            continue
        with suppress(OSError):  # It may be another user's.
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces the target of `path`, with its permissions, once it is complete on disk.

    A device or a pipe cannot be replaced, and is written directly.
    """
    try:
        is_special_file = path.exists() and not path.is_file()
        with path.open("wb") if is_special_file else _write_atomically(path.resolve()) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def _write_atomically(target: Path) -> Iterator[IO[bytes]]:
    partial = make_temporary_path(target)
    try:
        partial.touch(0o600 if target.exists() else 0o666)
        with partial.open("wb") as file:
            copy_permissions(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            partial.replace(target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(partial, target)  # A bind-mounted file cannot be the target of a rename.
    finally:
        partial.unlink(missing_ok=True)


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the mode of `source`, if it exists, and its group and owner where the process is permitted to."""
    with suppress(FileNotFoundError):
        status = source.stat()
        with suppress(OSError, AttributeError):  # Windows has no chown.
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
        with suppress(PermissionError):  # Some network and FAT mounts have fixed modes.
            target.chmod(stat.S_IMODE(status.st_mode))


def validate_output_path(output_path: Path | None, input_paths: Iterable[Path | str | None]) -> None:
    """Raise UserError if `output_path` is one of `input_paths`, under any name or link."""
    if output_path is None or not (output_path := output_path.expanduser()).is_file():
        return
    for input_path in (Path(path).expanduser() for path in input_paths if path):
        if input_path.is_file() and input_path.samefile(output_path):
            raise UserError(
                f"Writing {output_path} would overwrite the input {input_path}. Choose another path."
            )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its exclusive lock. The system frees the lock if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise DirectoryInUseError(
            f"Another command is writing to {directory}. Wait for it, or choose another directory."
        ) from None
    with lock:
        _remove_abandoned_files(directory.glob(".*.partial"))
        yield


def check_format_version(description: object, version: object, max_version: int) -> None:
    """Raise UserError unless `version` is from 1 to `max_version`."""
    if not isinstance(version, int) or not 1 <= version <= max_version:
        raise UserError(
            f"{description} has format version {version!r}, and this release reads up to {max_version}. "
            "Upgrade recbole-h2o."
        )

"""Find and open files in a directory, a .zip or a .gz."""

import gzip
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from pyarrow import ArrowException
from python_calamine import CalamineError

from recbole_h2o.convert.options import ENCODING_OPTIONS, Reading
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.errors import UserError

File = Path | zipfile.Path
_UNSUPPORTED_ARCHIVES = (".tar", ".tgz", ".bz2", ".xz", ".7z", ".rar", ".zst")
_MAX_PARTITION_DEPTH = 16
# Spark, Hadoop and Dask write these beside a table's data files.
_JOB_MARKER = re.compile(r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+)")


def get_normalized_name(file: File) -> str:
    """Return the name of `file` in lower case, without `.gz`."""
    return file.name.lower().removesuffix(".gz")


def get_suffix(file: File) -> str:
    return Path(get_normalized_name(file)).suffix


def _resolve_path(path: Path) -> File:
    """Return `path` as a file or directory. A .zip counts as a directory, and `path` may point into one."""
    resolved: File = path
    for archive in (path, *path.parents):
        if archive.suffix.lower() == ".zip" and archive.is_file():
            with open_binary(archive):  # Raises if the archive is corrupt.
                resolved = zipfile.Path(archive).joinpath(*path.relative_to(archive).parts)
    if not (resolved.is_file() or resolved.is_dir()):
        raise UserError(f"There is no file or directory {path}.")
    if get_suffix(path) in _UNSUPPORTED_ARCHIVES:
        raise UserError(f"{path} is a {get_suffix(path)} file, which cannot be read. Unpack it first.")
    return resolved


def _iter_files(entry: Any, depth: int = 3) -> Iterator[File]:
    if entry.is_file():
        yield entry
    for child in sorted(entry.iterdir(), key=str) if depth and entry.is_dir() else ():
        if not child.name.startswith((".", "__MACOSX")) and not _JOB_MARKER.fullmatch(child.name):
            yield from _iter_files(child, depth - 1)


def find_table_source(path: Path) -> File:
    """Return the one table at `path`: a file, or a directory that is a Parquet dataset."""
    source = _resolve_path(path)
    if isinstance(source, Path) and source.is_dir() and _is_parquet_dataset(source):
        return source
    files = list(_iter_files(source))
    if len(files) > 1 and all(file.name.startswith("part-") for file in files):
        raise UserError(
            f"{path} holds one table in {len(files)} files. Name them all, as in {files[0].parent}/part-*, "
            "or give an unpacked directory of Parquet files."
        )
    if len(files) != 1:
        example = f", such as {files[0]}" if files else ""
        raise UserError(f"{path} holds {len(files)} files. Name the one to read{example}.")
    return files[0]


def list_dataset_files(directory: File) -> list[File]:
    return list(_iter_files(directory, _MAX_PARTITION_DEPTH))


def _is_parquet_dataset(directory: Path) -> bool:
    """Whether its files are parts of one table, by their names or by `column=value` directories."""
    if (directory / "_delta_log").exists():
        raise UserError(
            f"{directory} is a Delta table, whose files retain deleted rows. Export it as Parquet."
        )
    files = list_dataset_files(directory)
    return bool(files) and all(
        get_suffix(file) == ".parquet"
        and (re.match(r"part[-.]\d", file.name) or "=" in Path(str(file)).parent.name)
        and all("=" in name for name in Path(str(file)).relative_to(directory).parts[:-1])
        for file in files
    )


class Release:
    """The files of a published dataset, given as a directory, a .zip, or its interactions file."""

    def __init__(self, path: Path) -> None:
        self.source = _resolve_path(path)
        self.files = list(_iter_files(self.source))

    def find_interactions(self, pattern: str, example: str) -> File:
        """Return the interactions file, and restrict later `find` calls to its directory."""
        file = self.find(pattern) if self.source.is_dir() else self.source
        if file is None:
            raise UserError(f"{self.source} holds no file like {example}. Give the file itself as SOURCE.")
        # Side files come from the same directory, not from another release in the same download.
        self.files = list(_iter_files(file.parent, depth=1))
        return file

    def find(self, pattern: str) -> File | None:
        matches = [file for file in self.files if re.fullmatch(pattern, get_normalized_name(file))]
        if len(matches) > 1:
            raise UserError(
                f"Both {matches[0]} and {matches[1]} could be meant. Give the interactions file itself "
                "as SOURCE, and keep one copy of each other file beside it."
            )
        return matches[0] if matches else None


@contextmanager
def open_binary(file: File, unpack: bool = True) -> Iterator[Any]:
    with translate_read_errors(file):
        try:
            raw_file = file.open("rb")
        except RuntimeError as error:  # zipfile's, for encryption and for methods such as Deflate64
            cause = "it is encrypted" if "encrypted" in str(error) else error
            raise UserError(f"{file} cannot be read ({cause}). Unpack the archive first.") from None
        with raw_file:
            yield (
                gzip.GzipFile(fileobj=raw_file) if unpack and file.name.lower().endswith(".gz") else raw_file
            )


@contextmanager
def translate_read_errors(file: File) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error, ArrowException, CalamineError) as error:
        raise UserError(f"{file} cannot be read ({error}). If it is corrupt, export it again.") from None


@contextmanager
def open_text_lines(file: File, layout: Layout, reading: Reading) -> Iterator[Iterator[str]]:
    """Yield the lines of `file`, decoded with the encoding that `reading` or `layout` specifies."""
    option = ENCODING_OPTIONS.get(layout.table, "categories_encoding")
    encoding = getattr(reading, option) or layout.encoding or "utf-8"
    try:
        with open_binary(file) as binary:
            text = io.TextIOWrapper(binary, encoding)
            first = text.readline().removeprefix("\ufeff")
            if "\0" in first:
                raise UnicodeError  # UTF-16 decodes in other encodings, with a NUL after each letter.
            yield chain([first], text)
    except UnicodeError as error:
        context = (
            f" near {error.object[: error.end][-21:]!r}" if isinstance(error, UnicodeDecodeError) else ""
        )
        advice = f"Name its encoding, such as --{option.replace('_', '-')} cp1252 or utf-16."
        raise UserError(f"{file} is not {encoding} text{context}. {advice}") from None


def compute_checksum(file: File) -> str:
    """Return the SHA-256 of `file`, or of the checksums and paths of a directory's files."""
    if file.is_dir():  # Paths count, because they hold the values of partition columns.
        lines = (
            f"{compute_checksum(part)}  {Path(str(part)).relative_to(str(file)).as_posix()}\n"
            for part in list_dataset_files(file)
        )
        return hashlib.sha256("".join(lines).encode()).hexdigest()
    with open_binary(file, unpack=False) as raw_file:
        return hashlib.file_digest(raw_file, "sha256").hexdigest()

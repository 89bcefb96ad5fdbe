"""Reads the record that `convert` writes beside a dataset, and verifies the dataset's files against it."""

import hashlib
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import check_format_version
from recbole_h2o.storage.migrations.conversion_record import FORMAT_VERSION, migrate_conversion_record

RECORD_FILE = "conversion.json"
_COUNT_KEY_BY_SUFFIX = {"net": "links", "item": "items", "user": "users"}


class ConversionRecord(BaseModel):
    """The fields of RECORD_FILE that loading reads."""

    name: str = ""
    counts: dict[str, int] = {}
    files: dict[str, str] = {}  # name -> SHA-256
    format: str = ""
    options: dict[str, Any] = {}
    reading: dict[str, Any] = {}
    sources: list[dict[str, Any]] = []
    window_starts: list[float]  # the timestamps at which validation and test begin
    undated_side_information: list[str]
    event_weights: dict[str, float] = {}  # by event type name, the target first
    event_counts: dict[str, int] = {}  # file suffix, such as train.events -> rows

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The arguments of the conversion, with which newer files can be converted in the same way."""
        if not self.format:
            return None
        tables = sorted({str(source.get("table")) for source in self.sources})
        return self.model_dump(include={"format", "options", "reading"}) | {"tables": tables}


class _VersionedRecord(BaseModel, extra="allow"):
    format_version: int


def read_conversion_record(directory: Path) -> ConversionRecord:
    """Return the record of the dataset in `directory`, or an empty one if `convert` did not write it."""
    path = directory / RECORD_FILE
    if not path.is_file():
        return ConversionRecord(window_starts=[], undated_side_information=[])
    try:
        stored = _VersionedRecord.model_validate_json(path.read_bytes())
        check_format_version(directory, stored.format_version, FORMAT_VERSION)
        return ConversionRecord.model_validate(migrate_conversion_record(stored.model_dump()))
    except ValidationError:
        raise UserError(f"{path} is cut off or damaged. Copy or convert the dataset again.") from None


def describe_changed_files(directory: Path, record: ConversionRecord) -> list[str]:
    """Return a note for each data file that differs from `record`. Raise UserError for a truncated one."""
    notes = []
    for name, checksum in record.files.items():
        suffix = name.removeprefix(f"{record.name}.")  # The dataset may have been renamed.
        if suffix == "yaml":  # Users are expected to edit it.
            continue
        path, file_type = directory / f"{directory.name}.{suffix}", suffix.removesuffix(".inter")
        row_count = record.counts.get(_COUNT_KEY_BY_SUFFIX.get(file_type, file_type), math.inf)
        row_count = record.event_counts.get(suffix, row_count)
        row_count += record.counts.get("new_items", 0) * (file_type == "item")
        if not path.is_file():
            notes.append(f"{path.name} has been removed since the dataset was converted.")
        elif _has_changed(path, checksum, row_count):
            notes.append(f"{path.name} has changed since it was converted.")
    return notes


def _has_changed(path: Path, checksum: str, written_row_count: float) -> bool:
    content = path.read_bytes()
    digest = hashlib.sha256(content)
    if digest.hexdigest() == checksum:
        return False
    digest.update(b"\n")  # Some editors drop the last line break.
    if digest.hexdigest() == checksum:
        return False
    if not content.endswith((b"\n", b"\r")) and (line_count := content.count(b"\n")) <= written_row_count:
        raise UserError(
            f"{path}, line {line_count + 1}: the file has changed since it was converted, and is cut off in "
            "this row. Copy or convert the dataset again or, if the row is complete, add a line break."
        )
    return True

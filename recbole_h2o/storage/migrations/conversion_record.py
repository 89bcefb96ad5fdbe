"""Migrates a converted dataset's `conversion.json`. Version 2 adds the fields on dated side information."""

from typing import Any

FORMAT_VERSION = 2


def migrate_conversion_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` in the current format."""
    if record["format_version"] == FORMAT_VERSION:
        return record
    return {"window_starts": [], "undated_side_information": []} | record | {"format_version": FORMAT_VERSION}

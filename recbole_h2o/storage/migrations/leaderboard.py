"""Migration of leaderboard.json."""

from typing import Any

FORMAT_VERSION = 3


def migrate_leaderboard(record: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed leaderboard.json `record` in the current format.

    Format 1 tested significance against `reference` only, and stored the total memory of a run's process.
    Format 2 lacks only fields that have defaults.
    """
    if record.get("format_version") == 2:
        return record | {"format_version": FORMAT_VERSION}
    if record.get("format_version") != 1:
        return record
    boards = [
        board
        | {"baselines": [board["reference"]] if board["reference"] else [], "memory_includes_libraries": True}
        for board in record["boards"]
    ]
    return record | {"format_version": FORMAT_VERSION, "boards": boards}

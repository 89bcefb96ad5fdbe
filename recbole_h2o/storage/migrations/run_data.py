"""Migrates `data.safetensors` of runs and bundles.

Version 1 has a pair array for each split. Version 2 adds timestamped events and cold items, and version 3
dated side information. Version 4 replaces the arrays of each split with one event table. Version 5 adds
`exclude_seen`, the event types' weights, and the pairs that the robustness settings changed. Version 6
adds the events' positions, the product columns and the rules, which are all optional.
"""

from typing import Any

import numpy as np

FORMAT_VERSION = 6
_TASK_VERSION = 5
_EVENT_TABLE_VERSION = 4
_SPLIT_NAMES = ("train", "valid", "test")


def migrate_run_data(
    metadata: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return `metadata` and `arrays` in the current format."""
    if metadata["format_version"] >= _TASK_VERSION:
        return metadata, arrays
    if metadata["format_version"] < _EVENT_TABLE_VERSION:
        metadata, arrays = _migrate_to_event_table(metadata, arrays)
    return metadata | {"format_version": FORMAT_VERSION, "exclude_seen": True, "event_weights": {}}, arrays


def _migrate_to_event_table(
    metadata: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    defaults: dict[str, Any] = {
        "titles": None,
        "listed": None,
        "ranks_new_items": False,
        "recipe": None,
        "undated_side_information": [],
        "later": {},
    }
    # Events include their split's pairs, and both are sorted by user and item.
    has_timestamps = "times.train" in arrays
    pairs = [arrays[f"events.{name}" if has_timestamps else name] for name in _SPLIT_NAMES]
    users, items = np.concatenate(pairs, axis=1)
    splits = np.repeat(np.arange(len(pairs), dtype=np.int8), [array.shape[1] for array in pairs])
    columns = {"events.users": users, "events.items": items, "events.splits": splits}
    if has_timestamps:
        columns["events.timestamps"] = np.concatenate([arrays[f"times.{name}"] for name in _SPLIT_NAMES])
    replaced = {prefix + name for prefix in ("", "events.", "times.") for name in _SPLIT_NAMES}
    unchanged = {name: array for name, array in arrays.items() if name not in replaced}
    return defaults | metadata, unchanged | columns

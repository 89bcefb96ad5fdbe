"""Reads a dataset's .inter files into one row for each (user, item) pair, with its split."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_h2o.data.atomic_files import AtomicFile, read_atomic_file
from recbole_h2o.data.filters import match_val_interval, parse_intervals
from recbole_h2o.data.preprocessing import assign_splits, deduplicate_pairs, filter_by_count
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, TRAIN, VALID, hold_out_validation
from recbole_h2o.data.windows import is_temporal_split
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.datasets import find_split_files
from recbole_h2o.settings.files import Settings

# RecBole's leave-one-out modes: the split that each of TRAIN, VALID and TEST becomes.
_LEAVE_ONE_OUT_SPLITS = {"valid_only": (TRAIN, TRAIN, VALID), "test_only": (TRAIN, TRAIN, TEST)}


class LoadedInteractions(NamedTuple):
    """Each frame has `user` and `item` (categorical), `split`, and `timestamp` if it was read."""

    interactions: pd.DataFrame  # one row for each pair, sorted by user and item
    repeats: pd.DataFrame  # each pair's other rows. They have a `split` only if all three splits are stored.
    filtered_out: pd.DataFrame  # the rows outside `val_interval`
    cross_split_count: int  # the pairs that were dropped from a stored split for being in an earlier one
    all_item_ids: pd.Index  # of all rows, dropped ones included


def find_interaction_files(directory: Path, settings: Settings) -> dict[str, Path]:
    """Return the files of a stored split by split name or, if there is none, {"train": NAME.inter}."""
    paths = find_split_files(directory, settings["benchmark_filename"])
    paths = paths or {"train": directory / f"{directory.name}.inter"}
    for path in paths.values():
        if not path.is_file():
            raise UserError(f"{path} does not exist.")
    return paths


def load_interactions(
    directory: Path, settings: Settings, attribute_files: dict[str, AtomicFile], notes: list[str]
) -> LoadedInteractions:
    """Read, filter, deduplicate and split the interactions. Append to `notes` what each step drops."""
    paths = find_interaction_files(directory, settings)
    is_stored = len(paths) > 1
    is_time_ordered = not is_stored and settings["eval_args"]["order"] == "TO"
    rows = _read_rows(paths, settings, attribute_files, is_time_ordered, notes)
    filtered_out, all_item_ids = rows[~rows["passes"]], rows["item"].cat.categories

    # RecBole applies rm_dup_inter before val_interval. Without it, any passing row keeps its pair.
    if settings["rm_dup_inter"] is None:
        rows = _filter_rows(rows, rows["passes"], "outside val_interval", notes)
    rows, repeats, cross_split_count = _deduplicate_rows(
        rows, settings["rm_dup_inter"], is_time_ordered, notes
    )
    repeats = repeats[repeats["passes"]].drop(columns=[] if len(paths) == len(SPLIT_NAMES) else "split")
    rows = _filter_rows(rows, rows["passes"], "outside val_interval", notes)
    is_in_intervals = _match_count_intervals(rows, settings, is_stored)
    rows = _filter_rows(rows, is_in_intervals, "of users or items outside the count intervals", notes)
    if not (rows["split"] == TRAIN).any():
        raise UserError(f"{paths['train']} has no rows left to train on. {' '.join(notes)}".strip())
    for side in ("user", "item"):
        rows[side] = rows[side].cat.remove_unused_categories()

    if not is_stored:
        rows["split"] = _split_rows(rows, settings, is_time_ordered)
    elif "valid" not in paths:
        users, splits = _get_codes(rows, "user"), rows["split"].to_numpy()
        rows["split"] = hold_out_validation(users, splits, settings["split_seed"])
        notes.append(
            "There is no validation split, so a tenth of each user's training interactions serves as one."
        )
    return LoadedInteractions(rows, repeats, filtered_out, cross_split_count, all_item_ids)


def _read_rows(
    paths: dict[str, Path],
    settings: Settings,
    attribute_files: dict[str, AtomicFile],
    is_time_ordered: bool,
    notes: list[str],
) -> pd.DataFrame:
    """Return the rows of all `paths` that have both ids. Their column `passes` is `val_interval`'s result."""
    files = {SPLIT_NAMES.index(name): read_atomic_file(path, settings) for name, path in paths.items()}
    rows = pd.concat(
        _select_columns(file, settings, is_time_ordered, is_stored=len(files) > 1).assign(
            split=np.int8(split)
        )
        for split, file in files.items()
    )
    filters = settings["val_interval"] or {}
    fields = {field for file in [files[TRAIN], *attribute_files.values()] for field in file.cells}
    for field in filters:
        if field.lower() not in fields:
            raise make_unknown_name_error("field in val_interval", field, fields)

    rows = _filter_rows(
        rows, (rows["user"] != "") & (rows["item"] != ""), "with no user or no item id", notes
    )
    for side, file in attribute_files.items():
        if any(field in file for field in filters):
            rows["passes"] &= rows[side].isin(file.get_ids(side, settings)[match_val_interval(file, filters)])
    return rows.astype({"user": "category", "item": "category"})


def _select_columns(
    file: AtomicFile, settings: Settings, is_time_ordered: bool, is_stored: bool
) -> pd.DataFrame:
    rows = pd.DataFrame(
        {
            "user": file.get_ids("user", settings),
            "item": file.get_ids("item", settings),
            "passes": match_val_interval(file, settings["val_interval"]),
        }
    )
    # Of RecBole's general models, only DMF in this mode learns from ratings.
    if settings["inter_matrix_type"] == "rating":
        rows["rating"] = file.parse_numbers(settings["RATING_FIELD"], "RATING_FIELD")
    time_field = settings["TIME_FIELD"]
    if is_time_ordered or ((settings["rm_dup_inter"] or settings["use_times"]) and time_field in file):
        rows["timestamp"] = file.parse_numbers(time_field, "TIME_FIELD")
    elif is_stored:
        with suppress(UserError):  # They only show whether the split is temporal, so they are optional.
            rows["timestamp"] = file.parse_numbers(time_field, "TIME_FIELD")
    if is_time_ordered and (is_missing := rows["timestamp"].isna()).any():
        line = is_missing.idxmax()
        raise UserError(f"{file.path}, line {line}: a split by time needs a timestamp on every row.")
    return rows


def _filter_rows(
    rows: pd.DataFrame, mask: pd.Series | np.ndarray, reason: str, notes: list[str]
) -> pd.DataFrame:
    if mask.all():
        return rows
    notes.append(f"Dropped {len(rows) - mask.sum():,} rows {reason}.")
    return rows[np.asarray(mask)].copy()


def _get_codes(rows: pd.DataFrame, side: str) -> np.ndarray:
    return rows[side].cat.codes.to_numpy(np.int64)


def _deduplicate_rows(
    rows: pd.DataFrame, rm_dup_inter: str | None, is_time_ordered: bool, notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    """Return one row for each pair, the other rows, and the count of cross-split duplicates."""
    ranks = np.arange(len(rows))
    if "timestamp" in rows and (rm_dup_inter or is_time_ordered):
        ranks[np.argsort(rows["timestamp"].to_numpy(), kind="stable")] = ranks.copy()
    users, items, splits = _get_codes(rows, "user"), _get_codes(rows, "item"), rows["split"].to_numpy()
    indices, cross_split_count = deduplicate_pairs(
        users, items, splits, -ranks if rm_dup_inter == "last" else ranks
    )
    if len(indices) < len(rows):
        notes.append(f"Dropped {len(rows) - len(indices):,} rows that repeat a (user, item) pair.")
    return rows.iloc[indices].copy(), rows.iloc[np.delete(np.arange(len(rows)), indices)], cross_split_count


def _match_count_intervals(rows: pd.DataFrame, settings: Settings, is_stored: bool) -> np.ndarray:
    keys = ("user_inter_num_interval", "item_inter_num_interval")
    predicates = [parse_intervals(key, settings[key]) for key in keys]
    splits = rows["split"].to_numpy()
    is_temporal = (
        is_stored and "timestamp" in rows and is_temporal_split(rows["timestamp"].to_numpy(), splits)
    )
    users, items = _get_codes(rows, "user"), _get_codes(rows, "item")
    return filter_by_count(users, items, splits if is_temporal else None, *predicates)


def _split_rows(rows: pd.DataFrame, settings: Settings, is_time_ordered: bool) -> np.ndarray:
    method = settings["eval_args"]["split"]
    splits = assign_splits(
        _get_codes(rows, "user"),
        rows["timestamp"].to_numpy() if is_time_ordered else None,
        method.get("RS"),
        settings["split_seed"],
        per_user=settings["eval_args"]["group_by"] == "user",
    )
    mapping = None if "RS" in method else _LEAVE_ONE_OUT_SPLITS.get(method["LS"])
    return splits if mapping is None else np.array(mapping, np.int8)[splits]

"""Reconcile settings with a dataset's stored split and stored negatives, which settings cannot change."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from recbole_h2o.errors import UserError
from recbole_h2o.settings.datasets import find_split_files
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.layers import ResolvedSettings

_SPLIT_KEYS = ("eval_args.split", "eval_args.order", "eval_args.group_by")


def apply_stored_split(resolved: ResolvedSettings, stock: bool) -> None:
    """Mark the split keys of `resolved` as unused if the split is stored, and set the default of `retrain`.

    A conflicting value is an error in an explicit override, and a note in a config file.
    """
    values, directory = resolved.values, resolved.dataset_directory
    for layer in resolved.non_default_layers:
        if layer.layer_type == "resolved":  # A worker may have no dataset on disk.
            resolved.unused_keys += [
                key for key in (*_SPLIT_KEYS, "split_seed") if key not in _flatten_eval_args(layer.values)
            ]
            return
    # Stock RecBole reads a stored split only when it is named.
    split_files = (
        find_split_files(directory, values["benchmark_filename"])
        if values["benchmark_filename"] or not stock
        else {}
    )
    holds_out_validation = len(split_files) == 2
    if holds_out_validation and stock:
        raise UserError(
            f"Stock RecBole needs a validation split, and {directory.name} has none. Leave out --stock."
        )
    if not stock and values["retrain"] is None:
        values["retrain"] = holds_out_validation
        resolved.origins["retrain"] = "on only if the validation split is held out from train"
    if not split_files:
        return
    modes = values["eval_args"]["mode"]
    stored_counts = {} if stock else _read_negative_counts(directory, values)
    samples_negatives = any(mode != "full" and split not in stored_counts for split, mode in modes.items())
    unused_keys = [
        *_SPLIT_KEYS,
        *["split_seed"] * (not stock and not samples_negatives and not holds_out_validation),
    ]
    conversion_settings = _read_conversion_settings(directory)
    modes |= {split: f"uni{count}" for split, count in stored_counts.items()}

    for layer in resolved.user_layers:
        requested = _flatten_eval_args(layer.values)
        conflicting_keys = [
            key
            for key in unused_keys
            if key in requested
            and _normalize_split_value(requested[key]) != _normalize_split_value(conversion_settings.get(key))
        ]
        if conflicting_keys:
            problem = (
                f"{directory.name} stores its split, so {' and '.join(conflicting_keys)} cannot change it."
            )
            advice = "For another split, convert the data again with --split, --ratios or --seed."
        elif stored_counts and _has_conflicting_mode(requested.get("eval_args.mode"), modes):
            problem = f"{directory.name} stores its negatives, so eval_args.mode cannot change their number."
            advice = "To draw others, move its .negatives files away."
        else:
            continue
        if layer.layer_type == "override":
            raise UserError(f"{problem} {advice}")
        resolved.notes.append(f"Not applied from {layer.origin}: {problem} {advice}")
    resolved.unused_keys += unused_keys


def _get_dataset_file(directory: Path, suffix: str) -> Path:
    return directory / f"{directory.name}.{suffix}"


def _flatten_eval_args(values: Settings) -> Settings:
    nested = merge_settings(values)
    arguments = nested.get("eval_args") or {}
    return nested | {f"eval_args.{key}": value for key, value in arguments.items()}


def _normalize_split_value(value: Any) -> str:
    """Return a string that is equal for equivalent values, such as the ratios 80/10/10 and 0.8/0.1/0.1."""
    with suppress(TypeError, KeyError, ZeroDivisionError):
        value = [round(ratio / sum(value["RS"]), 6) for ratio in value["RS"]]
    return str(value).lower()


def _has_conflicting_mode(requested_mode: Any, modes: dict[str, str]) -> bool:
    mode_by_split = (
        requested_mode if isinstance(requested_mode, dict) else dict.fromkeys(modes, requested_mode)
    )
    return any(mode not in (None, "full", modes[split]) for split, mode in mode_by_split.items())


def _read_negative_counts(directory: Path, values: Settings) -> dict[str, int]:
    """Return the negative count in the first line of each sampled split's file. Loading checks the rest."""
    counts = {}
    for split, mode in values["eval_args"]["mode"].items():
        path = _get_dataset_file(directory, f"{split}.negatives")
        if mode == "full" or not path.is_file():
            continue
        with (
            suppress(ValueError, LookupError, StopIteration),
            path.open(encoding=values.get("encoding")) as file,
        ):
            _, first_line = next(file), next(line for line in file if line.strip())
            cells = first_line.strip().split(values["field_separator"])
            counts[split] = max(
                len(list(filter(None, cell.split(values["seq_separator"])))) for cell in cells
            )
    return counts


def _read_conversion_settings(directory: Path) -> Settings:
    """Return the split options in conversion.json as RecBole settings, or {} if there is no such record."""
    try:
        record = json.loads((directory / "conversion.json").read_bytes())
        options = record["options"]
        split_method, ratios, seed = options["split"], options["ratios"], options["seed"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}  # Loading reports a corrupt record.
    settings = {"split_seed": seed, "eval_args.group_by": "none" if split_method == "global-time" else "user"}
    if record.get("split_was_given") or split_method == "last-order":
        return {"split_seed": seed}
    if split_method == "leave-one-out":
        with _get_dataset_file(directory, "train.inter").open("rb") as file:
            order = "TO" if b"timestamp:float" in file.readline() else "RO"
        return settings | {"eval_args.split": {"LS": "valid_and_test"}, "eval_args.order": order}
    return settings | {
        "eval_args.split": {"RS": ratios},
        "eval_args.order": "RO" if split_method == "ratio" else "TO",
    }

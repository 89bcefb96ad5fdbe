"""A leaderboard's input. This module does not import torch, so that invalid arguments fail quickly."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.models.registry import FAST_MODELS, get_built_in_names, validate_model_name
from recbole_h2o.settings.files import Settings, find_config_file
from recbole_h2o.settings.parsing import parse_value

if TYPE_CHECKING:
    from recbole_h2o.integration.model_spec import ModelLike

_CUSTOM_MODEL_PATTERN = re.compile(r"(?P<model>(?:.+?\.py|[\w.]+):(?P<name>\w+))(?::(?P<file>.*))?")


@dataclass(frozen=True)
class Entry:
    """One labelled model. `settings` override `config_files`, and both override those of `Setup`."""

    label: str
    model: "ModelLike"  # a built-in model's name, `FILE.py:Class`, `package.module:Class`, or a class
    config_files: Sequence[str | Path] = ()
    settings: Settings = field(default_factory=dict)
    settings_origin: str = "this entry"  # reported as the origin of `settings`
    # None: whether the model is a built-in baseline. If any entry sets True, a star means a significant
    # gain over the baselines, and otherwise over every other entry.
    is_baseline: bool | None = None
    space: str | Path | None = None  # a search space's file or built-in name; None for the model's default
    # Set by tuning:
    trial_count: int = 0
    tuned_settings: Settings = field(default_factory=dict)
    untuned_reason: str = ""


@dataclass(frozen=True)
class Setup:
    """The options that all entries share."""

    runs: Path  # the parent of the run directories
    seeds: int  # the number of runs of each entry
    config_files: Sequence[str | Path] = ()
    settings: Settings = field(default_factory=dict)
    test: bool = True  # whether to evaluate on the test split
    stock: bool = False  # whether RecBole's models run on its upstream pipeline
    # The training interaction counts at which a new slice starts. Empty for quartiles.
    user_bins: Sequence[int] = ()
    item_bins: Sequence[int] = ()
    study_settings: Settings = field(default_factory=dict)  # overridden by `config_files`
    study_config_files: Sequence[str | Path] = ()  # already merged into `study_settings`

    def __post_init__(self) -> None:
        for name, bins in {"user": self.user_bins, "item": self.item_bins}.items():
            if not all(type(high) is int and low < high for low, high in pairwise([0, *bins])):
                raise UserError(f"The {name} bins must be increasing integers above 0, and not {list(bins)}.")


def parse_entries(texts: Sequence[str]) -> list[Entry]:
    """Parse the values of --models, in which `fast` expands to FAST_MODELS."""
    return [parse_entry(entry) for text in texts for entry in (FAST_MODELS if text == "fast" else [text])]


def parse_entry(text: str) -> Entry:
    """Parse `[LABEL=]MODEL[:FILE]`."""
    label, has_label, remainder = text.partition("=")
    if not has_label or ":" in label:
        label, remainder = "", text
    model, separator, file = (token.strip() for token in remainder.partition(":"))
    has_file, default_label = bool(separator), f"{model} ({Path(file).stem})" if separator else model
    if model not in get_built_in_names() and (match := _CUSTOM_MODEL_PATTERN.fullmatch(remainder.strip())):
        # A custom model's file usually holds required settings and not a variant, so the label omits it.
        model, default_label, file = match["model"], match["name"], match["file"]
        has_file = file is not None
    if not model or (has_file and not file):
        raise UserError(f"The entry {text!r} must be like LightGCN, mine.py:Mine or deep=LightGCN:deep.yaml.")
    validate_model_name(model)
    if has_file:
        find_config_file(file)
    return Entry(label.strip() or default_label, model, (file,) if has_file else ())


def assign_search_spaces(entries: Sequence[Entry], assignments: Sequence[str]) -> list[Entry]:
    """Return `entries` with `space` set from `assignments` of the form `LABEL=FILE`."""
    labels, spaces = [entry.label for entry in entries], {}
    for label, _, space in (assignment.partition("=") for assignment in assignments):
        if not space:
            raise UserError(f"--space takes LABEL=FILE, as in --space NeuMF=space.yaml, and not {label!r}.")
        if label not in labels:
            raise make_unknown_name_error("entry", label, labels)
        spaces[label] = space
    return [replace(entry, space=spaces.get(entry.label, entry.space)) for entry in entries]


def mark_baselines(entries: Sequence[Entry], baselines: Sequence[str]) -> list[Entry]:
    """Set `is_baseline` on exactly the entries whose label is in `baselines`, unless it is empty."""
    if not baselines:
        return list(entries)
    labels = [entry.label for entry in entries]
    for label in baselines:
        if label not in labels:
            raise make_unknown_name_error("entry in baselines", label, labels)
    if set(labels) == set(baselines):
        raise UserError("baselines names every entry. Leave out the entries to compare with the baselines.")
    return [replace(entry, is_baseline=entry.label in baselines) for entry in entries]


def parse_assignments(assignments: Sequence[str]) -> Settings:
    """Parse the `KEY=VALUE` arguments of --set."""
    settings: Settings = {}
    for assignment in assignments:
        key, has_value, text = assignment.partition("=")
        if not key or not has_value:
            raise UserError(f"--set takes KEY=VALUE, as in --set epochs=50, and not {assignment!r}.")
        value = parse_value(key, text)
        if settings.setdefault(key, value) != value:
            raise UserError(f"{key} is given twice, as {settings[key]!r} and {value!r}.")
    return settings


def validate_unique_names(name_type: str, names: Sequence[str], hint: str = "") -> None:
    """Raise UserError, with `name_type` and `hint` in its message, if `names` has a duplicate."""
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"The {name_type} {duplicates[0]!r} is given twice. {hint}".strip())

"""A study's YAML file. This module does not import torch, so that an invalid file fails quickly."""

import json
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.leaderboard.entries import Entry, validate_unique_names
from recbole_h2o.models.registry import parse_class_reference
from recbole_h2o.settings.files import (
    Settings,
    find_built_in_studies,
    find_config_file,
    merge_settings,
    read_yaml,
)
from recbole_h2o.settings.schema import StringList, Switch
from recbole_h2o.storage.files import check_format_version

FORMAT_VERSION = 1
_CHOICE_PLACEHOLDER = "{choice}"

NonEmptyString = Annotated[str, Field(min_length=1)]
Sweeps = dict[NonEmptyString, Annotated[list[Any], Field(min_length=1)]]


class _ModelConfiguration(BaseModel):
    """The keys that both a study and a variant can have."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    model: NonEmptyString | None = None
    """A variant's model, or the study's for variants that name none. FILE.py is first looked up beside the
    study."""
    config_files: StringList = []
    """Each is looked up beside the study, then in the working directory, then in properties/."""
    settings: dict[str, Any] = {}
    """These override config_files. A variant cannot change the split, the metrics or the stopping rule."""


class Variant(_ModelConfiguration):
    label: NonEmptyString


class Study(_ModelConfiguration):
    format_version: int = FORMAT_VERSION
    title: NonEmptyString
    """The report's title. By default it is the file's name."""
    description: str = ""
    variants: Annotated[list[Variant], Field(min_length=1)]
    control: NonEmptyString | None = None
    """The label of the variant that all others are compared with. It cannot go with --baselines."""
    choices: list[NonEmptyString] = []
    """The names that --choice accepts. The chosen one replaces {choice} in labels, control, config_files
    and description."""
    sweeps: Sweeps = {}
    """Each value of each key adds a variant of the control. Each key gets a table and
    figure-SETTING-METRIC."""
    grid: Sweeps = {}
    """Each combination of two keys' values adds a variant of the control, drawn in
    figure-grid-SPLIT-METRIC."""
    shared_sweeps: Sweeps = {}
    """All variants are compared at each value of each key, except that a variant that names the key keeps
    its own value. A value may change the training data, but not the held-out data. It cannot go with
    sweeps, grid or record_channels."""
    user_bins: list[int] = []
    """As for --user-bins, which overrides it."""
    item_bins: list[int] = []
    """As for --item-bins, which overrides it."""
    plot_metrics: StringList = []
    """The metrics of the figures, such as Recall@20; by default valid_metric. Error bars are standard
    deviations over seeds."""
    homophily_subsets: Annotated[int, Field(ge=2)] | None = None
    """The variants are trained separately on this many subsets of users, from low homophily to high, and
    drawn in figure-homophily-METRIC. Differences between subsets are not tested. It cannot go with any
    sweep, grid or record_channels."""
    record_channels: Switch = False
    """For H2OGNN: whether to draw the channels' mean absolute correlation by epoch in figure-correlation,
    and 150 users and 150 items in figure-tsne-*, whose panels are fitted separately. Like the subsets'
    sizes, the correlations are under `measurements` in leaderboard.json."""

    @property
    def shared_settings(self) -> Settings:
        file_settings = [read_yaml(find_config_file(file)) for file in self.config_files]
        return merge_settings(*file_settings, self.settings)

    @property
    def sweep_points(self) -> dict[str, Settings]:
        """The label of each point of `sweeps` and `grid`, with its changes to the control's settings."""
        points = [{key: value} for key, values in self.sweeps.items() for value in values]
        if self.grid:
            points += [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]
        return {format_sweep_label(point): point for point in points}

    @property
    def entries(self) -> list[Entry]:
        """One entry for each variant, and then one for each sweep point."""
        points = [
            control.model_copy(update={"label": label, "settings": merge_settings(control.settings, point)})
            for control in self.variants
            if control.label == self.control
            for label, point in self.sweep_points.items()
        ]
        return [
            Entry(
                variant.label,
                str(variant.model or self.model),
                variant.config_files,
                variant.settings,
                "the study",
            )
            for variant in [*self.variants, *points]
        ]


def format_sweep_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def format_sweep_label(point: Settings) -> str:
    return ", ".join(f"{key}={format_sweep_value(value)}" for key, value in point.items())


def get_leaf_keys(settings: Settings) -> list[str]:
    """Return the dotted keys of the values in `settings`, without the keys of mappings."""
    return [
        leaf_key
        for key, value in settings.items()
        for leaf_key in ([f"{key}.{k}" for k in get_leaf_keys(value)] if isinstance(value, dict) else [key])
    ]


def read_study(name: str, choice: str | None = None) -> Study:
    """Read and validate the built-in study or YAML file `name`, with `choice` in place of `{choice}`."""
    built_in = find_built_in_studies()
    path = built_in.get(name, Path(name))
    if not path.is_file():
        unknown_name = make_unknown_name_error("study", name, built_in)
        raise UserError(f"{unknown_name} Give a built-in study's name, or a YAML file.")
    content = {"title": path.stem} | read_yaml(path)
    check_format_version(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    try:
        study = _parse_study(content)
        _apply_choice(study, choice)
        _validate_variants(study)
        for configuration in (study, *study.variants):
            _resolve_paths(configuration, path.parent)
        _reject_reserved_settings(study)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return study


def _parse_study(content: Settings) -> Study:
    """Validate `content`, and convert the most informative validation error to a UserError."""
    try:
        return Study.model_validate(content)
    except ValidationError as error:
        # A misspelled key also causes a "missing" error for the intended key.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    if detail["type"] == "extra_forbidden":
        schema = Study if len(detail["loc"]) == 1 else Variant
        raise make_unknown_name_error("key", detail["loc"][-1], schema.model_fields)
    location = ", ".join(f"number {key + 1}" if isinstance(key, int) else key for key in detail["loc"])
    reason = (
        "It must hold lines of the form `key: value`" if detail["type"] == "model_type" else detail["msg"]
    )
    raise UserError(f"{location}: {reason}.")


def _apply_choice(study: Study, choice: str | None) -> None:
    if choice is None:
        if study.choices:
            raise UserError(f"Choose the settings to run with --choice: {', '.join(study.choices)}.")
        return
    if not study.choices:
        raise UserError("This study has no choices. Leave out --choice.")
    if choice not in study.choices:
        raise make_unknown_name_error("choice", choice, study.choices)
    study.description = study.description.replace(_CHOICE_PLACEHOLDER, choice)
    study.control = study.control and study.control.replace(_CHOICE_PLACEHOLDER, choice)
    for variant in study.variants:
        variant.label = variant.label.replace(_CHOICE_PLACEHOLDER, choice)
    for configuration in (study, *study.variants):
        configuration.config_files = [
            file.replace(_CHOICE_PLACEHOLDER, choice) for file in configuration.config_files
        ]


def _validate_variants(study: Study) -> None:
    for variant in study.variants:
        if not (variant.model or study.model):
            raise UserError(
                f"The variant {variant.label!r} has no model. Set `model` on it, or on the study."
            )
    labels = [entry.label for entry in study.entries]
    validate_unique_names("label", labels)
    if study.control and study.control not in labels:
        raise make_unknown_name_error("control", study.control, labels)
    for key, values in [*study.sweeps.items(), *study.grid.items(), *study.shared_sweeps.items()]:
        validate_unique_names("sweep point", [format_sweep_label({key: value}) for value in values])
    if study.grid and len(study.grid) != 2:
        raise UserError(f"grid takes two settings, and has {len(study.grid)}.")
    if study.sweep_points and not study.control:
        raise UserError(
            "sweeps and grid change the settings of the control. Name a variant as `control`, "
            "or use shared_sweeps for all variants."
        )
    keys = ("homophily_subsets", "shared_sweeps", "sweeps", "grid", "record_channels")
    used_keys = [key for key in keys if getattr(study, key)]
    if (study.homophily_subsets or study.shared_sweeps) and len(used_keys) > 1:
        raise UserError(f"{used_keys[0]} cannot be combined with {used_keys[1]}.")


def _reject_reserved_settings(study: Study) -> None:
    """Reject the keys that would be silently overridden, or would give the variants different data."""
    settings = merge_settings(study.shared_settings, *(entry.settings for entry in study.entries))
    for key in {*settings, *study.shared_sweeps} & {"model", "dataset", "checkpoint_dir"}:
        raise UserError(f"{key} cannot be among a study's settings. Use `model:`, --dataset or --runs.")


def _resolve_paths(configuration: _ModelConfiguration, study_directory: Path) -> None:
    """Prefer files in `study_directory`, so that a study does not depend on the working directory."""

    def resolve_path(file: str) -> str:
        return str(study_directory / file) if (study_directory / file).is_file() else file

    configuration.config_files = [resolve_path(file) for file in configuration.config_files]
    for file in configuration.config_files:
        find_config_file(file)
    if configuration.model and (reference := parse_class_reference(configuration.model)):
        configuration.model = f"{resolve_path(reference[0])}:{reference[1]}"

"""Building jobs from entries. Settings that would make entries incomparable are rejected before training."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recbole_h2o import experiment  # noqa: F401 (importing `experiment` patches RecBole)
from recbole_h2o.data.loading import load_data, open_dataset, select_loading_settings
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.timestamps import has_timestamp_field
from recbole_h2o.data.windows import describe_undated
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.per_user import ACCURACY_METRICS
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.integration.config_hooks import RunConfig
from recbole_h2o.integration.model_spec import ModelSpec, find_model
from recbole_h2o.integration.sequential import ORDERED_SPLIT_HINT
from recbole_h2o.integration.settings_resolution import add_valid_metric
from recbole_h2o.leaderboard.entries import Entry, Setup, validate_unique_names
from recbole_h2o.leaderboard.jobs import Job
from recbole_h2o.leaderboard.records import Setting
from recbole_h2o.models import registry
from recbole_h2o.settings.datasets import require_dataset
from recbole_h2o.settings.files import Settings, find_config_file, list_dotted_keys, merge_settings, read_yaml
from recbole_h2o.settings.layers import (
    COMMAND_LINE,
    Layer,
    ModelKeys,
    ResolvedSettings,
    get_general_keys,
    parse_override_layer,
    prepend_dataset_layer,
    read_file_layers,
    read_plugin_defaults,
    read_recbole_data_defaults,
)
from recbole_h2o.settings.resolving import drop_keys, resolve_settings
from recbole_h2o.settings.sharing import filter_layer_for_model, split_settings_by_label, validate_shared_keys

# These must be equal for all entries: the split, the task, the metrics and the stopping rule.
PROTOCOL_KEYS = (
    *("eval_args", "exclude_seen", "retrain", "seed", "epochs", "stopping_step", "eval_step"),
    *("valid_metric", "valid_metric_bigger", "metrics", "topk", "metric_decimal_place"),
)
_TRAINING_KEYS = ("learner", "learning_rate", "weight_decay", "train_batch_size", "train_neg_sample_args")
_UNREPORTED_KEYS = {"model", "dataset", "data_path", "checkpoint_dir", "show_progress"}


@dataclass(frozen=True)
class ResolvedEntry:
    """An entry with its model loaded, its settings resolved, and one job for each seed."""

    entry: Entry
    model: ModelSpec
    is_baseline: bool
    is_deterministic: bool
    jobs: list[Job]
    reported_settings: list[Setting]
    explicit_keys: frozenset[str]  # the dotted keys that the user set
    file_trial_counts: dict[str, int | None]  # by config file; None if the file records no count

    @property
    def label(self) -> str:
        return self.entry.label


@dataclass(frozen=True)
class ComparisonGroup:
    """Entries that share a split and a protocol, so that their results are comparable."""

    dataset: str
    data: PreparedData | None  # None under --stock
    shared_settings: Settings
    reported_settings: list[Setting]
    entries: list[ResolvedEntry]
    test: bool
    notes: list[str]  # on requested settings that had no effect
    control: str | None = None  # the label of the entry to compare all others with, in a study
    user_bins: Sequence[int] = ()
    item_bins: Sequence[int] = ()

    @property
    def data_notes(self) -> list[str]:
        """The notes from loading, except that on undated side information, which comes from the runs."""
        if self.data is None:
            return []
        undated_notes = describe_undated(self.data.undated_side_information)
        return [note for note in self.data.notes if note not in undated_notes]

    @property
    def jobs(self) -> list[Job]:
        return [job for resolved in self.entries for job in resolved.jobs]


@dataclass(frozen=True)
class _LoadedEntry:
    entry: Entry
    model: ModelSpec
    layers: list[Layer]  # the settings for this entry only


def build_default_entries(dataset: str, setup: Setup) -> list[Entry]:
    """Return the default models, and those for the links, timestamps, sequences or repeats of `dataset`."""
    user_layers = [*read_file_layers(setup.config_files), parse_override_layer("", setup.settings)]
    directory, layers = prepend_dataset_layer(dataset, user_layers)
    settings = merge_settings(read_recbole_data_defaults(dataset), *(layer.values for layer in layers))
    models = [
        *registry.DEFAULT_LEADERBOARD_MODELS,
        *registry.DEFAULT_SOCIAL_MODELS * (directory / f"{dataset}.net").is_file(),
        *registry.DEFAULT_TIME_AWARE_MODELS * has_timestamp_field(directory, settings),
        *registry.DEFAULT_REPEAT_MODELS * (settings.get("exclude_seen") is False),
    ]
    if not setup.stock and has_timestamp_field(directory, settings):
        data = open_dataset(dataset, **_select_keys(settings, get_general_keys()))
        models += registry.DEFAULT_SEQUENTIAL_MODELS * ("sequences" in data.available_inputs)
    return [Entry(model, model) for model in models]


def plan(dataset: str, entries: Sequence[Entry], setup: Setup) -> list[ComparisonGroup]:
    """Validate `entries`, load `dataset`, and return the jobs for `run_leaderboard`.

    There is one group, or two if `setup.stock` is set and only some of the models are RecBole's.
    """
    labels = [entry.label for entry in entries]
    validate_unique_names("entry", labels, "Label one of them, as in other=MODEL:FILE.")
    specs = {model: find_model(model) for model in dict.fromkeys(entry.model for entry in entries)}
    for spec in specs.values():
        if spec.stock_only_reason:
            raise UserError(f"{spec.label} {spec.stock_only_reason}, so it cannot share the others' split.")
        spec.require_packages()
    overrides, overrides_by_label = split_settings_by_label(
        setup.settings, {entry.label: specs[entry.model].keys() for entry in entries}
    )
    loaded_entries = [
        _load_entry(entry, specs[entry.model], overrides_by_label[entry.label]) for entry in entries
    ]
    checkpoint_dir = str(setup.runs.expanduser().resolve())
    shared_layers = [
        Layer("the study", setup.study_settings, "file"),
        *read_file_layers(setup.config_files),
        parse_override_layer(COMMAND_LINE, overrides | {"checkpoint_dir": checkpoint_dir}),
    ]
    if any("stock" in layer.values for layer in shared_layers):
        raise UserError("A leaderboard takes stock as the option --stock, and not as a setting.")
    labels_by_key = _get_labels_by_model_key(loaded_entries)
    validate_shared_keys(prepend_dataset_layer(dataset, shared_layers)[1], labels_by_key)

    entries_by_stock: dict[bool, list[_LoadedEntry]] = {True: [], False: []}
    for loaded in loaded_entries:
        entries_by_stock[setup.stock and loaded.model.is_upstream].append(loaded)
    return [
        _build_group(dataset, members, shared_layers, set(labels_by_key), setup, stock)
        for stock, members in entries_by_stock.items()
        if members
    ]


def rebuild_group(group: ComparisonGroup, entries: Sequence[Entry], setup: Setup) -> ComparisonGroup:
    """Return `group` with `entries` in place of its own, which must match in order. No model is reloaded."""
    entries = [replace(new, model=old.model) for new, old in zip(entries, group.entries, strict=True)]
    (rebuilt,) = plan(group.dataset, entries, setup)
    return replace(rebuilt, control=group.control)


def _load_entry(entry: Entry, model: ModelSpec, overrides: Settings) -> _LoadedEntry:
    """Read the settings layers of `entry`, and reject a config file that is for another model."""
    layers = [
        *read_file_layers(entry.config_files),
        parse_override_layer(entry.settings_origin, entry.settings),
        parse_override_layer(COMMAND_LINE, overrides),
        Layer(f"the best of {entry.trial_count} trials on validation", entry.tuned_settings),
    ]
    for file_model in filter(None, (layer.values.get("model") for layer in layers)):
        if str(file_model).rpartition(":")[2] not in model.keys().class_names:
            raise UserError(f"The entry {entry.label!r} is {model.label}, and its file is for {file_model}.")
    return _LoadedEntry(entry, model, layers)


def _get_labels_by_model_key(loaded_entries: Sequence[_LoadedEntry]) -> dict[str, dict[object, str]]:
    """Map each model-specific key to the model classes that have it, each with its first entry's label."""
    labels: dict[str, dict[object, str]] = {}
    for loaded in loaded_entries:
        for key in loaded.model.keys().specific_keys:
            labels.setdefault(key, {}).setdefault(
                (loaded.model.name, loaded.model.digest), loaded.entry.label
            )
    return labels


def _build_group(
    dataset: str,
    loaded_entries: Sequence[_LoadedEntry],
    shared_layers: list[Layer],
    model_specific_keys: set[str],
    setup: Setup,
    stock: bool,
) -> ComparisonGroup:
    def filter_shared_layers(keys: ModelKeys) -> list[Layer]:
        return [filter_layer_for_model(layer, keys, model_specific_keys) for layer in shared_layers]

    # The plugin's stopping rule and metrics replace RecBole's, under --stock too.
    protocol_defaults = _select_keys(read_plugin_defaults(), set(PROTOCOL_KEYS) - {"retrain", "exclude_seen"})
    general_keys = ModelKeys(defaults=(Layer("properties/overall.yaml", protocol_defaults),))
    shared = resolve_settings(general_keys, dataset, filter_shared_layers(general_keys), stock)
    shared.values = add_valid_metric(shared.values, stock)
    require_dataset(shared.dataset_directory)
    data = None if stock else load_data(shared.values)
    _validate_protocol(dataset, shared.values, data, setup)

    entries, notes = [], []
    protocol_layer = Layer("the leaderboard", _select_keys(shared.values, PROTOCOL_KEYS))
    for loaded in loaded_entries:
        if loaded.model.is_sequential and not (data and data.graphs.has_sequences):
            cause = "cannot share stock RecBole's split. Leave out --stock."
            if not stock:
                cause = f"the split of {dataset} has no order. {ORDERED_SPLIT_HINT}"
            raise UserError(f"{loaded.entry.label} is a sequential model, and {cause}")
        layers = [protocol_layer, *filter_shared_layers(loaded.model.keys()), *loaded.layers]
        try:
            config = RunConfig(loaded.model, dataset, layers, stock)
        except UserError as error:
            raise UserError(f"{loaded.entry.label}: {error}") from None
        entry_data = _load_comparable_data(loaded.entry, config.resolved, shared, data)
        entries.append(_resolve_entry(loaded, config, entry_data, shared.values["seed"], setup))
        notes += config.resolved.notes
    explicit_settings = merge_settings(*(layer.values for layer in shared.user_layers))
    reported_keys = ["protocol", *["split_seed"] * (not stock), *PROTOCOL_KEYS, *explicit_settings]
    reported = _list_settings(reported_keys, shared)
    return ComparisonGroup(
        dataset,
        data,
        shared.values,
        reported,
        entries,
        setup.test,
        [*dict.fromkeys(notes)],
        user_bins=setup.user_bins,
        item_bins=setup.item_bins,
    )


def _load_comparable_data(
    entry: Entry, settings: ResolvedSettings, shared: ResolvedSettings, shared_data: PreparedData | None
) -> PreparedData | None:
    """Return the data of `entry`. Raise UserError if its `settings` change the protocol or the split."""
    # Under --stock, RecBole splits inside the run, so the data settings are compared in place of the data.
    data_keys = ["data_path", *read_recbole_data_defaults()] if shared_data is None else []
    entry_values, shared_values = (drop_keys(side.values, shared.unused_keys) for side in (settings, shared))
    for key in [*PROTOCOL_KEYS, *data_keys]:
        value, expected = entry_values.get(key), shared_values.get(key)
        if value != expected:
            raise _make_incomparable_error(entry, f"sets {key} to {value!r}, and the rest use {expected!r}")
    if shared_data is None or select_loading_settings(settings.values) == select_loading_settings(
        shared.values
    ):
        return shared_data
    data = load_data(settings.values)
    if not _has_same_interactions(data, shared_data):
        raise _make_incomparable_error(entry, f"changes the interactions, split or negatives of {data.name}")
    return shared_data if data.fingerprint == shared_data.fingerprint else data


def _resolve_entry(
    loaded: _LoadedEntry, config: RunConfig, data: PreparedData | None, first_seed: int, setup: Setup
) -> ResolvedEntry:
    entry, model, stock = loaded.entry, loaded.model, data is None
    # Under --stock, RecBole draws the split from the seed, so no model is deterministic.
    is_deterministic = model.is_deterministic and not stock
    seeds = range(first_seed, first_seed + (1 if is_deterministic else setup.seeds))
    keys = model.keys(stock)
    reported_keys = [
        *merge_settings(keys.recbole_defaults, *(layer.values for layer in [*keys.defaults, *loaded.layers])),
        *sorted(keys.specific_keys),
        *(() if model.is_deterministic else _TRAINING_KEYS),
    ]
    reported = _list_settings(reported_keys, config.resolved)
    explicit_layers = config.resolved.user_layers[1:]  # The first is the dataset's NAME.yaml.
    return ResolvedEntry(
        entry=entry,
        model=model,
        is_baseline=model.is_baseline if entry.is_baseline is None else entry.is_baseline,
        is_deterministic=is_deterministic,
        jobs=[Job(entry.label, model, get_user_settings(config), seed, data, setup.test) for seed in seeds],
        reported_settings=reported,
        explicit_keys=frozenset(
            list_dotted_keys(merge_settings(*(layer.values for layer in explicit_layers)))
        ),
        file_trial_counts=_read_trial_counts(entry, {setting.key for setting in reported}, setup),
    )


def _read_trial_counts(entry: Entry, model_keys: set[str], setup: Setup) -> dict[str, int | None]:
    """Read the entry's config files, and the shared ones that set `model_keys` outside PROTOCOL_KEYS."""
    tunable_keys = model_keys.difference(PROTOCOL_KEYS)
    shared_files = [
        file
        for file in [*setup.study_config_files, *setup.config_files]
        if tunable_keys.intersection(merge_settings(read_yaml(find_config_file(file))))
    ]
    names: dict[Path, str] = {
        find_config_file(file).resolve(): str(file) for file in [*shared_files, *entry.config_files]
    }
    if not names:
        return {}
    from recbole_h2o.tuning.outputs import read_trial_count  # It imports matplotlib, which is slow.

    return {name: read_trial_count(path) for path, name in names.items()}


def _select_keys(settings: Settings, keys: Iterable[str]) -> Settings:
    return {key: settings[key] for key in keys if key in settings}


def _list_settings(keys: Iterable[str], resolved: ResolvedSettings) -> list[Setting]:
    """Return the value and origin of each of `keys` that affects the run."""
    used = _select_keys(drop_keys(resolved.values, [*resolved.unused_keys, *_UNREPORTED_KEYS]), keys)
    return [
        Setting(key=key, value=value, origin=resolved.origins.get(key, "")) for key, value in used.items()
    ]


def _validate_protocol(dataset: str, settings: Settings, data: PreparedData | None, setup: Setup) -> None:
    """Raise UserError if the entries could not be ranked, tested or seeded under `settings`."""
    metric_name = settings["valid_metric"].partition("@")[0].lower()
    if metric_name not in ACCURACY_METRICS or not settings["valid_metric_bigger"]:
        choices = ", ".join(metric.__name__ for metric in ACCURACY_METRICS.values())
        raise UserError(f"A leaderboard ranks by the highest valid_metric, which must be one of {choices}.")
    if not settings["eval_step"] or (data and not data.get_targets("valid").nnz):
        raise UserError(
            f"A leaderboard selects on validation: {dataset} needs a validation split, and eval_step above 0."
        )
    if setup.test and data and not data.get_targets("test").nnz:
        raise UserError(f"{dataset} has no test interactions. Change the split, or use --no-test.")
    if settings["seed"] + setup.seeds > 2**32:
        raise UserError(f"The seeds count up from {settings['seed']}, and must stay below {2**32}.")


def _has_same_interactions(data: PreparedData, other: PreparedData) -> bool:
    """Compare the ids, splits and negatives. Each entry may select its own links and attributes."""
    return (
        (data.users, data.items, data.negatives.keys()) == (other.users, other.items, other.negatives.keys())
        and data.ranks_new_items == other.ranks_new_items
        and not any((data.splits[split] != matrix).nnz for split, matrix in other.splits.items())
        and all(np.array_equal(data.negatives[split], items) for split, items in other.negatives.items())
    )


def _make_incomparable_error(entry: Entry, difference: str) -> UserError:
    return UserError(
        f"The entry {entry.label!r} {difference}, so it could not be compared. "
        "Remove that setting, or give it to all entries with --set or --config_files."
    )

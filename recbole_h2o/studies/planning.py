"""Building a study's comparison groups, and the notes that its report needs."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.leaderboard.entries import Entry, Setup, mark_baselines
from recbole_h2o.leaderboard.planning import ComparisonGroup, ResolvedEntry, plan, rebuild_group
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.resolving import drop_keys
from recbole_h2o.settings.sharing import split_settings_by_label
from recbole_h2o.studies.definition import Study, get_leaf_keys
from recbole_h2o.studies.shared_sweeps import build_shared_sweep_groups
from recbole_h2o.studies.subsets import build_subset_groups

Tuner = Callable[[list[ComparisonGroup], Setup], list[ComparisonGroup]]


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    dataset: str
    groups: list[ComparisonGroup]
    notes: list[str]
    duplicates: dict[str, str]  # the label of each omitted variant -> the label of the equal one that runs
    plot_metrics: list[str]
    # For each key of `study.shared_sweeps` that applies: each value's index in `groups`.
    group_indices: dict[str, list[int]] = field(default_factory=dict)


def plan_study(
    study: Study,
    dataset: str,
    setup: Setup,
    tune: Tuner = lambda groups, setup: groups,
    baselines: Sequence[str] = (),
) -> StudyPlan:
    """Validate `study` on `dataset`, apply `tune`, and return the jobs of its distinct variants."""
    if baselines and study.control:
        raise UserError(f"This study compares every variant with {study.control!r}. Leave out --baselines.")
    entries = mark_baselines(study.entries, baselines)
    specs = {model: find_model(model) for model in dict.fromkeys(entry.model for entry in entries)}
    keys_by_label = {entry.label: specs[entry.model].keys() for entry in entries}
    entries = [replace(entry, model=specs[entry.model]) for entry in entries]
    shared_settings, settings_by_label = split_settings_by_label(setup.settings, keys_by_label)
    settings_by_label |= _inherit_control_settings(study, settings_by_label)

    def build_setup(labels: Iterable[str]) -> Setup:
        """Return `setup` for the study, with the `LABEL.KEY` settings of `labels` only."""
        entry_settings = {
            f"{label}.{key}": value for label in labels for key, value in settings_by_label[label].items()
        }
        return replace(
            setup,
            settings=shared_settings | entry_settings,
            user_bins=setup.user_bins or study.user_bins,
            item_bins=setup.item_bins or study.item_bins,
            study_settings=study.shared_settings,
            study_config_files=study.config_files,
        )

    (group,) = plan(dataset, entries, build_setup(keys_by_label))
    group = replace(group, control=study.control)
    if study.record_channels:
        _validate_channel_recording(group)
    # These can raise UserError, so they run before tuning.
    plot_metrics, groups = _select_plot_metrics(study, group), _split_into_subsets(study, group)
    shared_sweeps = build_shared_sweep_groups(study, group, build_setup(keys_by_label))
    tuned_group = _tune_variants(study, group, tune, build_setup)
    notes = _describe_overridden_split(study, group)
    if study.shared_sweeps:
        if tuned_group is not group:
            shared_sweeps = build_shared_sweep_groups(study, tuned_group, build_setup(keys_by_label))
            notes.append("Each variant was tuned once, without the swept settings.")
        notes += [*group.data_notes, *shared_sweeps.notes]
        return StudyPlan(
            study, dataset, shared_sweeps.groups, notes, {}, plot_metrics, shared_sweeps.group_indices
        )
    # Tuning can make the control differ from variants that equalled it, so this comes afterwards.
    duplicates = _find_duplicates(tuned_group, _get_run_identity)
    if study.sweep_points and any(resolved.entry.tuned_settings for resolved in tuned_group.entries):
        notes.append(f"Each sweep point has the tuned settings of {study.control!r}, except the swept ones.")
    notes += [
        f"On {dataset}, {label!r} is the same as {original!r}, so it is not trained again."
        for label, original in duplicates.items()
    ]
    if study.homophily_subsets:
        notes += group.data_notes
    if duplicates or tuned_group is not group:
        groups = _split_into_subsets(study, _drop_entries(tuned_group, duplicates))
    return StudyPlan(study, dataset, groups, notes, duplicates, plot_metrics)


def _validate_channel_recording(group: ComparisonGroup) -> None:
    if group.shared_settings["retrain"]:
        raise UserError("record_channels follows one training of each run. Add --set retrain=false.")
    for model in (resolved.model for resolved in group.entries):
        if not hasattr(model.source_class, "compute_channels"):
            raise UserError(f"record_channels needs H2O GNN's two channels, and {model.label} has none.")


def _inherit_control_settings(study: Study, settings_by_label: Mapping[str, Settings]) -> dict[str, Settings]:
    """Return each sweep point's `--set LABEL.KEY` settings: the control's, without the swept key."""
    for label in study.sweep_points:
        if settings_by_label[label]:
            raise UserError(
                f"The sweep point {label!r} differs from the control in the swept settings only. "
                f"Use --set {study.control}.KEY=VALUE, which applies to every point."
            )
    return {
        label: drop_keys(merge_settings(settings_by_label[str(study.control)]), get_leaf_keys(setting))
        for label, setting in study.sweep_points.items()
    }


def _tune_variants(
    study: Study, group: ComparisonGroup, tune: Tuner, build_setup: Callable[[Iterable[str]], Setup]
) -> ComparisonGroup:
    """Tune each distinct variant once. Sweep points are not tuned: they take the control's result."""
    source_labels = dict.fromkeys(study.sweep_points, str(study.control))
    source_labels |= _find_duplicates(_drop_entries(group, source_labels), _get_tuning_identity)
    variants = _drop_entries(group, source_labels)
    (tuned_variants,) = tune([variants], build_setup(resolved.label for resolved in variants.entries))
    if tuned_variants is variants:
        return group
    tuned_entries = {resolved.label: resolved.entry for resolved in tuned_variants.entries}

    def apply_tuning(entry: Entry) -> Entry:
        source = tuned_entries[source_labels.get(entry.label, entry.label)]
        swept_keys = get_leaf_keys(study.sweep_points.get(entry.label, {}))
        return replace(
            entry,
            trial_count=source.trial_count,
            tuned_settings=drop_keys(merge_settings(source.tuned_settings), swept_keys),
            untuned_reason=source.untuned_reason,
        )

    entries = [apply_tuning(resolved.entry) for resolved in group.entries]
    return rebuild_group(group, entries, build_setup(entry.label for entry in entries))


def _drop_entries(group: ComparisonGroup, labels: Container[str]) -> ComparisonGroup:
    return replace(group, entries=[resolved for resolved in group.entries if resolved.label not in labels])


def _split_into_subsets(study: Study, group: ComparisonGroup) -> list[ComparisonGroup]:
    return build_subset_groups(group, study.homophily_subsets) if study.homophily_subsets else [group]


def _select_plot_metrics(study: Study, group: ComparisonGroup) -> list[str]:
    """Return `study.plot_metrics` in lower case, or else `valid_metric`. Reject one that is not measured."""
    settings = group.shared_settings
    measured = [f"{name}@{k}".lower() for name in settings["metrics"] for k in settings["topk"]]
    for metric in study.plot_metrics:
        if metric.lower() not in measured:
            unknown_name = make_unknown_name_error("metric in plot_metrics", metric, measured)
            raise UserError(f"{unknown_name} See metrics and topk.")
    return list(dict.fromkeys(metric.lower() for metric in study.plot_metrics or [settings["valid_metric"]]))


def _find_duplicates(
    group: ComparisonGroup, get_identity: Callable[[ResolvedEntry], object]
) -> dict[str, str]:
    """Map the label of each variant whose identity equals an earlier variant's to that variant's label."""
    duplicates: dict[str, str] = {}
    originals: list[tuple[object, str]] = []
    # The control and the named baselines come first, so that they are never omitted for another variant.
    for resolved in sorted(
        group.entries,
        key=lambda resolved: not (resolved.label == group.control or resolved.entry.is_baseline),
    ):
        identity = get_identity(resolved)
        if original := next((label for other, label in originals if other == identity), None):
            duplicates[resolved.label] = original
        else:
            originals.append((identity, resolved.label))
    return duplicates


def _get_unused_flags(resolved: ResolvedEntry) -> list[str]:
    """Return `use_links` and `use_categories`, each only if the dataset lacks that side information."""
    data = resolved.jobs[0].data
    assert data is not None
    data = data.with_side_information_of(("valid",))  # Retraining reads the validation window's too.
    matrices = {"use_links": data.links, "use_categories": data.graphs.categories}
    return [flag for flag, matrix in matrices.items() if not matrix.nnz]


def _get_tuning_identity(resolved: ResolvedEntry) -> object:
    """Return the run's identity and its fixed keys, which together determine the result of tuning."""
    return _get_run_identity(resolved), resolved.explicit_keys.difference(_get_unused_flags(resolved))


def _get_run_identity(resolved: ResolvedEntry) -> object:
    """Return a value that is equal for entries with the same model, data and effective settings."""
    job, unused_flags = resolved.jobs[0], _get_unused_flags(resolved)
    assert job.data is not None
    settings = {key: value for key, value in job.settings.items() if key not in unused_flags}
    return job.model.name, job.model.digest, job.data.fingerprint, settings


def _describe_overridden_split(study: Study, group: ComparisonGroup) -> list[str]:
    """Return a note if the command or the dataset overrides the split that `study` requests."""
    assert group.data is not None
    requested = study.shared_settings.get("eval_args", {}).get("split")
    used = next(setting.value for setting in group.reported_settings if setting.key == "eval_args").get(
        "split"
    )
    if not requested or requested == used or (used is None and not group.notes):
        return []
    name = _format_percentages(requested["RS"]) if "RS" in requested else "leave-one-out"
    reason = "the command sets another" if used else f"{group.dataset} stores its own, which always wins"
    percentages = _format_percentages([group.data.splits[split].nnz for split in SPLIT_NAMES])
    return [
        f"The study's {name} split does not apply: {reason}. "
        f"The interactions are divided {percentages} between training, validation and test."
    ]


def _format_percentages(weights: list[float]) -> str:
    return "/".join(f"{100 * weight / sum(weights):.0f}" for weight in weights)

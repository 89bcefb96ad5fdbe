"""A study's `shared_sweeps`: a comparison of all variants at each value of a setting, on one test split."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recbole_h2o.data.loading import LOADING_KEYS
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import Setup
from recbole_h2o.leaderboard.planning import PROTOCOL_KEYS, ComparisonGroup, rebuild_group
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.resolving import drop_keys
from recbole_h2o.studies.definition import Study, format_sweep_label, get_leaf_keys


class SharedSweeps(NamedTuple):
    groups: list[ComparisonGroup]
    group_indices: dict[str, list[int]]  # swept key -> each value's index in `groups`
    notes: list[str]


def build_shared_sweep_groups(study: Study, base: ComparisonGroup, setup: Setup) -> SharedSweeps:
    """Return `base`, followed by a group for each point of `study.shared_sweeps` that differs from it."""
    sweeps = SharedSweeps([base], {}, [])
    for key, values in study.shared_sweeps.items():
        if key in setup.settings:
            raise UserError(f"The study sweeps {key}. Leave out --set {key}.")
        indices = []
        for value in values:
            group = _build_point_group(base, {key: value}, setup)
            if _has_same_runs(group, base, key):
                indices.append(0)
            else:
                indices.append(len(sweeps.groups))
                sweeps.groups.append(group)
        if any(indices):
            sweeps.group_indices[key] = indices
        else:
            sweeps.notes.append(f"On {base.dataset}, {key} changes nothing, so it is not swept.")
    return sweeps


def _build_point_group(base: ComparisonGroup, point: Settings, setup: Setup) -> ComparisonGroup:
    label, swept_keys = format_sweep_label(point), get_leaf_keys(point)
    entries = [
        replace(entry, tuned_settings=drop_keys(merge_settings(entry.tuned_settings), swept_keys))
        for entry in (resolved.entry for resolved in base.entries)
    ]
    try:
        group = rebuild_group(base, entries, replace(setup, settings=setup.settings | point))
    except UserError as error:
        raise UserError(f"{label}: {error}") from None
    if not _has_same_evaluation(group, base):
        raise UserError(
            f"{label} changes the held-out interactions, negatives, metrics or stopping rule, "
            "so the points of shared_sweeps could not be compared."
        )
    resolved_entries = [
        replace(resolved, jobs=[replace(job, label=f"{job.label}, {label},") for job in resolved.jobs])
        for resolved in group.entries
    ]
    return replace(group, dataset=f"{base.dataset}, {label}", entries=resolved_entries)


def _has_same_evaluation(group: ComparisonGroup, base: ComparisonGroup) -> bool:
    data, base_data = group.data, base.data
    assert data is not None and base_data is not None
    return (
        all(group.shared_settings.get(key) == base.shared_settings.get(key) for key in PROTOCOL_KEYS)
        and (data.users, data.items) == (base_data.users, base_data.items)
        and not any(
            (data.get_targets(split) != base_data.get_targets(split)).nnz for split in ("valid", "test")
        )
        and data.negatives.keys() == base_data.negatives.keys()
        and all(np.array_equal(items, base_data.negatives[split]) for split, items in data.negatives.items())
    )


def _has_same_runs(group: ComparisonGroup, base: ComparisonGroup, key: str) -> bool:
    """Compare the jobs' data and settings. If `key` is a loading setting, it acts only through the data."""

    def list_inputs(group: ComparisonGroup) -> list[object]:
        ignored_keys = [key] if key in LOADING_KEYS else []
        return [
            (job.data and job.data.fingerprint, drop_keys(job.settings, ignored_keys)) for job in group.jobs
        ]

    return list_inputs(group) == list_inputs(base)

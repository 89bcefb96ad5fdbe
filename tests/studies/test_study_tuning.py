"""Sweep points and repeated variants under --tune. Nothing is trained."""

from dataclasses import replace
from pathlib import Path

import pytest

from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import Setup
from recbole_h2o.leaderboard.planning import rebuild_group
from recbole_h2o.studies.definition import read_study
from recbole_h2o.studies.planning import plan_study

CONTROL = "model: LightGCN\ncontrol: base\n"
SWEEP = CONTROL + "variants: [{label: base}]\nsweeps: {n_layers: [1, 3, 4]}"  # The default is 3.


def tune_with_distinct_results(groups, setup):
    """Like `tune_groups`: explicit keys stay fixed, and no two entries get the same learning_rate."""
    (group,) = groups
    entries = []
    for index, resolved in enumerate(group.entries, start=1):
        best_settings = {"n_layers": 4, "learning_rate": index / 10}
        tuned = {key: value for key, value in best_settings.items() if key not in resolved.explicit_keys}
        entries.append(replace(resolved.entry, trial_count=3, tuned_settings=tuned))
    return [rebuild_group(group, entries, setup)]


def plan_from_yaml(text, settings=None, **options):
    Path("study.yaml").write_text(text)
    return plan_study(
        read_study("study.yaml"), "sample", Setup(Path("runs"), 1, (), settings or {}), **options
    )


def get_settings(study_plan, label):
    jobs = {job.label: job for job in study_plan.groups[0].jobs}
    return jobs[study_plan.duplicates.get(label, label)].settings


def test_each_sweep_point_has_its_value_and_the_tuned_controls_other_settings():
    study_plan = plan_from_yaml(SWEEP, tune=tune_with_distinct_results)
    control = get_settings(study_plan, "base")
    assert (control["n_layers"], control["learning_rate"]) == (4, 0.1)
    for value in (1, 3, 4):
        assert get_settings(study_plan, f"n_layers={value}") == control | {"n_layers": value}
    assert study_plan.duplicates == {"n_layers=4": "base"}


@pytest.mark.parametrize("options", [{}, {"tune": tune_with_distinct_results}])
def test_a_setting_for_the_control_applies_to_the_sweep_points(options):
    study_plan = plan_from_yaml(SWEEP, {"base.embedding_size": 8, "base.n_layers": 2}, **options)
    control = get_settings(study_plan, "base")
    assert (control["n_layers"], control["embedding_size"]) == (2, 8)
    assert get_settings(study_plan, "n_layers=1") == control | {"n_layers": 1}


def test_a_variant_fixed_at_the_default_is_not_replaced_by_the_tuned_control():
    text = CONTROL + "variants: [{label: base}, {label: fixed, settings: {n_layers: 3}}, {label: copy}]"
    assert plan_from_yaml(text).duplicates == {"fixed": "base", "copy": "base"}
    study_plan = plan_from_yaml(text, tune=tune_with_distinct_results)
    assert study_plan.duplicates == {"copy": "base"}
    assert get_settings(study_plan, "fixed")["n_layers"] == 3


def test_a_shared_sweep_overrides_the_tuned_value_and_keeps_the_others():
    text = CONTROL + "variants: [{label: base}]\nshared_sweeps: {n_layers: [1, 4]}"
    study_plan = plan_from_yaml(text, tune=tune_with_distinct_results)
    settings = [study_plan.groups[index].jobs[0].settings for index in study_plan.group_indices["n_layers"]]
    assert [(values["n_layers"], values["learning_rate"]) for values in settings] == [(1, 0.1), (4, 0.1)]


def test_a_named_baseline_is_kept_among_equal_variants():
    study_plan = plan_from_yaml("model: Pop\nvariants: [{label: a}, {label: b}]", baselines=["b"])
    assert study_plan.duplicates == {"a": "b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baselines": ["base"]}, "--baselines"),
        ({"settings": {"n_layers=1.embedding_size": 8}}, "sweep point"),
    ],
)
def test_options_that_contradict_the_control_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        plan_from_yaml(SWEEP, **options)

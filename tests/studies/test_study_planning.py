"""Reading and planning studies. Nothing is trained."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.leaderboard.entries import Setup
from recbole_h2o.settings.files import (
    PROPERTIES_DIRECTORY,
    RESOURCE_DIRECTORY,
    find_built_in_studies,
    read_yaml,
)
from recbole_h2o.settings.layers import get_general_keys
from recbole_h2o.studies.artifacts import select_panel_epochs
from recbole_h2o.studies.definition import read_study
from recbole_h2o.studies.planning import plan_study
from recbole_h2o.studies.subsets import partition_users_by_homophily

MINIMAL_STUDY = "model: H2OGNN\nvariants: [{label: a}]\n"


def plan_from_yaml(text, dataset="sample", **settings):
    Path("study.yaml").write_text(text)
    return plan_study(read_study("study.yaml"), dataset, Setup(Path("runs"), 1, settings=settings))


def write_bare_dataset(has_stored_split=False):
    """Write `sample` without links and categories to data/bare."""
    directory = Path("data/bare")
    directory.mkdir(parents=True)
    source = RESOURCE_DIRECTORY / "atomic_data/sample/sample.inter"
    if not has_stored_split:
        shutil.copy(source, directory / "bare.inter")
        return
    header, *lines = source.read_text().splitlines()
    for split, remainders in {"train": range(8), "valid": [8], "test": [9]}.items():
        split_lines = [line for index, line in enumerate(lines) if index % 10 in remainders]
        (directory / f"bare.{split}.inter").write_text("\n".join([header, *split_lines]) + "\n")


@pytest.mark.parametrize("name", find_built_in_studies())
def test_built_in_studies_name_only_existing_files_and_settings(name):
    for choice in read_yaml(find_built_in_studies()[name]).get("choices", [None]):
        study = read_study(name, choice)
        assert "{choice}" not in study.model_dump_json()
        for entry in study.entries:
            assert {
                *entry.settings,
                *study.shared_settings,
                *study.shared_sweeps,
            } <= get_general_keys() | find_model(entry.model).keys().specific_keys


def test_each_departure_is_switched_off_alone():
    literal = read_yaml(PROPERTIES_DIRECTORY / "papers/h2ognn-literal.yaml") | {"hide_ratio": 0.0}
    for key in (
        "softmax_items",
        "softmax_temperature",
        "popularity_weight",
        "input_smoothing",
        "regularisation_scale",
    ):
        del literal[key]  # It is off by default on the small catalogues that the study is for.
    alone = [entry.settings for entry in read_study("h2o-departures").entries[1:-1]]
    assert sorted(alone, key=str) == sorted(({key: value} for key, value in literal.items()), key=str)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: H2OGNN\nvariant: [{label: a}]", "nearest match is 'variants'"),
        ("model: H2OGNN\nvariants: [{label: a, setings: {}}]", "nearest match is 'settings'"),
        ("model: H2OGNN\nvariants: [a]", "variants, number 1: It must hold"),
        ("variants: [{label: a}]", "has no model"),
        ("model: H2OGNN\nvariants: [{label: a}, {label: a}]", "given twice"),
        (MINIMAL_STUDY + "control: b", "Unknown control"),
        (MINIMAL_STUDY + "sweeps: {tau: [1]}", "Name a variant as `control`"),
        (MINIMAL_STUDY + "control: a\nsweeps: {tua: [1]}", "nearest match is 'tau'"),
        (MINIMAL_STUDY + "control: a\nsweeps: {tau: [-1]}", "tau=-1: The setting tau"),
        (MINIMAL_STUDY + "control: a\nsweeps: {epochs: [1]}", "could not be compared"),
        (MINIMAL_STUDY + "settings: {tua: 1}", "Unknown setting"),
        (MINIMAL_STUDY + "settings: {dataset: other}", "--dataset"),
        (MINIMAL_STUDY + "config_files: absent.yaml", "does not exist"),
        (MINIMAL_STUDY + "choices: [x, y]", "--choice: x, y"),
        (MINIMAL_STUDY + "plot_metrics: [MRR@10]", "Unknown metric"),
        (MINIMAL_STUDY + "homophily_subsets: 1000", "too few users"),
        (MINIMAL_STUDY + "format_version: 2", "Upgrade"),
        (MINIMAL_STUDY + "control: a\ngrid: {tau: [1]}", "two settings"),
        (MINIMAL_STUDY + "control: a\nsweeps: {tau: [1, 1]}", "given twice"),
        (MINIMAL_STUDY + "shared_sweeps: {split_seed: [1]}", "could not be compared"),
        (MINIMAL_STUDY + "shared_sweeps: {topk: [[5, 10]]}", "could not be compared"),
        (MINIMAL_STUDY + "shared_sweeps: {tau: [1]}\nhomophily_subsets: 2", "cannot be combined"),
        (MINIMAL_STUDY + "item_bins: [9, 3]", "increasing"),
        ("model: Pop\nvariants: [{label: a}]\nrecord_channels: true", "two channels"),
    ],
)
def test_an_invalid_study_is_rejected_before_training(text, message):
    with pytest.raises(UserError, match=message):
        plan_from_yaml(text)


def test_a_missing_choice_is_one_line_and_imports_no_torch():
    code = (
        "import atexit, sys; from recbole_h2o.cli.app import main; "
        "atexit.register(lambda: print({'torch', 'pandas'} & set(sys.modules))); main()"
    )
    arguments = ["study", "h2o-main", "--dataset", "sample", "--out", "out"]
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "set()\n")
    assert process.stderr.endswith("--choice: movielens, steam, yelp.\n")
    assert process.stderr.count("\n") == 1


def test_the_command_overrides_the_study_and_a_variant_overrides_both():
    text = "model: H2OGNN\nsettings: {tau: 0.1, mu: 2, beta: 3}\nvariants: [{label: a, settings: {tau: 0.3}}]"
    (resolved,) = plan_from_yaml(text, tau=0.2, mu=4).groups[0].entries
    used = {setting.key: (setting.value, setting.origin) for setting in resolved.reported_settings}
    assert (used["tau"], used["beta"]) == ((0.3, "the study"), (3, "the study"))
    assert used["mu"] == (4, "the command line")


def test_config_files_are_found_beside_the_study():
    Path("mine").mkdir()
    Path("mine/wide.yaml").write_text("n_heads: 7")
    Path("mine/study.yaml").write_text(MINIMAL_STUDY + "config_files: wide.yaml")
    assert read_study("mine/study.yaml").shared_settings == {"n_heads": 7}


def test_a_duplicate_variant_is_not_trained():
    write_bare_dataset()
    text = (
        "model: CoHet4Rec\nsettings: {use_links: true}\ncontrol: full\n"
        "variants: [{label: no links, settings: {use_links: false}}, {label: full}]"
    )
    assert plan_from_yaml(text).duplicates == {}
    bare = plan_from_yaml(text, "bare", data_path="data")
    assert bare.duplicates == {"no links": "full"}
    assert [job.label for job in bare.groups[0].jobs] == ["full"]
    with pytest.raises(UserError, match="needs item categories"):
        plan_from_yaml(MINIMAL_STUDY + "homophily_subsets: 2", "bare", data_path="data")


def test_the_report_says_when_the_studys_split_cannot_apply():
    write_bare_dataset(has_stored_split=True)
    text = MINIMAL_STUDY + "config_files: papers/h2ognn-protocol.yaml"
    unsplit = plan_from_yaml(text)
    assert unsplit.notes == []
    assert (
        unsplit.groups[0].data.splits["train"].nnz / unsplit.groups[0].data.get_all_interactions().nnz < 0.7
    )
    (note,) = plan_from_yaml(text, "bare", data_path="data").notes
    assert "60/20/20 split does not apply: bare stores its own" in note
    assert "divided 80/10/10" in note


@given(st.integers(2, 5), st.integers(50, 300), st.integers(0, 99))
def test_groups_are_matched_even_when_homophily_follows_history_length(count, users, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation(users)
    homophily = lengths / users + rng.random(users)
    homophily[:3] = np.nan
    groups = partition_users_by_homophily(homophily, lengths, count, seed)
    members = np.concatenate(groups)
    assert [len(group) for group in groups] == [(users - 3) // count] * count
    assert len(set(members)) == len(members)
    assert members.min() >= 3
    assert (np.diff([homophily[group].mean() for group in groups]) > 0).all()
    # Rank for rank, two groups' histories lie in one stratum of 5 * count users.
    assert np.ptp(np.sort(lengths[np.array(groups)]), axis=0).max() < 5 * count + 3


def test_panels_are_at_the_papers_epochs():
    assert select_panel_epochs(120) == [1, 40, 80, 120]
    assert select_panel_epochs(1) == [1]

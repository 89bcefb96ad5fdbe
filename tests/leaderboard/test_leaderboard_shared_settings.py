"""Settings that apply to several models, and the reported tuning trials."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import (
    Entry,
    Setup,
    assign_search_spaces,
    parse_assignments,
    parse_entries,
)
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.settings.datasets import find_dataset_directory


def resolve_entry_settings(entries, assignments=(), **options):
    setup = Setup(Path("runs"), 1, settings=parse_assignments(assignments), **options)
    (group,) = plan("sample", parse_entries(entries), setup)
    return {resolved.label: resolved.jobs[0].settings for resolved in group.entries}


@pytest.mark.parametrize("source", ["a file", "--set", "a study", "the dataset"])
def test_a_model_specific_key_cannot_be_shared_by_two_classes(source):
    Path("all.yaml").write_text("reg_weight: 1e-4")
    if source == "the dataset":
        Path("dataset/sample").mkdir(parents=True)
        Path("dataset/sample/sample.yaml").write_text("reg_weight: 1e-4")
        assert find_dataset_directory("sample", None) == Path("dataset/sample").resolve()
    options = {
        "a file": {"config_files": ["all.yaml"]},
        "--set": {"assignments": ["reg_weight=1e-4"]},
        "a study": {"study_settings": {"reg_weight": 1e-4}},
    }
    with pytest.raises(UserError, match=r"both LightGCN and EASE.*--set LightGCN\.reg_weight=VALUE"):
        resolve_entry_settings(["LightGCN", "EASE"], **options.get(source, {}))


def test_a_shared_model_specific_key_is_rejected_even_if_one_entry_overrides_it():
    with pytest.raises(UserError, match="Remove it from the command line"):
        resolve_entry_settings(["LightGCN", "EASE"], ["reg_weight=1e-4", "LightGCN.reg_weight=1e-4"])


def test_a_shared_key_applies_to_the_entries_whose_model_has_it():
    assignments = ["LightGCN.reg_weight=0.5", "EASE.reg_weight=9", "embedding_size=8", "v1.2.n_layers=1"]
    settings_by_label = resolve_entry_settings(["LightGCN", "v1.2=LightGCN", "EASE", "BPR"], assignments)
    keys = ("reg_weight", "embedding_size", "n_layers")
    assert {label: [settings.get(key) for key in keys] for label, settings in settings_by_label.items()} == {
        "LightGCN": [0.5, 8, 3],
        "v1.2": [3e-4, 8, 1],
        "EASE": [9, None, None],
        "BPR": [None, 8, None],
    }
    same_class = resolve_entry_settings(["LightGCN", "copy=LightGCN", "BPR"], ["reg_weight=0.5"])
    assert [settings.get("reg_weight") for settings in same_class.values()] == [0.5, 0.5, None]


@pytest.mark.parametrize(
    ("entries", "assignment", "message"),
    [
        (["eval_args=BPR"], "epochs=1", "also a setting's name"),
        (["embedding_size=BPR"], "epochs=1", "also a setting's name"),
        (["BPR"], "BRP.embedding_size=1", "nearest match is 'BPR'"),
        (["BPR", "EASE"], "BPR.reg_weight=1", "BPR: Unknown setting"),
        (["BPR", "EASE"], "BPR.epochs=1", "sets epochs"),
    ],
)
def test_a_setting_for_one_entry_is_validated(entries, assignment, message):
    with pytest.raises(UserError, match=message):
        resolve_entry_settings(entries, [assignment])


@pytest.mark.skipif(importlib.util.find_spec("faiss") is not None, reason="faiss is installed")
def test_a_missing_package_is_named_before_any_training():
    with pytest.raises(UserError, match="NCL needs the package faiss"):
        resolve_entry_settings(["Pop", "NCL"])


def test_a_search_space_is_assigned_by_label():
    assert [entry.space for entry in assign_search_spaces(parse_entries(["BPR", "Pop"]), ["BPR=s.yaml"])] == [
        "s.yaml",
        None,
    ]
    with pytest.raises(UserError, match="'BPR'"):
        assign_search_spaces(parse_entries(["BPR"]), ["BRP=s.yaml"])


def test_every_format_gives_each_entrys_trials_and_the_caveats(run_comparison):
    tuned = replace(Entry("EASE", "EASE"), trial_count=17, tuned_settings={"reg_weight": 9.0})
    run_comparison(Path("out"), [tuned, Entry("Pop", "Pop", untuned_reason="it has no search space")])
    for suffix in ("html", "md", "tex", "csv", "json"):
        text = Path(f"out/leaderboard.{suffix}").read_text()
        assert "Pop was not tuned, since it has no search space." in text
        assert "trials" in text.lower()
    assert "& 17 " in Path("out/leaderboard.tex").read_text()
    assert pd.read_csv("out/leaderboard.csv").set_index("label")["trials"].to_dict() == {"EASE": 17, "Pop": 0}
    (board,) = json.loads(Path("out/leaderboard.json").read_text())["boards"]
    origins = {setting["key"]: setting["origin"] for row in board["rows"] for setting in row["settings"]}
    assert origins["reg_weight"] == "the best of 17 trials on validation"

"""Validation of config files, and settings that conflict with a stored split."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml
from recbole.config import Config
from recbole.quick_start import run_recbole
from run_helpers import ID_HEADER, configure_model, make_id_pairs, run_model, write_atomic_file, write_split

from recbole_h2o import experiment
from recbole_h2o.cli.run_recbole import main
from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.errors import UserError
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.tuning.outputs import render_best_yaml
from recbole_h2o.tuning.state import SweepState, Trial
from recbole_h2o.tuning.worker import get_base_settings

ALIAS_EXPANSION_YAML = "a0: &a0 [1]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)
DEEP_ALIAS_YAML = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} {{b: *a{n - 1}}}\n" for n in range(1, 300))


def configure_from_yaml(text, model="BPR", stock=False):
    Path("mine.yaml").write_text(text)
    return experiment.configure(model, "sample", ["mine.yaml"], stock=stock)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nseed: 1\nepochs: 2", "line 3 .* epochs is given twice"),
        ("eval_args: {order: TO, order: RO}", "order is given twice"),
        ("topk: &a [*a]", "refers to the value that holds it"),
        ("val_interval: {timestamp: 2024-02-30}", "line 1 .*2024-02-30"),
        ("topk: " + "[" * 2000 + "]" * 2000, "nest"),
        ('{"a":' * 2000 + "1" + "}" * 2000, "nested 20 deep"),
        (ALIAS_EXPANSION_YAML, "200,000 values"),
        (DEEP_ALIAS_YAML, "nested 20 deep"),
        ("# " + "x" * 2**20, "1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_or_oversized_yaml_is_rejected(text, message):
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        configure_from_yaml(text)


def test_numeric_data_path_is_rejected():
    with pytest.raises(UserError, match="data_path cannot be 2024"):
        configure_from_yaml("data_path: 2024")


def test_anchors_and_merges_within_the_limits_work():
    config = configure_from_yaml("load_col: &a {inter: [user_id]}\nunused_col: {<<: *a, inter: [x]}")
    assert config["unused_col"] == {"inter": ["x"]}


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "device: cuda",
        "nproc: 1",
        "neg_sampling: {uniform: 1}",
        "neg_sampling: ~",
        "training_neg_sample_num: 1",
        "eval_setting: RO_RS,full",
        "neg_sampling: {uniform: 3}\ntrain_neg_sample_args: {sample_num: 3}",
    ],
)
def test_ineffective_legacy_key_is_reported_and_ignored(text, stock, caplog):
    config = configure_from_yaml(text, stock=stock)
    key = text.partition(":")[0]
    assert caplog.messages == [f"BPR does not use these settings: {key}."]
    assert key not in get_user_settings(config)


@pytest.mark.parametrize(
    "text",
    [
        "neg_sampling: {popularity: 4}",
        "training_neg_sample_num: 4",
        "eval_setting: TO_LS,uni100",
        "min_user_inter_num: 5",
    ],
)
def test_conflicting_legacy_key_error_gives_a_valid_replacement(text):
    with pytest.raises(UserError, match="no longer reads") as raised:
        configure_from_yaml(text)
    replacement = str(raised.value).split("`")[1]
    assert get_user_settings(configure_from_yaml(f"{text}\n{replacement}")) != get_user_settings(
        configure_from_yaml("")
    )


def test_unknown_nested_key_suggests_a_sibling():
    with pytest.raises(UserError, match=r"'train_neg_sample_args\.sample_num'"):
        configure_model("BPR", **{"train_neg_sample_args.num": 5})


@pytest.mark.parametrize("stock", [False, True])
def test_values_that_recbole_reads_are_accepted(stock):
    assert configure_model("BPR", stock=stock, learner="sparse_adam")["learner"] == "sparse_adam"
    assert configure_model("DiffRec", stock=stock, norm=True)["norm"] is True
    clipping = configure_from_yaml("clip_grad_norm: {max_norm: 5, norm_type: inf}", stock=stock)[
        "clip_grad_norm"
    ]
    assert clipping == {"max_norm": 5, "norm_type": float("inf")}
    path = write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    expected = run_model("Pop", "d", stock).test_result
    path.write_text(path.read_text().replace("\t", "::"))
    assert run_model("Pop", "d", stock, field_separator="::").test_result == expected


def test_sparse_adam_on_dense_weights_is_rejected():
    with pytest.raises(UserError, match="sparse embeddings"):
        run_model("BPR", learner="sparse_adam")


def test_stock_setting_enables_upstream_only_mode():
    settings = {"epochs": 1, "eval_args": {"mode": "pop100"}}
    with pytest.raises(UserError, match="`stock: true`"):
        run_recbole("BPR", "sample", config_dict=settings)
    assert run_recbole("BPR", "sample", config_dict=settings | {"stock": True})["test_result"]


def test_another_models_file_cannot_set_model_specific_keys():
    with pytest.raises(UserError, match="is for LightGCN, and its reg_weight would also change EASE"):
        configure_from_yaml("model: LightGCN\nreg_weight: 1e-4", "EASE")
    assert configure_from_yaml("model: LightGCN\nembedding_size: 8\nreg_weight: 1e-4")["embedding_size"] == 8


@pytest.fixture
def converted_dataset():
    rows = pd.DataFrame(make_id_pairs(), columns=["user_id", "item_id"])
    convert_frames(rows, "d", options=Options(ratios=(60, 20, 20), seed=3))


@pytest.mark.usefixtures("converted_dataset")
@pytest.mark.parametrize(
    "overrides",
    [
        {"eval_args.order": "TO"},
        {"eval_args": {"split": {"RS": [8, 1, 1]}}},
        {"split_seed": 7},
        {"eval_args.group_by": "none"},
    ],
    ids=str,
)
def test_stored_split_conflict_is_an_error_in_overrides_and_a_note_in_files(overrides, caplog):
    with pytest.raises(UserError, match=r"stores its split.*convert the data again"):
        configure_model("Pop", "d", **overrides)
    Path("mine.yaml").write_text(yaml.safe_dump(overrides))
    for config in (
        experiment.configure("Pop", "d", ["mine.yaml"]),
        Config("Pop", "d", config_dict=overrides),
    ):
        settings = get_user_settings(config)
        assert settings["eval_args"].keys() == {"mode"} and "split_seed" not in settings
    assert sum(message.startswith("Not applied from") for message in caplog.messages) == 2


@pytest.mark.usefixtures("converted_dataset")
def test_stored_split_accepts_conversion_settings_and_negative_seed(caplog):
    configure_model("Pop", "d", split_seed=3, eval_args={"split": {"RS": [0.6, 0.2, 0.2]}, "order": "RO"})
    first, second = (run_model("Pop", "d", split_seed=seed, eval_args={"mode": "uni5"}) for seed in (1, 2))
    assert (first.settings["split_seed"], "split" in first.settings["eval_args"]) == (1, False)
    assert first.data_fingerprint != second.data_fingerprint
    assert experiment.run(experiment.configure(overrides=first.settings)).test_result == first.test_result
    assert not caplog.messages


def test_stored_negative_count_cannot_be_overridden():
    write_split("d", [("u", "a"), ("v", "d"), ("v", "e")], [("u", "b")], [("u", "c")])
    for split in ("valid", "test"):
        write_atomic_file("d", f"{split}.negatives", "user_id:token items:token_seq", [("u", "d e")])
    assert run_model("Pop", "d", protocol="sampled").settings["eval_args"]["mode"]["test"] == "uni2"
    for overrides in ({"eval_args.mode": "uni50"}, {"protocol": "sampled", "split_seed": 1}):
        with pytest.raises(UserError, match="stores its"):
            configure_model("Pop", "d", **overrides)


@pytest.mark.usefixtures("converted_dataset")
def test_best_yaml_in_another_project_reads_that_projects_data(monkeypatch, capsys):
    config = configure_model("EASE", "d", user_inter_num_interval="[2,inf)")
    best_trial = Trial(number=1, params={"reg_weight": 9.0})
    state = SweepState(
        settings=get_base_settings(config), space={}, search={}, data_fingerprint="", code_fingerprint=""
    )
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("best.yaml").write_text(render_best_yaml(state, best_trial))
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs(user_count=9))
    main(["--config_files=best.yaml", "--result_file=r.json"])
    result = json.loads(Path("r.json").read_text())
    assert result["data_dir"] == str(Path("dataset/d").resolve())
    assert f"Data: {result['data_dir']}" in capsys.readouterr().out
    values = [result["settings"][key] for key in ("reg_weight", "user_inter_num_interval", "seq_separator")]
    assert values == [9, "[2,inf)", " "]
    state.settings["user_inter_num_interval"], state.given = "[0,inf)", ["user_inter_num_interval"]
    assert "[0,inf)" in render_best_yaml(state, best_trial)  # It may have overridden the dataset's own YAML.

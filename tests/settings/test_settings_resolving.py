"""The precedence of settings, and the one-line errors for invalid ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from recbole.config import Config
from recbole.model import general_recommender
from run_helpers import (
    ID_HEADER,
    configure_model,
    get_losses_and_metrics,
    make_id_pairs,
    run_model,
    write_atomic_file,
)

from recbole_h2o import experiment
from recbole_h2o.cli.run_recbole import main
from recbole_h2o.errors import UserError
from recbole_h2o.models.registry import get_built_in_names


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--model=H2OGN", "'H2OGN'. The nearest match is 'H2OGNN'"),
        ("--model=lightgcn", "'LightGCN'"),
        ("--dataset=sampel", "'sampel'. The nearest match is 'sample'"),
        ("--dataset=sample --data_path=nowhere", "nowhere"),
        ("--learning_rat=0.1", "'learning_rat'. The nearest match is 'learning_rate'"),
        ("--eval_args.ordr=TO", "'eval_args.order'"),
        ("--protocol=sample", "'sampled'"),
        ("--metrics=[Recal]", "'Recall'"),
        ("--learner=adm", "'adam'"),
        ("--CATEGORY_FIELD=categorys", "'categories'"),
        ("--USER_ID_FIELD=userid", "'user_id'"),
        ("--val_interval.ratin=[3,5]", "'rating'"),
        ("--config_files=absent.yaml", "absent.yaml"),
        ("--epochs=0", "epochs cannot be 0"),
        ("--epochs", "needs a value"),
        ("--seed=1 --seed=2", "given twice"),
        ("--learning_rate=-1", "learning_rate cannot be -1"),
        ("--model=H2OGNN --tau=0", "tau cannot be 0"),
        ("--model=NeuMF --mf_train=no", "mf_train cannot be 'no'"),
        ("--valid_metric=NDCG", "NDCG@10"),
        ("--eval_args.split={RS:[1,1]}", "eval_args.split"),
        ("--user_inter_num_interval=5", "[5,inf)"),
        ("--user_inter_num_interval=[999,inf)", "no rows left"),
        ("--model=H2OGNN --stock", "Leave out --stock"),
        ("--stock --topk=999", "topk 999"),
        ("--model=SASRec", "train_neg_sample_args"),
        ("--model=GRU4Rec", "set eval_args.order=TO"),
        ("--model=NeuMF --train_neg_sample_args=None", "learns from negatives"),
        ("--train_neg_sample_args.dynamic=True", "candidate_num"),
        *(
            (f"--{setting}", "--stock")
            for setting in (
                *("enable_amp=True", "enable_scaler=True", "transform=crop_itemseq", "shuffle=False"),
                *("repeatable=True", "eval_args.mode=pop100", "metrics=[AUC]", "valid_metric=GAUC"),
            )
        ),
    ],
)
def test_invalid_option_exits_with_one_line_before_training(options, expected, capsys):
    default_options = [
        option for option in ("--model=BPR", "--dataset=sample") if option.split("=")[0] not in options
    ]
    with pytest.raises(SystemExit) as raised:
        main([*default_options, *options.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert raised.value.code == 2
    assert expected in line
    assert not list(Path().rglob("*.pth"))


@pytest.mark.parametrize("file", ["dataset/d/d.yaml", "mine.yaml"])
def test_misspelled_key_in_a_file_is_rejected(file):
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    Path("mine.yaml").touch()
    Path(file).write_text("split_sed: 1\n")
    with pytest.raises(UserError, match="'split_seed'"):
        Config("BPR", "d", ["mine.yaml"])


def test_later_layers_override_earlier_ones():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    Path("dataset/d/d.yaml").write_text("n_layers: 1\nseed: 1\nepochs: 1\nsplit_seed: 1\n")
    Path("a.yaml").write_text("seed: 2\nepochs: 2\nsplit_seed: 2\nreg_weight: 1e-3\n")
    Path("b.yaml").write_text("epochs: 3\nsplit_seed: 3\n")
    config = experiment.configure("LightGCN", "d", ["a.yaml", "b.yaml"], {"split_seed": "4"})
    keys = ("n_layers", "seed", "epochs", "split_seed", "reg_weight")
    assert [config[key] for key in keys] == [1, 2, 3, 4, 0.001]


def test_setting_one_nested_key_keeps_the_others():
    Path("a.yaml").write_text("eval_args: {split: {RS: [6, 2, 2]}, order: TO}\n")
    for overrides in (
        {"eval_args": {"mode": "uni100"}},
        {"eval_args.mode": "uni100"},
        {"protocol": "sampled"},
    ):
        arguments = Config("BPR", "sample", ["a.yaml"], overrides)["eval_args"]
        assert (arguments["split"], arguments["order"]) == ({"RS": [6, 2, 2]}, "TO")
        assert arguments["mode"] == {"valid": "uni100", "test": "uni100"}


def test_only_recbole_config_reads_sys_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--seed=5", "--my_option=1"])
    assert configure_model("BPR")["seed"] == 2020
    config = Config("BPR", "sample")
    assert (config["seed"], config["my_option"]) == (5, None)


def test_values_are_never_evaluated():
    assert Config("BPR", "sample", config_dict={"wandb_project": "1+1"})["wandb_project"] == "1+1"


def test_an_open_interval_stays_open():
    config = configure_model("BPR", user_inter_num_interval="(3,50)", **{"val_interval.rating": "(1,5)"})
    assert (config["user_inter_num_interval"], config["val_interval"]) == ("(3,50)", {"rating": "(1,5)"})


def test_device_selection_does_not_modify_environment(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    choices = ({}, {"gpu_id": 1}, {"use_gpu": False})
    devices = [str(Config("BPR", "sample", config_dict=overrides)["device"]) for overrides in choices]
    assert devices == ["cuda:0", "cuda:1", "cpu"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,5"
    with pytest.raises(UserError, match="gpu_id 2"):
        configure_model("BPR", gpu_id=2)


def test_ineffective_settings_are_reported_and_change_no_result(caplog):
    ineffective = {"threshold": {"rating": 4}, "worker": 2, "unused_col": {"inter": ["rating"]}}
    assert get_losses_and_metrics(
        run_model("BPR", load_col={"inter": ["user_id"]}, **ineffective)
    ) == get_losses_and_metrics(run_model("BPR"))
    configure_model("BPR", stock=True, split_seed=1)
    assert caplog.messages == [
        "BPR does not use these settings: threshold, unused_col, worker.",
        "BPR does not use these settings: split_seed.",
    ]


def test_each_training_setting_changes_the_loss():
    changes = [
        {},
        {"learner": "sgd"},
        {"weight_decay": 0.1},
        {"lr_decay": 0.5},
        {"max_steps_per_epoch": 1},
        {"clip_grad_norm": {"max_norm": 1e-7}},
        {"train_neg_sample_args": {"sample_num": 2}},
        {"train_neg_sample_args": {"distribution": "popularity"}},
        {"train_neg_sample_args": {"dynamic": True, "candidate_num": 3}},
    ]
    losses = {run_model("BPR", train_batch_size=512, **change).history[-1].loss for change in changes}
    assert len(losses) == len(changes)


@pytest.mark.parametrize("setting", ["CATEGORY_FIELD: [genre, brand]", "USER_ID_FIELD: 1", "encoding: 1252"])
def test_non_string_name_is_rejected(setting):
    Path("mine.yaml").write_text(setting)
    with pytest.raises(UserError, match=f"{setting.split(':')[0]} cannot be"):
        Config("BPR", "sample", ["mine.yaml"])


def test_checkpoint_dir_accepts_a_path():
    assert Config("BPR", "sample", config_dict={"checkpoint_dir": Path("a b")})["checkpoint_dir"] == "a b"


@pytest.mark.parametrize("option", ["checkpoint_dir", "result_file"])
def test_unwritable_output_path_is_rejected_before_training(option, monkeypatch, capsys):
    Path("saved").touch()
    monkeypatch.setattr("os.access", lambda path, mode: Path(path) != Path())  # Root may write anywhere.
    with pytest.raises(SystemExit):
        main(["--model=BPR", "--dataset=sample", *["--result_file=r.json"] * (option == "result_file")])
    (line,) = capsys.readouterr().err.splitlines()
    assert option in line


def test_every_model_is_known_by_name():
    assert set(general_recommender.__all__) <= get_built_in_names()
    assert {
        name for name, cls in vars(general_recommender).items() if isinstance(cls, type)
    } <= get_built_in_names()


def test_unknown_names_are_rejected_without_importing_torch():
    script = """
import sys, pytest
from typer.testing import CliRunner
from recbole_h2o.cli.app import app
from recbole_h2o.cli.run_recbole import main
for words in ("--model=LightGNC", "--dataset=sample", "--model=BPR --config_files=absent.yaml"):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
for words in ("leaderboard --models LightGNC", "tune --model LightGNC"):
    assert "'LightGCN'" in str(CliRunner().invoke(app, f"{words} --dataset sample --out o").exception)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("argument", ["--model=", "--dataset=sample"])
def test_missing_model_is_rejected(argument, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([argument])
    assert "Name a model" in capsys.readouterr().err

import subprocess
import sys
from pathlib import Path

import pytest
import ray
from typer.testing import CliRunner

from recbole_h2o import experiment
from recbole_h2o.cli.app import app
from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.tuning.space import list_builtin_spaces, load_space
from recbole_h2o.tuning.worker import get_base_settings


@pytest.fixture(autouse=True)
def forbid_ray_init(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray started"))


def get_error_message(*arguments, model="H2OGNN"):
    command = ["tune", "--model", model, "--dataset", "sample", "--out", "out", *arguments]
    error = CliRunner().invoke(app, command).exception
    assert isinstance(error, UserError), error
    assert "\n" not in str(error)
    return str(error)


@pytest.mark.parametrize("name", list_builtin_spaces())
def test_builtin_spaces_are_valid_for_their_models(name):
    settings = get_base_settings(
        experiment.configure(name.split("-")[0], "sample", overrides={"eval_args.order": "TO"})
    )
    assert set(load_space(find_model(settings["model"]), settings, f"tune/{name}.yaml")) <= set(settings)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("lamda1: {uniform: [0, 1]}", "nearest match is 'lambda1'"),
        ("K: {int: [1, 2]}", "nearest match is 'n_interests'"),
        ("n_layers: {int: [1, 2]}", "Unknown setting for H2OGNN"),
        ("tau: {logunifrom: [0.1, 1]}", "nearest match is 'loguniform'"),
        ("tau: [0.1, 1]", "Write tau as"),
        ("tau: {choice: []}", "needs a list"),
        ("tau: {choice: [0.1, 0.1]}", "twice"),
        ("tau: {choice: [0.1, warm]}", "tau cannot be 'warm'"),
        ("tau: {uniform: [1, 0.1]}", "the lower first"),
        ("tau: {uniform: [0.1, .inf]}", "two numbers"),
        ("tau: {uniform: [0, 1]}", "tau cannot be 0"),
        ("beta: {loguniform: [0, 1]}", "above 0"),
        ("dropout: {uniform: [0, 1]}", "dropout cannot be 1"),
        ("n_interests: {uniform: [1, 5]}", "n_interests cannot be 2.2"),
        ("n_interests: {int: [1, 2.5]}", "two integers"),
        ("", "empty"),
        *[
            (f"{key}: {{choice: [1, 2]}}", "cannot be tuned")
            for key in ("split_seed", "seed", "eval_args.order", "valid_metric", "epochs", "dataset", "topk")
        ],
    ],
)
def test_an_invalid_space_is_rejected_before_the_output_directory_is_created(line, expected_message):
    Path("space.yaml").write_text(line)
    assert expected_message in get_error_message("--space", "space.yaml")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--trials 0", "--trials must be above 0"),
        ("--time-budget nan", "--time-budget must be above 0"),
        ("--gpus-per-trial 2", "one device"),
        ("--search bayes", "Unknown search"),
        ("--search grid", "cannot cover the range of tau"),
        ("--search random --grace-epochs 3", "needs --prune"),
        ("--space nowhere.yaml", "no space file"),
        ("--set tau", "KEY=VALUE"),
        ("--space EASE --set tau=1", "Unknown setting for H2OGNN"),
        ("--set eval_step=0", "needs validation scores"),
        ("--set threads=4", "Use --cpus-per-trial"),
        ("--set checkpoint_dir=elsewhere", "Use --out"),
        ("--set protocol=full --protocol sampled", "given twice"),
        ("--set gpu_id=0", "Ray assigns"),
        ("--set eval_args.split={'RS':[0.8,0,0.2]}", "needs validation interactions"),
        ("--address ray://127.0.0.1:10001", "HOST:PORT"),
    ],
)
def test_invalid_options_are_rejected_before_ray_starts(arguments, expected_message):
    assert expected_message in get_error_message(*arguments.split())


def test_a_model_with_no_space_requires_the_space_option():
    assert "--space" in get_error_message(model="Pop")


def test_a_setting_given_with_set_is_removed_from_the_space():
    assert "nothing is left" in get_error_message("--set", "reg_weight=5", model="EASE")


def test_a_new_sweep_does_not_overwrite_existing_files():
    Path("out").mkdir()
    Path("out/best.yaml").write_text("mine")
    assert "would be lost" in get_error_message()
    assert Path("out/best.yaml").read_text() == "mine"


def test_a_sweep_does_not_overwrite_its_config_file():
    Path("out").mkdir()
    Path("out/sweep.json").touch()
    Path("out/best.yaml").write_text("tau: 0.3")
    assert "would overwrite the input" in get_error_message("--config_files", "out/best.yaml")


@pytest.mark.parametrize("command", ["leaderboard", "tune", "recommend", "convert"])
def test_help_shows_no_flag_as_taking_a_value(command):
    text = CliRunner().invoke(app, [command, "--help"]).output
    assert "--help" in text and "bool" not in text.lower()


def test_the_command_line_imports_no_slow_library():
    code = "import sys, recbole_h2o.cli.app; print({'ray', 'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

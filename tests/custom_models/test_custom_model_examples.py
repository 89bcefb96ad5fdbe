"""The examples of docs/own-model.md, through every command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from typer.testing import CliRunner

from recbole_h2o import experiment
from recbole_h2o.cli.app import app
from recbole_h2o.cli.run_recbole import main
from recbole_h2o.convert.demo import write_demo_files
from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.models import Encoded, GraphModel
from recbole_h2o.tuning.cluster import ray_session
from recbole_h2o.tuning.options import Plan, Resources
from recbole_h2o.tuning.space import load_space
from recbole_h2o.tuning.sweep import sweep
from recbole_h2o.tuning.worker import get_base_settings

pytestmark = pytest.mark.usefixtures("examples")
MODELS = ["social.py:SocialBPR", "friendly.py:Friendly"]


def run_command(line):
    completed = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert completed.exit_code == 0, completed.output
    return completed.output


@pytest.mark.parametrize("model", MODELS)
def test_example_trains_and_is_served_only_with_its_class(model):
    main([f"--model={model}", "--dataset=sample", "--epochs=2", "--result_file=r.json"])
    result = json.loads(Path("r.json").read_text())
    assert (result["model"], result["stock"]) == (model.partition(":")[2], False)
    assert "User u3" in run_command(f"recommend {result['run_dir']} --model {model} --user u3")

    # Opening a run executes no code, not even the file that its settings name.
    Path(model.partition(":")[0]).write_text("raise SystemExit('ran')")
    with pytest.raises(UserError, match=r"--model FILE\.py"):
        run_command(f"recommend {result['run_dir']} --user u3")


def test_h2ognn_subclass_merges_defaults_and_replaces_the_space():
    config = experiment.configure("categorised.py:Categorised", "sample", [], {"epochs": 1})
    parent = experiment.configure("H2OGNN", "sample")
    assert (config["n_interests"], parent["n_interests"]) == (3, 2)
    assert all(config[key] == parent[key] for key in ("learning_rate", "shrinkage", "tau"))
    assert set(get_model_spec(config).space[1]) == {"category_weight", "tau"}
    assert experiment.run(config, test=False).best_valid_score > 0


def test_graph_model_exports_factors_that_need_no_class():
    social, friendly = (
        experiment.run(experiment.configure(model, "sample", [], {"epochs": 1})) for model in MODELS
    )
    with pytest.raises(UserError, match="cannot be exported"):
        run_command(f"export {social.run_dir} --model {MODELS[0]} --out bundle")
    with pytest.raises(UserError, match="not the SocialBPR"):
        run_command(f"export {friendly.run_dir} --model {MODELS[0]} --out bundle")
    run_command(f"export {friendly.run_dir} --model {MODELS[1]} --out bundle")
    expected = run_command(f"recommend {friendly.run_dir} --model {MODELS[1]} --history i1 --friends u3")
    Path("friendly.py").unlink()
    assert run_command("recommend bundle --history i1 --friends u3") == expected


@pytest.mark.usefixtures("skip_html")
def test_study_reuses_leaderboard_runs_unless_the_code_changed(monkeypatch):
    monkeypatch.setattr("recbole_h2o.reporting.charts.render_image", lambda axes, suffix: b"")
    line = (
        f"leaderboard --dataset sample --models {','.join(MODELS)},Pop --seeds 1 --set epochs=2 --out board"
        " --baselines Pop"
    )
    run_command(line)
    leaderboard = json.loads(Path("board/leaderboard.json").read_text())["boards"][0]
    assert {row["label"]: row["is_baseline"] for row in leaderboard["rows"]} == {
        "SocialBPR": False,
        "Friendly": False,
        "Pop": True,
    }
    assert {comparison["label"] for comparison in leaderboard["comparisons"]} >= {"SocialBPR", "Friendly"}

    social, friendly = Path("social.py"), Path("friendly.py")
    social.write_text(social.read_text().replace("    def predict", "    # A comment.\n\n    def predict"))
    friendly.write_text(friendly.read_text().replace("0.1 * torch", "0.2 * torch"))
    output = run_command(
        "study depth.yaml --dataset sample --seeds 1 --set epochs=2 --runs board/runs --out depth"
    )
    is_reused = {
        line.split("] ")[1].split(" on ")[0]: "(reused)" in line
        for line in output.splitlines()
        if line[:1] == "["
    }
    assert is_reused == {"two hops": False, "no links": False, "social BPR": True}


@pytest.mark.usefixtures("skip_sweep_page")
def test_custom_models_are_tuned_on_ray_workers():
    """Each sweep starts a worker. test_tuning_cluster.py tunes a RecBole class from a file."""
    config = experiment.configure(MODELS[0], "sample")
    assert set(load_space(get_model_spec(config), get_base_settings(config))) == {"social_weight"}
    scale = 3.0

    class Local(GraphModel):
        """It has no file to be imported from."""

        space = {"learning_rate": {"choice": [0.1]}}  # noqa: RUF012

        def __init__(self, settings, graphs):
            super().__init__(settings, graphs)
            self.bias = torch.nn.Parameter(torch.zeros(self.item_count, 1))

        def loss(self, batch):
            return scale * (self.bias[batch.negatives] - self.bias[batch.positives]).mean()

        def encode(self):
            return Encoded(self.bias.new_ones(self.user_count, 1), self.bias)

    with ray_session():
        assert "2 completed" in run_command(
            f"tune --model {MODELS[1]} --dataset sample --set epochs=1 --trials 2 --workers 1 --out s1"
        )
        config = experiment.configure(Local, "sample", overrides={"epochs": 1})
        outcome = sweep(config, Path("local"), Plan(trials=2), Resources(workers=1))
    assert [trial.status for trial in outcome.state.trials] == ["completed"] * 2

    best = yaml.safe_load(Path("s1/best.yaml").read_text())
    assert best["model"] == MODELS[1]
    rerun = experiment.run(experiment.configure(config_files=["s1/best.yaml"]))
    assert rerun.best_valid_score == pd.read_csv("s1/trials.csv")["valid_ndcg@10"].max()
    Path("friendly.py").write_text(Path("friendly.py").read_text().replace("0.1 * torch", "0.2 * torch"))
    with pytest.raises(UserError, match="the model's code"):
        run_command(f"tune --model {MODELS[1]} --dataset sample --set epochs=1 --trials 3 --out s1")


def test_script_without_a_main_guard_compares_dataframes(examples):
    write_demo_files(Path("shop"))
    subclass_source = (
        "class Child(Friendly):\n    def loss(self, batch):\n        return HALF * super().loss(batch)\n"
    )
    script = examples["python"].replace("\norders =", f"\nHALF = 0.5\n{subclass_source}\norders =")
    script = script.replace('"LightGCN"', "Child").replace('{"epochs": 20}', '{"epochs": 1}, seeds=1')
    Path("script.py").write_text(f"{script}print(board._repr_html_()[:7], len(board.failures))")
    completed = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=os.environ)
    assert completed.returncode == 0, completed.stderr
    *table, last = completed.stdout.splitlines()
    assert {line.split()[1] for line in table[1:]} == {"Friendly", "Child", "Pop"}
    assert last == "<iframe 0"

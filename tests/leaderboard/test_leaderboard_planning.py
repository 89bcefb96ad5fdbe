import subprocess
import sys
from pathlib import Path

import pytest

from recbole_h2o import experiment, leaderboard
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard import planning
from recbole_h2o.leaderboard.entries import Entry, Setup, parse_entry
from recbole_h2o.leaderboard.planning import plan


def plan_sample(entries, **options):
    return plan("sample", [parse_entry(entry) for entry in entries], Setup(Path("runs"), 3, **options))


def test_parse_entry_reads_the_label_model_and_file():
    Path("a=b.yaml").touch()
    assert parse_entry("BPR") == Entry("BPR", "BPR")
    assert parse_entry("BPR:a=b.yaml") == Entry("BPR (a=b)", "BPR", ("a=b.yaml",))
    assert parse_entry("mine=BPR:a=b.yaml") == Entry("mine", "BPR", ("a=b.yaml",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("split_seed: 1", "changes the interactions, split or negatives"),
        ("user_inter_num_interval: '[15,inf)'", "changes the interactions, split or negatives"),
        ("protocol: sampled", "sets eval_args"),
        ("stopping_step: 99", "sets stopping_step to 99"),
        ("seed: 7", "sets seed"),
        ("model: NGCF", "its file is for NGCF"),
        ("embeding_size: 8", "mine: entry.yaml: Unknown setting"),
    ],
)
def test_an_entry_cannot_change_the_protocol_or_split(content, message):
    Path("entry.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        plan_sample(["mine=BPR:entry.yaml"])


def test_a_stock_entry_cannot_change_the_interactions():
    Path("entry.yaml").write_text("user_inter_num_interval: '[15,inf)'")
    with pytest.raises(UserError, match="sets user_inter_num_interval"):
        plan_sample(["BPR:entry.yaml"], stock=True)


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        (["Pop", "Pop"], {}, "given twice"),
        (["LightGNC"], {}, "nearest match is 'LightGCN'"),
        (["FM"], {}, "not a general model"),
        (["GRU4Rec"], {}, "has no order"),
        (["S3Rec"], {}, "needs a separate pre-training run"),
        (["Pop"], {"n_layers": 2}, "Unknown setting for these models"),
        (["Pop"], {"valid_metric": "ItemCoverage@10"}, "must be one of"),
        (["Pop"], {"eval_step": 0}, "selects on validation"),
        (["Pop"], {"eval_args.split": {"LS": "valid_only"}}, "no test interactions"),
    ],
)
def test_invalid_input_is_rejected_before_any_run(entries, settings, message):
    with pytest.raises(UserError, match=message):
        plan_sample(entries, settings=settings)
    assert not Path("runs").exists()


def test_settings_follow_their_precedence_and_report_their_origin():
    Path("all.yaml").write_text("embedding_size: 8\nlearning_rate: 0.1\neval_args: {mode: uni5}")
    Path("entry.yaml").write_text("n_layers: 1\nundirected_net: true")
    settings = {"learning_rate": 0.2, "n_layers": 4, "protocol": "full"}
    (group,) = plan_sample(["LightGCN:entry.yaml", "EASE"], config_files=["all.yaml"], settings=settings)
    lightgcn, ease = group.entries
    reported = {setting.key: (setting.value, setting.origin) for setting in lightgcn.reported_settings}

    assert reported["n_layers"] == (1, "entry.yaml")
    assert reported["learning_rate"] == (0.2, "the command line")
    assert reported["embedding_size"] == (8, "all.yaml")
    assert reported["reg_weight"][1] == "properties/models/LightGCN.yaml"
    assert reported["learner"] == ("adam", "RecBole's default")
    assert group.shared_settings["protocol"] == "full"
    assert [job.seed for job in lightgcn.jobs] == [2020, 2021, 2022]
    assert [job.seed for job in ease.jobs] == [2020]
    assert "n_layers" not in ease.jobs[0].settings


def test_the_dataset_is_read_again_only_for_an_entry_that_reads_it_differently(monkeypatch):
    load, loads = planning.load_data, []
    monkeypatch.setattr(planning, "load_data", lambda settings: loads.append(settings) or load(settings))
    Path("entry.yaml").write_text("extra_relations: [brand]")
    (group,) = plan_sample(["H2OGNN", "LightGCN", "CoHet4Rec:entry.yaml"])
    assert len(loads) == 2
    assert ["brand" in resolved.jobs[0].data.relations for resolved in group.entries] == [0, 0, 1]


@pytest.mark.parametrize("model", ["LightGCN", "H2OGNN"])
def test_a_job_has_the_same_run_key_as_run_recbole(model):
    job = plan_sample([model])[0].jobs[0]
    configs = [experiment.configure(model, overrides=job.settings), experiment.configure(model, "sample")]
    assert len({experiment.compute_run_key(config, "") for config in configs}) == 1


def test_help_and_argument_errors_need_neither_torch_nor_pandas():
    script = """
import sys
from recbole_h2o.leaderboard import Entry, Leaderboard, Setup
from recbole_h2o.cli.app import main
sys.argv = "recbole-h2o leaderboard --dataset sample --out out --models BPR:missing.yaml".split()
try:
    main()
except SystemExit as error:
    print(error.code, {"torch", "pandas"} & set(sys.modules))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == (
        "2 set()\n",
        "error: The config file 'missing.yaml' does not exist.\n",
    )


def test_the_package_exports_the_documented_names():
    exported = {name: getattr(leaderboard, name).__name__ for name in leaderboard.__all__}
    assert exported == {name: name for name in ("Entry", "Leaderboard", "Setup", "plan", "run_leaderboard")}

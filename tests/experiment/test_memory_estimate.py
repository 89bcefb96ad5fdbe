"""Estimates against measured peaks, and the rejection of runs that would not fit."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from model_helpers import get_single_pass_settings
from run_helpers import REPOSITORY, configure_model, run_python

from recbole_h2o import experiment
from recbole_h2o.cli.console import report_errors
from recbole_h2o.cli.run_recbole import main as run_recbole
from recbole_h2o.data.loading import load_data
from recbole_h2o.experiment.memory_estimate import estimate_memory
from recbole_h2o.runtime import memory


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sized")
    write_synthetic = runpy.run_path(REPOSITORY / "benchmarks" / "synthetic.py")["write_synthetic"]
    write_synthetic(directory / "sized", users=400, items=12_000, rows=12_000)
    return str(directory)


def measure_peak_tensor_bytes(action):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("H2OGNN", {"embedding_size": 512}),
        ("H2OGNN", {"n_heads": 8}),
        ("H2OPlus", {"embedding_size": 256, "regression_items": 1000, "embedding_passes": 1}),
        ("CoHet4Rec", {"n_layers": 3, "attention_size": 16}),
        ("LightGCN", {"embedding_size": 256}),
        ("NGCF", {}),
        ("SGL", {"embedding_size": 256}),
        ("XSimGCL", {"embedding_size": 256}),
        ("SHT", {"embedding_size": 128}),
        ("MHCN", {}),
        ("DiffNet", {"embedding_size": 256}),
        ("DGNN", {}),
    ],
)
def test_the_estimate_is_near_the_measured_peak(model, settings, data_path):
    shared = {"data_path": data_path, "protocol": "sampled", "epochs": 1, "use_gpu": False}
    config = configure_model(model, "sized", max_steps_per_epoch=2, **shared, **settings)
    data = load_data(config.final_config_dict)
    measured = measure_peak_tensor_bytes(lambda: experiment.run(config, data, test=False))
    assert 0.6 < sum(estimate_memory(config, data.graphs).values()) / measured < 1.7


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("H2OGNN", "n_interests", 10**9),
        ("H2OGNN", "head_size", 10**7),
        ("H2OGNN", "contrast_anchors", 10**11),
        ("H2OPlus", "embedding_size", 10**11),
        ("CoHet4Rec", "attention_size", 10**10),
        ("NGCF", "hidden_size_list", [10**7]),
        ("BPR", "embedding_size", 10**11),
        ("Pop", "topk", [10, 10**11]),
    ],
)
def test_a_run_that_cannot_fit_is_rejected_with_the_setting_to_lower(model, key, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_recbole([f"--model={model}", "--dataset=sample", f"--{key}={value}"])
    message = capsys.readouterr().err.splitlines()[-1]
    assert "GiB" in message and key in message.split("Lower")[1]
    assert not list(Path().rglob("*.pth"))


@pytest.mark.parametrize("batch, cause", [(10**7, "eval_batch_size"), (4096, "the number of items")])
def test_eval_batch_size_is_the_cause_only_if_lowering_it_helps(batch, cause, data_path):
    config = experiment.configure(
        "Pop", "sized", overrides={"data_path": data_path, "eval_batch_size": batch}
    )
    bytes_by_cause = estimate_memory(config, load_data(config.final_config_dict).graphs)
    assert max(bytes_by_cause, key=bytes_by_cause.get).startswith(cause)


def test_settings_that_allocate_nothing_are_not_counted():
    unused = {"contrast_anchors": 10**11, "lambda1": 0, "lambda2": 0}
    Path("shared.yaml").write_text(f"embedding_size: {10**11}")
    for config in (
        configure_model("H2OGNN", **unused),
        experiment.configure("Pop", "sample", ["shared.yaml"]),
    ):
        assert sum(estimate_memory(config, load_data(config.final_config_dict).graphs).values()) < 2**25


def test_the_check_is_skipped_if_disabled_or_if_only_the_test_remains(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 0)
    experiment.run(configure_model("BPR", check_memory=False), test=False)
    assert experiment.run(configure_model("BPR"), reuse=True).test_result


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_an_out_of_memory_error_is_reported_in_one_line(allocate, capsys):
    with pytest.raises(SystemExit, match="1"), report_errors():
        allocate()
    assert capsys.readouterr().err.startswith("error: Out of memory")


def test_memory_does_not_grow_with_the_number_of_distinct_tensor_shapes():
    code = """
import psutil, torch
from recbole_h2o.ops.dense import compute_inner_products
for count in range(600):
    if count == 200:
        before = psutil.Process().memory_info().rss
    compute_inner_products(torch.ones(64, 64), torch.ones(300 + count, 64))
print((psutil.Process().memory_info().rss - before) / 2**20)
"""
    assert float(run_python(code).stdout) < 15


def test_a_plain_run_imports_neither_ray_nor_scikit_learn_nor_the_torch_compiler():
    code = """
import sys
from recbole_h2o.cli.run_recbole import main
main(["--model=H2OGNN", "--dataset=sample", "--epochs=1"])
main(["--model=H2OPlus", "--dataset=sample", *sys.argv[1:]])
print(*sys.modules)
"""
    options = [f"--{key}={value}" for key, value in get_single_pass_settings("H2OPlus").items()]
    module_names = set(run_python(code, *options).stdout.splitlines()[-1].split())
    assert {"recbole", "ray", "sklearn", "torch._dynamo"} & module_names == {"recbole"}

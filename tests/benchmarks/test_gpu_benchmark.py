"""benchmarks/gpu.py, at a tiny size."""

import json
from importlib import import_module
from pathlib import Path
from unittest.mock import create_autospec

import pytest
from sweep_helpers import complete_two_trials

from recbole_h2o.tuning.sweep import SweepResult


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = import_module("gpu")
    monkeypatch.setattr(module, "GENERATED_SIZE", {"users": 40, "items": 64, "rows": 600})
    monkeypatch.setattr(module, "WARM_UP_EPOCHS", {"ours": 1, "stock": 1})
    monkeypatch.setattr(module, "TIMED_EPOCHS", {"ours": 1, "stock": 1})
    return module


def test_the_result_file_compares_equal_settings_on_the_device(script, gpu, monkeypatch):
    if gpu.type != "cuda":  # Ray's workers, PyG and RecBole's trainer cannot use the simulated device.
        measure_stock = script.measure_stock
        monkeypatch.setattr(
            script,
            "measure_stock",
            lambda config, settings: measure_stock(config, settings | {"use_gpu": False}),
        )
        state = complete_two_trials([0.1, 0.2]).state
        state.best_trial.device = str(gpu)
        result = SweepResult(state, state.best_trial)
        monkeypatch.setattr(script, "sweep", create_autospec(script.sweep, return_value=result))
        monkeypatch.setattr(script, "find_spec", lambda name: None)
    monkeypatch.setattr(script, "SWEEP_TRIALS", 2)
    assert script.main(["--models", "LightGCN", "IALS", "--output", "result.json"]) == 0
    report = json.loads(Path("result.json").read_text())
    results = report["results"]
    ours, stock = (results["models"]["LightGCN"][side] for side in ("ours", "stock"))
    assert ours["device"] == results["sweep"]["device"] == str(gpu)
    assert stock["device"] == (str(gpu) if gpu.type == "cuda" else "cpu")
    assert (stock["settings"]["embedding_size"], stock["settings"]["train_batch_size"]) == (128, 4096)
    assert results["comparisons"][-2]["speed_up"] == stock["epoch_seconds"] / ours["epoch_seconds"]
    assert results["models"]["IALS"]["ours"]["epoch_seconds"] is None
    assert results["sweep"]["statuses"] == {"completed": 2} and "torch" in report["machine"]["versions"]


def test_a_failed_case_is_recorded_and_left_out_of_the_comparisons(script):
    failed = script.measure_case("LightGCN, stock", lambda: 1 / 0)
    assert failed == {"error": "ZeroDivisionError: division by zero"}
    assert script.build_comparisons({"LightGCN": {"ours": {"epoch_seconds": 1}, "stock": failed}}) == []

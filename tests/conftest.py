import logging
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o.cli.app import app
from recbole_h2o.runtime.gc import avoid_full_collections

RAY_TEST_MODULES = ("test_tuning_cluster", "test_tuning_local", "test_custom_model_examples")

avoid_full_collections()
paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
recbole_h2o.register()
# The data is tiny, so more threads only add synchronization overhead.
torch.set_num_threads(1)
# No test depends on durability, and the suite writes thousands of files.
os.fsync = lambda descriptor: None
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Test modules import RecBole's sequential models directly, and its SINE turns anomaly detection on.
    torch.autograd.set_detect_anomaly(False)


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def restore_log_level():
    """RecBole's `init_logger` would make every later test verbose."""
    root = logging.getLogger()
    level = root.level
    yield
    root.setLevel(level)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def simulation(request):
    """The simulated GPU's counters of synchronizations and copies, or None on a real GPU."""
    from simulated_gpu import simulated_gpu

    with simulated_gpu(has_separate_rng=True) if request.param == "simulated" else nullcontext() as traffic:
        yield traffic


@pytest.fixture
def gpu(simulation):
    """A simulated GPU device, and in a second test case a CUDA device if one is available."""
    return simulation.device if simulation else torch.device("cuda", 0)


@pytest.fixture
def skip_sweep_page(monkeypatch):
    """Skip rendering sweep.html, whose charts take seconds. test_tuning_outputs.py covers it."""
    monkeypatch.setattr("recbole_h2o.tuning.outputs.render_sweep_page", lambda *arguments: "")


@pytest.fixture
def skip_html(monkeypatch):
    """Charts take most of a small leaderboard's time, and test_leaderboard_output.py covers them."""
    monkeypatch.setattr("recbole_h2o.leaderboard.output.render_html", lambda *arguments: "")


@pytest.fixture
def command():
    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return invoke


def get_xdist_group(item):
    """Group tests by directory, to share fixtures. Those that start Ray form one group, to run serially."""
    return "ray" if item.path.stem in RAY_TEST_MODULES else item.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest group starts first, or the other worker would wait for it at the end.
    items.sort(key=lambda item: get_xdist_group(item) != "ray")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_xdist_group(item)))
        if item.get_closest_marker("gpu"):
            assert "simulation" in item.fixturenames, (
                f"{item.name} would never run in CI. Request the fixture `gpu`."
            )
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))

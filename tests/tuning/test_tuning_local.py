"""The `tune` command on a local Ray instance: one sweep is killed, and then resumed."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import psutil
import pytest
import ray
import torch
from typer.testing import CliRunner

from recbole_h2o import experiment
from recbole_h2o.cli.app import app
from recbole_h2o.cli.run_recbole import main as run_recbole
from recbole_h2o.errors import UserError
from recbole_h2o.storage.results import RunResult
from recbole_h2o.training.checkpoints import read_checkpoint
from recbole_h2o.tuning.cluster import ray_session, restrict_to_loopback
from recbole_h2o.tuning.state import SweepState

# RecBole's quick_start imports Ray before we can set its environment.
COMMAND = "import recbole.quick_start; from recbole_h2o.cli.app import main; main()"
TRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect", "-o"]


def filter_alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def sweep_scenario(tmp_path_factory):
    """Start a sweep, kill it in its third trial, resume it, and return the observations."""
    directory = tmp_path_factory.mktemp("local")
    out, trace = directory / "out", directory / "trace"
    arguments = ["tune", "--model", "CoHet4Rec", "--dataset", "sample", "--out", str(out), "--trials", "9"]
    arguments += ["--set", "epochs=8", "--grace-epochs", "2", "--workers", "1"]
    tracer = [*TRACE, str(trace)] if shutil.which("strace") else []
    # A regular file as the home directory is unwritable even for root.
    (directory / "home").touch()
    environment = os.environ | {"HOME": str(directory / "home"), "MPLCONFIGDIR": matplotlib.get_cachedir()}
    root_process = psutil.Popen(
        [*tracer, sys.executable, "-c", COMMAND, *arguments], cwd=directory, env=environment
    )

    def is_in_third_trial():
        assert root_process.poll() is None
        return (out / "sweep.json").exists() and len(SweepState.load(out).trials) >= 3

    try:
        wait_until(is_in_third_trial)
        command = root_process.children()[0] if tracer else root_process
        command.suspend()
        descendants = command.children(recursive=True)
        sockets, titles = [], []
        for process in [command, *descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
                titles.append(" ".join(process.cmdline()[:3]))
        command.kill()
        wait_until(
            lambda: not filter_alive(descendants), timeout=30
        )  # Without the reaper, Ray's agents run for a minute.
    finally:
        for process in filter_alive(
            [*root_process.children(recursive=True), root_process] if root_process.poll() is None else []
        ):
            process.kill()
        root_process.wait()
    state_at_kill = SweepState.load(out)

    existing_processes = set(psutil.Process().children(recursive=True))
    resumed = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return SimpleNamespace(
        **{
            "arguments": arguments,
            "out": out,
            "trace": trace,
            "sockets": sockets,
            "descendants": descendants,
        },
        titles=titles,
        state_at_kill=state_at_kill,
        resumed=resumed,
        remaining_processes=filter_alive(set(psutil.Process().children(recursive=True)) - existing_processes),
        state=SweepState.load(out),
    )


def test_loopback_restriction_works_after_ray_is_imported(monkeypatch):
    """This also fails if Ray removes one of the two private names that are overridden."""
    services = ray._private.services
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *args: "looked up")
    monkeypatch.setattr(
        services, "start_api_server", lambda *args, **options: pytest.fail("API server started")
    )
    with restrict_to_loopback():
        assert is_loopback(services.get_node_ip_address())
        ray._private.node.Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)
    assert services.get_node_ip_address() == "looked up" or not ray._private.ray_constants.ENABLE_RAY_CLUSTER


def test_a_too_long_temporary_directory_path_gives_a_hint(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 20)))
    with pytest.raises(UserError, match="RAY_TMPDIR=/tmp"), ray_session():
        pytest.fail("Ray started")
    assert not ray.is_initialized()


@pytest.mark.parametrize("address", [None, "auto"])
def test_workers_use_the_installed_environment_under_uv_run(address, monkeypatch):
    hook_module = "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(f"{hook_module}._get_uv_run_cmdline", lambda: ["uv", "run", "recbole-h2o", "tune"])
    monkeypatch.setattr(f"{hook_module}.hook", lambda runtime_env: {"py_executable": "uv run"})
    resolve_runtime_env = partial(ray._private.worker._maybe_modify_runtime_env, {}, False)
    runtime_envs = []
    monkeypatch.setattr(ray, "init", lambda **options: runtime_envs.append(resolve_runtime_env()))
    with ray_session(address):
        assert runtime_envs == [{}]
    assert resolve_runtime_env() == {"py_executable": "uv run"}


def test_a_local_ray_gets_a_temporary_token_and_writes_nothing_to_the_home_directory(tmp_path, monkeypatch):
    loader = ray._raylet.AuthenticationTokenLoader.instance()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "init", lambda **options: ray._private.worker.ensure_token_if_auth_enabled())
    loader.reset_cache()
    try:
        with ray_session():
            assert loader.has_token(ignore_auth_mode=True)
        assert not loader.has_token(ignore_auth_mode=True)
    finally:
        loader.reset_cache()
    assert not list(tmp_path.iterdir())


def test_every_open_socket_is_on_loopback(sweep_scenario):
    addresses = {
        endpoint.ip
        for socket in sweep_scenario.sockets
        for endpoint in (socket.laddr, socket.raddr)
        if endpoint
    }
    assert addresses and all(map(is_loopback, addresses)), addresses


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_process_ever_binds_or_connects_outside_loopback(sweep_scenario):
    calls = sweep_scenario.trace.read_text().splitlines()
    address = re.compile(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')
    address_calls = [(match[1], call) for call in calls if (match := address.search(call))]
    assert len(address_calls) > 10
    assert [call for ip, call in address_calls if not is_loopback(ip)] == []


def test_no_process_outlives_a_kill_or_a_normal_exit(sweep_scenario):
    assert len(sweep_scenario.descendants) >= 3
    assert filter_alive(sweep_scenario.descendants) == sweep_scenario.remaining_processes == []
    assert not ray.is_initialized()


def test_no_process_is_started_that_the_sweep_does_not_use(sweep_scenario):
    assert any("raylet" in title for title in sweep_scenario.titles)
    assert not [title for title in sweep_scenario.titles if "monitor.py" in title]


def test_resuming_repeats_no_finished_trial(sweep_scenario):
    finished = [trial for trial in sweep_scenario.state_at_kill.trials if trial.status != "unfinished"]
    assert 2 <= len(finished) < 9
    for trial in finished:
        assert sweep_scenario.state.trials[trial.number].model_copy(update={"test_result": None}) == trial
        assert f"trial {trial.number} " not in sweep_scenario.resumed.stderr
    assert "trial 8 " in sweep_scenario.resumed.stderr
    assert {trial.status for trial in sweep_scenario.state.trials} == {"completed", "pruned"}


def test_only_the_best_trial_is_tested_and_keeps_its_checkpoint(sweep_scenario):
    best_trial = sweep_scenario.state.best_trial
    assert best_trial.score >= sweep_scenario.state.trials[0].score
    assert [trial for trial in sweep_scenario.state.trials if trial.test_result] == [best_trial]
    [result] = sweep_scenario.out.glob("trials/*/*/result.json")
    assert json.loads(result.read_text())["best_valid_score"] == best_trial.score


@pytest.mark.usefixtures("skip_sweep_page")
def test_a_finished_sweep_starts_no_ray(sweep_scenario, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray started"))
    assert CliRunner().invoke(app, sweep_scenario.arguments).stdout == sweep_scenario.resumed.stdout


@pytest.mark.usefixtures("skip_html")
def test_a_leaderboard_with_local_workers_gives_the_scores_of_sequential_runs():
    command = "leaderboard --dataset sample --models BPR,Pop --seeds 1 --set epochs=2 --workers 2 --out out"
    existing_processes = set(psutil.Process().children(recursive=True))
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    assert not filter_alive(set(psutil.Process().children(recursive=True)) - existing_processes)
    rows = json.loads(Path("out/leaderboard.json").read_text())["boards"][0]["rows"]
    assert {row["model"] for row in rows} == {"BPR", "Pop"}
    for row in rows:
        expected = experiment.run(experiment.configure(row["model"], "sample", overrides={"epochs": 2}))
        assert row["test"]["ndcg@10"]["mean"] == pytest.approx(expected.test_result["ndcg@10"])


def test_best_yaml_reproduces_the_best_trial_bitwise_with_any_thread_count(sweep_scenario):
    torch.set_num_threads(2)
    try:
        run_recbole([f"--config_files={sweep_scenario.out / 'best.yaml'}", "--result_file=rerun.json"])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    rerun = RunResult.model_validate_json(Path("rerun.json").read_text())
    assert (rerun.best_valid_score, rerun.test_result) == (
        sweep_scenario.state.best_trial.score,
        sweep_scenario.state.best_trial.test_result,
    )
    paths = [*sweep_scenario.out.glob("trials/*/*/best.pth"), Path(rerun.run_dir) / "best.pth"]
    expected, actual = (read_checkpoint(path, torch.device("cpu"))["state_dict"] for path in paths)
    torch.testing.assert_close(expected, actual, rtol=0, atol=0)

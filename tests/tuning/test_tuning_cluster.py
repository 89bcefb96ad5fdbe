"""A two-node cluster on loopback. The head has no cores, and the other node has one logical GPU."""

import os
import shutil
import socket
import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
import ray
import simulated_gpu
from ray import tune
from ray.cluster_utils import Cluster
from ray.tune.schedulers import ASHAScheduler
from sweep_helpers import create_controller
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.cli.app import app
from recbole_h2o.data.loading import load_data
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.jobs import Job
from recbole_h2o.leaderboard.ray_executor import run_on_ray
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.settings.files import RESOURCE_DIRECTORY
from recbole_h2o.storage.results import RunResult
from recbole_h2o.tuning import driver, nodes, tasks
from recbole_h2o.tuning import sweep as sweep_module
from recbole_h2o.tuning.cluster import disable_unused_processes, ray_session, restrict_to_loopback
from recbole_h2o.tuning.driver import run_trials
from recbole_h2o.tuning.nodes import NodeValidator, ResourceAllocation, allocate_resources
from recbole_h2o.tuning.options import Plan, Resources
from recbole_h2o.tuning.retries import classify_ray_error
from recbole_h2o.tuning.space import NEGATIVE_COUNT_KEY
from recbole_h2o.tuning.state import SweepState
from recbole_h2o.tuning.sweep import sweep
from recbole_h2o.tuning.tasks import run_remote_tasks
from recbole_h2o.tuning.worker import DatasetRef, run_trial, trainable

pytestmark = pytest.mark.usefixtures("skip_sweep_page", "skip_html")
NODE_OPTIONS = {"include_dashboard": False, "object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module")
def cluster():
    with restrict_to_loopback(), disable_unused_processes():
        cluster = Cluster()
        try:
            fast_health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 100}
            cluster.add_node(num_cpus=0, _system_config=fast_health_checks, **NODE_OPTIONS)
            cluster.add_node(num_cpus=3, num_gpus=1, **NODE_OPTIONS)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def address(cluster):
    return cluster.address


@pytest.fixture
def skip_node_validation(monkeypatch):
    """Skip node validation, for which a new worker imports torch."""
    monkeypatch.setattr(NodeValidator, "__call__", lambda self: None)


def run_stub_trials(trial_function, allocation, count=1):
    """Return the trials of a sweep of `trial_function`, a stub of `run_trial` that needs no torch import."""
    controller = create_controller(Plan(trials=count, search="random"))
    run_trials(controller, trial_function, allocation, NodeValidator(Path.cwd()))
    return controller.state.trials


@pytest.fixture
def stub_task_runner(monkeypatch):
    """Let `run_remote_tasks` run functions with no torch import."""
    monkeypatch.setattr(tasks, "_run_task", lambda function, *args: function(None))


def test_allocation_fits_the_cores_and_the_gpu(address):
    with ray_session(address):
        assert allocate_resources(Resources(), use_gpu=True) == ResourceAllocation(3, 1, 0.25)
        assert allocate_resources(Resources(gpus_per_trial=0.4), use_gpu=True) == ResourceAllocation(
            2, 1, 0.4
        )
        assert allocate_resources(Resources(cpus_per_trial=2), use_gpu=False) == ResourceAllocation(1, 2, 0)
        with pytest.raises(UserError, match="No node has the 4 CPU cores"):
            allocate_resources(Resources(workers=1, cpus_per_trial=4), use_gpu=True)


def test_an_autoscaling_cluster_with_no_gpu_gives_an_error_or_a_warning(monkeypatch, caplog):
    head = {}
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": head}])
    for resources in (Resources("auto", workers=2), Resources("auto", gpus_per_trial=1)):
        with pytest.raises(UserError, match="give --workers and --gpus-per-trial"):
            allocate_resources(resources, use_gpu=True)
    head["CPU"] = 4
    assert allocate_resources(Resources(), use_gpu=True) == ResourceAllocation(4, 1, 0) and not caplog.text
    assert allocate_resources(Resources("auto"), use_gpu=True) == ResourceAllocation(4, 1, 0)
    assert "training is on the CPU" in caplog.text


@pytest.mark.usefixtures("skip_node_validation", "stub_task_runner")
def test_runs_wait_for_a_new_node_and_are_retried_after_node_loss(cluster, monkeypatch):
    """Only the added nodes have four cores. The first attempt of each run kills its node."""
    added, failures, marker_path = [], [], Path.cwd() / "marker_path"
    report = {"scores": [(1, 0.5)], "seconds": 0, "status": "completed"}

    def add_node(*args):
        added.append(cluster.add_node(num_cpus=4, wait=False, **NODE_OPTIONS))

    def kill_node_once(_):
        if not marker_path.exists():
            marker_path.touch()
            psutil.Process().parent().kill()
            os._exit(1)
        return report

    def record_failure_and_add_node(error):
        failures.append(classify_ray_error(error))
        add_node()
        return failures[-1]

    monkeypatch.setattr(nodes, "getLogger", lambda: SimpleNamespace(warning=add_node))
    monkeypatch.setattr(tasks, "classify_ray_error", record_failure_and_add_node)
    monkeypatch.setattr(driver, "classify_ray_error", record_failure_and_add_node)
    try:
        with ray_session(cluster.address):
            allocation = allocate_resources(
                Resources(cluster.address, 1, cpus_per_trial=4, gpus_per_trial=0), use_gpu=True
            )
            assert list(
                run_remote_tasks([(kill_node_once, None)], allocation, Path(), lambda result: False)
            ) == [(0, report)]
            marker_path.unlink()
            assert [trial.status for trial in run_stub_trials(kill_node_once, allocation)] == ["completed"]
    finally:
        for node in added:
            cluster.remove_node(node, allow_graceful=False)
        # The other tests must not count these nodes.
        cluster.wait_for_nodes()
    assert [failure.reason for failure in failures] == ["The node that it ran on was lost."] * 2


@pytest.mark.usefixtures("skip_node_validation", "stub_task_runner")
def test_runs_spread_over_all_gpus_and_open_relative_paths(cluster):
    """Only the added node has four cores for a run. Each of three runs waits until all have started."""

    def record_gpu(_):
        directory = Path(Path("directory.txt").read_text())
        (directory / f"{os.getpid()}.{ray.get_gpu_ids()[0]}").touch()
        deadline = time.monotonic() + 120
        while len(list(directory.iterdir())) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return {"scores": [(1, 0.5)], "seconds": 0, "status": "completed"}

    def run_tasks(allocation):
        list(run_remote_tasks([(record_gpu, None)] * 3, allocation, Path(), lambda result: False))

    node = cluster.add_node(num_cpus=32, num_gpus=2, **NODE_OPTIONS)
    try:
        with ray_session(cluster.address):
            allocation = allocate_resources(Resources(cluster.address, cpus_per_trial=4), use_gpu=True)
            for name, run in {
                "tasks": run_tasks,
                "trials": partial(run_stub_trials, record_gpu, count=3),
            }.items():
                Path(name).mkdir()
                Path("directory.txt").write_text(name)
                run(allocation)
                assert sorted(Counter(path.suffix for path in Path(name).iterdir()).values()) == [1, 2]
    finally:
        cluster.remove_node(node, allow_graceful=False)
        cluster.wait_for_nodes()


def test_an_address_with_no_listener_is_rejected():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Cannot connect to a Ray cluster"):
            ray_session(f"127.0.0.1:{bound_socket.getsockname()[1]}").__enter__()


def test_a_worker_deserializes_the_dataset_once():
    dataset_ref = DatasetRef(load_data(experiment.configure("BPR", "sample").final_config_dict))
    copy = ray.cloudpickle.loads(ray.cloudpickle.dumps(dataset_ref))
    assert dataset_ref.load() is copy.load()


@pytest.mark.usefixtures("skip_node_validation")
def test_a_sweep_recovers_from_a_gpu_error_with_no_dataset_on_disk(address, gpu, monkeypatch):
    shutil.copytree(RESOURCE_DIRECTORY / "atomic_data" / "sample", "data/sample")
    config = experiment.configure("BPR", "sample", overrides={"data_path": "data", "epochs": 3})
    data = load_data(config.final_config_dict)
    shutil.rmtree("data")
    Path("space.yaml").write_text("learning_rate: {grid: [1e30, 0.02, 0.03, 0.04]}")
    failures = []
    support_directory, is_simulated = str(Path(simulated_gpu.__file__).parent), gpu.type != "cuda"

    def wrap_with_device(function):
        def run_with_device(*args, **options):
            sys.path.append(support_directory)
            with import_module("simulated_gpu").simulated_gpu() if is_simulated else nullcontext():
                return function(*args, **options)

        return run_with_device

    def run_faulty_trial(config, **options):
        fraction = tune.get_context().get_trial_resources().required_resources["GPU"]
        Path(config["settings"]["checkpoint_dir"]).parents[1].joinpath(
            f"{os.getpid()}-{fraction}.worker"
        ).touch()
        if config["number"] == 4 and fraction < 1:  # As after a real CUDA error, later calls fail too.
            cuda_error = RuntimeError("CUDA error: an illegal memory access was encountered")
            import_module("recbole_h2o.experiment").run = Mock(side_effect=cuda_error)
        run_trial(config, **options)

    monkeypatch.setattr(
        driver, "classify_ray_error", lambda error: failures.append(classify_ray_error(error)) or failures[-1]
    )
    monkeypatch.setattr(sweep_module, "run_trial", wrap_with_device(run_faulty_trial))
    monkeypatch.setattr(
        sweep_module, "_evaluate_checkpoint", wrap_with_device(sweep_module._evaluate_checkpoint)
    )
    resources = Resources(address, workers=1, gpus_per_trial=0.5)
    outcome = sweep(config, Path("out"), Plan("space.yaml", search="grid"), resources, data=data)
    statuses = {trial.params["learning_rate"]: trial.status for trial in outcome.state.trials}
    assert statuses.pop(1e30) == "diverged"
    assert list(statuses.values()) == ["completed"] * 4
    assert [trial.crashes for trial in outcome.state.trials] == [0, 0, 0, 0, 1]
    assert "illegal memory access" in failures[0].reason and "worker" not in failures[0].reason
    # One reused worker, and one with the full GPU for the retry.
    assert sorted(path.stem.split("-")[1] for path in Path("out").glob("*.worker")) == ["0.5", "1.0"]
    assert outcome.best_trial.device == str(gpu) and outcome.best_trial.test_result["ndcg@10"] > 0
    assert not ray.is_initialized()


@pytest.mark.usefixtures("skip_node_validation")
def test_a_trial_is_retried_after_a_crash_and_fails_after_an_out_of_memory_kill(address, monkeypatch):
    def run_stub_trial(config):
        if config["number"] == 0 and not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(1)
        tune.report(
            {"scores": [(1, 0.5)], "seconds": 0, "status": "completed", "kill": config["number"] == 0}
        )

    def get_or_raise(*args, get=ray.get, **options):
        """Raise what `ray.get` raises for an actor that Ray's memory monitor killed."""
        result = get(*args, **options)
        if isinstance(result, dict) and result.get("kill"):
            raise ray.exceptions.OutOfMemoryError("killed")
        return result

    monkeypatch.setattr(ray, "get", get_or_raise)
    with ray_session(address):
        failed, completed = run_stub_trials(run_stub_trial, ResourceAllocation(1, 1, 0), count=2)
    assert (failed.crashes, failed.status, completed.status) == (2, "out of memory", "completed")


class TestNodeValidation:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def session(cluster):
        """One session, so that the tests share the worker that probes the node."""
        with ray_session(cluster.address):
            yield

    @pytest.mark.usefixtures("stub_task_runner")
    def test_a_node_with_other_versions_is_rejected_even_if_it_joins_later(self, monkeypatch):
        monkeypatch.setattr(nodes, "compute_code_fingerprint", lambda: "another release")
        allocation = ResourceAllocation(1, 1, 0)
        with pytest.raises(UserError, match="other versions"):
            run_stub_trials(lambda config: {"scores": [(1, 0.5)], "seconds": 0}, allocation)
        monkeypatch.setattr(nodes, "_list_alive_nodes", Mock(side_effect=[[], nodes._list_alive_nodes()]))
        with pytest.raises(UserError, match="other versions"):
            next(run_remote_tasks([(lambda data: 1, None)], allocation, Path.cwd(), lambda result: False))

    @pytest.mark.parametrize("command", ["tune --model EASE", "leaderboard --models EASE"])
    def test_a_node_that_cannot_access_the_output_directory_is_rejected(self, command, address, monkeypatch):
        """The nodes share a disk here, so the marker file is never created."""

        def make_missing_file(dir, **options):
            return nullcontext(SimpleNamespace(name=str(dir / "missing")))

        monkeypatch.setattr(nodes, "tempfile", SimpleNamespace(NamedTemporaryFile=make_missing_file))
        arguments = [*command.split(), "--dataset", "sample", "--out", "out", "--address", address]
        with pytest.raises(UserError, match=r"cannot access .*out"):
            CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert not list(Path("out").rglob("EASE-*"))


def test_the_trainable_reports_scores_and_the_best_checkpoint_to_a_custom_tuner(address, tmp_path):
    settings = {"epochs": 50, "embedding_size": 8, "candidates": 0, "embedding_passes": 0}
    settings["regression_items"] = 0  # The embeddings alone improve for several epochs.
    with ray_session(address):
        train = trainable(experiment.configure("H2OPlus", "sample", overrides=settings))

        def train_and_record_gpu(params):
            try:
                train(params)
            finally:  # The scheduler stops the trial with an exception.
                (tmp_path / "gpu").write_text(f"{os.environ['CUDA_VISIBLE_DEVICES']} {ray.get_gpu_ids()[0]}")

        result = (
            tune.Tuner(
                tune.with_resources(train_and_record_gpu, {"cpu": 1, "gpu": 0.5}),
                param_space={"dropout": tune.grid_search([0.1])},
                tune_config=tune.TuneConfig(
                    metric="best_valid_score", mode="max", scheduler=ASHAScheduler("epoch", max_t=6)
                ),
                run_config=tune.RunConfig(storage_path=str(tmp_path / "ray"), verbose=0),
            )
            .fit()
            .get_best_result()
        )
    shutil.copytree(result.checkpoint.path, "copy")
    expected_run = experiment.run(
        experiment.configure("H2OPlus", "sample", overrides=settings | {"epochs": 6, "dropout": 0.1})
    )
    actual, expected = (
        recbole_h2o.load(run).recommend(all_users=True) for run in ("copy", expected_run.run_dir)
    )
    pd.testing.assert_frame_equal(actual, expected)
    expected_scores = [epoch.valid_result["ndcg@10"] for epoch in expected_run.history]
    assert result.metrics_dataframe["valid_score"].tolist() == pytest.approx(expected_scores)
    visible_gpu, assigned_gpu = (tmp_path / "gpu").read_text().split()
    assert visible_gpu == assigned_gpu
    assert len(result.best_checkpoints) == len(set(accumulate(expected_scores, max))) > 2
    assert len(list(Path(result.path).glob("checkpoint_*/best.pth"))) <= 2


@pytest.mark.usefixtures("skip_node_validation", "stub_task_runner")
def test_a_leaderboard_job_is_retried_with_a_full_gpu(address, monkeypatch):
    def run(job):
        fraction = ray.get_runtime_context().get_assigned_resources()["GPU"]
        if job == "crashing":
            os._exit(1)
        return SimpleNamespace(status="finished" if fraction == 1 else "skipped", traceback="")

    monkeypatch.setattr("recbole_h2o.leaderboard.ray_executor.partial", lambda _, run, job: run(job.label))
    jobs = [Job(label, None, {"use_gpu": True}, 0, None) for label in ("out of memory", "crashing")]
    executed = run_on_ray(jobs, Resources(address), Path.cwd(), lambda label: lambda data: run(label))
    outcomes = {job.label: outcome for job, outcome in executed}
    assert outcomes["out of memory"].status == "finished"
    assert outcomes["crashing"].status == "failed" and "process died" in outcomes["crashing"].reason


@pytest.fixture
def run_jobs_in_process(monkeypatch):
    """Use Ray only for the sweeps, since each job would start a process. test_tuning_local.py covers that."""
    monkeypatch.setattr(
        "recbole_h2o.leaderboard.ray_executor.run_remote_tasks",
        lambda tasks, *args: enumerate(function(data) for function, data in tasks),
    )


@pytest.mark.usefixtures("skip_node_validation", "run_jobs_in_process")
def test_a_leaderboard_tunes_on_validation_and_runs_the_best_settings(address):
    command = "leaderboard --dataset sample --models EASE,Pop --tune 4 --workers 1 --out out --address"
    result = CliRunner().invoke(app, [*command.split(), address], catch_exceptions=False)
    assert result.exit_code == 0
    assert "Pop on sample is not tuned" in result.stderr
    [directory] = Path("out/runs/sweeps").iterdir()
    state = SweepState.load(directory)
    assert len(state.trials) == 4
    assert not any(trial.test_result for trial in state.trials)
    [run] = map(RunResult.load, Path("out/runs").glob("EASE-*"))
    assert run.settings["reg_weight"] == state.best_trial.params["reg_weight"]
    assert run.best_valid_score == state.best_trial.score
    assert "the best of 4 trials" in Path("out/leaderboard.json").read_text()


@pytest.mark.usefixtures("skip_node_validation", "run_jobs_in_process")
def test_a_study_tunes_the_negative_count_unless_a_variant_sets_it(address):
    Path("mine.py").write_text(
        "from recbole.model.general_recommender import BPR\n"
        "class Mine(BPR):\n"
        "    space = {'train_neg_sample_args.sample_num': {'grid': [2, 3]}}\n"
    )
    Path("study.yaml").write_text(
        "{model: 'mine.py:Mine', control: given, settings: {epochs: 2}, variants: [{label: free},"
        " {label: given, settings: {train_neg_sample_args: {sample_num: 5}}}]}"
    )
    command = "study study.yaml --dataset sample --seeds 1 --tune 3 --workers 1 --out out --address"
    result = CliRunner().invoke(app, [*command.split(), address], catch_exceptions=False)
    assert result.exit_code == 0
    assert "given on sample is not tuned" in result.stderr
    [directory] = Path("out/runs/sweeps").iterdir()
    state = SweepState.load(directory)
    assert sorted(trial.params[NEGATIVE_COUNT_KEY] for trial in state.trials) == [1, 2, 3]
    assert len({trial.score for trial in state.trials}) == 3
    runs = map(RunResult.load, Path("out/runs").glob("Mine-*"))
    negatives = {run.settings["train_neg_sample_args"]["sample_num"] for run in runs}
    assert negatives == {state.best_trial.params[NEGATIVE_COUNT_KEY], 5}
    best_config = experiment.configure(config_files=[directory / "best.yaml"])
    assert best_config["train_neg_sample_args"]["sample_num"] == state.best_trial.params[NEGATIVE_COUNT_KEY]
    assert (
        Leaderboard.model_validate_json(Path("out/leaderboard.json").read_bytes()).boards[0].control
        == "given"
    )

"""Failures and retries, on synthetic learning curves."""

import itertools
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from ray import exceptions
from sweep_helpers import (
    SETTINGS,
    create_controller,
    simulate_trial,
)

from recbole_h2o.errors import DivergedError, TooLargeError
from recbole_h2o.storage.results import Epoch
from recbole_h2o.tuning import worker
from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.retries import GpuError, RetryCounter, classify_ray_error
from recbole_h2o.tuning.worker import get_failure_status


@pytest.mark.parametrize(
    ("error", "max_attempts", "status", "expected_message"),
    [
        (exceptions.ActorDiedError(), 2, "failed", "process died"),
        (exceptions.OutOfMemoryError("killed"), 2, "out of memory", "Ray killed"),
        (exceptions.RayTaskError("f", "", KeyError("x"), pid=1, ip=""), 2, "failed", "raised KeyError"),
        (exceptions.NodeDiedError("gone"), 4, "failed", "node that it ran on was lost"),
    ],
)
def test_a_trial_is_retried_up_to_the_limit_of_its_failure_type(
    error, max_attempts, status, expected_message
):
    controller = create_controller(Plan())
    while (trial := controller.start_next_trial()).number == 0:
        controller.handle_failure(trial, classify_ray_error(error))
    default_trial = controller.state.trials[0]
    assert (default_trial.crashes, default_trial.status) == (
        max_attempts,
        status,
    ) and expected_message in default_trial.error


def test_a_node_loss_changes_neither_the_retry_count_nor_the_gpu_fraction():
    counter = RetryCounter()
    assert (
        counter.record_failure(classify_ray_error(exceptions.NodeDiedError("gone")))
        and counter.get_gpu_fraction(0.25) == 0.25
    )
    assert (
        counter.record_failure(classify_ray_error(exceptions.ActorDiedError()))
        and counter.get_gpu_fraction(0.25) == 1
    )


@pytest.mark.parametrize(
    ("error", "status", "terminates_worker"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "failed", True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "out of memory", True),
        (TooLargeError("A neighbour has taken it."), "out of memory", True),
        (DivergedError("NaN"), "diverged", False),
    ],
)
def test_a_failure_terminates_its_worker_only_if_the_gpu_may_be_the_cause(
    error, status, terminates_worker, monkeypatch
):
    monkeypatch.setattr(worker, "train_model", Mock(side_effect=error))
    monkeypatch.setattr(worker.tune, "report", report := Mock())
    worker.run_trial({"settings": SETTINGS | {"use_gpu": False}}, None, None)
    assert report.call_args.args[0]["status"] == status
    with pytest.raises(GpuError) if terminates_worker else nullcontext() as raised:
        worker.run_trial({"settings": SETTINGS | {"use_gpu": True}}, None, None)
    assert (
        raised.value.failure.status if terminates_worker else report.call_args.args[0]["status"]
    ) == status
    assert report.call_count == (1 if terminates_worker else 2)


def test_errors_map_to_failure_statuses():
    with pytest.raises(RuntimeError) as allocation_error:
        torch.empty(2**58)
    errors = [allocation_error.value, TooLargeError(), torch.OutOfMemoryError(), DivergedError(), KeyError()]
    assert list(map(get_failure_status, errors)) == [*["out of memory"] * 3, "diverged", "failed"]


def test_repeated_aborts_fail_only_the_trial_that_causes_them():
    controller = create_controller(Plan(trials=24, search="random"))
    failure, concurrencies = classify_ray_error(exceptions.OutOfMemoryError("killed")), []
    while trials := list(itertools.islice(iter(controller.start_next_trial, None), 8)):
        concurrencies.append(len(trials))
        if 2 in controller.running_numbers:
            controller.handle_abort(failure)
            continue
        for trial in trials:
            simulate_trial(controller, trial, [1])
    statuses = [(trial.status, trial.crashes) for trial in controller.state.trials]
    assert statuses.pop(2) == ("out of memory", 2)
    assert statuses == [("completed", 0)] * 23
    assert concurrencies[:2] == [8, 4] and concurrencies[-2] == 8


def test_a_stopped_trial_reports_nothing_more_if_its_directory_was_deleted(monkeypatch):
    def train_model(*args, on_epoch):
        try:
            on_epoch(Epoch(epoch=1, loss=0, train_seconds=0, valid_result={"ndcg@10": 0.5}))
        finally:
            Path("deleted", "best.pth").touch()

    monkeypatch.setattr(worker, "train_model", train_model)
    monkeypatch.setattr(worker.tune, "report", report := Mock(side_effect=SystemExit(0)))
    with pytest.raises(SystemExit):
        worker.run_trial({"settings": SETTINGS | {"use_gpu": True}}, None, None)
    assert report.call_count == 1

"""The functions that run trials on Ray's workers."""

import os
import pickle
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray import tune

from recbole_h2o import experiment
from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import DivergedError, TooLargeError, UserError, is_out_of_memory_error
from recbole_h2o.integration.config import get_user_settings, uses_plugin_pipeline
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.integration.sequential import explain_stock_mode
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.storage import results
from recbole_h2o.storage.results import Epoch, RunResult
from recbole_h2o.tuning.gpu_sharing import measure_gpu_memory
from recbole_h2o.tuning.retries import GpuError, RetryableFailure
from recbole_h2o.tuning.space import validate_tunable_key
from recbole_h2o.tuning.state import TrialStatus

# A stopped trial may still write a checkpoint. After Tune's default of 2 s, the worker's next trial fails.
_STOP_TIMEOUT_SECONDS = 120

_dataset_cache: dict[str, PreparedData] = {}


class DatasetRef:
    """A serialized dataset for Ray's object store. A worker deserializes it once, and caches its graphs."""

    def __init__(self, data: PreparedData) -> None:
        self._key = uuid.uuid4().hex
        # As an array, which Ray maps into each trial without a copy.
        self._content = np.frombuffer(pickle.dumps(data), dtype=np.uint8)

    def load(self) -> PreparedData:
        if self._key not in _dataset_cache:
            _dataset_cache.clear()
            _dataset_cache[self._key] = pickle.loads(self._content.data)
        return _dataset_cache[self._key]


def bind_working_directory(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, wrapped to run in the current working directory on every node that has it.

    A custom model may open relative paths, and Tune changes to a directory for each trial.
    """
    working_directory = Path.cwd()

    def run_in_working_directory(*args: Any) -> Any:
        with suppress(OSError):
            os.chdir(working_directory)
        return function(*args)

    return run_in_working_directory


def train_model(model: ModelSpec, settings: Settings, dataset_ref: DatasetRef, **callbacks: Any) -> RunResult:
    """Train `model` with `settings`, resuming from its checkpoint, with no evaluation on the test split."""
    # Ray makes only the assigned GPU visible, so the default `gpu_id` selects it.
    config = experiment.configure_from_settings(model, settings | {"gpu_id": None})
    try:
        return experiment.run(config, dataset_ref.load(), test=False, reuse=True, **callbacks)
    finally:
        torch.cuda.empty_cache()  # Other workers share the GPU.


def run_trial(config: dict[str, Any], model: ModelSpec, dataset_ref: DatasetRef) -> None:
    """Run a trial, and report each validation score and the final status. A GPU failure raises GpuError."""
    settings = config["settings"]
    metric = settings["valid_metric"].lower()
    os.environ.setdefault("TUNE_FUNCTION_THREAD_TIMEOUT_S", str(_STOP_TIMEOUT_SECONDS))
    start_time, is_stopped = time.perf_counter(), False

    def report_epochs(epochs: list[Epoch], **fields: Any) -> None:
        nonlocal start_time, is_stopped
        if is_stopped:  # Writing that checkpoint failed. Tune would never answer another report.
            raise SystemExit(0)
        scores = [(epoch.epoch, epoch.valid_result[metric]) for epoch in epochs if epoch.valid_result]
        try:
            tune.report({"scores": scores, "seconds": time.perf_counter() - start_time, **fields})
        except SystemExit:  # Tune's signal to stop the trial.
            is_stopped = True
            raise
        start_time = time.perf_counter()

    def report_validation(epoch: Epoch) -> None:
        if epoch.valid_result:
            report_epochs([epoch], gpu_memory=measure_gpu_memory())

    try:
        result = train_model(model, settings, dataset_ref, on_epoch=report_validation)
    except OSError as error:
        # The settings do not cause a full disk, so it stops the sweep and leaves the trial unfinished.
        report_epochs([], os_error=(error.errno, error.strerror or str(error), error.filename))
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        failure = RetryableFailure(get_failure_status(error), message.splitlines()[0])
        is_due_to_settings = isinstance(error, UserError) and failure.status != "out of memory"
        if settings["use_gpu"] and not is_due_to_settings:
            raise GpuError(failure) from None
        report_epochs([], status=failure.status, error=failure.reason)
    else:
        report_epochs(result.history, status="completed", device=result.device)


def get_failure_status(error: BaseException) -> TrialStatus:
    if isinstance(error, DivergedError):
        return "diverged"
    return "out of memory" if isinstance(error, TooLargeError) or is_out_of_memory_error(error) else "failed"


def trainable(config: Any, data: PreparedData | None = None) -> Callable[..., None]:
    """Return a trainable for a `tune.Tuner`, whose trial parameters override `config`. Ray must be running.

    After each validation it reports `epoch`, `loss`, each metric (as `ndcg@10`), `valid_score` and
    `best_valid_score`. The best epoch so far is the trial's checkpoint, which `recommend` opens.
    It never evaluates on the test split.
    """
    settings = get_base_settings(config)
    dataset_ref = DatasetRef(data or load_data(config.final_config_dict))
    train = tune.with_parameters(
        _run_trainable, model=get_model_spec(config), settings=settings, dataset_ref=dataset_ref
    )
    return bind_working_directory(train)


def _run_trainable(params: Settings, model: ModelSpec, settings: Settings, dataset_ref: DatasetRef) -> None:
    for key in params:
        validate_tunable_key(key, model, settings)
    context = tune.get_context()
    placement = {
        "checkpoint_dir": context.get_storage().trial_fs_path,
        "threads": max(1, int(context.get_trial_resources().required_resources.get("CPU", 1))),
        "use_gpu": settings["use_gpu"] and bool(ray.get_gpu_ids()),
    }
    train_model(
        model,
        merge_settings(settings, params, placement),
        dataset_ref,
        on_validated=partial(_report_validation, []),
    )


def _report_validation(checkpoints: list[Any], result: RunResult) -> None:
    """Report the last epoch of `result`. If it is the best, its checkpoint replaces `checkpoints`."""
    epoch = result.history[-1]
    assert epoch.valid_result
    score = epoch.valid_result[result.settings["valid_metric"].lower()]
    progress = {"epoch": epoch.epoch, "loss": epoch.loss, "valid_score": score}
    metrics = {**epoch.valid_result, **progress, "best_valid_score": result.best_valid_score}
    if epoch.epoch != result.best_epoch:
        return tune.report(metrics)
    # At every new best, because a scheduler may stop the trial at any report.
    with tempfile.TemporaryDirectory() as directory:
        result.save(Path(directory, results.RESULT_FILE))
        for name in (results.BEST_CHECKPOINT, results.DATA_FILE, results.FIT_FILE):
            if (path := Path(result.run_dir, name)).exists():
                shutil.copy(path, directory)
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))
    # Tune keeps every checkpoint by default. The empty directory remains, since Tune may later delete it.
    for checkpoint in checkpoints:
        checkpoint.filesystem.delete_dir_contents(checkpoint.path, missing_dir_ok=True)
    checkpoints[:] = [tune.get_checkpoint()]


def get_base_settings(config: Any) -> Settings:
    """Return the settings of `config` that every trial starts from. Raise UserError if it cannot be tuned."""
    if not uses_plugin_pipeline(config):
        reason = explain_stock_mode(config)
        raise UserError(f"{config['model']} cannot be tuned, because it runs as stock RecBole: {reason}")
    if not 0 < config["eval_step"] <= config["epochs"]:
        raise UserError("Tuning needs validation scores, so eval_step must be from 1 to epochs.")
    if config["gpu_id"] is not None:
        raise UserError("Ray assigns the GPUs, so do not set gpu_id. CUDA_VISIBLE_DEVICES limits its choice.")
    local_keys = ("checkpoint_dir", "show_progress")
    return {key: value for key, value in get_user_settings(config).items() if key not in local_keys}

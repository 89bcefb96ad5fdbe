"""Running one sweep: the search on the validation split, and one test of the best trial."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from logging import getLogger
from pathlib import Path
from typing import Any

from ray import tune

from recbole_h2o import experiment
from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.experiment.run_directory import compute_code_fingerprint
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.storage.files import lock_directory
from recbole_h2o.storage.json_values import to_json_value
from recbole_h2o.storage.results import RunResult
from recbole_h2o.tuning.cluster import ray_session
from recbole_h2o.tuning.controller import TrialCallback, TrialController
from recbole_h2o.tuning.driver import TUNE_DIRECTORY, run_trials
from recbole_h2o.tuning.nodes import NodeValidator, ResourceAllocation, allocate_resources
from recbole_h2o.tuning.options import MIN_TPE_BATCH_COUNT, Plan, Resources
from recbole_h2o.tuning.outputs import OUTPUT_FILES, write_outputs
from recbole_h2o.tuning.retries import RetryableFailure
from recbole_h2o.tuning.sampling import build_grid
from recbole_h2o.tuning.space import load_space
from recbole_h2o.tuning.state import (
    STATE_FILE,
    SweepState,
    Trial,
    make_sweep_mismatch_error,
    make_version_mismatch_error,
)
from recbole_h2o.tuning.tasks import run_remote_tasks
from recbole_h2o.tuning.worker import DatasetRef, get_base_settings, run_trial


class NoCompletedTrialError(UserError):
    """Every trial failed."""


@dataclass(frozen=True)
class SweepResult:
    state: SweepState
    best_trial: Trial


def sweep(
    config: Any,
    out: Path,
    plan: Plan = Plan(),  # noqa: B008
    resources: Resources = Resources(),  # noqa: B008
    *,
    data: PreparedData | None = None,
    test: bool = True,
    on_trial_update: TrialCallback = lambda state, trial: None,
) -> SweepResult:
    """Run or resume the sweep in `out`, starting from `config`'s settings.

    data: the result of `load_data` for `config`, if it is already loaded.
    test: whether to evaluate the best trial on the test split.
    on_trial_update: called whenever a trial reports or ends.
    """
    model, settings = get_model_spec(config), get_base_settings(config)
    space = {
        key: dimension
        for key, dimension in load_space(model, settings, plan.space).items()
        if key not in plan.fixed
    }
    if not space:
        raise UserError("--set fixes every setting of the space, so nothing is left to tune.")
    build_grid(space, plan.search, plan.seed)  # Rejects an invalid grid before Ray starts.
    if resources.gpus_per_trial and not settings["use_gpu"]:
        raise UserError("--gpus-per-trial contradicts use_gpu: false.")
    data = data or load_data(config.final_config_dict)
    if not data.splits["valid"].nnz:
        raise UserError("Tuning needs validation interactions, and this split has none.")
    directory = out.expanduser().resolve()
    with lock_directory(directory), ExitStack() as stack:
        _validate_directory(directory)
        _write_outputs_if_upgraded(directory)
        state = SweepState(
            settings=settings,
            space={
                key: {dimension.distribution: to_json_value(dimension.values)}
                for key, dimension in space.items()
            },
            search={
                "method": plan.search,
                "prune": plan.is_pruning_enabled,
                "grace_epochs": plan.grace_epochs,
                "seed": plan.seed,
            },
            data_fingerprint=data.fingerprint,
            code_fingerprint=compute_code_fingerprint(),
            model_digest=model.digest,
            given=_list_user_keys(config),
        ).resume_from(directory, data.without_positions().fingerprint)
        controller = TrialController(state, space, plan, directory, on_trial_update)
        has_pending_trials = controller.prepare_next_trial()
        should_test = test and data.splits["test"].nnz > 0
        if has_pending_trials or (should_test and _is_untested(state.best_trial)):
            if state.code_fingerprint != compute_code_fingerprint():
                raise make_version_mismatch_error(directory)
            stack.enter_context(ray_session(resources.address))
            allocation, validate_nodes = (
                allocate_resources(resources, settings["use_gpu"], reports_memory=True),
                NodeValidator(directory),
            )
            validate_nodes()
            _save_placement(state, allocation, directory)
            if has_pending_trials:
                _warn_about_idle_workers(plan, allocation)
                trial_function = tune.with_parameters(run_trial, model=model, dataset_ref=DatasetRef(data))
                run_trials(controller, trial_function, allocation, validate_nodes)
                controller.delete_obsolete_checkpoints()
            if should_test and state.best_trial and _is_untested(state.best_trial):
                _test_best_trial(state, state.best_trial, model, data, allocation, directory)
        write_outputs(state, directory)
    if state.best_trial is None:
        raise NoCompletedTrialError(f"No trial completed. The error of trial 0: {state.trials[0].error}")
    return SweepResult(state, state.best_trial)


def _warn_about_idle_workers(plan: Plan, allocation: ResourceAllocation) -> None:
    if plan.max_batch_size < min(allocation.worker_count, plan.max_trials):
        getLogger().warning(
            f"TPE runs at most {plan.max_batch_size} of {plan.max_trials} trials at once, so that later "
            f"trials use earlier results. To use all {allocation.worker_count} workers, give "
            f"{MIN_TPE_BATCH_COUNT * allocation.worker_count} trials or more."
        )


def _list_user_keys(config: Any) -> list[str]:
    """Return the keys that the user set, in a file or on the command line."""
    layers = getattr(config, "layers", [])
    return list(merge_settings(*(layer.values for layer in layers if layer.layer_type != "resolved")))


def _is_untested(best_trial: Trial | None) -> bool:
    return best_trial is not None and best_trial.test_result is None


def _validate_directory(directory: Path) -> None:
    """Raise UserError if a new sweep would overwrite files in `directory`."""
    if not (directory / STATE_FILE).exists():
        for name in (*OUTPUT_FILES, "trials", TUNE_DIRECTORY):
            if (directory / name).exists():
                raise UserError(
                    f"{directory / name} is not from a sweep and would be lost. Choose another --out."
                )


def _write_outputs_if_upgraded(directory: Path) -> None:
    """Write the reports of a sweep from other versions, before a check can reject resuming it."""
    if (directory / STATE_FILE).exists():
        stored = SweepState.load(directory)
        if stored.code_fingerprint != compute_code_fingerprint():
            write_outputs(stored, directory)


def _save_placement(state: SweepState, allocation: ResourceAllocation, directory: Path) -> None:
    """Save the thread count and device type of `allocation`, which must match those of earlier trials."""
    placement = {"threads": allocation.cpus, "use_gpu": allocation.gpus > 0}
    if state.placement not in ({}, placement):
        raise make_sweep_mismatch_error(directory, ["cores per trial or use of GPUs"])
    state.placement = placement
    state.save(directory)


def _test_best_trial(
    state: SweepState,
    best_trial: Trial,
    model: ModelSpec,
    data: PreparedData,
    allocation: ResourceAllocation,
    directory: Path,
) -> None:
    """Evaluate the checkpoint of `best_trial` on the test split, on the device type that trained it."""
    evaluate = partial(_evaluate_checkpoint, model, state.get_trial_settings(best_trial, directory))
    if allocation.gpus:
        full_gpu = ResourceAllocation(1, allocation.cpus, 1)  # No trial is running any more.
        ((_, result),) = run_remote_tasks([(evaluate, data)], full_gpu, directory, lambda result: False)
    else:
        result = evaluate(data)  # In this process, to avoid a new worker's import time.
    if isinstance(result, RetryableFailure):
        write_outputs(state, directory)
        raise UserError(f"The test of the best trial failed. {result.reason} Run the same command to retry.")
    best_trial.test_result = result.test_result
    state.save(directory)


def _evaluate_checkpoint(model: ModelSpec, settings: Settings, data: PreparedData | None) -> RunResult:
    config = experiment.configure_from_settings(model, settings | {"gpu_id": None})
    return experiment.run(config, data, reuse=True)

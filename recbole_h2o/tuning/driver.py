"""The Ray Tune searcher and scheduler that delegate to a TrialController."""

import pickle
import shutil
import time
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from recbole_h2o.errors import UserError
from recbole_h2o.runtime.overrides import override_environment
from recbole_h2o.tuning.controller import TrialController
from recbole_h2o.tuning.gpu_sharing import GpuSharing
from recbole_h2o.tuning.nodes import ResourceAllocation
from recbole_h2o.tuning.retries import classify_ray_error
from recbole_h2o.tuning.worker import bind_working_directory

TUNE_DIRECTORY = ".ray"
_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a table even at verbose=0.
    "TUNE_DISABLE_AUTO_INIT": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    # A sweep resumes from sweep.json, so Tune need not save its state, periodically or on Ctrl-C.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
}


class _StatelessMixin:
    """Leaves a searcher or scheduler out of Tune's checkpoints, since its state is in sweep.json."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """Save nothing."""


class _Searcher(_StatelessMixin, Searcher):
    def __init__(self, controller: TrialController, allocation: ResourceAllocation) -> None:
        super().__init__()
        self._controller, self._allocation = controller, allocation
        self.gpu_sharing = GpuSharing(allocation, controller.get_concurrency(allocation.worker_count))
        self._fraction_by_trial: dict[int, float] = {}

    def suggest(self, trial_id: str) -> Any:
        controller = self._controller
        if len(controller.running_numbers) >= self.gpu_sharing.concurrency:
            return None
        trial = controller.start_next_trial()
        if trial is None:
            # A running trial may still need a retry, or complete TPE's startup trials.
            return None if controller.running_numbers else Searcher.FINISHED
        reserved = (self._fraction_by_trial[number] for number in controller.running_numbers - {trial.number})
        fraction = self._fraction_by_trial[trial.number] = self.gpu_sharing.select_fraction(reserved)
        gpus = controller.retry_counters[trial.number].get_gpu_fraction(fraction)
        return {
            "number": trial.number,
            "settings": controller.state.get_trial_settings(trial, controller.directory),
            "resources": {"CPU": self._allocation.cpus, "GPU": gpus},
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: the scheduler has already passed the result to the controller."""


class _Scheduler(_StatelessMixin, FIFOScheduler):
    def __init__(
        self, controller: TrialController, gpu_sharing: GpuSharing, validate_nodes: Callable[[], None]
    ) -> None:
        super().__init__()
        self._controller, self._gpu_sharing, self._validate_nodes = controller, gpu_sharing, validate_nodes
        self._report_time_by_worker: dict[str, float] = {}

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Tune calls this several times a second, even while no trial reports."""
        self._controller.check_time_budget()
        return super().choose_trial_to_run(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        controller, number = self._controller, trial.config["number"]
        if number not in controller.running_numbers:
            return self.STOP
        if "gpu_memory" in result:
            self._gpu_sharing.record_memory(result["gpu_memory"])
        worker, now = f"{result['node_ip']}/{result['pid']}", time.monotonic()
        if worker in self._report_time_by_worker:
            controller.state.ray_seconds += now - self._report_time_by_worker[worker] - result["seconds"]
        else:
            self._validate_nodes()
        self._report_time_by_worker[worker] = now
        return (
            self.CONTINUE if controller.handle_report(controller.state.trials[number], result) else self.STOP
        )

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        controller, number = self._controller, trial.config["number"]
        if number in controller.running_numbers:
            self._validate_nodes()
            # `get_pickled_error` reads the trial's storage, to which Tune copies this file only later.
            path = trial.pickled_error_file
            error = pickle.loads(Path(path).read_bytes()) if path else None
            controller.handle_failure(controller.state.trials[number], classify_ray_error(error))


def run_trials(
    controller: TrialController,
    trial_function: Callable[[dict[str, Any]], None],
    allocation: ResourceAllocation,
    validate_nodes: Callable[[], None],
) -> None:
    """Run the trials of `controller` on Ray Tune. `trial_function` is `run_trial`, with its arguments."""
    trial_function = bind_working_directory(trial_function)
    controller.start_clock()
    while controller.prepare_next_trial():
        searcher = _Searcher(controller, allocation)
        scheduler = _Scheduler(controller, searcher.gpu_sharing, validate_nodes)
        try:
            return _run_tuner(trial_function, searcher, scheduler, controller.directory / TUNE_DIRECTORY)
        except tune.TuneError as error:
            # Tune wraps the errors that a scheduler raises.
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError | UserError):
                cause = cause.__context__
            raise cause or error from None
        except RuntimeError as error:
            # Tune handles a worker's death and a trial's exception. Any other error of Ray's, such as a kill
            # by its memory monitor, makes Tune stop all trials, with no indication of the trial that it hit.
            if not isinstance(error.__cause__, RayError) or not controller.running_numbers:
                raise
            failure = classify_ray_error(error.__cause__)
            if len(controller.running_numbers) > 1:
                getLogger().warning(
                    f"A trial was interrupted. {failure.reason} The running trials resume, fewer at a time. "
                    "If this repeats, lower --workers."
                )
            controller.handle_abort(failure)


def _run_tuner(
    trial_function: Callable[..., None], searcher: _Searcher, scheduler: _Scheduler, storage_path: Path
) -> None:
    shutil.rmtree(storage_path, ignore_errors=True)
    try:
        with override_environment(**_TUNE_ENVIRONMENT):
            tune.Tuner(
                tune.with_resources(
                    trial_function, lambda config: tune.PlacementGroupFactory([config["resources"]])
                ),
                tune_config=tune.TuneConfig(
                    search_alg=searcher,
                    scheduler=scheduler,
                    num_samples=-1,
                    max_concurrent_trials=searcher.gpu_sharing.max_concurrency,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(storage_path=str(storage_path), verbose=0),
            ).fit()
    finally:
        shutil.rmtree(storage_path, ignore_errors=True)

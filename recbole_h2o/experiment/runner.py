"""A run: train, select the epoch on validation and test once. Also retraining and refitting."""

import copy
import time
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any

from recbole.config import Config

from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.experiment.run_directory import SELECTION_DIRECTORY, claim_run_directory
from recbole_h2o.experiment.training import Callbacks, train_model
from recbole_h2o.integration.config import uses_plugin_pipeline
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.integration.stock_data import compute_files_fingerprint
from recbole_h2o.runtime.allocator import reuse_freed_memory
from recbole_h2o.storage import results
from recbole_h2o.storage.results import Epoch, RunResult


def run(
    config: Config,
    data: PreparedData | None = None,
    *,
    test: bool = True,
    reuse: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    pause_after: int | None = None,
    on_validated: Callable[[RunResult], None] | None = None,
) -> RunResult:
    """Train in a directory under `checkpoint_dir`, resuming the same run if it was interrupted.

    data: `load_data`'s result for these settings, to share one loading between runs.
    test: whether to evaluate on the test split.
    reuse: return the same run's finished result, adding its test if necessary, instead of training again.
    on_epoch: called after each epoch and its validation. An exception stops the run, which can resume.
    pause_after: raise PausedError once this many epochs are saved, if more remain.
    on_validated: called with the partial result after each validation, once the best weights are saved.
    """
    start_time = time.perf_counter()
    get_model_spec(config).require_packages()
    if not uses_plugin_pipeline(config):
        data, fingerprint = None, compute_files_fingerprint(Path(config["data_path"]))
    else:
        if data is None:
            data = load_data(config.final_config_dict)
            for note in data.notes:
                getLogger().warning(note)
        fingerprint = data.fingerprint
        reuse_freed_memory()
    should_retrain = bool(config["retrain"]) and data is not None and data.get_targets("valid").nnz > 0
    if should_retrain:
        _reject_rating_matrix(config, "retrain")
    callbacks = Callbacks(on_epoch, pause_after, on_validated)

    def train_or_reuse(run_directory: Path, test: bool) -> RunResult:
        finished_result = _load_finished_result(run_directory, data)
        if finished_result and (finished_result.test_result is not None or not test):
            return finished_result
        result = train_model(config, data, fingerprint, run_directory, test, callbacks, start_time)
        if finished_result:  # Only the test ran this time, and it needs less memory than training did.
            result = result.model_copy(update=_merge_peak_memory(result, finished_result))
        result.save(run_directory / results.RESULT_FILE)
        return result

    with claim_run_directory(config, fingerprint, reuse) as run_directory:
        try:
            if not should_retrain:
                result = train_or_reuse(run_directory, test)
            elif finished_result := test and _load_finished_result(run_directory, data):
                result = finished_result
            else:
                (run_directory / SELECTION_DIRECTORY).mkdir(exist_ok=True)
                result = train_or_reuse(run_directory / SELECTION_DIRECTORY, test=False)
                result = _retrain_and_test(config, data, result, run_directory, on_epoch) if test else result
        except ImportError as error:  # RecBole imports some, such as wandb, only on first use.
            raise UserError(f"{config['model']} needs a package that is not installed: {error}") from None
    return result.model_copy(update={"data_dir": config["data_path"]})


def _retrain_and_test(
    config: Config,
    data: PreparedData | None,
    selected: RunResult,
    run_directory: Path,
    on_epoch: Callable[[Epoch], None] | None,
) -> RunResult:
    """Train a new model on the training and validation splits for the selected epochs, and test it."""
    assert data is not None
    retrained = train_model(
        _build_retraining_config(config, selected.best_epoch, data),
        data,
        selected.data_fingerprint,
        run_directory,
        True,
        Callbacks(on_epoch),
        time.perf_counter(),
        with_validation=True,
    )
    timings = {stage: seconds + retrained.timings[stage] for stage, seconds in selected.timings.items()}
    result = selected.model_copy(
        update={
            "retrained": True,
            "settings": selected.settings | _get_data_dependent_settings(config, data),
            "test_result": retrained.test_result,
            "test_result_by_target_type": retrained.test_result_by_target_type,
            "fallback_user_counts": (selected.fallback_user_counts or {})
            | (retrained.fallback_user_counts or {}),
            "run_dir": retrained.run_dir,
            **_merge_peak_memory(selected, retrained),
            "timings": timings | {"retrain": retrained.timings["build"] + retrained.timings["train"]},
        }
    )
    result.save(run_directory / results.RESULT_FILE)
    return result


def _merge_peak_memory(*run_results: RunResult) -> dict[str, float]:
    fields = ("peak_memory_mb", "peak_memory_increase_mb")
    return {field: max(getattr(result, field) or 0 for result in run_results) for field in fields}


def _build_retraining_config(config: Config, epochs: int, data: PreparedData) -> Config:
    """Return a copy of `config` with `epochs`, and with the settings that the model derived from `data`."""
    config = copy.deepcopy(config)
    for key, value in (_get_data_dependent_settings(config, data) | {"epochs": epochs}).items():
        config[key] = value
    return config


def _get_data_dependent_settings(config: Config, data: PreparedData) -> dict[str, Any]:
    model = get_model_spec(config).recbole_class
    return model.settled(config.final_config_dict, data.graphs) if hasattr(model, "settled") else {}


def _reject_rating_matrix(config: Config, option_name: str) -> None:
    if config["inter_matrix_type"] == "rating":
        raise UserError(
            f"{option_name} cannot learn from ratings, since a run stores no held-out ratings. Turn it off."
        )


def validate_refit(config: Config) -> None:
    """Raise UserError if `config` does not support a refit. Call it before the selection is trained."""
    if not uses_plugin_pipeline(config):
        raise UserError("--refit needs a general model that does not run as stock RecBole.")
    _reject_rating_matrix(config, "--refit")


def refit(config: Config, selected: RunResult, on_epoch: Callable[[Epoch], None] | None = None) -> RunResult:
    """Train a new model on all splits for `selected.best_epoch` epochs. `selected` is a run of `config`.

    No interaction is held out, so the result has no metric.
    """
    validate_refit(config)
    data = PreparedData.load(Path(selected.run_dir) / results.DATA_FILE)
    return refit_on_data(data, config, selected.best_epoch, data, selected.run_dir, on_epoch)


def refit_on_data(
    data: PreparedData,
    config: Config,
    epochs: int,
    selection_data: PreparedData,
    selection_source: str,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> RunResult:
    """Train on all splits of `data` for `epochs` epochs, or return the finished result of that refit.

    selection_data: the data on which `epochs` and the data-dependent settings were selected.
    selection_source: the run or bundle that selected them, for `refit_of`.
    """
    start_time = time.perf_counter()
    config, data = (
        _build_retraining_config(config, epochs, selection_data),
        data.with_all_splits_in_training(),
    )
    with claim_run_directory(config, data.fingerprint, reuse=True, suffix="-refit") as run_directory:
        if finished_result := _load_finished_result(run_directory, data):
            return finished_result
        result = train_model(
            config, data, data.fingerprint, run_directory, False, Callbacks(on_epoch), start_time
        )
        result.refit_of = selection_source
        result.save(run_directory / results.RESULT_FILE)
        return result


def _load_finished_result(run_directory: Path, data: PreparedData | None) -> RunResult | None:
    """Return the result in `run_directory`, if any. A run that lacks a file is marked as unfinished."""
    if not (run_directory / results.RESULT_FILE).exists():
        return None
    result = RunResult.load(run_directory)
    if data is None:
        return result
    required_files = [results.BEST_CHECKPOINT, *[results.RANKINGS_FILE] * bool(result.test_result)]
    if not all((run_directory / name).is_file() for name in required_files):
        (run_directory / results.RESULT_FILE).unlink()
        return None
    # Titles and seen pairs are not in the run key, so they may have changed.
    data.save(run_directory / results.DATA_FILE)
    return result

"""Trains one model, from the first epoch or the last checkpoint, and builds its RunResult."""

import time
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any, NamedTuple

from recbole.config import Config
from recbole.data import data_preparation
from recbole.utils import init_seed

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.per_user import compute_ranking_metrics
from recbole_h2o.experiment.memory_estimate import check_memory_estimate
from recbole_h2o.experiment.model_loading import build_model, report_recbole_errors, report_unset_keys
from recbole_h2o.experiment.run_directory import compute_code_fingerprint, get_library_versions
from recbole_h2o.experiment.unused_inputs import find_unused_inputs
from recbole_h2o.inference.cold_users import ColdUserFallback
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.integration.stock_data import create_stock_dataset
from recbole_h2o.integration.trainers import get_trainer_class
from recbole_h2o.runtime.peak_memory import PeakMemory
from recbole_h2o.runtime.threads import limit_threads
from recbole_h2o.storage import results
from recbole_h2o.storage.results import Epoch, RunResult


class Callbacks(NamedTuple):
    """The arguments of `run` that observe or pause training."""

    on_epoch: Callable[[Epoch], None] | None = None
    pause_after: int | None = None
    on_validated: Callable[[RunResult], None] | None = None


def _count_fallback_users(data: PreparedData, model: Any, test: bool) -> dict[str, int]:
    """Count, for each evaluated split, the users who get popularity in place of the model's scores."""
    is_replaced = ColdUserFallback(data, model).is_cold
    splits = [split for split in (["valid", "test"] if test else ["valid"]) if data.get_targets(split).nnz]
    return {split: int(is_replaced[get_row_degrees(data.get_targets(split)) > 0].sum()) for split in splits}


def train_model(
    config: Config,
    data: PreparedData | None,
    fingerprint: str,
    run_directory: Path,
    test: bool,
    callbacks: Callbacks,
    start_time: float,
    with_validation: bool = False,
) -> RunResult:
    """Train in `run_directory`, and evaluate on the test split if `test`. The result is not saved.

    data: None for a stock run, in which RecBole loads the data.
    start_time: the `time.perf_counter()` value from which the timings count.
    with_validation: whether to train on the validation split too.
    """
    original_data, data = data, data.with_validation_in_training() if data and with_validation else data
    is_test_only = (run_directory / results.RESULT_FILE).exists()
    if data is not None and config["check_memory"] and not is_test_only:
        check_memory_estimate(config, data.graphs)
    with (
        limit_threads(config["threads"]),
        PeakMemory(config["device"]) as memory,
        report_unset_keys(config),
    ):
        init_seed(config["seed"], config["reproducibility"])
        dataset = create_stock_dataset(config) if data is None else GraphDataset(config, data)
        with report_recbole_errors(config):
            train_data, valid_data, test_data = data_preparation(config, dataset)
        load_end_time = time.perf_counter()
        model, build_seconds = build_model(config, train_data._dataset, run_directory)
        trainer = get_trainer_class(get_model_spec(config), stock=data is None)(config, model, run_directory)
        trainer.on_epoch = callbacks.on_epoch
        fallback_user_counts = _count_fallback_users(data, model, test) if data else {}
        if original_data is not None:
            original_data.save(run_directory / results.DATA_FILE)
            trainer.pause_after = callbacks.pause_after
            trainer.may_defer_checkpoints = callbacks.on_validated is None
            trainer.resume()
            if trainer.start_epoch > 1 and not is_test_only:
                getLogger().warning(f"Resuming {run_directory} after epoch {trainer.start_epoch}.")

        def build_result(test_result: dict[str, float] | None = None, test_seconds: float = 0.0) -> RunResult:
            best = trainer.get_best_epoch()
            return RunResult(
                model=get_model_spec(config).label,
                model_digest=config["MODEL_DIGEST"],
                data_dir=config["data_path"],
                dataset=config["dataset"],
                protocol=config["protocol"],
                stock=data is None,
                device=str(config["device"]),
                best_epoch=best.epoch,
                best_valid_score=best.valid_result[trainer.valid_metric] if best.valid_result else None,
                valid_score_bigger=config["valid_metric_bigger"],
                best_valid_result=best.valid_result,
                test_result=test_result,
                parameters=sum(weights.numel() for weights in model.parameters()),
                peak_memory_mb=memory.megabytes,
                peak_memory_increase_mb=memory.increase_megabytes,
                timings={
                    "load": load_end_time - start_time,
                    "build": build_seconds,
                    "train": sum(epoch.train_seconds for epoch in trainer.history),
                    "valid": sum(epoch.valid_seconds for epoch in trainer.history),
                    "test": test_seconds,
                    "total": time.perf_counter() - start_time,
                },
                data_fingerprint=fingerprint,
                code_fingerprint=compute_code_fingerprint(),
                versions=get_library_versions(),
                run_dir=str(run_directory),
                settings=get_user_settings(config),
                history=trainer.history,
                windows=original_data.windows if original_data else [],
                undated_side_information=original_data.undated_side_information if original_data else [],
                fallback_user_counts=fallback_user_counts,
                is_last_order_split=bool(original_data and original_data.is_last_order_split),
                unused_inputs=find_unused_inputs(data, model) if data else [],
            )

        def report_validation(epoch: int, score: float) -> None:
            if callbacks.on_validated:
                callbacks.on_validated(build_result())

        trainer.fit(train_data, valid_data, verbose=False, show_progress=False, callback_fn=report_validation)
        if not trainer.history:
            raise UserError(f"{config['model']} only pre-trains at this train_stage, so it has no result.")

        test_start_time = time.perf_counter()
        test_result = trainer.evaluate(test_data, show_progress=False) if test else None
        result = build_result(test_result, time.perf_counter() - test_start_time)
        if test_result and data is not None:
            trainer.rankings.save(run_directory / results.RANKINGS_FILE)
            for target_type, rankings in trainer.rankings.split_by_target_type().items():
                result.test_result_by_target_type[target_type] = {
                    name: round(float(values.mean()), config["metric_decimal_place"])
                    for name, values in compute_ranking_metrics(rankings, test_result).items()
                }
        return result

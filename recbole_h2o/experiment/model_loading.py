"""Builds a run's model, or loads it from the run directory."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.utils import init_seed

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.integration.adapter import Adapter
from recbole_h2o.integration.config import uses_plugin_pipeline
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.integration.model_spec import ModelLike, find_model
from recbole_h2o.models.custom.loading import validate_model_matches
from recbole_h2o.settings.files import find_recbole_directory
from recbole_h2o.settings.validation import STOCK_OPTION_HINT
from recbole_h2o.storage import results
from recbole_h2o.storage.arrays import load_arrays, make_corrupt_file_error, save_arrays
from recbole_h2o.storage.results import RunResult
from recbole_h2o.training.checkpoints import read_checkpoint
from recbole_h2o.training.trainer import load_weights, matches_saved_scores

_FIT_SECONDS_KEY = "seconds of the fit"  # in the fit file


def build_model(config: Config, train_dataset: Any, run_directory: Path) -> tuple[Any, float]:
    """Return the constructed and fitted model, and the seconds that this took when it was first done.

    The closed-form fit is stored in `run_directory` and reused, since repeating it may be slow or differ.
    """
    start_time, fit_path = time.perf_counter(), run_directory / results.FIT_FILE
    init_seed(config["seed"], config["reproducibility"])
    with report_recbole_errors(config):
        model = get_model_spec(config).recbole_class(config, train_dataset).to(config["device"])
    if not isinstance(model, Adapter):
        return model, time.perf_counter() - start_time

    arrays = load_arrays(fit_path) if fit_path.is_file() else {}
    stored_seconds = arrays.pop(_FIT_SECONDS_KEY, None)
    model.fit_closed_form({name: torch.from_numpy(array) for name, array in arrays.items()})
    if stored_seconds is not None:
        return model, stored_seconds.item()
    seconds = time.perf_counter() - start_time
    if model.network.fitted and not (run_directory / results.RESULT_FILE).exists():
        arrays = {name: tensor.cpu().numpy() for name, tensor in model.network.fitted.items()}
        save_arrays(fit_path, arrays | {_FIT_SECONDS_KEY: np.array([seconds])})
    return model, seconds


@contextmanager
def report_recbole_errors(config: Config) -> Iterator[None]:
    """Raise UserError where RecBole's code rejects a built-in model's settings or data, often by assert."""
    try:
        yield
    except (AssertionError, ValueError, LookupError, NotImplementedError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if config["MODEL_DIGEST"] or not Path(frame.filename).is_relative_to(find_recbole_directory()):
            raise
        cause = f"{type(error).__name__}: {error}" if str(error) else f"`{frame.line}` failed"
        raise UserError(
            f"RecBole's {config['model']} cannot run on {config['dataset']} with these settings: {cause}"
        ) from error


@contextmanager
def report_unset_keys(config: Config) -> Iterator[None]:
    """Raise UserError where a custom model fails on the None that RecBole returns for an unset key.

    Also where a sequential model reads a field that the shared split's batches lack.
    """
    try:
        yield
    except KeyError as error:
        is_sequential = uses_plugin_pipeline(config) and get_model_spec(config).is_sequential
        if not (is_sequential and str(error.args[0]).endswith(config["LIST_SUFFIX"])):
            raise
        raise UserError(
            f"{config['model']} reads the field {error}, and the shared split gives only the user and "
            f"the items of a history. Other fields need an unsplit .inter file and {STOCK_OPTION_HINT}."
        ) from None
    except (TypeError, ValueError) as error:
        spec = get_model_spec(config)
        if (
            isinstance(error, UserError)
            or "None" not in str(error)
            or not (unset_keys := spec.find_unset_keys(config))
        ):
            raise
        raise UserError(
            f"{spec.label} reads {', '.join(unset_keys)}, which no setting gives, and then fails ({error}). "
            f"Put its settings in {spec.label}.yaml beside its source, or in a config file."
        ) from None


def open_run(run_dir: Path, model: ModelLike | None = None) -> tuple[Any, PreparedData, RunResult]:
    """Return (model, data, result) of a finished run, without dataset files. The model is on the CPU.

    model: for a custom model, its class or reference. Code that a run directory names is never executed.
    """
    result = RunResult.load(run_dir)
    if result.stock:
        raise UserError(f"{run_dir} is a stock run, which keeps no data. Train it without --stock.")
    spec = find_model(model) if model else None
    if spec or result.model_digest:
        validate_model_matches(
            run_dir, result.model, result.model_digest, spec.source_class if spec else None
        )
    data = PreparedData.load(run_dir / results.DATA_FILE)
    if data.fingerprint != result.data_fingerprint:
        raise make_corrupt_file_error(run_dir / results.DATA_FILE)
    data = data.with_validation_in_training() if result.retrained else data
    checkpoint = read_checkpoint(run_dir / results.BEST_CHECKPOINT, torch.device("cpu"))
    config = checkpoint["config"]
    config.model_spec = spec or get_model_spec(config)
    trained_model, _ = build_model(config, GraphDataset(config, data).build()[0], run_dir)
    if result.fallback_user_counts is None and getattr(trained_model, "is_link_usage_inferred", False):
        trained_model.network.uses_friends = (
            None  # Runs of release 0.4 and earlier were evaluated without it.
        )
    try:
        load_weights(trained_model, checkpoint)
    except RuntimeError:
        raise UserError(f"The weights in {run_dir} do not fit {result.model} as its code is now.") from None
    if not matches_saved_scores(trained_model, checkpoint):
        raise UserError(
            f"{result.model} does not give the scores that it gave in {run_dir}. Either its code has "
            "changed, or it learns something that is in neither its state_dict nor its "
            "other_parameter_name. Train it again."
        )
    return trained_model.eval(), data, result

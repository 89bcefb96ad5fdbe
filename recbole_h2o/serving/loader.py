"""Loading a Snapshot from a run or a bundle. Stored data never selects the code that runs."""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from recbole_h2o.errors import UserError
from recbole_h2o.models import registry
from recbole_h2o.models.base import GraphModel
from recbole_h2o.models.custom.loading import load_class, validate_model_matches
from recbole_h2o.serving.bundle import MANIFEST_FILE, WEIGHTS_FILE, read_bundle
from recbole_h2o.serving.snapshot import (
    FrozenModel,
    ModelDescription,
    Snapshot,
    build_frozen_model,
    pop_stored_lists,
    rebuild_model,
)
from recbole_h2o.storage.results import RESULT_FILE

_LOCAL_SETTING_PATTERN = re.compile(r"model|dataset|gpu_id|.*_(path|dir)")


def load_snapshot(directory: Path, model: str | type | None = None) -> Snapshot:
    """Load the run or bundle in `directory`. For a custom model, `model` is its class or `FILE.py:Class`."""
    if (directory / MANIFEST_FILE).exists() or (directory / WEIGHTS_FILE).exists():
        return load_bundle(directory, model)
    if (directory / RESULT_FILE).exists():
        with _preserve_random_state():
            return _load_run(directory, model)
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Give the directory of a run or of a bundle.")
    raise UserError(f"{directory} is neither a finished run ({RESULT_FILE}) nor a bundle ({MANIFEST_FILE}).")


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global generators on exit: rebuilding a run's model seeds them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def load_bundle(directory: Path, model: str | type | None, shared_directory: Path | None = None) -> Snapshot:
    description, data, weights, needs_class = read_bundle(directory, shared_directory)
    stored_lists = pop_stored_lists(weights)
    if not needs_class:
        return Snapshot(description, data, build_frozen_model(weights, description, data), stored_lists)
    if description.model_digest or model:
        model_class = (
            load_class(model) if isinstance(model, str) and registry.parse_class_reference(model) else model
        )
        validate_model_matches(directory, description.model, description.model_digest, model_class)
    if not description.model_digest:
        if description.model not in (*registry.GRAPH_MODELS, *registry.SEQUENTIAL_GRAPH_MODELS):
            raise UserError(f"This release has no model {description.model}. Upgrade recbole-h2o.")
        model_class = registry.import_graph_model(description.model)
    if not (isinstance(model_class, type) and issubclass(model_class, GraphModel)):
        raise UserError(
            f"{directory} needs the GraphModel class that trained it, as FILE.py:{description.model}."
        )
    return Snapshot(description, data, rebuild_model(model_class, weights, description, data), stored_lists)


def _load_run(directory: Path, model: str | type | None) -> Snapshot:
    # These import RecBole, which loading a bundle must not.
    from recbole_h2o.experiment import open_run  # isort: skip
    from recbole_h2o.evaluation.scorers import build_scorer

    trained_model, data, result = open_run(directory, model)
    data = replace(data, negatives={}, _cache={})
    model_keys = getattr(getattr(trained_model, "Settings", None), "model_fields", ())
    model_settings = getattr(
        getattr(trained_model, "network", None), "settings", None
    )  # These include defaults that an older run lacks.
    if (
        result.fallback_user_counts is None
        and model_settings is not None
        and trained_model.network.uses_friends is None
    ):
        trained_model.network.uses_friends = getattr(
            model_settings, "use_links", False
        )  # The rule until release 0.4.
    all_settings = result.settings | (
        model_settings.model_dump(mode="json") if isinstance(model_settings, BaseModel) else {}
    )
    description = ModelDescription(
        training={
            key: value for key, value in all_settings.items() if not _LOCAL_SETTING_PATTERN.fullmatch(key)
        },
        model=result.model,
        dataset=result.dataset,
        epoch=result.best_epoch,
        refit=result.refit_of is not None,
        test_result=result.test_result,
        protocol=result.protocol,
        settings={key: value for key, value in result.settings.items() if key in model_keys},
        versions=result.versions,
        model_digest=result.model_digest,
        uses_friends=getattr(trained_model, "uses_friends", False),
    )
    trained_model.requires_grad_(False)
    # A subclass of the adapter may override its network's scoring.
    is_adapter = "network_class" in vars(type(trained_model))
    served_model = (
        trained_model.network
        if is_adapter
        else FrozenModel(build_scorer(trained_model), data.graphs, description.uses_friends)
    )
    return Snapshot(description, data, served_model)

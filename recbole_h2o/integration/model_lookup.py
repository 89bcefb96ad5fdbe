"""Lets RecBole's `get_model`, `create_dataset` and `get_trainer` find the plugin's classes by model name."""

import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Callable
from functools import partial
from logging import getLogger
from typing import Any

import recbole.data.dataset
import recbole.trainer
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.model import general_recommender

from recbole_h2o.errors import UserError
from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.integration.config import uses_plugin_pipeline
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.model_spec import ModelSpec, find_defined_classes, find_model
from recbole_h2o.integration.module_proxy import replace_recbole_utility
from recbole_h2o.integration.trainers import get_trainer_class
from recbole_h2o.models import registry
from recbole_h2o.models.custom.fingerprint import has_code_changed
from recbole_h2o.settings.recbole_files import find_recbole_model_files

_custom_specs: dict[str, ModelSpec] = {}  # By name, since RecBole's functions pass on only a model's name.
general_model_names: set[str] = set()


def install_hooks() -> None:
    for name in (*REPAIRED_MODELS, *registry.GRAPH_MODELS):
        _add_model_module(name)
        vars(general_recommender).pop(name, None)
    upstream_names = [
        name for name, path in find_recbole_model_files().items() if "general" in path.parent.name
    ]
    general_model_names.update(upstream_names, registry.GRAPH_MODELS)
    for name in general_model_names:
        vars(recbole.trainer).pop(f"{name}Trainer", None)
    vars(general_recommender)["__all__"] = sorted(general_model_names)
    # Python calls a module's `__getattr__` only for a missing name, so a model is imported only if used.
    for module, suffix, find_class in (
        (general_recommender, "", _get_model_class),
        (recbole.data.dataset, "Dataset", lambda name: _create_dataset),
        (recbole.trainer, "Trainer", lambda name: get_trainer_class(_find_spec_by_name(name))),
    ):
        vars(module)["__getattr__"] = partial(_resolve_attribute, suffix, find_class)
    replace_recbole_utility("get_model", _get_model_class)


def register_model_name(name: str, is_general: bool, spec: ModelSpec | None = None) -> None:
    """Make the custom model `name` resolve to `spec` or, without one, to the defined class of that name."""
    if name in registry.get_built_in_names():
        return
    _add_model_module(name)
    if spec:
        _custom_specs[name] = spec
    if is_general:
        general_model_names.add(name)


def get_model_spec(config: Config) -> ModelSpec:
    """Return the ModelSpec of `config`. That of a Config from a checkpoint is looked up by name."""
    return vars(config).get("model_spec") or _find_spec_by_name(config["model"])


def _find_spec_by_name(name: str) -> ModelSpec:
    if name in registry.get_built_in_names() or name not in general_model_names | _custom_specs.keys():
        return find_model(name)
    if name not in _custom_specs and not find_defined_classes(name):
        raise UserError(f"{name} is a custom model. Import or define its class first.")
    return _custom_specs.get(name) or find_model(name)


def _select_class_by_digest(name: str, digest: str) -> None:
    """Among the defined classes called `name`, make `get_model` return the one whose code has `digest`."""
    defined_specs = map(find_model, reversed(find_defined_classes(name)))
    for spec in itertools.chain([_find_spec_by_name(name)], defined_specs):
        if spec.digest == digest:
            _custom_specs[name] = spec
            return
    if has_code_changed(digest, _find_spec_by_name(name).digest):
        getLogger().warning(f"{name}'s code has changed since this checkpoint was trained.")


def _resolve_attribute(suffix: str, find_class: Callable[[str], Any], attribute: str) -> Any:
    """Return `find_class(name)` if `attribute` is a general model's name followed by `suffix`."""
    name = attribute.removesuffix(suffix)
    if name not in general_model_names or name + suffix != attribute:
        raise AttributeError(attribute)
    return find_class(name)


def _add_model_module(name: str) -> None:
    """Add the module in which the upstream `get_model`, if imported before `register()`, looks for `name`.

    An existing module is copied, because an upstream class looks itself up by name in the original.
    """
    module_name = f"{general_recommender.__name__}.{name.lower()}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(module_name, None))
    vars(module).update(vars(sys.modules[module_name]) if module_name in sys.modules else {})
    vars(module).pop(name, None)

    def get_attribute(attribute: str) -> Any:
        if attribute != name:
            raise AttributeError(attribute)
        return _get_model_class(name)

    vars(module)["__getattr__"] = get_attribute
    sys.modules[module_name] = module
    setattr(general_recommender, name.lower(), module)


def _get_model_class(model_name: str) -> Any:
    """Replace RecBole's `get_model`, which reports an unknown name as a missing lightgbm."""
    return _find_spec_by_name(model_name).recbole_class


def _create_dataset(config: Config) -> Dataset:
    """Create a general model's dataset. A stock run gets RecBole's, whose id order its weights follow."""
    if config["MODEL_DIGEST"] and "model_spec" not in vars(config):
        _select_class_by_digest(config["model"], config["MODEL_DIGEST"])
    return GraphDataset(config) if uses_plugin_pipeline(config) else Dataset(config)

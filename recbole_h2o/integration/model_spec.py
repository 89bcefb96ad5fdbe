"""Resolves a model's name, reference or class to a ModelSpec: the class and its metadata."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from recbole.data.dataloader import UserDataLoader
from recbole.data.utils import get_dataloader as get_upstream_loader_class
from recbole.model.abstract_recommender import AbstractRecommender, GeneralRecommender, SequentialRecommender
from recbole.utils import ModelType

from recbole_h2o.errors import UserError
from recbole_h2o.integration.adapter import Adapter, get_adapter_class
from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.integration.sequential import UNSUPPORTED_MODELS
from recbole_h2o.models import registry
from recbole_h2o.models.base import GraphModel
from recbole_h2o.models.custom import loading
from recbole_h2o.models.custom.fingerprint import CodeFingerprint
from recbole_h2o.models.custom.loading import is_custom_class
from recbole_h2o.settings.files import SEARCH_SPACE_DIRECTORY, Settings, merge_settings, read_yaml
from recbole_h2o.settings.keys import OPTIMIZER_KEYS, find_recbole_model_keys, read_recbole_model_defaults
from recbole_h2o.settings.layers import Layer, ModelKeys, get_general_keys, read_model_defaults
from recbole_h2o.settings.legacy_keys import LEGACY_KEYS
from recbole_h2o.settings.recbole_files import find_recbole_model_files
from recbole_h2o.settings.schema import Schema

# RecBole finds a model by its name alone, so a custom class with a built-in's name gets this prefix.
_CUSTOM_PREFIX = "Own"
_GENERAL_MODEL_TYPES = (ModelType.GENERAL, ModelType.TRADITIONAL)
_DECLARABLE_KEYS = {*OPTIMIZER_KEYS, "epochs", "seed"}  # general keys that Settings may declare


@dataclass(eq=False)
class ModelSpec:
    """A model class and its metadata. It can be pickled for a worker, which loads the class lazily."""

    name: str  # RecBole's `config["model"]`
    label: str  # the class's name
    reference: str  # the value of --model that selects it
    digest: str | None  # of a custom model's code; None for a built-in model
    _load_class: Callable[[], type] = field(repr=False)
    _create_picklable_loader: Callable[[], Callable[[], type]] | None = field(default=None, repr=False)
    _string_constants: frozenset[str] = field(default=frozenset(), repr=False)
    _config_keys: frozenset[str] = field(default=frozenset(), repr=False)
    _custom_defaults: tuple[Layer, ...] = field(default=(), repr=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        if self._create_picklable_loader:
            state |= {"_load_class": self._picklable_loader, "_create_picklable_loader": None}
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def _picklable_loader(self) -> Callable[[], type]:
        assert self._create_picklable_loader is not None
        return self._create_picklable_loader()

    @cached_property
    def source_class(self) -> Any:
        """The class as defined in its source file."""
        return self._load_class()

    @property
    def recbole_class(self) -> Any:
        """The class that RecBole instantiates: the adapter, for a GraphModel."""
        return (
            get_adapter_class(self.source_class)
            if issubclass(self.source_class, GraphModel)
            else self.source_class
        )

    @property
    def is_general(self) -> bool:
        return (
            issubclass(self.recbole_class, GeneralRecommender)
            and self.recbole_class.type in _GENERAL_MODEL_TYPES
        )

    @property
    def is_sequential(self) -> bool:
        return issubclass(self.recbole_class, SequentialRecommender)

    @property
    def stock_only_reason(self) -> str | None:
        """Why the model cannot have the shared split and evaluation, after its name. None if it can."""
        if not self.is_sequential:
            return None if self.is_general else "is not a general model or a sequential one"
        return next(filter(None, map(UNSUPPORTED_MODELS.get, self.built_in_bases)), None)

    @property
    def is_upstream(self) -> bool:
        return not self.digest and self.name not in registry.GRAPH_MODELS

    @property
    def is_baseline(self) -> bool:
        return not self.digest and self.name not in registry.PROJECT_MODELS

    @property
    def is_deterministic(self) -> bool:
        """Whether every seed gives the same result. It is not inherited: a subclass may add randomness."""
        return vars(self.source_class).get("is_deterministic", False)

    @cached_property
    def _hierarchy(self) -> list[type]:
        """The model's class hierarchy without the adapter's, base classes first."""
        network_classes = (
            self.recbole_class.network_class.__mro__ if issubclass(self.recbole_class, Adapter) else ()
        )
        return [
            cls
            for cls in (*network_classes[::-1], *self.recbole_class.__mro__[::-1])
            if cls not in Adapter.__mro__
        ]

    @cached_property
    def built_in_bases(self) -> list[str]:
        """The names of the built-in models that this model is or derives from, base classes first."""
        return list(dict.fromkeys(filter(None, map(_match_built_in_name, self._hierarchy))))

    @property
    def schema(self) -> Any:
        schema = getattr(self.recbole_class, "Settings", None)
        return schema if hasattr(schema, "model_fields") else Schema

    def keys(self, stock: bool = False) -> ModelKeys:
        """Return the keys that the model reads and their defaults. `stock` omits the plugin's defaults."""
        has_undeclared_keys = bool(self.digest) and not issubclass(self.source_class, GraphModel)
        model_keys = {
            *self.schema.model_fields,
            *(self._config_keys - LEGACY_KEYS if has_undeclared_keys else ()),
        }
        model_keys = model_keys.union(*map(find_recbole_model_keys, self.built_in_bases))
        plugin_defaults = [
            Layer(f"properties/models/{name}.yaml", read_model_defaults(name)) for name in self.built_in_bases
        ]
        return ModelKeys(
            name=self.name,
            class_names=(self.name, self.label, *(cls.__name__ for cls in self._hierarchy)),
            recbole_defaults=merge_settings(*map(read_recbole_model_defaults, self.built_in_bases)),
            defaults=(*([] if stock else plugin_defaults), *self._custom_defaults),
            keys_without_default=frozenset(model_keys),
            string_constants=self._string_constants - LEGACY_KEYS - model_keys
            if has_undeclared_keys
            else frozenset(),
            has_undeclared_keys=has_undeclared_keys,
            is_sequential=self.is_sequential,
        )

    @property
    def space(self) -> tuple[str, Settings] | None:
        """(source, search space) of the most derived class that has one."""
        for cls in reversed(self._hierarchy):
            if isinstance(vars(cls).get("space"), dict):
                return f"{cls.__name__}.space", vars(cls)["space"]
            if (path := SEARCH_SPACE_DIRECTORY / f"{_match_built_in_name(cls)}.yaml").is_file():
                return f"tune/{path.name}", read_yaml(path)
        return None

    @property
    def batches_users(self) -> bool:
        """Whether a general model trains on batches of users, and so needs no negative sampler."""
        loaders = (
            get_upstream_loader_class({"model": name, "MODEL_TYPE": None}, "train")
            for name in self.built_in_bases
        )
        return UserDataLoader in loaders or getattr(self.recbole_class, "batches_users", False)

    def find_unset_keys(self, config: Any) -> list[str]:
        """Return the keys that a custom model reads as `config["key"]` and that `config` lacks."""
        return sorted(key for key in self._config_keys if key not in config)

    def require_packages(self) -> None:
        """Raise UserError if a package that RecBole imports only during training is not installed."""
        for package in filter(None, map(registry.LAZY_DEPENDENCIES.get, self.built_in_bases)):
            if importlib.util.find_spec(package) is None:
                raise UserError(f"{self.label} needs the package {package}, which is not installed.")


ModelLike = str | type | ModelSpec


def find_model(model: ModelLike | None) -> ModelSpec:
    """Resolve a built-in's name, `FILE.py:Class`, `module:Class`, a class, or a defined class's name."""
    if isinstance(model, ModelSpec):
        return model
    if isinstance(model, type):
        return _create_spec(model)
    if not isinstance(model, str | None):
        raise UserError(f"A model is a name or a class, and not {model!r}.")
    if model and model not in registry.get_built_in_names() and (classes := find_defined_classes(model)):
        return _create_spec(classes[-1])
    reference = registry.validate_model_name(model)
    return (
        _create_spec(loading.load_class(reference), reference)
        if registry.parse_class_reference(reference)
        else _get_built_in_spec(reference)
    )


def find_defined_classes(name: str) -> list[type]:
    """Return the custom classes called `name` that this process has defined, newest last."""
    classes = [
        cls
        for base in (AbstractRecommender, GraphModel)
        for cls in _iter_subclasses(base)
        if is_custom_class(cls) and _get_config_name(cls) == name
    ]
    return sorted(
        classes, key=lambda cls: getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    )


def _iter_subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _get_built_in_name(cls: type) -> str | None:
    return (
        cls.__name__ if not is_custom_class(cls) and cls.__name__ in registry.get_built_in_names() else None
    )


def _match_built_in_name(cls: type) -> str | None:
    """Like `_get_built_in_name`, but a custom copy of a RecBole model also matches by name, as in RecBole."""
    if issubclass(cls, GraphModel):
        return _get_built_in_name(cls)
    has_upstream_name = cls.__name__ in find_recbole_model_files() and not issubclass(cls, Adapter)
    return cls.__name__ if has_upstream_name else None


def _get_config_name(cls: type) -> str:
    reserved_names = {name.lower() for name in registry.get_built_in_names()}
    return _CUSTOM_PREFIX * (cls.__name__.lower() in reserved_names) + cls.__name__


def _create_spec(cls: type, reference: str | None = None) -> ModelSpec:
    if "network_class" in vars(cls) and not is_custom_class(cls):
        cls = vars(cls)["network_class"]
    if name := _get_built_in_name(cls):
        return _get_built_in_spec(name)
    if not issubclass(cls, AbstractRecommender | GraphModel) or not is_custom_class(cls):
        raise UserError(
            f"{cls.__name__} is no model. Subclass GeneralRecommender, or recbole_h2o.models.GraphModel."
        )
    loading.attach_trainer(cls)
    code = CodeFingerprint(cls)
    create_loader = (
        partial(loading.create_file_loader, reference, code)
        if reference
        else partial(loading.create_pickle_loader, cls, code)
    )
    reference = reference or f"{cls.__module__}:{cls.__name__}"
    identifiers = frozenset(filter(str.isidentifier, code.string_constants))
    spec = ModelSpec(
        _get_config_name(cls),
        cls.__name__,
        reference,
        code.digest,
        lambda: cls,
        create_loader,
        identifiers,
        frozenset(code.config_keys),
    )
    spec._custom_defaults = tuple(
        layer for base in spec._hierarchy if is_custom_class(base) for layer in _iter_class_defaults(base)
    )
    return spec


@cache
def _get_built_in_spec(name: str) -> ModelSpec:
    return ModelSpec(name, name, name, None, partial(_import_built_in_class, name))


def _import_built_in_class(name: str) -> type:
    if name in REPAIRED_MODELS:
        return REPAIRED_MODELS[name]
    if name in registry.GRAPH_MODELS:
        return registry.import_graph_model(name)
    path = find_recbole_model_files()[name]
    module_name = f"recbole.model.{path.parent.name}.{path.stem}"
    if name in registry.SEQUENTIAL_GRAPH_MODELS:
        module_name = "recbole_h2o.integration.baselines.sequential"
    try:
        # Importing RecBole's SINE turns anomaly detection on, which slows every later model in the process.
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            return getattr(importlib.import_module(module_name), name)
    except ModuleNotFoundError as error:
        raise UserError(f"RecBole's {name} needs the package {error.name}, which is not installed.") from None


def _iter_class_defaults(cls: type) -> Iterator[Layer]:
    """Yield the defaults of a custom class: from `Settings`, `defaults`, and `<Class>.yaml` beside it."""
    members = vars(cls)
    schema: Any = members.get("Settings")
    if hasattr(schema, "model_fields"):
        declared = inspect.get_annotations(schema)  # A YAML file may have overridden inherited fields.
        if conflicts := sorted(declared.keys() & get_general_keys() - _DECLARABLE_KEYS):
            raise UserError(
                f"{cls.__name__}.Settings has {conflicts[0]}, which is a general setting. Rename it."
            )
        defaults = {
            key: field_info.get_default(call_default_factory=True)
            for key, field_info in schema.model_fields.items()
            if key in declared and not field_info.is_required()
        }
        yield Layer(f"{cls.__name__}.Settings", defaults)
    if isinstance(members.get("defaults"), dict):
        yield Layer(f"{cls.__name__}.defaults", members["defaults"])
    source_file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if source_file and (path := Path(source_file).with_name(f"{cls.__name__}.yaml")).is_file():
        yield Layer(path.name, read_yaml(path))

"""The order in which defaults, a dataset's NAME.yaml and the user's settings are merged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.datasets import find_dataset_directory, read_dataset_settings
from recbole_h2o.settings.files import (
    PROPERTIES_DIRECTORY,
    Settings,
    find_config_file,
    find_recbole_directory,
    merge_settings,
    read_yaml,
)
from recbole_h2o.settings.parsing import parse_value

_RECBOLE_ORIGIN = "RecBole's default"
COMMAND_LINE = "the command line"


@dataclass(frozen=True)
class Layer:
    """Settings from one `origin`. `layer_type` determines how their keys are validated.

    A key of an `override` layer that has no effect raises. In a `file` layer it is only reported, because a
    file may serve other runs too. A `resolved` layer was resolved before, and is not validated again.
    """

    origin: str
    values: Settings
    layer_type: Literal["default", "file", "override", "resolved"] = "default"


@dataclass(frozen=True)
class ModelKeys:
    """A model's keys and defaults. `ModelKeys()` stands for the settings that all models share."""

    name: str = ""
    class_names: tuple[str, ...] = ()  # of the model and its base classes
    recbole_defaults: Settings = field(default_factory=dict)
    defaults: tuple[Layer, ...] = ()
    keys_without_default: frozenset[str] = frozenset()
    string_constants: frozenset[str] = frozenset()  # in the model's code; any may be a key
    has_undeclared_keys: bool = False  # a custom RecBole class, which has no schema
    is_sequential: bool = False  # a RecBole SequentialRecommender

    @property
    def specific_keys(self) -> set[str]:
        """The model's keys, without the general ones."""
        default_values = merge_settings(self.recbole_defaults, *(layer.values for layer in self.defaults))
        return {*default_values, *self.keys_without_default, *self.string_constants} - get_general_keys()


@dataclass
class ResolvedSettings:
    """The merged `values` of a run, with the origin of each key."""

    values: Settings
    origins: dict[str, str]
    non_default_layers: list[Layer]  # the dataset's YAML and the user's layers
    unused_keys: list[str] = field(
        default_factory=list
    )  # keys, some of them dotted, that this run does not use
    notes: list[str] = field(default_factory=list)

    @property
    def user_layers(self) -> list[Layer]:
        return [layer for layer in self.non_default_layers if layer.layer_type in ("file", "override")]

    @property
    def dataset_directory(self) -> Path:
        return Path(self.values["data_path"])


def read_file_layers(files: Sequence[str | Path]) -> list[Layer]:
    return [Layer(str(file), read_yaml(find_config_file(file)), "file") for file in files]


def parse_override_layer(origin: str, values: Settings) -> Layer:
    """Return the layer for explicit overrides, with each string in `values` parsed as a literal."""
    return Layer(origin, {key: parse_value(key, value) for key, value in values.items()}, "override")


def read_model_defaults(model: str) -> Settings:
    path = PROPERTIES_DIRECTORY / "models" / f"{model}.yaml"
    return read_yaml(path) if path.is_file() else {}


def read_plugin_defaults() -> Settings:
    return read_yaml(PROPERTIES_DIRECTORY / "overall.yaml")


def read_recbole_data_defaults(dataset: str = "") -> Settings:
    """Return RecBole's default data settings. It has additional ones for the name ml-100k."""
    names = ["sample", *[dataset] * (dataset == "ml-100k")]
    return merge_settings(
        *(read_yaml(find_recbole_directory() / "properties" / "dataset" / f"{name}.yaml") for name in names)
    )


def read_recbole_defaults(dataset: str = "") -> Settings:
    return merge_settings(
        read_yaml(find_recbole_directory() / "properties" / "overall.yaml"),
        read_recbole_data_defaults(dataset),
    )


def get_general_keys() -> set[str]:
    """Return the keys that apply to every model."""
    # RecBole or RecBole-GNN read these, but give them no default.
    keys_without_default = {"model", "dataset", "encoding", "tail_ratio", "stock"}
    keys_without_default |= {"filter_net_by_inter", "enable_sparse", "gnn_transform"}
    return {*keys_without_default, *read_recbole_defaults(), *read_plugin_defaults()}


def prepend_dataset_layer(dataset: str, layers: Sequence[Layer]) -> tuple[Path, list[Layer]]:
    """Return the directory of `dataset`, and `layers` preceded by the layer of its NAME.yaml."""
    data_path = merge_settings(*(layer.values for layer in layers)).get("data_path")
    if not isinstance(data_path, str | Path | None):
        raise UserError(
            f"The setting data_path cannot be {data_path!r}: it must be a string, so put it in quotes."
        )
    directory = find_dataset_directory(dataset, data_path)
    if any(layer.layer_type == "resolved" for layer in layers):
        return directory, list(layers)
    return directory, [Layer(f"{dataset}.yaml", read_dataset_settings(directory), "file"), *layers]


def combine_layers(
    model: ModelKeys, dataset: str, layers: Sequence[Layer], base: Settings, stock: bool
) -> ResolvedSettings:
    """Merge all defaults, NAME.yaml and the user's `layers` (lowest priority first), without validation.

    `base` holds RecBole's defaults for the model's type.
    """
    directory, non_default_layers = prepend_dataset_layer(dataset, layers)
    overall = {} if stock else read_plugin_defaults()
    protocol = merge_settings(overall, *(layer.values for layer in non_default_layers)).get("protocol")
    stack = [
        # RecBole's defaults for non-general models name only some of eval_args.
        Layer(
            _RECBOLE_ORIGIN, merge_settings({"eval_args": {"group_by": "user"}}, model.recbole_defaults, base)
        ),
        Layer("properties/overall.yaml", overall),
        Layer(f"properties/protocols/{protocol}.yaml", _read_protocol(protocol)),
        *model.defaults,
        *non_default_layers,
    ]
    values = merge_settings(
        *(
            layer.values if layer.layer_type == "default" else _apply_protocol_mode(layer.values)
            for layer in stack
        )
    )
    origins = {key: layer.origin for layer in stack for key in merge_settings(layer.values)}
    identifiers = {"model": model.name, "dataset": dataset, "data_path": str(directory)}
    return ResolvedSettings(values | identifiers, origins, non_default_layers)


def _read_protocol(name: str | None) -> Settings:
    if name is None:
        return {}
    files = {path.stem: path for path in PROPERTIES_DIRECTORY.glob("protocols/*.yaml")}
    if str(name) not in files:
        raise make_unknown_name_error("protocol", name, files)
    return read_yaml(files[name])


def _apply_protocol_mode(values: Settings) -> Settings:
    """Add the `eval_args.mode` of the protocol that `values` names. The split of lower layers is kept."""
    protocol = _read_protocol(values.get("protocol"))
    return (
        merge_settings({"eval_args": {"mode": protocol["eval_args"]["mode"]}}, values) if protocol else values
    )

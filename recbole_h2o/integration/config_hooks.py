"""Replacements for methods of RecBole's Config, which add the plugin's settings resolution and validation."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from logging import getLogger
from pathlib import Path
from typing import Any

import yaml
from recbole.config import Config
from recbole.data.transform import construct_transform

from recbole_h2o.errors import UserError
from recbole_h2o.integration.adapter import Adapter
from recbole_h2o.integration.config import Mode, choose_device
from recbole_h2o.integration.hyper_tuning import disable_ray_test_reports
from recbole_h2o.integration.model_lookup import register_model_name
from recbole_h2o.integration.model_spec import ModelLike, ModelSpec, find_model
from recbole_h2o.integration.sequential import explain_stock_mode, uses_shared_split
from recbole_h2o.integration.settings_resolution import resolve_model_settings
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.layers import (
    COMMAND_LINE,
    Layer,
    ResolvedSettings,
    get_general_keys,
    read_file_layers,
    read_recbole_defaults,
)
from recbole_h2o.settings.parsing import parse_value

_upstream_methods = dict(vars(Config))
_load_yaml_cached = cache(yaml.load)
_NO_RETRAIN_WARNING = (
    "retrain is on, but RecBole's own functions train only once, without the validation split. "
    "The command run_recbole and recbole_h2o.experiment.run do retrain."
)


class RunConfig(Config):
    """The Config of the plugin's commands and functions. It never reads sys.argv, and logs nothing."""

    model_spec: ModelSpec
    resolved: ResolvedSettings

    def __init__(
        self, model: ModelLike | None, dataset: str | None, layers: Sequence[Layer], stock: bool
    ) -> None:
        self.layers = list(layers)
        super().__init__(model, dataset, None, {"stock": True} if stock else None)

    def _load_config_files(self, file_list: None) -> Settings:
        return merge_settings(*(layer.values for layer in self.layers))

    def _load_cmd_line(self) -> Settings:
        return {}


def install_hooks() -> None:
    for method in (
        _load_config_files,
        _convert_config_dict,
        _update_internal_config_dict,
        _get_model_and_dataset,
        _get_final_config_dict,
        _set_default_parameters,
        _init_device,
    ):
        setattr(Config, method.__name__, method)


def _load_config_files(self: Config, file_list: Sequence[str | Path] | None) -> Settings:
    self.layers = read_file_layers(file_list or [])
    return merge_settings(*(layer.values for layer in self.layers))


def _convert_config_dict(self: Config, config_dict: Settings) -> Settings:
    """Parse the string values of `config_dict`, which RecBole would pass to `eval`."""
    return {key: parse_value(key, value) for key, value in config_dict.items()}


def _update_internal_config_dict(self: Config, file: str) -> Settings | None:
    """Read one of RecBole's property files through a cache. Parsing them is most of a Config's cost."""
    settings = deepcopy(_load_yaml_cached(Path(file).read_bytes(), self.yaml_loader))
    self.internal_config_dict.update(settings or {})
    return settings


def _get_model_and_dataset(self: Config, model: Any, dataset: str | None) -> tuple[str, Any, str]:
    disable_ray_test_reports()
    user_settings = self.external_config_dict
    self.model_spec = spec = find_model(model or user_settings.get("model"))
    register_model_name(spec.name, spec.is_general, spec)
    return spec.name, spec.recbole_class, str(dataset or user_settings.get("dataset") or "ml-100k")


def _choose_mode(config: Config) -> Mode:
    stock = config.external_config_dict.get("stock", False)
    if not isinstance(stock, bool):
        raise UserError(f"The setting stock cannot be {stock!r}: it must be true or false.")
    if stock and issubclass(config.model_spec.recbole_class, Adapter):
        raise UserError(f"{config.model_spec.label} is not part of stock RecBole. Leave out --stock.")
    if config.model_spec.is_general:
        return Mode.STOCK if stock else Mode.SHARED
    stock_mode = Mode.STOCK if isinstance(config, RunConfig) else Mode.UNTOUCHED
    if not config.model_spec.is_sequential:
        return stock_mode
    return Mode.SHARED if uses_shared_split(config, stock_mode is Mode.UNTOUCHED) else stock_mode


def _get_final_config_dict(self: Config) -> Settings:
    spec, mode = self.model_spec, _choose_mode(self)
    plugin_entries = {"PLUGIN_MODE": mode, "MODEL_REFERENCE": spec.reference, "MODEL_DIGEST": spec.digest}
    if mode is Mode.UNTOUCHED:
        return _upstream_methods["_get_final_config_dict"](self) | plugin_entries
    if mode is Mode.SHARED and "local_rank" in self.external_config_dict:
        raise UserError("Models train on one device here, so leave out nproc and local_rank.")

    layers = self.layers
    if not isinstance(self, RunConfig):
        known_keys = get_general_keys() | spec.keys().specific_keys
        # Other command-line options belong to the calling program.
        argv_settings = {
            key: value for key, value in self.cmd_config_dict.items() if key.split(".")[0] in known_keys
        }
        # A script's config_dict, like a file, often serves several models.
        script_layer = Layer("config_dict", self.variable_config_dict, "file")
        layers = [*layers, script_layer, Layer(COMMAND_LINE, argv_settings, "override")]
    base_settings = None if spec.is_general else self.internal_config_dict
    if spec.is_sequential and mode is Mode.SHARED:
        # A model's own file can set `transform`, and RecBole's Config insists on `repeatable`.
        model_defaults = spec.keys().recbole_defaults | {"repeatable": True}
        base_settings = merge_settings(read_recbole_defaults(self.dataset), model_defaults)
    self.resolved = resolve_model_settings(spec, self.dataset, layers, mode is Mode.STOCK, base_settings)
    if not isinstance(self, RunConfig):
        for note in [
            *self.resolved.notes,
            *[_NO_RETRAIN_WARNING] * bool(self.resolved.values.get("retrain")),
        ]:
            getLogger().warning(note)
    return (
        self.resolved.values
        | plugin_entries
        | {"MODEL_TYPE": spec.recbole_class.type, "IDLE_SETTINGS": self.resolved.unused_keys}
    )


def _set_default_parameters(self: Config) -> None:
    if self["PLUGIN_MODE"] is Mode.UNTOUCHED:
        _upstream_methods["_set_default_parameters"](self)
        return
    data_path = self["data_path"]
    try:
        _upstream_methods["_set_default_parameters"](self)
        if self["PLUGIN_MODE"] is Mode.SHARED:
            construct_transform(self)  # It adds settings, which must not change once the run has its key.
    except (ValueError, RuntimeError) as error:
        message = f"RecBole rejects these settings: {error}"
        if self.model_spec.is_sequential and self["PLUGIN_MODE"] is Mode.STOCK:
            message += f" {self.model} runs as stock RecBole: {explain_stock_mode(self)}"
        raise UserError(message) from None
    self["data_path"] = data_path  # RecBole ignores data_path for the name ml-100k.
    # These caches ignore changed files.
    self.final_config_dict.update(save_dataset=False, save_dataloaders=False, dataset_save_path=None)


def _init_device(self: Config) -> None:
    if "local_rank" in self.final_config_dict:
        _upstream_methods["_init_device"](self)
    else:
        self.final_config_dict.update(
            single_spec=True, local_rank=0, device=choose_device(self.final_config_dict)
        )

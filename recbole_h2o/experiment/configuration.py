"""Builds a run's Config from a model, a dataset, config files and overrides."""

from collections.abc import Sequence
from logging import getLogger
from pathlib import Path

from recbole.config import Config

from recbole_h2o.integration.config_hooks import RunConfig
from recbole_h2o.integration.model_spec import ModelLike, ModelSpec
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.layers import COMMAND_LINE, Layer, parse_override_layer, read_file_layers


def configure(
    model: ModelLike | None = None,
    dataset: str | None = None,
    config_files: Sequence[str | Path] = (),
    overrides: Settings | None = None,
    stock: bool = False,
) -> Config:
    """Return the resolved and validated Config. The dataset's interactions are not read yet.

    model: a built-in's name, `FILE.py:Class`, `package.module:Class`, or a class.
    """
    layers = [*read_file_layers(config_files), parse_override_layer(COMMAND_LINE, overrides or {})]
    config = RunConfig(model, dataset, layers, stock)
    for note in config.resolved.notes:
        getLogger().warning(note)
    return config


def configure_from_settings(model: ModelSpec, settings: Settings, stock: bool = False) -> Config:
    """Rebuild a Config from `get_user_settings` of another, without config files or dataset files."""
    return RunConfig(model, None, [Layer("the run", settings, "resolved")], stock)

"""Makes RecBole's trainers write, and `torch.load` restore, checkpoints with `weights_only` on."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from recbole.trainer.trainer import PretrainTrainer, Trainer

from recbole_h2o.integration.config import ENUM_SETTINGS, Mode, choose_device
from recbole_h2o.integration.model_lookup import register_model_name
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.layers import read_plugin_defaults
from recbole_h2o.storage.migrations.checkpoints import LEGACY_RESTORE_FUNCTIONS, migrate_checkpoint_settings
from recbole_h2o.training.checkpoint_values import RESTORE_FUNCTIONS, restore_checkpoint_value
from recbole_h2o.training.checkpoints import build_checkpoint, target_device, write_checkpoint


def apply_repairs() -> None:
    RESTORE_FUNCTIONS["config"] = _restore_config
    legacy_globals = [
        (partial(restore_checkpoint_value, value_type), pickled_name)
        for value_type, pickled_name in LEGACY_RESTORE_FUNCTIONS.items()
    ]
    torch.serialization.add_safe_globals([restore_checkpoint_value, *legacy_globals])
    Trainer._save_checkpoint = _save_checkpoint
    PretrainTrainer.save_pretrained_model = _save_pretrained_model


def _restore_config(settings: Settings) -> Config:
    """Build a Config from a checkpoint's `settings`, without reading config files or sys.argv."""
    if not settings["model"].isidentifier():  # `get_model` would execute it as FILE.py:Class.
        raise pickle.UnpicklingError("not a model's name")
    settings = migrate_checkpoint_settings(settings)
    uses_pipeline = settings["PLUGIN_MODE"] == Mode.SHARED.name
    if uses_pipeline:
        settings = read_plugin_defaults() | settings  # A later release may have added keys.
    register_model_name(settings["model"], is_general=uses_pipeline)
    config = Config.__new__(Config)
    config._init_parameters_category()
    config.model, config.dataset = settings["model"], settings["dataset"]
    config.training_data_fingerprint = settings.get("data_fingerprint")
    config.final_config_dict = settings | {key: enum[settings[key]] for key, enum in ENUM_SETTINGS.items()}
    config["device"] = target_device.get() or choose_device(settings | {"gpu_id": None})
    return config


def _save_checkpoint(trainer: Trainer, epoch: int, verbose: bool = True, **options: Any) -> None:
    if trainer.config["single_spec"] or trainer.config["local_rank"] == 0:
        path = Path(options.get("saved_model_file", trainer.saved_model_file))
        write_checkpoint(path, build_checkpoint(trainer, epoch))


def _save_pretrained_model(trainer: PretrainTrainer, epoch: int, saved_model_file: str) -> None:
    write_checkpoint(Path(saved_model_file), build_checkpoint(trainer, epoch))
    trainer.saved_model_file = saved_model_file

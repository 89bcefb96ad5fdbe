"""The mode, the device and the user-facing settings of a RecBole Config."""

import os
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from recbole.utils import EvaluatorType, InputType, ModelType

from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.resolving import drop_keys
from recbole_h2o.storage.json_values import to_json_value


class Mode(Enum):
    """Which pipeline loads, trains and evaluates: `config["PLUGIN_MODE"]`. Checkpoints store its name."""

    SHARED = auto()  # the plugin's, shared by general models and, on ordered data, sequential ones
    STOCK = auto()  # RecBole's, with the plugin's settings resolution
    UNTOUCHED = auto()  # RecBole's, settings included: a plain Config for a model that is not general


ENUM_SETTINGS: dict[str, Any] = {
    "MODEL_TYPE": ModelType,
    "MODEL_INPUT_TYPE": InputType,
    "eval_type": EvaluatorType,
    "PLUGIN_MODE": Mode,
}
_DERIVED_KEYS = {
    *ENUM_SETTINGS,
    *("device", "single_spec", "local_rank", "valid_neg_sample_args", "test_neg_sample_args"),
    *("stock", "data_fingerprint", "MODEL_REFERENCE", "MODEL_DIGEST", "IDLE_SETTINGS"),
}


def uses_plugin_pipeline(config: Config) -> bool:
    return config["PLUGIN_MODE"] is Mode.SHARED


def choose_device(settings: Settings) -> torch.device:
    """Return the device for `use_gpu` and `gpu_id`, which is an index into the visible GPUs.

    RecBole instead overwrites CUDA_VISIBLE_DEVICES, which Ray sets.
    """
    gpu_id = settings.get("gpu_id")
    if not settings["use_gpu"] or gpu_id == "" or not torch.cuda.is_available():
        return torch.device("cpu")
    index = str(gpu_id or 0).strip("[]()").split(",")[0]
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        raise UserError(
            f"gpu_id {gpu_id} is not among the {torch.cuda.device_count()} visible GPUs ({visible_ids})."
        )
    return torch.device("cuda", int(index))


def get_user_settings(config: Config) -> Settings:
    """Return the settings that a run uses, as JSON values that give the same Config when passed back in."""
    omitted_keys = [*_DERIVED_KEYS, *(config["IDLE_SETTINGS"] or ())]
    settings = to_json_value(drop_keys(config.final_config_dict, omitted_keys))
    model = config["MODEL_REFERENCE"] or config["model"]
    return settings | {"model": model, "data_path": str(Path(config["data_path"]).parent)}

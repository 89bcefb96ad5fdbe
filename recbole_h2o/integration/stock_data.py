"""Data for `--stock`, loaded, split and sampled by RecBole's own code."""

import hashlib
import os
from pathlib import Path
from typing import Any

from recbole.config import Config
from recbole.data import create_dataset

from recbole_h2o.errors import UserError
from recbole_h2o.runtime.overrides import override_attribute
from recbole_h2o.settings.datasets import require_dataset


def create_stock_dataset(config: Config) -> Any:
    """Load the dataset with RecBole's `create_dataset`. Raise UserError if it does not suit `config`."""
    require_dataset(Path(config["data_path"]))
    # RecBole reads its cache by default, and the result would then carry the fingerprint of other files.
    uncached_settings = config.final_config_dict | {"dataset_save_path": str(Path(os.devnull, "no cache"))}
    try:
        with override_attribute(config, "final_config_dict", uncached_settings):
            dataset = create_dataset(config)
    except (ValueError, LookupError) as error:
        raise UserError(f"Stock RecBole cannot load {config['data_path']}: {error}") from error
    if max(config["topk"]) > dataset.item_num:
        raise UserError(
            f"topk {max(config['topk'])} is above the {dataset.item_num - 1} items of the dataset."
        )
    return dataset


def compute_files_fingerprint(dataset_directory: Path) -> str:
    """Hash the bytes of the dataset's files, since stock results depend on the order of their rows."""
    require_dataset(dataset_directory)
    digest = hashlib.sha256()
    for path in sorted(dataset_directory.iterdir()):
        if path.is_file() and path.name.startswith(f"{dataset_directory.name}."):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()

"""Small datasets and short runs, through the plugin's functions and through RecBole's."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed
from safetensors.torch import load_file

from recbole_h2o import experiment
from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.experiment.model_loading import _FIT_SECONDS_KEY
from recbole_h2o.storage.results import FIT_FILE

REPOSITORY = Path(__file__).parents[2]
ID_HEADER = "user_id:token item_id:token"


def write_atomic_file(name, suffix, header, rows, root="dataset"):
    path = Path(root, name, f"{name}.{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header.split(), *rows]), "utf-8")
    return path


def make_id_pairs(user_count=40, item_count=60, items_per_user=12):
    """Distinct pairs, in which low item numbers are the popular ones."""
    rng = np.random.RandomState(0)
    weights = 1 / np.arange(5, item_count + 5)
    return [
        (f"u{user}", f"i{item}")
        for user in range(user_count)
        for item in rng.choice(item_count, items_per_user, replace=False, p=weights / weights.sum())
    ]


def write_split(name, train, valid, test):
    for split, rows in {"train": train, "valid": valid, "test": test}.items():
        write_atomic_file(name, f"{split}.inter", ID_HEADER, rows)


def get_id_pairs(data, split):
    matrix = data.splits[split]
    return {
        (data.users[u], data.items[i]) for u, i in zip(get_row_indices(matrix), matrix.indices, strict=True)
    }


def configure_model(model, dataset="sample", stock=False, **settings):
    return experiment.configure(model, dataset, overrides={"epochs": 2} | settings, stock=stock)


def run_model(model, dataset="sample", stock=False, **settings):
    return experiment.run(configure_model(model, dataset, stock, **settings))


def build_recbole_objects(model, dataset="sample", **settings):
    """The steps of RecBole's guide to using its modules, up to the point of training."""
    config = Config(model, dataset, config_dict={"epochs": 2, "show_progress": False} | settings)
    init_seed(config["seed"], config["reproducibility"])
    data = create_dataset(config)
    train, valid, test = data_preparation(config, data)
    init_seed(config["seed"], config["reproducibility"])
    network = get_model(model)(config, train.dataset)
    trainer = get_trainer(config["MODEL_TYPE"], model)(config, network)
    return SimpleNamespace(
        config=config, dataset=data, train=train, valid=valid, test=test, model=network, trainer=trainer
    )


def load_best_weights(result):
    """Return the best checkpoint's tensors and those of `fit()`, which has all of H2OPlus's weights."""
    fit_path = Path(result.run_dir, FIT_FILE)
    fitted = load_file(fit_path) if fit_path.exists() else {}
    fitted.pop(_FIT_SECONDS_KEY, None)
    return torch.load(Path(result.run_dir, "best.pth"))["state_dict"] | fitted


def have_equal_weights(first, second):
    first, second = load_best_weights(first), load_best_weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def get_losses_and_metrics(result):
    return [(epoch.loss, epoch.valid_result) for epoch in result.history], result.test_result


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)

"""Gives RecBole's `data_preparation` and `Trainer` the plugin's samplers, loaders and trainers."""

from functools import wraps
from typing import Any

import recbole.data.utils
import recbole.utils
import torch
from recbole.config import Config
from recbole.data.dataset import SequentialDataset
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.trainer import Trainer

from recbole_h2o.evaluation.loaders import FullRankingLoader, SampledRankingLoader
from recbole_h2o.integration.adapter import Adapter
from recbole_h2o.integration.config import Mode, uses_plugin_pipeline
from recbole_h2o.integration.dataset import GraphDataset, PrefixDataset
from recbole_h2o.integration.model_lookup import general_model_names, get_model_spec
from recbole_h2o.integration.module_proxy import replace_recbole_utility
from recbole_h2o.integration.trainers import get_trainer_class, get_upstream_trainer_class
from recbole_h2o.training.loaders import InteractionLoader, NegativeSampler, UserLoader

_upstream_get_dataloader = recbole.data.utils.get_dataloader
_upstream_create_samplers = recbole.data.utils.create_samplers
_upstream_load_dataloaders = recbole.data.utils.load_split_dataloaders
_upstream_get_flops = recbole.utils.get_flops
_upstream_init_trainer = Trainer.__init__
_upstream_init_sequential_model = SequentialRecommender.__init__


def install_hooks() -> None:
    Trainer.__new__ = staticmethod(_create_trainer)
    Trainer.__init__ = _init_trainer
    SequentialDataset.__new__ = staticmethod(_create_sequential_dataset)
    SequentialRecommender.__init__ = _init_sequential_model
    # `data_preparation` looks these up at call time, so they apply even if it was imported earlier.
    recbole.data.utils.get_dataloader = _get_dataloader_class
    recbole.data.utils.create_samplers = _create_samplers
    recbole.data.utils.load_split_dataloaders = _load_dataloaders
    replace_recbole_utility("get_flops", _get_flops)


def _create_trainer(cls: Any, config: Any = None, *args: Any, **options: Any) -> Any:
    """Choose the trainer's class by the mode of `config`, even for a plain `Trainer(config, model)`."""
    if isinstance(config, Config) and (
        config["model"] in general_model_names or uses_plugin_pipeline(config)
    ):
        plugin_class = get_trainer_class(get_model_spec(config))
        if cls is Trainer and uses_plugin_pipeline(config):
            return object.__new__(plugin_class)
        if cls is plugin_class and not uses_plugin_pipeline(config):
            return get_upstream_trainer_class(get_model_spec(config))(config, *args, **options)
    return object.__new__(cls)


@wraps(_upstream_init_trainer)
def _init_trainer(self: Trainer, config: Config, model: Any) -> None:
    # The first step of training, for a user's subclass too. It precedes the optimizer's construction.
    if isinstance(model, Adapter):
        model.ensure_fitted()
    _upstream_init_trainer(self, config, model)


def _create_sequential_dataset(cls: Any, config: Any = None, *args: Any, **options: Any) -> Any:
    is_shared = cls is SequentialDataset and isinstance(config, Config) and uses_plugin_pipeline(config)
    return GraphDataset(config) if is_shared else object.__new__(cls)


@wraps(_upstream_init_sequential_model)
def _init_sequential_model(self: SequentialRecommender, config: Config, dataset: Any) -> None:
    _upstream_init_sequential_model(self, config, dataset)
    if isinstance(dataset, GraphDataset):  # Evaluation and serving are given only the model.
        self.prefix_dataset, self.n_users, self.uses_sequences = (
            PrefixDataset(dataset),
            dataset.user_num,
            True,
        )


def _get_dataloader_class(config: Config, phase: str) -> Any:
    upstream_class = _upstream_get_dataloader(config, phase)  # It also validates `phase`.
    if not uses_plugin_pipeline(config):
        return upstream_class
    if phase == "train":
        return UserLoader if get_model_spec(config).batches_users else InteractionLoader
    is_full_ranking = config["eval_args"]["mode"].get(phase, "full") == "full"
    return FullRankingLoader if is_full_ranking else SampledRankingLoader


def _create_samplers(config: Config, dataset: Any, built_datasets: Any) -> tuple[Any, ...]:
    # For a model's bare `.cuda()`. Not in Config, since a process that only reads settings needs no context.
    if config["device"].type == "cuda":
        torch.cuda.set_device(config["device"].index or 0)
    if uses_plugin_pipeline(config) and not isinstance(dataset, GraphDataset):
        config["PLUGIN_MODE"] = Mode.STOCK  # The script has built a RecBole Dataset itself.
    if not uses_plugin_pipeline(config):
        return _upstream_create_samplers(config, dataset, built_datasets)
    # A script may create the dataset once, with another model's Config.
    config["data_fingerprint"] = dataset.prepared.fingerprint
    # Evaluation samples nothing: its loaders take their split's name as the sampler.
    return NegativeSampler(dataset.prepared, config["train_neg_sample_args"]), "valid", "test"


def _load_dataloaders(config: Config) -> Any:
    """Disable RecBole's loader cache, which it reads by default and which ignores changed files."""
    return _upstream_load_dataloaders(config) if config["PLUGIN_MODE"] in (Mode.UNTOUCHED, None) else None


def _get_flops(model: Any, dataset: Any, *args: Any, **options: Any) -> Any:
    """Skip RecBole's FLOP count, which copies the model, draws random numbers and misses sparse products."""
    if isinstance(dataset, GraphDataset):
        return "not counted"
    return _upstream_get_flops(model, dataset, *args, **options)

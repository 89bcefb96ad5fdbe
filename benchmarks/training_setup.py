"""A model with its loaders and trainer, put together as a run does, for benchmarks that time its parts."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from recbole.data import data_preparation
from recbole.utils import init_seed

from recbole_h2o.experiment import configure  # Before the others: it makes RecBole's models importable.

# isort: split
from recbole_h2o.integration.config import uses_plugin_pipeline
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.stock_data import create_stock_dataset
from recbole_h2o.integration.trainers import get_trainer_class
from recbole_h2o.runtime.allocator import reuse_freed_memory


class FirstBatches:
    def __init__(self, loader: Any, count: int) -> None:
        self.loader, self.count, self._dataset = loader, count, loader._dataset

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Any:
        return islice(self.loader, self.count)


def load_dataset(config: Any) -> Any:
    return GraphDataset(config) if uses_plugin_pipeline(config) else create_stock_dataset(config)


class Setup:
    def __init__(
        self, name: str, dataset: str, settings: dict[str, Any], work_directory: Path, stock: bool = False
    ) -> None:
        self.config = config = configure(name, dataset, overrides=settings, stock=stock)
        reuse_freed_memory()  # For the whole process, so the reference gains from it too.
        self.set_seed()
        self.train, self.valid, _ = data_preparation(config, load_dataset(config))
        self.set_seed()
        self.model = config.model_class(config, self.train.dataset).to(config["device"])
        self.trainer = get_trainer_class(config.model_spec, stock)(
            config, self.model, Path(tempfile.mkdtemp(dir=work_directory))
        )
        self.trainer.eval_collector.data_collect(self.train)

    def set_seed(self) -> None:
        init_seed(self.config["seed"], self.config["reproducibility"])

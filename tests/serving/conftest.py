from functools import cache
from pathlib import Path

import pytest
from demo_fixtures import demo_directory, train_on_demo  # noqa: F401
from model_helpers import get_fast_settings

from recbole_h2o import experiment


@pytest.fixture(scope="session")
def train_run(tmp_path_factory):
    """A cached function that returns the directory of a short run."""
    root = tmp_path_factory.mktemp("serving")

    @cache
    def train(model, dataset="sample", **settings):
        overrides = (
            {"epochs": 2, "use_gpu": False, "checkpoint_dir": str(root)} | get_fast_settings(model) | settings
        )
        return Path(experiment.run(experiment.configure(model, dataset, overrides=overrides)).run_dir)

    return train

"""Session fixtures on the demo shop, for a conftest.py to import."""

from functools import cache

import pytest

from recbole_h2o import experiment
from recbole_h2o.convert import Options, Reading, convert_files
from recbole_h2o.convert.demo import write_demo_files

FAST_H2OPLUS_SETTINGS = {"candidates": 30, "spectral_rank": 8, "als_factors": 4, "ranker_passes": 1}
FAST_H2OPLUS_SETTINGS |= {"embedding_passes": 2}


def convert_demo(directory, **options):
    """Write the demo's files and their converted dataset, `shop`, to `directory`, and return it."""
    write_demo_files(directory)
    convert_files(
        "table",
        sorted(directory.glob("orders/*")),
        "shop",
        directory,
        categories=directory / "products.csv",
        options=Options(where=("quantity>0",), **options),
        reading=Reading(drop_incomplete=True),
    )
    return directory


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    return convert_demo(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def train_on_demo(demo_directory):
    """A cached function that returns the result of a short run on the demo dataset."""

    @cache
    def train(model, **settings):
        settings |= FAST_H2OPLUS_SETTINGS if model == "H2OPlus" else {}
        settings |= {
            "epochs": 2,
            "use_gpu": False,
            "checkpoint_dir": str(demo_directory / "runs"),
            "data_path": demo_directory,
        }
        return experiment.run(experiment.configure(model, "shop", overrides=settings))

    return train

"""Tiny graphs, models on `sample`, and a comparison of values and gradients."""

from functools import cache, cached_property

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from recbole.data import data_preparation
from recbole.utils import get_model, init_seed
from torch.testing import assert_close

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import CATEGORIES, Graphs, Relation
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.experiment import configure
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.settings.layers import read_model_defaults
from recbole_h2o.settings.schema import validate_schema


def set_seed(seed=0):
    init_seed(seed, True)


@pytest.fixture(autouse=True)
def seeded_rngs():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["as installed", "plain torch"])
def segment_backend(request, monkeypatch):
    """Run a test with torch-scatter if it is installed, and without it."""
    if request.param == "plain torch":
        monkeypatch.setattr("recbole_h2o.ops.sparse.load_torch_scatter", lambda: None)


def to_csr(dense):
    return sp.csr_array(np.asarray(dense, dtype=np.float32))


def make_random_pairs(row_count, column_count, density=0.4, seed=0):
    """Return a dense boolean matrix whose padding, and whose last row and column, are empty."""
    dense = np.random.RandomState(seed).random_sample((row_count, column_count)) < density
    dense[[0, -1]] = dense[:, [0, -1]] = False
    return dense


def make_graphs(interactions, side_information=True):
    users, items = interactions.shape
    if not side_information:
        return Graphs(to_csr(interactions), to_csr(np.zeros((users, users))), {})
    links = make_random_pairs(users, users, 0.2, seed=1) & ~np.eye(users, dtype=bool)
    categories = Relation("item", to_csr(make_random_pairs(items, 6, 0.5, seed=2)), list("abcdef"))
    return Graphs(to_csr(interactions), to_csr(links), {CATEGORIES: categories})


def make_prepared_data(interactions, side_information=False):
    graphs = make_graphs(interactions, side_information)
    users, items = ([str(index) for index in range(size)] for size in interactions.shape)
    events = EventTable.from_matrices({"train": graphs.interactions})
    return PreparedData("sample", users, items, events, graphs.links, graphs.relations, {})


_read_cached_defaults = cache(read_model_defaults)


def make_settings(name, **changes):
    schema = get_model(name).Settings
    assert set(changes) <= set(schema.model_fields)
    return validate_schema(schema, _read_cached_defaults(name) | changes)


def make_random_doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def randomize_parameters(module):
    """Convert `module` to float64 and resample its parameters, since a 0 or a 1 could hide a wrong term."""
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return module


def assert_same_function(actual, expected, inputs, tolerance=1e-6):
    """Assert equal values, and equal gradients with respect to `inputs` for a random output gradient."""
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    output_grad, inputs = torch.randn_like(actual), list(inputs)
    gradients = [
        torch.autograd.grad(value, inputs, output_grad, retain_graph=True, materialize_grads=True)
        for value in (actual, expected)
    ]
    assert any(gradient.any() for gradient in gradients[1])
    assert_close(*gradients, rtol=tolerance, atol=tolerance)


def get_fast_settings(name):
    """Return settings that make model `name` quick to fit. H2OPlus then trains its embeddings in epochs."""
    settings = {"candidates": 30, "als_factors": 8, "spectral_rank": 16, "ranker_lists": 100}
    return settings | {"embedding_passes": 0} if name == "H2OPlus" else {}


def get_single_pass_settings(name):
    """Return the settings of `get_fast_settings`, but with H2OPlus's default way to train its embeddings."""
    return get_fast_settings(name) | {"embedding_passes": 1} if name == "H2OPlus" else {}


@cache
def load_sample_data():
    return open_dataset("sample")


class ModelHarness:
    """A model's config, loaders and first batch, on the CPU."""

    def __init__(self, name, data=None, **settings):
        if name == "H2OPlus":  # Otherwise it has no training steps.
            settings.setdefault("embedding_passes", 0)
        self.config = configure(name, "sample", overrides={"use_gpu": False, **settings})
        dataset = GraphDataset(self.config, data or load_sample_data())
        self.train, self.valid, _ = data_preparation(self.config, dataset)

    @cached_property
    def batch(self):
        set_seed()
        return next(iter(self.train))

    def build_model(self, stock=False, seed=0):
        set_seed(seed)
        model_class = get_model(self.config["model"])
        model = (model_class.__bases__[-1] if stock else model_class)(self.config, self.train.dataset)
        if hasattr(model, "ensure_fitted"):
            model.ensure_fitted()
        return model

"""`GraphModel.fit` runs once, after the adapter's constructor, however a script reaches the model."""

import random

import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.data.interaction import Interaction
from recbole.trainer import Trainer
from recbole.utils import init_seed

from recbole_h2o.models import Encoded, GraphModel

BATCH = Interaction({"user_id": torch.tensor([1]), "item_id": torch.tensor([1])})


def draw_random_numbers():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


class RandomFit(GraphModel):
    fit_count = 0

    def fit(self):
        assert self.training and torch.is_grad_enabled()
        self.fit_count += 1
        return {"numbers": torch.tensor(draw_random_numbers())}

    def encode(self):
        numbers = self.fitted["numbers"]
        return Encoded(numbers.expand(self.user_count, -1), numbers.expand(self.item_count, -1))


class CustomTrainer(Trainer):
    pass


@pytest.fixture
def config():
    return Config(RandomFit, "sample", config_dict={"use_gpu": False})


@pytest.fixture
def model(config):
    dataset = create_dataset(config).build()[0]
    init_seed(7, True)
    return config.model_class(config, dataset)


@pytest.mark.parametrize(
    "use_model",
    [
        Trainer,
        CustomTrainer,
        lambda config, model: model.eval(),
        lambda config, model: model.calculate_loss(BATCH),
        lambda config, model: torch.inference_mode()(model.predict)(BATCH),
        lambda config, model: model.load_state_dict(model.state_dict()),
    ],
)
def test_the_first_use_fits_the_model_once(use_model, config, model):
    assert model.network.fit_count == 0
    for _ in range(2):
        use_model(config, model)
        assert model.network.fit_count == 1


def test_a_stored_fit_replaces_the_call_of_fit(model):
    model.fit_closed_form({"numbers": torch.tensor([1.0, 2.0])})
    assert model.predict(BATCH).item() == 5
    assert model.network.fit_count == 0


@pytest.mark.parametrize("earlier_draw_count", [0, 2])
def test_the_fit_starts_from_the_constructors_random_state_and_never_rewinds_it(earlier_draw_count, model):
    for _ in range(earlier_draw_count):
        draw_random_numbers()
    model.ensure_fitted()
    next_numbers = draw_random_numbers()
    init_seed(7, True)
    expected = [draw_random_numbers() for _ in range(3)]
    assert model.network.fitted["numbers"].tolist() == pytest.approx(expected[0])
    assert next_numbers == expected[max(1, earlier_draw_count)]

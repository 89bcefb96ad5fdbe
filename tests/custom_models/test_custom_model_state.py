"""A custom class's state outside its weights must be stored, pickled and hashed too."""

import pickle
import sys
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.quick_start import load_data_and_model
from recbole.utils import InputType

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.errors import UserError
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.integration.trainers import get_upstream_trainer_class
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.models import GraphModel

pytestmark = pytest.mark.usefixtures("examples")


def build_config(model, **settings):
    return experiment.configure(model, "sample", overrides={"epochs": 2} | settings)


def make_counting_model(is_declared, array_type):
    class Counting(GeneralRecommender):
        input_type, name = InputType.PAIRWISE, "Counting"

        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.dummy_parameter = torch.nn.Parameter(torch.zeros(1))
            self.counts = array_type(np.zeros((1, self.n_items)))
            self.other_parameter_name = ["counts"] * is_declared

        def calculate_loss(self, interaction):
            batch_counts = np.bincount(interaction[self.ITEM_ID], minlength=self.n_items)
            self.counts = self.counts + array_type(batch_counts[None])
            return self.dummy_parameter.sum()

        def predict(self, interaction):
            return torch.from_numpy(sp.csr_array(self.counts).toarray()[0])[interaction[self.ITEM_ID]]

    return Counting


@pytest.mark.parametrize(
    ("is_declared", "array_type"), [(True, np.array), (True, sp.csr_matrix), (False, np.array)]
)
def test_state_outside_the_weights_is_restored_or_its_loss_is_reported(is_declared, array_type):
    model, pop_result = make_counting_model(is_declared, array_type), experiment.run(build_config("Pop"))
    experiment.run(build_config(model), test=False, reuse=True)
    result = experiment.run(build_config(model), reuse=True)
    assert result.test_result == pop_result.test_result
    if is_declared:
        recommender, pop_recommender = (
            recbole_h2o.load(result.run_dir, model),
            recbole_h2o.load(pop_result.run_dir),
        )
        assert recommender.recommend("u3")["item_id"].equals(pop_recommender.recommend("u3")["item_id"])
    else:
        with pytest.raises(UserError, match="other_parameter_name"):
            recbole_h2o.load(result.run_dir, model)


def test_string_constant_of_a_class_is_accepted_as_a_label():
    assert plan("sample", [Entry("Counting", make_counting_model(True, np.array))], Setup(Path("runs"), 1))


def test_trainer_is_pickled_and_hashed_with_its_class():
    trainer = "\nfrom recbole.trainer import Trainer\nclass SocialBPRTrainer(Trainer):\n    step_size = 1\n"
    Path("trained.py").write_text(Path("social.py").read_text() + trainer)
    cls = find_model("trained:SocialBPR").source_class
    original_digest, pickled_spec = find_model(cls).digest, pickle.dumps(find_model(cls))
    sys.modules["trained"].SocialBPRTrainer.step_size = 2
    assert find_model(cls).digest != original_digest
    del sys.modules["trained"]
    assert get_upstream_trainer_class(pickle.loads(pickled_spec)).__name__ == "SocialBPRTrainer"


def test_subclass_inherits_yaml_defaults_and_validates_its_settings():
    Path("Friendly.yaml").write_text("n_layers: 4")
    friendly, Mode = find_model("friendly.py:Friendly").source_class, Enum("Mode", {"A": "a"})

    class Child(friendly):
        class Settings(friendly.Settings):
            mode: Mode = Mode.A

    class Clashing(friendly):
        class Settings(friendly.Settings):
            topk: int = 50

    settings = get_user_settings(build_config(Child))
    assert (settings["n_layers"], settings["mode"]) == (4, "a")
    with pytest.raises(UserError, match="topk, which is a general setting"):
        build_config(Clashing)


def test_missing_setting_is_named_in_the_error():
    Path("SocialBPR.yaml").write_text("embedding_size: 8")
    with pytest.raises(UserError, match="reads social_weight, which no setting gives"):
        experiment.run(build_config("social.py:SocialBPR"))


def test_checkpoint_finds_its_class_among_several_with_one_name():
    source = "from recbole_h2o.models.diffnet import DiffNet\nclass SameName(DiffNet):\n    version = {}"
    for version in (1, 2):
        Path(f"same_name{version}.py").write_text(source.format(version))
    model_specs = [find_model(f"same_name{version}.py:SameName") for version in (1, 2)]
    checkpoints = [
        Path(experiment.run(build_config(model_spec)).run_dir, "best.pth") for model_spec in model_specs
    ]
    assert [load_data_and_model(path)[1].network.version for path in checkpoints] == [1, 2]


def test_fit_with_sparse_tensors_is_rejected():
    class Sparse(GraphModel):
        def fit(self):
            return {"matrix": torch.eye(3).to_sparse()}

        def encode(self):
            raise AssertionError

    with pytest.raises(UserError, match="dense tensors"):
        experiment.run(build_config(Sparse))

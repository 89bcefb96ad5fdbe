"""Each model here has one deliberate bug, which one of the shipped contract tests must detect."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from model_helpers import get_fast_settings
from recbole.model.general_recommender import BPR

from recbole_h2o import testing
from recbole_h2o.models import Encoded, GraphModel
from recbole_h2o.models.registry import import_graph_model


def assert_contract_fails(model, test_name, message=None, **settings):
    tests = type("Tests", (testing.ContractTests,), {"model": model, "settings": settings})
    tests.setup_class()
    try:
        with pytest.raises(AssertionError, match=message):
            getattr(tests(), test_name)()
    finally:
        tests.teardown_class()


class IgnoresUsers(GraphModel):
    def encode(self):
        item_counts = torch.from_numpy(self.graphs.interactions.sum(axis=0))
        return Encoded(torch.ones(self.user_count, 1), item_counts[:, None])


def test_model_that_learns_only_popularity_fails():
    assert_contract_fails(IgnoresUsers, "test_validation_recall_exceeds_popularity", "Recall@20 reached")


@pytest.mark.parametrize("name", ["XSimGCL", "MHCN", "H2OPlus"])
def test_loss_without_gradients_fails(name, monkeypatch):
    model_class = import_graph_model(name)
    compute_loss = model_class.loss
    monkeypatch.setattr(model_class, "loss", lambda *args: compute_loss(*args).detach().requires_grad_())
    assert_contract_fails(
        name, "test_gradient_steps_lower_the_loss", "weight updates", **get_fast_settings(name)
    )


class OmitsFittedState(GraphModel):
    scale = 0.0

    def fit(self):
        self.scale = 1.0  # Not in the returned dict, so a resumed run lacks it.
        return {"users": torch.from_numpy(self.graphs.interactions.toarray())}

    def encode(self):
        users = self.fitted["users"]
        return Encoded(self.scale * users, users.T @ users)


def test_closed_form_that_omits_state_fails():
    assert_contract_fails(OmitsFittedState, "test_resumed_run_matches_uninterrupted_run")


class ReadsValidationMatrix(BPR):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.bias = torch.from_numpy(self.read_interactions(config, dataset))

    def read_interactions(self, config, dataset):
        return dataset.prepared.splits["valid"].toarray()

    def full_sort_predict(self, interaction):
        return super().full_sort_predict(interaction) + self.bias[interaction[self.USER_ID]].flatten()


class ReadsAllFiles(ReadsValidationMatrix):
    def read_interactions(self, config, dataset):
        frame = pd.concat(pd.read_table(path) for path in Path(config["data_path"]).glob("*.inter"))
        users = dataset.token2id("user_id", frame["user_id:token"].tolist())
        items = dataset.token2id("item_id", frame["item_id:token"].tolist())
        interactions = torch.zeros(self.n_users, self.n_items).numpy()
        interactions[users, items] = 1
        return interactions


@pytest.mark.parametrize("model", [ReadsValidationMatrix, ReadsAllFiles])
def test_model_that_reads_held_out_interactions_fails(model):
    assert_contract_fails(model, "test_scores_ignore_held_out_interactions", "The scores changed")

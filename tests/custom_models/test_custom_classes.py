"""Custom classes: which code runs, and with which settings."""

import runpy
from contextlib import suppress
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pytest
import torch
from model_helpers import get_single_pass_settings
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.model.general_recommender import NGCF, LightGCN
from recbole.quick_start import load_data_and_model, run_recbole
from recbole.trainer import Trainer
from recbole.utils import InputType, ModelType, get_model

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.leaderboard.entries import Entry, parse_entry
from recbole_h2o.models import Encoded, GraphModel
from recbole_h2o.storage.json_values import to_json_value
from recbole_h2o.testing import ContractTests
from recbole_h2o.training.checkpoint_values import StoredValue

pytestmark = pytest.mark.usefixtures("examples")


def run_model(model, **settings):
    return experiment.run(experiment.configure(model, "sample", overrides={"epochs": 1} | settings))


def test_leaderboard_entry_parses_a_class_reference():
    Path("custom.yaml").touch()
    assert parse_entry("social.py:SocialBPR") == Entry("SocialBPR", "social.py:SocialBPR")
    assert parse_entry("a=pkg.mod:Net:custom.yaml") == Entry("a", "pkg.mod:Net", ("custom.yaml",))
    assert parse_entry("social:SocialBPR:custom.yaml") == Entry(
        "SocialBPR", "social:SocialBPR", ("custom.yaml",)
    )
    with pytest.raises(UserError, match="'LightGCN'"):
        parse_entry("LightGNC:custom.yaml")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.py:Net", "does not exist"),
        ("social.py:SocialBRP", "'SocialBPR'"),
        ("social.py:BPRLoss", "is no model"),
        ("absent.module:Net", "cannot be imported"),
        ("broken.py:Net", "broken.py, line 1"),
    ],
)
def test_invalid_reference_raises_a_user_error(reference, message):
    Path("broken.py").write_text("class Net(:")
    with pytest.raises(UserError, match=message):
        find_model(reference)


def test_recbole_class_accepts_its_settings_and_rejects_typos():
    model = "social.py:SocialBPR"
    assert experiment.configure(model, "sample", overrides={"social_weight": "2"})["social_weight"] == 2
    Path("typo.yaml").write_text("learning_rat: 0.1")
    for files, overrides in ([[], {"social_wieght": 2}], [["typo.yaml"], {}]):
        with pytest.raises(UserError, match="nearest match"):
            experiment.configure(model, "sample", files, overrides)
    Path("SocialBPR.yaml").rename("renamed.yaml")
    with pytest.raises(UserError, match="reads embedding_size, social_weight, which no setting gives"):
        run_model(model)
    assert experiment.configure(model, "sample", ["renamed.yaml"])["embedding_size"] == 32


def test_subclass_with_a_built_in_name_runs_its_code_with_inherited_defaults_and_space():
    def calculate_loss(self, interaction):
        return 0 * self.user_embedding.weight.sum() + 7

    custom_class = type("LightGCN", (LightGCN,), {"calculate_loss": calculate_loss, "__module__": __name__})
    result, built_in = run_model(custom_class), run_model("LightGCN")
    assert result.history[0].loss == 7 != built_in.history[0].loss
    assert result.settings["learning_rate"] == built_in.settings["learning_rate"]
    assert find_model(custom_class).space == find_model("LightGCN").space
    assert run_recbole(custom_class, "sample", config_dict={"epochs": 1})["test_result"] == result.test_result
    with pytest.raises(UserError, match="custom model LightGCN"):
        recbole_h2o.load(result.run_dir)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_overridden_methods_are_used_for_training_and_scoring(protocol):
    class WithoutPropagation(LightGCN):
        def forward(self):
            return self.user_embedding.weight, self.item_embedding.weight

    class Negated(get_model("H2OGNN")):
        def full_sort_predict(self, interaction):
            return -super().full_sort_predict(interaction)

    unpropagated, no_layers = (
        run_model(WithoutPropagation, protocol=protocol),
        run_model("LightGCN", n_layers=0, protocol=protocol),
    )
    assert unpropagated.test_result == pytest.approx(no_layers.test_result, abs=1e-4)
    negated, original = run_model(Negated, protocol=protocol), run_model("H2OGNN", protocol=protocol)
    assert negated.history[0].loss == original.history[0].loss
    assert negated.test_result["ndcg@10"] < original.test_result["ndcg@10"]


@pytest.mark.parametrize("is_subclass", [False, True])
def test_upstream_ngcf_evaluates_without_dropout_and_can_be_pickled(is_subclass):
    cls = type("Child", (NGCF,), {"__module__": __name__}) if is_subclass else NGCF
    assert get_model("NGCF") is NGCF
    config = Config(cls, "sample", config_dict={"epochs": 1, "message_dropout": 0.5})
    train, valid, test = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, cls(config, train.dataset))
    trainer.fit(train, valid)
    assert trainer.evaluate(test) == trainer.evaluate(test) == trainer.evaluate(test)
    if not is_subclass:
        torch.save(trainer.model, "model.pth")
        assert isinstance(torch.load("model.pth", weights_only=False), NGCF)


def test_graph_model_can_be_pickled():
    result = run_model("H2OPlus", **get_single_pass_settings("H2OPlus"))
    model, _, _ = experiment.open_run(Path(result.run_dir))
    torch.save(model, "model.pth")
    assert type(torch.load("model.pth", weights_only=False)) is get_model("H2OPlus")


def test_load_data_and_model_finds_a_defined_class_and_imports_nothing():
    checkpoint = Path(run_model("social.py:SocialBPR").run_dir, "best.pth")
    assert type(load_data_and_model(checkpoint)[1]).__name__ == "SocialBPR"
    state = torch.load(checkpoint)
    for name, error in {
        "NeverDefined": "define its class first",
        "social.py:SocialBPR": "model's name",
    }.items():
        stored = StoredValue("config", to_json_value(state["config"].final_config_dict) | {"model": name})
        torch.save(state | {"config": stored}, "other.pth")
        with pytest.raises(Exception, match=error):
            load_data_and_model("other.pth")


def test_traditional_model_that_counts_in_its_loss_trains_for_one_epoch():
    class Counting(GeneralRecommender):
        input_type, type = InputType.POINTWISE, ModelType.TRADITIONAL

        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.dummy_parameter = torch.nn.Parameter(torch.zeros(1))
            self.register_buffer("counts", torch.zeros(self.n_items))

        def calculate_loss(self, interaction):
            self.counts += interaction[self.ITEM_ID].bincount(minlength=self.n_items)
            return self.dummy_parameter.sum()

        def predict(self, interaction):
            return self.counts[interaction[self.ITEM_ID]]

    assert run_model(Counting).test_result == run_model("Pop").test_result


def test_random_fit_is_stored_and_not_repeated_when_served():
    class RandomFactors(GraphModel):
        def fit(self):
            rng = np.random.default_rng()
            return {name: torch.tensor(rng.random((size, 3))) for name, size in self.sizes.items()}

        sizes = property(lambda self: {"users": self.user_count, "items": self.item_count})

        def encode(self):
            return Encoded(self.fitted["users"], self.fitted["items"])

    directory = run_model(RandomFactors).run_dir
    first, second = (recbole_h2o.load(directory, RandomFactors).recommend("u3") for _ in range(2))
    assert first.equals(second)


def test_dataset_provides_links_and_categories():
    dataset = create_dataset(Config("BPR", "sample"))
    users, items = dataset.field2id_token["user_id"], dataset.field2id_token["item_id"]
    directory = Path(dataset.dataset_path)
    links = dataset.net_matrix()
    in_file = {tuple(line.split("\t")) for line in (directory / "sample.net").read_text().splitlines()[1:]}
    assert set(zip(users[links.row], users[links.col], strict=True)) == in_file
    header, *lines = (line.split("\t") for line in (directory / "sample.item").read_text().splitlines())
    expected_categories = {
        cells[0]: set(cells[header.index("categories:token_seq")].split("|")) - {""} for cells in lines
    }
    labels, tokens = dataset.field2id_token["categories"], dataset.get_item_feature()["categories"].numpy()
    for item in range(1, len(items)):
        in_matrix = labels[1 + dataset.category_matrix("csr")[item].indices]
        assert (
            set(in_matrix)
            == set(labels[tokens[item][tokens[item] > 0]])
            == expected_categories.get(items[item], set())
        )


@pytest.mark.parametrize("model", ["social.py:SocialBPR", "friendly.py:Friendly"])
def test_documented_examples_pass_the_contract_tests(model):
    tests = runpy.run_path("test_friendly.py")["TestFriendly"]
    tests.model = model
    tests.setup_class()
    for name in vars(ContractTests):
        if name.startswith("test_"):
            with suppress(SkipTest):
                getattr(tests(), name)()
    tests.teardown_class()


def test_contract_tests_detect_dropout_at_evaluation():
    class EvaluatesWithDropout(find_model("social.py:SocialBPR").source_class):
        def predict(self, interaction):
            return torch.nn.functional.dropout(super().predict(interaction))

    tests = type("Tests", (ContractTests,), {"model": EvaluatesWithDropout})
    tests.setup_class()
    with pytest.raises(AssertionError):
        tests().test_predict_is_repeatable_and_matches_full_sort_predict()
    tests.teardown_class()


@pytest.mark.parametrize("model", ["NeuMF", "MultiVAE"])
def test_recbole_general_model_is_served_from_its_run(model):
    tests = type("Tests", (ContractTests,), {"model": model})
    tests.setup_class()
    tests().test_served_recommendations_match_evaluated_ones()
    tests().test_serves_fold_in_users_from_run_and_bundle()
    tests.teardown_class()

"""SASRec, RecBole's other sequential models and custom ones, on the shared split."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import SequentialDataset
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.model.sequential_recommender import SASRec as UpstreamSASRec
from recbole.quick_start import load_data_and_model
from recbole.trainer import Trainer
from recbole.utils import get_model
from run_helpers import (
    ID_HEADER,
    build_recbole_objects,
    configure_model,
    have_equal_weights,
    run_model,
    run_python,
    write_atomic_file,
)
from torch.testing import assert_close
from walk_helpers import ITEM_COUNT, convert_walks, make_walks

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.evaluator import compute_rankings
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.sequential import UNSUPPORTED_MODELS
from recbole_h2o.integration.trainers import get_trainer_class
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.planning import build_default_entries, plan
from recbole_h2o.settings.recbole_files import find_recbole_model_files
from recbole_h2o.tuning.space import load_space
from recbole_h2o.tuning.worker import get_base_settings

SUPPORTED_MODELS = sorted(
    name
    for name, path in find_recbole_model_files().items()
    if path.parent.name == "sequential_recommender" and name not in UNSUPPORTED_MODELS
)
BY_TIME = {"split": {"LS": "valid_and_test"}, "order": "TO"}


class Markov(SequentialRecommender):
    """One weight for each pair of a last item and a next item. It has no `full_sort_predict`."""

    defaults: ClassVar = {"loss_type": "CE", "learning_rate": 1.0}

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.transitions = torch.nn.Parameter(torch.zeros(self.n_items, self.n_items))

    def forward(self, interaction):
        last_items = interaction[self.ITEM_SEQ].gather(1, interaction[self.ITEM_SEQ_LEN][:, None] - 1)
        return self.transitions[last_items[:, 0]]

    def calculate_loss(self, interaction):
        return torch.nn.functional.cross_entropy(self(interaction), interaction[self.POS_ITEM_ID])

    def predict(self, interaction):
        return self(interaction).gather(1, interaction[self.ITEM_ID][:, None])


class RatedMarkov(Markov):
    def calculate_loss(self, interaction):
        return interaction["rating_list"].mean() * super().calculate_loss(interaction)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    convert_walks(make_walks(), "walks", directory := tmp_path_factory.mktemp("walks"))
    convert_walks(make_walks(), "shuffled", directory, split="ratio")
    rows = make_walks().itertuples(index=False)
    write_atomic_file("unsplit", "inter", f"{ID_HEADER} timestamp:float", rows, directory)
    return {"data_path": str(directory), "MAX_ITEM_LIST_LENGTH": 6, "use_gpu": False}


def test_prefixes_equal_those_of_recbole(settings):
    def list_examples(dataset):
        train, users, items = (
            dataset.build()[0].inter_feat,
            *map(dataset.field2id_token.get, ("user_id", "item_id")),
        )
        columns = (
            users[train["user_id"]],
            items[train["item_id_list"]],
            train["item_length"],
            items[train["item_id"]],
        )
        return sorted(zip(*(column.tolist() for column in columns), strict=True))

    options = settings | {"eval_args": BY_TIME, "load_col": None, "train_neg_sample_args": None}
    shared, stock = (configure_model("GRU4Rec", "unsplit", stock, **options) for stock in (False, True))
    assert list_examples(GraphDataset(shared)) == list_examples(SequentialDataset(stock))


@pytest.mark.parametrize("name", SUPPORTED_MODELS)
def test_each_supported_model_takes_a_step_and_scores_a_single_user(settings, name):
    config = configure_model(name, "walks", train_batch_size=8, **settings)
    train, _, _ = data_preparation(config, GraphDataset(config))
    model_class = UpstreamSASRec if name == "SASRec" else config.model_class
    model = model_class(config, train.dataset)
    assert model.calculate_loss(next(iter(train))).isfinite()
    scorer = build_scorer(model)
    scores = scorer.scores(torch.arange(3))
    assert scores.shape == (3, 1 + ITEM_COUNT) and scores[1:].isfinite().all()
    assert_close(scorer.scores(torch.tensor([2]))[0], scores[2], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", [Markov, "SASRec"])
def test_the_test_query_ends_with_the_validation_item(settings, model):
    options = {"epochs": 6, "learning_rate": 0.02, "train_batch_size": 64, "hidden_dropout_prob": 0.0}
    result = run_model(model, "walks", topk=[1, 10], **settings, **options if model == "SASRec" else {})
    assert not result.stock and "sequences" not in result.unused_inputs
    assert min(result.best_valid_result["hit@1"], result.test_result["hit@1"]) > 0.9
    recommender = recbole_h2o.load(result.run_dir, None if model == "SASRec" else model)
    items = make_walks().groupby("user")["item"].agg(list)["u0"]
    assert recommender.recommend(history=items[:2], k=1)["item_id"].item() == items[2]
    assert recommender.recommend(history=[items[2], items[0]], k=1)["item_id"].item() == items[1]


@pytest.mark.parametrize("name", ["SASRec", "GRU4Rec"])
@pytest.mark.parametrize("split", ["leave-one-out", "global-time"])
def test_held_out_items_do_not_change_the_weights(name, split):
    walks, results = make_walks(), []
    if split == "leave-one-out":
        is_held_out = walks.groupby("user").cumcount(ascending=False) < 2
    else:
        walks["time"] = 1_700_000_000 + 86_400 * walks["time"]
        convert_walks(walks, "probe", split=split)
        data = GraphDataset(configure_model(name, "probe")).prepared
        is_held_out = walks["time"] >= data.events["valid"].times.min()
    for dataset in ("first", "second"):
        convert_walks(walks, dataset, split=split)
        results.append(run_model(name, dataset, epochs=1, retrain=False, MAX_ITEM_LIST_LENGTH=4))
        held_out = walks[is_held_out].groupby("user")["item"]
        walks.loc[is_held_out, "item"] = held_out.transform(lambda items: items.to_numpy()[::-1])
    assert results[0].data_fingerprint != results[1].data_fingerprint
    assert have_equal_weights(*results)


@pytest.mark.parametrize("name", ["SASRec", "FPMC"])
def test_scores_do_not_depend_on_the_batch(settings, name):
    config = configure_model(name, "walks", **settings)
    scorer = build_scorer(config.model_class(config, GraphDataset(config).build()[0]))
    assert_close(scorer.scores(torch.arange(60).repeat(10)), scorer.scores(torch.arange(60)).repeat(10, 1))


def test_a_sasrec_bundle_serves_without_recbole(settings):
    recommender = recbole_h2o.load(run_model("SASRec", "walks", **settings).run_dir)
    recommender.export(Path("bundle"), store_lists=False)
    for request in ({"all_users": True}, {"history": ["i3", "i1", "i2"]}):
        assert_frame_equal(recbole_h2o.load("bundle").recommend(**request), recommender.recommend(**request))
    code = "import sys, recbole_h2o; recbole_h2o.load('bundle').recommend(history=['i1']); "
    process = run_python(code + "assert 'recbole' not in sys.modules")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("model", ["SASRec", Markov])
def test_training_and_ranking_on_a_gpu(settings, gpu, model):
    config = configure_model(model, "walks", **settings)
    train, valid, _ = data_preparation(config, GraphDataset(config))
    config["device"] = gpu
    model = config.model_class(config, train.dataset).to(gpu)
    trainer = get_trainer_class(config.model_spec)(config, model, Path())
    assert np.isfinite(trainer._train_epoch(train, 0))
    on_gpu = compute_rankings(model, valid, config).items
    config["device"] = torch.device("cpu")
    cpu_model = config.model_class(config, train.dataset)
    cpu_model.load_state_dict({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    assert np.mean(on_gpu == compute_rankings(cpu_model, valid, config).items) > 0.98


@pytest.mark.parametrize("name", ["SASRec", "BERT4Rec"])
def test_a_recbole_script_trains_and_reloads_on_a_converted_dataset(settings, name):
    objects = build_recbole_objects(name, "walks", epochs=1, **settings)
    objects.trainer.fit(objects.train, objects.valid, verbose=False)
    expected = objects.trainer.evaluate(objects.test)
    config, model, _, _, _, test = load_data_and_model(objects.trainer.saved_model_file)
    assert Trainer(config, model).evaluate(test, load_best_model=False) == expected


def test_an_unsplit_file_keeps_upstream_pipeline_unless_a_command_asks_for_an_order(settings):
    options = settings | {"load_col": None, "train_neg_sample_args": None, "epochs": 1}
    assert run_model("SASRec", "unsplit", **options).stock
    assert not run_model("SASRec", "unsplit", eval_args=BY_TIME, repeatable=True, **options).stock
    config = Config("SASRec", "unsplit", config_dict=options | {"eval_args": BY_TIME})
    dataset = create_dataset(config)
    assert type(dataset) is SequentialDataset
    assert type(get_model("SASRec")(config, dataset)) is UpstreamSASRec


def test_sasrec_with_the_bpr_loss_runs_upstream_class(settings):
    result = run_model("SASRec", "walks", loss_type="BPR", epochs=1, **settings)
    assert type(experiment.open_run(Path(result.run_dir))[0]) is UpstreamSASRec


@pytest.mark.parametrize(
    ("model", "dataset", "overrides", "message"),
    [
        *((name, "walks", {}, reason) for name, reason in UNSUPPORTED_MODELS.items()),
        ("SASRec", "shuffled", {}, "has no order"),
        ("GRU4Rec", "shuffled", {}, "has no order"),
        ("SASRec", "walks", {"n_heads": 3}, "n_heads must divide"),
        ("SASRecF", "walks", {"selected_features": ["brand"]}, "'brand'.*has categories"),
        (RatedMarkov, "walks", {}, "reads the field 'rating_list'"),
    ],
)
def test_an_unsupported_run_names_its_cause(settings, model, dataset, overrides, message):
    with pytest.raises(UserError, match=message):
        run_model(model, dataset, **settings, **overrides)


def test_sequential_models_share_a_leaderboard_and_can_be_tuned(settings):
    setup = Setup(Path("runs"), 1, settings={"data_path": settings["data_path"]})
    for dataset, expected in {"walks": True, "shuffled": False, "unsplit": False}.items():
        assert (Entry("SASRec", "SASRec") in build_default_entries(dataset, setup)) == expected
    (group,) = plan("walks", [Entry(name, name) for name in ("Pop", "SASRec", "BERT4Rec", "FPMC")], setup)
    for job in group.jobs:
        config = experiment.configure_from_settings(job.model, job.settings)
        assert job.data is group.data and get_base_settings(config).items() <= job.settings.items()
    assert load_space(group.entries[1].model, group.entries[1].jobs[0].settings)

"""Served scores against the model's, and the fallback for known users with no training interaction."""

import random
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from model_helpers import get_single_pass_settings
from recbole.utils import init_seed

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError


def replace_training_split(data, train):
    return data.with_event_table(EventTable.from_matrices(data.splits | {"train": sp.csr_array(train)}))


@pytest.mark.parametrize("settings", [{}, {"n_interests": 3}])
def test_h2ognn_is_served_with_the_scores_of_its_own_class(settings, train_run):
    run = train_run("H2OGNN", **settings)
    model, data, _ = experiment.open_run(run)
    frame = recbole_h2o.load(run).recommend("u3", k=999)
    expected = model.get_scorer().scores(torch.tensor([data.users.index("u3")]))[0]
    columns = [data.items.index(item) for item in frame["item_id"]]
    np.testing.assert_allclose(frame["score"], expected[columns], atol=1e-5)


@pytest.mark.parametrize(
    "model, basis", [("H2OGNN", "popularity"), ("BPR", "popularity"), ("H2OPlus", "model")]
)
def test_a_known_user_with_no_history_gets_popular_items_unless_the_model_uses_their_links(
    model, basis, command
):
    data = open_dataset("sample")
    user = int(np.diff(data.links.indptr).argmax())
    name, train = data.users[user], data.splits["train"].tolil()
    train[user] = 0
    data = replace_training_split(data, train)
    settings = {"epochs": 1} | get_single_pass_settings(model)
    run = experiment.run(experiment.configure(model, "sample", overrides=settings), data).run_dir
    recommender = recbole_h2o.load(run)
    frame = recommender.recommend(all_users=True)
    if basis == "model":
        assert "basis" not in frame
        return
    assert (frame["basis"] == np.where(frame["user_id"] == name, "popularity", "model")).all()
    counts = np.delete(data.splits["train"].sum(axis=0), data.get_all_interactions()[[user]].indices)
    assert frame["score"][frame["user_id"] == name].tolist() == sorted(counts, reverse=True)[:10]
    assert list(recommender.recommend([])) == list(frame)
    explain = ["--explain"] * (model == "H2OGNN")
    assert f"User {name}: popular items" in command("recommend", run, "--user", name, *explain)


@pytest.mark.parametrize(("model", "cold_users"), [("DiffNet", [2]), ("DGNN", [2]), ("MHCN", [1, 2])])
def test_a_link_that_the_model_does_not_read_leaves_a_user_cold(model, cold_users):
    data = open_dataset("sample")
    train = data.splits["train"].tolil()
    train[1:4] = 0
    # User 1 links to one other, 2 is only linked to, and 3 is in a triangle.
    links = build_binary_matrix(np.array([1, 5, 3, 6, 7]), np.array([4, 2, 6, 7, 3]), data.links.shape)
    data = replace_training_split(replace(data, links=links), train)
    run = experiment.run(experiment.configure(model, "sample", overrides={"epochs": 1}), data).run_dir
    frame = recbole_h2o.load(run).recommend(all_users=True)
    assert set(frame["user_id"][frame["basis"] == "popularity"]) == {data.users[user] for user in cold_users}


def test_loading_a_run_preserves_the_random_state(train_run):
    def draw_after(action):
        init_seed(7, True)
        action()
        return random.random(), np.random.random(), torch.rand(1).item()

    run = train_run("BPR")
    assert draw_after(lambda: recbole_h2o.load(run)) == draw_after(lambda: None)


def test_new_with_a_history_is_rejected(command):
    with pytest.raises(UserError, match="--new is for"):
        command("recommend", "run", "--new", "--history", "i1")

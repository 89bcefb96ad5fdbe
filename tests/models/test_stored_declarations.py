"""Runs and bundles of release 0.4 keep their scores under its rules for `use_links` and `Encoded`."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from model_helpers import load_sample_data, make_prepared_data, make_random_pairs, to_csr
from torch.testing import assert_close

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.events import EventTable
from recbole_h2o.models import Encoded, GraphModel, Schema
from recbole_h2o.serving.snapshot import build_frozen_model
from recbole_h2o.storage.results import RESULT_FILE


class FriendVotes(GraphModel):
    class Settings(Schema):
        use_links: bool = True

    def encode(self):
        matrices = self.graphs.friends, self.graphs.interactions.T
        return Encoded(*(torch.from_numpy(matrix.toarray()) for matrix in matrices))


class FriendVotesFromConstructor(GraphModel):
    def __init__(self, settings, graphs):
        super().__init__(settings, graphs)
        self.matrices = graphs.friends, graphs.interactions.T

    def encode(self):
        return Encoded(*(torch.from_numpy(matrix.toarray()) for matrix in self.matrices))


@pytest.mark.parametrize(
    ("model_class", "fallback_user_counts", "basis"),
    [
        (FriendVotes, None, "model"),
        (FriendVotes, {"test": 1}, "popularity"),
        (FriendVotesFromConstructor, None, "popularity"),
        (FriendVotesFromConstructor, {"test": 0}, "model"),
    ],
)
def test_use_links_is_a_declaration_only_in_a_run_of_release_0_4(
    model_class, fallback_user_counts, basis, tmp_path
):
    data = load_sample_data()
    linked_user = int(data.graphs.friends.sum(axis=1).argmax())
    train = data.splits["train"].toarray()
    train[linked_user] = 0
    data = data.with_event_table(EventTable.from_matrices(data.splits | {"train": to_csr(train)}))
    overrides = {"use_gpu": False, "checkpoint_dir": str(tmp_path)}
    result = experiment.run(experiment.configure(model_class, "sample", overrides=overrides), data)
    result.fallback_user_counts = fallback_user_counts
    result.save(Path(result.run_dir) / RESULT_FILE)
    recommender = recbole_h2o.load(result.run_dir, model_class)
    recommender.export(tmp_path / "bundle")
    for source in (recommender, recbole_h2o.load(tmp_path / "bundle")):
        recommendations = source.recommend([data.users[linked_user], "unknown user"], k=1)
        assert recommendations["basis"].tolist() == [basis, "popularity"]


def test_stored_queries_with_gates_keep_their_scores():
    queries, items = torch.randn(5, 4, 3), torch.randn(7, 3)
    weights = {"users": queries.numpy(), "items": items.numpy()}
    model = build_frozen_model(
        weights, SimpleNamespace(uses_friends=False), make_prepared_data(make_random_pairs(5, 7))
    )
    expected = ((queries[:, 2:] @ items.T).softmax(dim=1) * (queries[:, :2] @ items.T)).sum(dim=1)
    assert_close(model.encode().scores(torch.arange(5)), expected)

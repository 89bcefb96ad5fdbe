"""Evaluation and serving give identical lists, ties included."""

import numpy as np
import pytest
import torch
from run_helpers import build_recbole_objects

from recbole_h2o.evaluation.evaluator import compute_rankings
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.inference.request import Request
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.serving.recommender import Recommender
from recbole_h2o.serving.snapshot import FrozenModel, Snapshot

K = 20


def build_tied_model(protocol):
    """Return RecBole's objects for a BPR whose scores take 3 values, and a scorer of the same weights."""
    objects = build_recbole_objects("BPR", protocol=protocol, topk=[K], embedding_size=2, eval_batch_size=1)
    generator = torch.Generator().manual_seed(0)
    embeddings = [objects.model.user_embedding.weight.data, objects.model.item_embedding.weight.data]
    for weights in embeddings:
        weights.copy_(torch.randint(2, weights.shape, generator=generator))
    return objects, Encoded(*embeddings)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_served_lists_equal_evaluated_lists_under_ties(protocol):
    objects, scorer = build_tied_model(protocol)
    data, loader = objects.dataset.prepared, objects.test
    rankings = compute_rankings(objects.model, loader, objects.config)
    recommender = Recommender(Snapshot(None, data, FrozenModel(scorer, data.graphs, uses_friends=False)))
    item_ids = np.array(data.items)
    for index in range(0, len(rankings.users), len(rankings.users) // 20):
        user, candidate_ids = rankings.users[index], None
        if protocol == "sampled":
            candidate_ids = item_ids[[data.splits["test"].indices[index], *data.negatives["test"][user]]]
        served = recommender.recommend(data.users[user], k=K, items=candidate_ids, as_evaluated="test")
        assert served["score"].nunique() <= 3
        assert served["item_id"].tolist() == item_ids[rankings.items[index]].tolist()


def test_a_list_does_not_depend_on_its_batch():
    objects, scorer = build_tied_model("full")
    data = objects.dataset.prepared
    pipeline = InferencePipeline(data, FrozenModel(scorer, data.graphs, uses_friends=False), lambda: scorer)
    users = np.array([5, 0, 9, 2, 0, 30, 7])
    request = Request(users, seen_items=data.splits["train"][users])

    def rank_items(request, batch_size):
        return torch.cat([top_k.items for top_k in pipeline.iter_top_k(request, K, batch_size)])

    expected = rank_items(request, 1)
    assert torch.equal(rank_items(request, 3), expected)
    assert torch.equal(rank_items(request[np.arange(7)[::-1]], 7).flip(0), expected)

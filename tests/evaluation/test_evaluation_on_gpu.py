"""An evaluation on a GPU synchronises once, and gives the lists of a CPU."""

import numpy as np
import pytest
import torch
from run_helpers import build_recbole_objects
from simulated_gpu import simulated_gpu

from recbole_h2o.errors import DivergedError
from recbole_h2o.evaluation import evaluator, loaders
from recbole_h2o.evaluation.evaluator import compute_rankings
from recbole_h2o.experiment.memory_estimate import estimate_memory


def move_objects(objects, device):
    objects.config["device"] = objects.trainer.device = device
    objects.model.to(device)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
@pytest.mark.parametrize("model", ["LightGCN", "H2OGNN", "CoHet4Rec"])
def test_an_evaluation_synchronises_once_and_uploads_its_masks_once(model, protocol, monkeypatch):
    monkeypatch.setattr(evaluator, "get_ranking_batch_size", lambda config, item_count: 70)
    objects = build_recbole_objects(model, protocol=protocol, use_gpu=False)
    with simulated_gpu() as traffic:
        move_objects(objects, traffic.device)
        for _ in range(2):
            objects.model.train()
            traffic.waits, traffic.copies = [], 0
            objects.trainer.evaluate(objects.valid, load_best_model=False)
            assert len(traffic.waits) == 1, traffic.waits
    assert traffic.copies == 1  # The index of the padding item.


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_short_ties_long_ties_and_nan_are_handled_as_on_a_cpu(protocol, gpu, monkeypatch):
    monkeypatch.setattr(evaluator, "get_ranking_batch_size", lambda config, item_count: 150)
    objects = build_recbole_objects(
        "BPR", protocol=protocol, embedding_size=4, eval_batch_size=1, use_gpu=False
    )
    users, items = objects.model.user_embedding.weight.data, objects.model.item_embedding.weight.data
    for weights in (users, items):
        weights.copy_(torch.randint(-5, 6, weights.shape))
    users[::7] = 0
    expected = compute_rankings(objects.model, objects.test, objects.config)
    move_objects(objects, gpu)
    rankings = compute_rankings(objects.model, objects.test, objects.config)
    for name in ("users", "items", "hits", "positives"):
        np.testing.assert_array_equal(getattr(rankings, name), getattr(expected, name), strict=True)
    objects.model.item_embedding.weight.data[7].fill_(torch.nan)
    with pytest.raises(DivergedError, match="NaN"):
        compute_rankings(objects.model, objects.test, objects.config)


def test_batches_and_the_memory_estimate_follow_the_free_memory(monkeypatch):
    objects = build_recbole_objects("BPR", eval_batch_size=1, use_gpu=False)
    config, graphs = objects.config, objects.dataset.prepared.graphs
    user_count, item_count = graphs.interactions.shape
    config["device"], batch_sizes, estimates = torch.device("meta"), [], []
    for free_bytes in (0, 2**50):
        monkeypatch.setattr(loaders, "get_free_bytes", lambda device, count=free_bytes: count)
        batch_sizes.append(loaders.get_ranking_batch_size(config, 2**10))
        estimates.append(sum(estimate_memory(config, graphs).values()))
    assert batch_sizes == [128, 2**17]
    assert estimates[1] - estimates[0] == 16 * (user_count - 128) * item_count
    monkeypatch.setattr(loaders, "get_free_bytes", lambda device: 1.5 * 2**30)
    assert loaders.get_ranking_batch_size(config, 2**10) == 2**12

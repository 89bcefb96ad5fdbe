"""H2OGNN's step off the CPU: padded samples, batched heads, and fixed shapes."""

import pytest
import torch
from model_helpers import make_graphs, make_random_pairs, make_settings, set_seed
from simulated_gpu import DEVICE, HostRandomMode, simulated_gpu
from torch.testing import assert_close

from recbole_h2o.models import Batch
from recbole_h2o.models.h2ognn import H2OGNN
from recbole_h2o.ops import masking

GRAPHS = make_graphs(make_random_pairs(14, 20))
COSINE_SETTINGS = {"softmax_temperature": 0.1, "input_smoothing": 2.0, "popularity_weight": 0.4}
USERS = torch.tensor([[9, 2, 5, 4], [1, 3, 8, 7]])


def build_network(**changes):
    set_seed()
    return H2OGNN(make_settings("H2OGNN", **{"contrast_anchors": 6, "softmax_items": 8} | changes), GRAPHS)


def run_step(network, users):
    loss = network.loss(Batch(users, users, users))
    return loss.detach(), *torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize("changes", [{}, COSINE_SETTINGS])
def test_step_has_fixed_shapes_and_no_copy_or_wait(changes):
    with simulated_gpu() as traffic:
        network, batches, steps = build_network(**changes).to(DEVICE), USERS.to(DEVICE), []
        run_step(network, batches[0])
        traffic.waits, traffic.copies = [], 0
        for users in batches:
            traffic.operations = []
            run_step(network, users)
            steps.append(traffic.operations)
    assert (traffic.waits, traffic.copies) == ([], 0)
    assert steps[0] == steps[1] != []


@pytest.mark.parametrize(
    ("changes", "chunk_size"),
    [({}, 100), ({"softmax_items": 0, "ranking_loss": "binary", "exclude_visible": False}, 3)],
)
def test_padding_and_batched_heads_change_neither_loss_nor_gradients(changes, chunk_size, monkeypatch):
    monkeypatch.setattr(masking, "get_chunk_size", lambda *_: chunk_size)
    expected = run_step(build_network(**changes), USERS[0])
    with simulated_gpu(), HostRandomMode():
        network, users = build_network(**changes).to(DEVICE), USERS[0].to(DEVICE)
        actual = [tensor.cpu() for tensor in run_step(network, users)]
        assert not network.sample_batch(users, 0.25).chunks[0].target_weights.cpu().all()
    assert_close(actual, list(expected), atol=1e-5, rtol=1e-4)

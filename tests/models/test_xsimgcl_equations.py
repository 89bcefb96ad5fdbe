"""XSimGCL against the literal equations: values and gradients."""

import numpy as np
import pytest
import torch
from model_helpers import assert_same_function, make_graphs, make_random_pairs, randomize_parameters
from torch.nn.functional import cosine_similarity, logsigmoid
from torch.testing import assert_close

from recbole_h2o.errors import UserError
from recbole_h2o.models.base import Batch
from recbole_h2o.models.xsimgcl import XSimGCL
from recbole_h2o.settings.schema import validate_schema

USERS, ITEMS = 7, 8
PAIRS = make_random_pairs(USERS, ITEMS, 0.6)
IS_SEEN = PAIRS.any(axis=0)
SMALL_SETTINGS = {
    "embedding_size": 4, "n_layers": 2, "noise": 0.2, "contrast_layer": 1, "contrast_weight": 0.7,
    "contrast_nodes": 100, "temperature": 0.2, "reg_weight": 0.1,
}  # fmt: skip
BATCH = Batch(*torch.tensor([[5, 1, 5, 3, 2, 1], [4, 4, 6, 1, 4, 2], [1, 3, 2, 5, 5, 7]]))


def build_model(**changes):
    return randomize_parameters(XSimGCL(XSimGCL.Settings(**SMALL_SETTINGS | changes), make_graphs(PAIRS)))


def compute_layers(model, noise):
    joint = torch.tensor(np.block([[np.zeros((USERS, USERS)), PAIRS], [PAIRS.T, np.zeros((ITEMS, ITEMS))]]))
    scale = torch.diag(joint.sum(dim=1).clamp(min=1) ** -0.5)
    layers = [model.nodes]
    for _ in range(model.settings.n_layers):
        clean = scale @ joint @ scale @ layers[-1]
        uniform = torch.rand_like(clean)
        layers.append(clean + noise * clean.sign() * uniform / uniform.norm(dim=1, keepdim=True))
    return layers


def compute_expected_loss(model):
    settings, layers = model.settings, compute_layers(model, model.settings.noise)
    final, contrasted = torch.stack(layers[1:]).mean(dim=0), layers[settings.contrast_layer]
    users, positives, negatives = BATCH.users, USERS + BATCH.positives, USERS + BATCH.negatives
    loss = 0
    for u, i, j in zip(users, positives, negatives, strict=True):
        loss -= logsigmoid(final[u] @ final[i] - final[u] @ final[j]) / len(users)
        loss += settings.reg_weight * sum(layers[0][n] @ layers[0][n] for n in (u, i, j)) / (2 * len(users))
    for side in (users, positives):
        nodes = list(dict.fromkeys(side.tolist()))[: settings.contrast_nodes]
        for index, node in enumerate(nodes):
            terms = (cosine_similarity(final[node][None], contrasted[nodes]) / settings.temperature).exp()
            loss -= settings.contrast_weight * (terms[index] / terms.sum()).log() / len(nodes)
    return loss


@pytest.mark.parametrize(
    "changes",
    [{}, {"contrast_nodes": 3}, {"n_layers": 3, "contrast_layer": 3}, {"n_layers": 1}, {"noise": 0}],
    ids=str,
)
def test_loss_matches_the_reference(changes):
    model = build_model(**changes)
    with torch.random.fork_rng():
        actual = model.loss(BATCH)
    assert_same_function(actual, compute_expected_loss(model), model.parameters())


def test_scores_exclude_the_noise_and_the_input_layer():
    model = build_model()
    final = torch.stack(compute_layers(model, noise=0)[1:]).mean(dim=0)
    scores = model.encode().scores(torch.arange(USERS))
    assert_close(scores[:, IS_SEEN], final[:USERS] @ final[USERS:][IS_SEEN].T, rtol=1e-6, atol=1e-6)


def test_the_contrasted_layer_must_exist():
    with pytest.raises(UserError, match=r"contrast_layer cannot be above n_layers \(2\)"):
        validate_schema(XSimGCL.Settings, SMALL_SETTINGS | {"contrast_layer": 3})

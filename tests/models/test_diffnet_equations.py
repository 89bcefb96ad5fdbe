"""DiffNet against the literal equations: values and gradients."""

import numpy as np
import pytest
import torch
from model_helpers import assert_same_function, make_graphs, make_random_pairs, randomize_parameters
from torch.testing import assert_close

from recbole_h2o.models.base import Batch
from recbole_h2o.models.diffnet import DiffNet

USERS, ITEMS = 10, 8


def average_neighbours(row, vectors):
    members = np.flatnonzero(row)
    return sum((vectors[member] / len(members) for member in members), torch.zeros_like(vectors[0]))


def compute_user_vectors(model):
    users = list(model.user_embedding)
    for layer in range(model.settings.n_layers):
        pairs = zip(
            [average_neighbours(row, users) for row in model.graphs.links.toarray()], users, strict=True
        )
        if model.settings.transform_layers:
            users = [(model.transforms[layer].weight @ torch.cat(pair)).clamp(min=0) for pair in pairs]
        else:
            users = [influence + user for influence, user in pairs]
    histories = [average_neighbours(row, model.item_embedding) for row in model.graphs.interactions.toarray()]
    return torch.stack(users) + torch.stack(histories)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("transform_layers", [True, False])
@pytest.mark.parametrize("n_layers", [0, 1, 3])
def test_scores_and_loss_match_the_reference(n_layers, transform_layers, has_links):
    settings = DiffNet.Settings(
        embedding_size=4, n_layers=n_layers, transform_layers=transform_layers, reg_weight=0.7
    )
    graphs = make_graphs(make_random_pairs(USERS, ITEMS), has_links)
    model = randomize_parameters(DiffNet(settings, graphs))
    scores = compute_user_vectors(model) @ model.item_embedding.T
    assert_close(model.encode().scores(torch.arange(USERS)), scores, rtol=1e-5, atol=1e-5)

    batch_users, positives, negatives = torch.randint(USERS, (20,)), *torch.randint(ITEMS, (2, 20))
    squares = sum(vector @ vector for vector in [*model.user_embedding, *model.item_embedding])
    expected = -(scores[batch_users, positives] - scores[batch_users, negatives]).sigmoid().log().mean()
    expected += settings.reg_weight * squares / graphs.interactions.nnz
    assert_same_function(
        model.loss(Batch(batch_users, positives, negatives)), expected, model.parameters(), 1e-5
    )

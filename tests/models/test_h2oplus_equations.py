"""H2OPlus's embeddings against dense implementations of the equations in docs/h2oplus.md."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from model_helpers import make_prepared_data, make_random_pairs, set_seed
from torch.nn.functional import normalize
from torch.testing import assert_close

from recbole_h2o.data.events import SECONDS_PER_DAY, EventTable
from recbole_h2o.data.graphs import spawn_rng
from recbole_h2o.models import Batch
from recbole_h2o.models.h2oplus import H2OPlus
from recbole_h2o.ops import masking
from recbole_h2o.ops.masking import InteractionMasker, sample_targets
from recbole_h2o.ops.regression import ItemRegression, compute_user_weights
from recbole_h2o.settings.layers import read_model_defaults

PENALTY = 2.0


def to_dense(matrix):
    return torch.tensor(matrix.toarray(), dtype=torch.float64)


def build_network_and_graphs(has_timestamps=False, **overrides):
    set_seed()
    graphs = make_prepared_data(make_random_pairs(16, 14, 0.35), side_information=True).graphs
    if has_timestamps:  # Repeated pairs give recency weights above 1, and old ones weights below 1.
        users, items = (np.r_[indices, indices[::3]] for indices in graphs.interactions.nonzero())
        timestamps = np.random.default_rng(0).uniform(0, 100 * SECONDS_PER_DAY, len(users))
        graphs = replace(graphs, events=EventTable.from_columns(users, items, timestamps), _cache={})
        overrides |= {"embeddings_below": None}
    small_settings = {
        "candidates": 0,
        "embedding_size": 5,
        "dropout": 0,
        "query_dropout": 0,
        "regression_items": 9,
        "regression_penalty": PENALTY,
    }
    settings = H2OPlus.Settings(**read_model_defaults("H2OPlus") | small_settings | overrides)
    model = H2OPlus(settings, graphs)
    model.set_fitted(model.fit())
    network = model.catalogue.double()
    for weights in network.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    return network, graphs


def fit_ridge_weights(interactions, user_weights, penalties):
    """Return the weights of one ridge regression per item, on all other items."""
    gram = interactions.T @ (user_weights[:, None] * interactions)
    weights = torch.zeros_like(gram)
    for item in range(len(gram)):
        others = [other for other in range(len(gram)) if other != item]
        system = gram[others][:, others] + penalties[others].diag()
        weights[others, item] = torch.linalg.solve(system, gram[others, item])
    return weights


def compute_reference_scores(network, graphs, unmasked, training):
    """Return the embedding and regression terms. If `training`, each user is left out of their fit."""
    settings, interactions = network.settings, to_dense(graphs.interactions)
    links, categories = to_dense(graphs.links + graphs.links.T).sign(), to_dense(graphs.categories)

    def average_neighbours(matrix, vectors):
        return matrix @ vectors / matrix.sum(1, keepdim=True).clamp(min=1)

    counts = unmasked.sum(0)
    sizes = [
        (current.sum(1).log1p() - full.sum(1).log1p().mean()) / 2
        for current, full in [(unmasked, interactions), (links, links)]
    ]
    gates = 3 * torch.stack([torch.ones(len(interactions)), *sizes], dim=1) @ network.gate
    inputs = network.item_embedding * (counts / (counts + settings.shrinkage))[:, None]
    inputs = inputs + average_neighbours(categories, network.category_embedding)
    history_means = average_neighbours(unmasked, inputs)
    users = history_means + gates[:, :1].exp() * average_neighbours(links, history_means)
    scores = (
        normalize(users) @ normalize(inputs + average_neighbours(unmasked.T, users)).T / settings.temperature
    )
    scores = scores + (0.5 + gates[:, 1:2]) * counts.log1p()
    scores = scores + 3 * (
        network.rarity_weights[0] * (counts == 0) + network.rarity_weights[1] / (1 + counts)
    )

    regressed_items, user_weights = (
        network.regression.items,
        torch.tensor(compute_user_weights(graphs.interactions)).double(),
    )
    regressed, design = torch.zeros_like(interactions), to_dense(graphs.recency)[:, regressed_items].sqrt()
    for user in range(len(interactions)):
        fit_weights = user_weights * (torch.arange(len(interactions)) != user) if training else user_weights
        raw = unmasked[user, regressed_items] @ fit_ridge_weights(
            design, fit_weights, PENALTY + user_weights @ design**2
        )
        raw = raw * (1 - unmasked[user, regressed_items])
        raw = raw * len(regressed_items) ** 0.5 / (raw.norm() + 0.02)
        regressed[user, regressed_items] = (
            raw.sign() * raw.abs().log1p() * (1 if training else settings.regression_boost)
        )
    return scores, (0.5 + gates[:, 2:]) * regressed


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_scores_match_the_equations(has_timestamps):
    network, graphs = build_network_and_graphs(has_timestamps)
    expected = sum(compute_reference_scores(network, graphs, to_dense(graphs.interactions), training=False))
    expected[:, graphs.interactions.sum(axis=0) == 0] = -1e6
    with torch.no_grad():
        assert_close(
            network.eval().encode().scores(torch.arange(len(expected))), expected, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("has_timestamps", [False, True])
@pytest.mark.parametrize("chunk_size", [3, 100])
def test_loss_and_gradients_match_the_leave_one_user_out_equations(chunk_size, has_timestamps, monkeypatch):
    monkeypatch.setattr(masking, "get_chunk_size", lambda *args, **options: chunk_size)
    network, graphs = build_network_and_graphs(has_timestamps)
    masker, users = (
        InteractionMasker(graphs.interactions, 0.3, True, 0, 0.5),
        np.flatnonzero(graphs.interactions.sum(axis=1))[:8],
    )
    set_seed()
    targets = to_dense(sample_targets(graphs.interactions, users, 0.3, spawn_rng())[0])
    set_seed()
    network.masker = masker
    loss = network.loss(Batch(*3 * [torch.from_numpy(users)]))

    unmasked = to_dense(graphs.interactions)
    unmasked[users] -= targets
    is_excluded = unmasked[users].bool() | (torch.arange(unmasked.shape[1]) == 0)
    weights = targets / targets.sum(1, keepdim=True).sqrt()

    def compute_cross_entropy(scores):
        return -(weights * scores[users].masked_fill(is_excluded, -1e9).log_softmax(1)).sum() / weights.sum()

    embedding_scores, regressed = compute_reference_scores(network, graphs, unmasked, training=True)
    expected = compute_cross_entropy(
        embedding_scores + regressed
    ) + network.settings.embedding_loss_weight * compute_cross_entropy(embedding_scores)
    assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(value, list(network.parameters())) for value in (loss, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_fold_in_of_a_training_user_reproduces_their_scores():
    network, graphs = build_network_and_graphs()
    users = np.array([2, 5, 7])
    with torch.no_grad():
        fold_in_scorer = network.encode_fold_in_users(
            network(), graphs.interactions[users], network.friends[users]
        )
        assert_close(fold_in_scorer.scores(torch.arange(3)), network.encode().scores(torch.tensor(users)))


def test_no_parameter_has_a_user_dimension():
    network, graphs = build_network_and_graphs()
    assert all(graphs.interactions.shape[0] not in weights.shape for weights in network.parameters())


def test_regression_selects_the_most_popular_items_with_two_users():
    interactions = sp.csr_array(
        np.array([[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 1]], "f4")
    )
    assert ItemRegression.fit(interactions, 2, 1.0).items.tolist() == [3, 4]
    assert ItemRegression.fit(interactions, 9, 1.0).items.tolist() == [2, 3, 4]

"""ChebyCF against its filter, written out with dense matrices."""

import numpy as np
import pytest
import torch
from model_helpers import make_graphs, make_random_pairs, to_csr
from numpy.testing import assert_allclose

from recbole_h2o.models.chebycf import ChebyCF
from recbole_h2o.ops.scoring import Profile

SMALL_SETTINGS = {"order": 8, "flatness": 1.5, "ideal_rank": 6, "ideal_weight": 0.2, "degree_power": 0.4}
# With more users than items, the filter is stored as a table.
SHAPES = [(60, 90), (90, 60)]


def fit_model(pairs, **overrides):
    model = ChebyCF(ChebyCF.Settings(**SMALL_SETTINGS | overrides), make_graphs(pairs))
    model.set_fitted(model.fit())
    return model


def build_reference_filter(pairs, settings):
    user_degrees, item_degrees = (pairs.sum(axis).clip(min=1) for axis in (1, 0))
    normalised = np.diag(user_degrees**-0.5) @ pairs @ np.diag(item_degrees**-0.5)
    identity, term_count = np.eye(pairs.shape[1]), settings.order + 1
    rescaled_laplacian = 2 * (identity - normalised.T @ normalised) - identity

    angles = (np.arange(term_count) + 0.5) * np.pi / term_count
    nodes = np.cos(angles).round(12)
    plateau = np.where(nodes < 0, 0.5, -0.5) * np.abs(nodes) ** settings.flatness + 0.5
    coefficients = [(2 if k else 1) / term_count * plateau @ np.cos(k * angles) for k in range(term_count)]
    terms = [identity, rescaled_laplacian]
    while len(terms) < term_count:
        terms.append(2 * rescaled_laplacian @ terms[-1] - terms[-2])
    chebyshev = sum(coefficient * term for coefficient, term in zip(coefficients, terms, strict=True))

    eigenvectors = np.linalg.svd(normalised)[2][: min(settings.ideal_rank, np.linalg.matrix_rank(normalised))]
    graph_filter = chebyshev + settings.ideal_weight * eigenvectors.T @ eigenvectors
    return (
        np.diag(item_degrees**-settings.degree_power)
        @ graph_filter
        @ np.diag(item_degrees**settings.degree_power)
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"order": 1},
        {"order": 15, "flatness": 6},
        {"ideal_rank": 0},
        {"ideal_rank": 40},
        {"ideal_rank": 512},
        {"ideal_weight": 0, "degree_power": 0},
    ],
    ids=str,
)
def test_scores_match_the_dense_filter(shape, overrides, monkeypatch):
    monkeypatch.setattr("recbole_h2o.ops.spectrum.get_chunk_size", lambda *_, **__: 25)
    pairs = make_random_pairs(*shape, 0.1)
    model = fit_model(pairs, **overrides)
    expected, users = pairs @ build_reference_filter(pairs, model.settings), torch.arange(len(pairs))
    assert_allclose(model.encode().scores(users), expected, atol=2e-3)
    candidates = torch.randint(shape[1], (len(users), 5))
    scores = model.encode().score_candidates(users, candidates)
    assert_allclose(scores, np.take_along_axis(expected, candidates.numpy(), axis=1), atol=2e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_fold_in_scores_match_the_dense_filter(shape):
    pairs = make_random_pairs(*shape, 0.1)
    model, history = fit_model(pairs), np.isin(np.arange(shape[1]), [2, 3, 11])[None]
    no_users = to_csr(np.zeros((1, shape[0])))
    scores = model.newcomer_scores(model.encode(), Profile(to_csr(history), no_users, no_users))
    assert_allclose(scores, history @ build_reference_filter(pairs, model.settings), atol=2e-3)


def test_steep_filter_does_not_magnify_the_eigenvector_error():
    pairs = make_random_pairs(300, 400, 0.02)
    model = fit_model(pairs, order=24, flatness=20, ideal_rank=96, ideal_weight=0)
    scores = model.encode().scores(torch.arange(len(pairs)))
    assert_allclose(scores, pairs @ build_reference_filter(pairs, model.settings), atol=2e-3)


def test_scores_match_the_dense_filter_on_disjoint_cliques():
    pairs = np.pad(np.kron(np.eye(4), np.ones((5, 7))), 1).astype(bool)
    model = fit_model(pairs)
    scores = model.encode().scores(torch.arange(len(pairs)))
    assert_allclose(scores, pairs @ build_reference_filter(pairs, model.settings), atol=2e-3)

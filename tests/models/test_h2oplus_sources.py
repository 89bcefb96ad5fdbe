"""H2OPlus's embedding sources and its regression over all items, against dense references."""

import numpy as np
import pytest
import torch
from model_helpers import make_graphs, make_random_pairs, make_settings, set_seed, to_csr
from numpy.testing import assert_allclose
from simulated_gpu import HostRandomMode
from torch.testing import assert_close

from recbole_h2o.models.h2oplus import H2OPlus
from recbole_h2o.models.h2oplus.pipeline import FeaturePipeline, fit_sources
from recbole_h2o.models.h2oplus.sources import embedding_base, lightgcn
from recbole_h2o.models.h2oplus.sources.base import GraphStatistics, UserBatch
from recbole_h2o.ops import regression
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.ops.spectrum import NormalizedGraph

USER_COUNT, ITEM_COUNT, CPU = 40, 50, torch.device("cpu")
PAIRS = make_random_pairs(USER_COUNT, ITEM_COUNT, 0.3)
GRAPHS = make_graphs(PAIRS)
SETTINGS = {"candidates": 8, "spectral_rank": 0, "als_factors": 0, "ranker_lists": 5}
SETTINGS |= {"embeddings_below": None, "embedding_size": 6, "embedding_passes": 2}
SETTINGS |= {"lightgcn_steps": 2, "regression_neighbours": 9}


def fit_model(graphs=GRAPHS, **overrides):
    set_seed()
    model = H2OPlus(make_settings("H2OPlus", **SETTINGS | overrides), graphs)
    model.set_fitted(model.fit())
    return model.eval()


@pytest.fixture(scope="module")
def model():
    return fit_model()


def compute_outputs(model, source_name):
    """Return the source, all users, their candidates, and the source's pair features."""
    pipeline = model.ranker.pipeline
    (source,) = (source for source in pipeline.sources if source.name == source_name)
    users = pipeline.build_user_batch(GRAPHS.interactions, GRAPHS.friends)
    candidates = pipeline.select_candidates(users)
    return source, users, candidates.items, source.compute_features(users, candidates).pair


def assert_features_match(features, expected, items):
    assert set(features) == set(expected)
    for name, values in expected.items():
        expected_values = np.take_along_axis(values, items, axis=1)[items > 0]
        assert expected_values.any()
        assert_allclose(features[name][items > 0], expected_values, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("solver_steps", "tolerance"), [(30, 1e-6), (regression._SOLVER_STEPS, 1e-4)])
def test_sparse_regression_matches_the_closed_form(monkeypatch, solver_steps, tolerance):
    monkeypatch.setattr(regression, "_SOLVER_STEPS", solver_steps)
    monkeypatch.setattr(regression, "get_chunk_size", lambda *_: 16)
    gram = PAIRS.T * PAIRS.sum(axis=1).clip(min=1) ** -0.25 @ PAIRS
    precision = np.linalg.inv(gram + np.diag(25 + 0.6 * gram.diagonal()))
    expected = np.eye(ITEM_COUNT) - precision / precision.diagonal()
    weights = regression.fit_sparse_regression(GRAPHS.interactions, 999, CPU).toarray()
    assert_allclose(weights, expected, atol=tolerance)

    pruned = regression.fit_sparse_regression(GRAPHS.interactions, 5, CPU).toarray()
    assert ((pruned != 0).sum(axis=1) == 5 * PAIRS.any(axis=0)).all()
    assert_allclose(pruned, weights * (pruned != 0))
    assert (np.sort(abs(pruned))[:, -5] > 0.8 * np.sort(abs(weights))[:, -5] - 1e-9).all()


def test_regression_votes_and_features_match_the_equations(model):
    source, users, items, features = compute_outputs(model, "full regression")
    terms = PAIRS[:, :, None] * regression.fit_sparse_regression(GRAPHS.interactions, 9, CPU).toarray()
    expected = {
        "sum": terms.sum(axis=1),
        "positive sum": terms.clip(min=0).sum(axis=1),
        "squares": np.linalg.norm(terms.clip(min=0), axis=1),
        "max": terms.max(axis=1),
    }
    assert_features_match(features, expected, items)
    vote_matrix, sums = source.build_vote_matrix(), expected["positive sum"]
    votes = source.compute_voter_weights(users, vote_matrix.sum(axis=1), None) @ vote_matrix
    assert_allclose(votes.toarray(), sums / sums.sum(axis=1, keepdims=True).clip(1e-30), atol=1e-6)


def test_propagation_sums_lightgcn_layers():
    graph, embeddings = NormalizedGraph(GRAPHS.interactions), torch.randn(USER_COUNT + ITEM_COUNT, 3)
    adjacency = np.block([[np.zeros((USER_COUNT,) * 2), PAIRS], [PAIRS.T, np.zeros((ITEM_COUNT,) * 2)]])
    scales = adjacency.sum(axis=1).clip(min=1) ** -0.5
    adjacency = scales[:, None] * adjacency * scales
    expected = sum(np.linalg.matrix_power(adjacency, power) for power in (1, 2, 3)) @ embeddings.numpy()
    inputs, items = lightgcn.propagate_embeddings(graph, *embeddings.split([USER_COUNT, ITEM_COUNT]))
    assert_allclose(torch.cat([graph @ inputs, items]), expected, atol=1e-5)


def test_lightgcn_learns_to_rank_the_training_items_first():
    set_seed()
    settings = make_settings("H2OPlus", lightgcn_steps=25, embedding_size=32)
    fitted = lightgcn.SoftmaxLightGCN.fit(GRAPHS, settings, CPU)
    source = lightgcn.SoftmaxLightGCN(GraphStatistics(GRAPHS), settings, fitted)
    queries = source.build_queries(UserBatch(GRAPHS.interactions, GRAPHS.interactions, GRAPHS.friends))
    users = np.flatnonzero(PAIRS.sum(axis=1) > 5)
    top_items = (queries @ source.keys.T)[users].topk(3).indices.numpy()
    assert PAIRS[users[:, None], top_items].mean() > 0.9


@pytest.mark.parametrize("source_name", ["embeddings", "graph embeddings"])
def test_embedding_features_match_the_equations(model, source_name):
    source, users, items, features = compute_outputs(model, source_name)
    queries, keys = source.build_queries(users).double().numpy(), source.keys.double().numpy()
    logits, vectors = queries @ keys.T, keys[:, :6]
    cosines = PAIRS[:, :, None] * (vectors @ vectors.T).clip(min=0)
    expected = {
        "probability": np.exp(logits / 2),
        "cosine": queries[:, :6]
        @ vectors.T
        / np.linalg.norm(queries[:, :6], axis=1, keepdims=True).clip(1e-9),
        "max": cosines.max(axis=1),
        "soft max": np.log1p(np.expm1(10 * cosines).sum(axis=1)),
    }
    assert_features_match(features, expected, items)


def test_embeddings_vote_for_their_best_new_items(model):
    source, users, _, _ = compute_outputs(model, "embeddings")
    logits, has_votes = (source.build_queries(users) @ source.keys.T).double().numpy(), PAIRS.any(axis=1)
    probabilities = np.exp(logits) * ~PAIRS * PAIRS.any(axis=0)
    probabilities *= probabilities > np.sort(probabilities)[:, [-9]]
    expected_votes = probabilities / probabilities.sum(axis=1, keepdims=True).clip(1e-30) * has_votes[:, None]
    assert_allclose(source.compute_voter_weights(users, None, has_votes).toarray(), expected_votes, atol=1e-5)


def test_long_histories_are_sampled_evenly():
    histories = to_csr(np.arange(9) > np.array([[0], [6], [9]]))
    padded = embedding_base._pad_histories(histories, np.array([4, 2, 0]))
    assert padded.tolist() == [[1, 3, 5, 7], [7, 8, 0, 0], [0, 0, 0, 0]]


def test_base_score_is_a_tenth_of_the_logit_and_needs_no_epochs(model):
    source, users, _, _ = compute_outputs(model, "embeddings")
    is_seen = torch.from_numpy(PAIRS.any(axis=0))
    base_scores = model.encode().base.scores(torch.arange(USER_COUNT))
    assert_close(base_scores[:, is_seen], 0.1 * source.build_queries(users) @ source.keys[is_seen].T)
    assert not list(model.parameters()) and not model.state_dict()


@pytest.mark.parametrize("allowed", [np.ones(ITEM_COUNT, dtype=bool), np.arange(ITEM_COUNT) % 3 == 0])
def test_fold_in_scores_match_and_explanations_sum_to_them(model, allowed):
    encoded, items = model.encode().among(allowed), torch.from_numpy(np.flatnonzero(PAIRS.any(axis=0)))
    history, friends, identity = (
        GRAPHS.interactions[[2]],
        GRAPHS.friends[[2]],
        to_csr(np.eye(USER_COUNT)[[2]]),
    )
    assert friends.nnz
    assert_close(
        model.newcomer_scores(encoded, Profile(history, friends, identity)), encoded.scores(torch.tensor([2]))
    )
    for profile in (
        Profile(history, friends, identity),
        Profile(GRAPHS.interactions[[0]], friends, identity),
    ):
        parts = model.explain(encoded, profile, items)
        totals = sum(part.contributions.sum(dim=1) for part in parts)
        assert_close(totals, model.newcomer_scores(encoded, profile)[0, items], atol=1e-4, rtol=0)
        assert {"embeddings", "graph embeddings", "full regression"} < {part.source for part in parts}


def test_embeddings_are_not_fitted_without_a_ranker():
    assert not any(key.startswith("embeddings.") for key in fit_model(candidates=0).fitted)


def test_folds_get_no_embeddings_if_only_they_are_below_the_threshold():
    mean_degree = PAIRS.sum() / PAIRS.any(axis=0).sum()
    model = fit_model(embeddings_below=0.95 * mean_degree, lightgcn_steps=0)
    assert "embeddings" not in {source.name for source in model.ranker.pipeline.sources}
    assert model.encode().scores(torch.arange(USER_COUNT)).isfinite().all()


@pytest.mark.parametrize("pairs", [np.eye(6)[::-1], np.ones((6, 6))])
def test_degenerate_data_gives_finite_scores(pairs):
    pairs = pairs.astype(bool)
    pairs[0] = pairs[:, 0] = False
    assert fit_model(make_graphs(pairs)).encode().scores(torch.arange(6)).isfinite().all()


def test_scores_of_one_fit_agree_between_devices(model, gpu):
    device_model = H2OPlus(model.settings, GRAPHS).to(gpu).eval()
    device_model.set_fitted({name: tensor.to(gpu) for name, tensor in model.fitted.items()})
    assert device_model.ranker.network.output.device == gpu
    users = torch.arange(USER_COUNT)
    assert_close(
        device_model.encode().scores(users.to(gpu)).cpu(), model.encode().scores(users), rtol=1e-3, atol=1e-3
    )


def test_features_agree_between_devices(gpu):
    settings = make_settings("H2OPlus", **SETTINGS | {"embedding_passes": 1, "lightgcn_steps": 1})

    def compute_features(device):
        set_seed()
        fitted = fit_sources(GRAPHS, settings, device)
        assert fitted["lightgcn.keys"].device == fitted["regression.precision"].device == device
        pipeline = FeaturePipeline(GRAPHS, settings, fitted)
        return pipeline.build_candidate_batch(GRAPHS.interactions, GRAPHS.friends).features

    with HostRandomMode():
        assert_close(compute_features(gpu), compute_features(CPU), rtol=1e-2, atol=1e-2)

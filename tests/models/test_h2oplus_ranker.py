"""H2OPlus's candidates, features and residuals, against dense implementations of docs/h2oplus.md."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import make_graphs, make_prepared_data, make_random_pairs, make_settings, set_seed, to_csr
from numpy.testing import assert_allclose
from torch.testing import assert_close

from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.inference.request import Request
from recbole_h2o.models.h2oplus import H2OPlus
from recbole_h2o.models.h2oplus.folds import iter_folds
from recbole_h2o.models.h2oplus.network import (
    RankerNetwork,
    TrainingQueries,
    build_training_queries,
    sample_columns,
    train_network,
)
from recbole_h2o.models.h2oplus.pipeline import FeaturePipeline, fit_sources
from recbole_h2o.models.h2oplus.sources import SOURCE_TYPES, base, factors, spectrum
from recbole_h2o.models.h2oplus.sources.similar_users import SimilarUsers
from recbole_h2o.models.ials import IALS, compute_whitening
from recbole_h2o.ops import neighbours
from recbole_h2o.ops.neighbours import keep_top_k, sample_row_entries
from recbole_h2o.ops.ranking import select_top_k
from recbole_h2o.ops.scoring import Profile, Query
from recbole_h2o.runtime.threads import limit_threads

USER_COUNT, ITEM_COUNT = 70, 90
SMALL_SETTINGS = {"candidates": 12, "item_neighbours": 9, "user_neighbours": 7, "second_hop_items": 4}
SMALL_SETTINGS |= {"spectral_rank": 16, "als_factors": 4, "ranker_lists": 70, "embedding_size": 4}
SMALL_SETTINGS |= {"embedding_passes": 0}
PAIRS = make_random_pairs(USER_COUNT, ITEM_COUNT, 0.2)
GRAPHS = make_graphs(PAIRS)
ALL_USERS = torch.arange(USER_COUNT)
CPU = torch.device("cpu")


def keep_top_k_dense(values, k):
    """Zero each entry that does not exceed both 0 and its row's (k + 1)-th largest value."""
    thresholds = [max([0, *sorted(row, reverse=True)[k : k + 1]]) for row in values]
    return values * (values > np.array(thresholds)[:, None])


def divide_safely(values, totals):
    return values / np.maximum(totals, 1e-12)


def fit_model(graphs=GRAPHS, **overrides):
    set_seed()
    model = H2OPlus(make_settings("H2OPlus", **SMALL_SETTINGS | overrides), graphs)
    model.set_fitted(model.fit())
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module", params=[0, 99], ids=["spectrum", "embeddings"])
def model(request):
    return fit_model(embeddings_below=request.param)


def make_profile(user):
    return Profile(GRAPHS.interactions[[user]], GRAPHS.friends[[user]], to_csr(np.eye(USER_COUNT)[[user]]))


@given(number=st.integers(0, 9999), k=st.integers(0, 9))
def test_top_k_and_sampling_match_dense_references(number, k):
    values = np.random.RandomState(number).randint(-2, 6, (5, 8)) / 4
    assert_allclose(keep_top_k(to_csr(values), k).toarray(), keep_top_k_dense(values, k))
    ranked = neighbours.rank_top_k(to_csr(values), k)
    for row, ranked_values in zip(values, np.split(ranked.data, ranked.indptr[1:-1]), strict=True):
        assert ranked_values.tolist() == sorted(row[row > 0], reverse=True)[:k]
    sample = sample_row_entries(to_csr(values > 0), k).toarray()
    assert (sample.sum(axis=1) == np.minimum((values > 0).sum(axis=1), k)).all()
    assert (sample <= (values > 0)).all()


def test_votes_and_features_match_the_equations(monkeypatch):
    monkeypatch.setattr(factors, "_FOLD_IN_STEPS", 8)
    monkeypatch.setattr(spectrum, "_SUBSPACE_ITERATIONS", 8)
    monkeypatch.setattr(factors, "_PENALTY", 1.0)
    set_seed()
    settings = make_settings("H2OPlus", **SMALL_SETTINGS)
    fitted = fit_sources(GRAPHS, settings, CPU)
    pipeline = FeaturePipeline(GRAPHS, settings, fitted)
    users = pipeline.build_user_batch(GRAPHS.interactions, GRAPHS.friends)
    candidates = pipeline.select_candidates(users)
    items, candidate_votes = candidates.items, candidates.unfiltered_votes

    interactions, friends = PAIRS.astype(float), GRAPHS.friends.toarray()
    item_degrees, user_degrees = (
        interactions.sum(axis=0).clip(min=1),
        interactions.sum(axis=1).clip(min=1)[:, None],
    )
    weighted_histories = interactions / user_degrees**0.5
    item_cosines = keep_top_k_dense(
        interactions.T
        @ weighted_histories
        / np.outer(item_degrees, item_degrees) ** 0.5
        * (1 - np.eye(ITEM_COUNT)),
        9,
    )
    overlaps = interactions / item_degrees**0.5 @ interactions.T
    user_cosines = divide_safely(overlaps, np.outer(overlaps.diagonal(), overlaps.diagonal()) ** 0.5)
    user_cosines = keep_top_k_dense(
        user_cosines * (interactions @ interactions.T < interactions.sum(axis=1)), 7
    )

    def normalize_rows(values):
        return divide_safely(values, values.sum(axis=1, keepdims=True))

    votes = normalize_rows(
        (normalize_rows(user_cosines**1.5) + 0.1 * normalize_rows(friends))
        @ weighted_histories
        / item_degrees**0.1
    )
    votes += 0.7 * normalize_rows(interactions @ item_cosines * item_degrees**0.2)
    votes += (
        1e-6
        * normalize_rows(keep_top_k_dense(interactions.sum(axis=0)[None], 24))
        * votes.any(axis=1, keepdims=True)
    )
    assert_allclose(candidate_votes.toarray(), keep_top_k_dense(votes * (1 - interactions), 12), rtol=1e-4)

    basis, values = fitted["spectrum.basis"].numpy(), fitted["spectrum.values"].numpy()
    normalised = weighted_histories / item_degrees**0.5
    assert_allclose(values, np.linalg.eigvalsh(normalised.T @ normalised)[:-17:-1], rtol=0.01)
    projections, keys = interactions / item_degrees**0.4 @ basis, basis.T * item_degrees**0.4
    vectors = fitted["als.items"].double().numpy()
    user_factors = [
        np.linalg.solve(np.eye(4) + 19 * vectors.T * row @ vectors, 20 * row @ vectors)
        for row in interactions
    ]
    memberships = normalize_rows(GRAPHS.categories.toarray())
    lifts = (
        interactions @ memberships * interactions.sum() / (interactions.sum(axis=0) @ memberships + 1) + 3
    ) / (interactions.sum(axis=1)[:, None] + 3)
    user_terms, item_terms = user_cosines[:, :, None] * interactions, interactions[:, :, None] * item_cosines
    roots, seeds = item_degrees[:, None] ** 0.5, keep_top_k_dense(candidate_votes.toarray(), 4)
    expected = {
        ("first stage", "votes"): votes,
        ("similar users", "count"): (user_terms > 0).sum(axis=1),
        ("similar users", "sum"): user_cosines @ weighted_histories,
        ("similar users", "squares"): (user_terms**2).sum(axis=1),
        ("similar users", "fourth powers"): (user_terms**4).sum(axis=1) ** 0.5,
        ("similar users", "max"): user_terms.max(axis=1),
        ("similar items", "count"): (item_terms > 0).sum(axis=1),
        ("similar items", "sum"): item_terms.sum(axis=1),
        ("similar items", "squares"): np.linalg.norm(item_terms, axis=1),
        ("similar items", "max"): item_terms.max(axis=1),
        ("similar items", "probability sum"): (item_terms / roots).sum(axis=1),
        ("similar items", "max probability"): (item_terms / roots).max(axis=1),
        ("similar items", "max reverse probability"): (item_terms * roots).max(axis=1),
        ("second hop", "sum"): seeds @ item_cosines,
        ("second hop", "from rare items"): seeds @ (item_cosines / roots),
        ("second hop", "from friends"): keep_top_k_dense((friends @ weighted_histories).astype("f4"), 4)
        @ item_cosines,
        ("friends", "count"): friends @ interactions,
        ("friends", "sum"): friends @ weighted_histories,
        ("categories", "lift"): lifts @ memberships.T,
        ("spectrum", "low rank"): projections[:, :1] @ keys[:1],
        ("spectrum", "middle rank"): projections[:, :4] @ keys[:4],
        ("spectrum", "full rank"): projections @ keys,
        ("spectrum", "weighted"): projections * values @ keys,
        ("spectrum", "cosine"): divide_safely(projections @ basis.T, np.linalg.norm(basis, axis=1)),
        ("factors", "score"): user_factors @ vectors.T,
        ("factors", "cosine"): divide_safely(user_factors @ vectors.T, np.linalg.norm(vectors, axis=1)),
    }
    actual = {
        (source.name, name): values
        for source in pipeline.sources
        for name, values in source.compute_features(users, candidates).pair.items()
    }
    assert set(actual) == {*expected, ("regression", "score")}
    for key, feature in expected.items():
        expected_values = np.take_along_axis(feature, items, axis=1)[items > 0]
        assert expected_values.any()
        assert_allclose(actual[key][items > 0], expected_values, rtol=1e-3, atol=1e-5, err_msg=str(key))


def test_training_features_are_computed_without_the_targets():
    settings = make_settings("H2OPlus", **SMALL_SETTINGS)
    set_seed()
    (fold,) = iter_folds(GRAPHS, USER_COUNT)
    fold_graphs, users = fold.graphs, fold.users
    set_seed()
    features, _, targets = map(torch.cat, zip(*build_training_queries(fold, settings, CPU), strict=True))

    is_masked = PAIRS & (fold_graphs.interactions.toarray() == 0)
    assert is_masked.sum() / PAIRS.sum() == pytest.approx(0.2, abs=0.02)
    set_seed()
    reference_graphs = make_graphs(PAIRS & ~is_masked)
    pipeline = FeaturePipeline(reference_graphs, settings, fit_sources(reference_graphs, settings, CPU))
    batch = pipeline.build_candidate_batch(
        reference_graphs.interactions[users], reference_graphs.friends[users]
    )
    is_target = torch.from_numpy(is_masked[users]).gather(1, batch.items)
    assert_close(features, batch.features[is_target.any(dim=1)])
    assert_close(targets > 0, is_target[is_target.any(dim=1)])


def test_scores_do_not_depend_on_the_thread_count(model, monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_BLOCK_ENTRIES", 5000)
    scorer = model.encode().among(np.ones(ITEM_COUNT, dtype=bool))
    single_threaded = scorer.scores(ALL_USERS)
    with limit_threads(2):
        assert_close(scorer.scores(ALL_USERS), single_threaded)
        assert torch.get_num_threads() == 2


def test_network_learns_which_feature_marks_the_targets():
    set_seed()
    features = 5 + 9 * torch.randn(400, 10, 3)
    targets = torch.nn.functional.one_hot(features[..., 1].argmax(dim=1), 10).float()
    network = RankerNetwork(3, has_timestamps=False)
    train_network(network, TrainingQueries(features, torch.ones(400, 10, dtype=torch.bool), targets), 10)
    assert (network(features).argmax(dim=1) == targets.argmax(dim=1)).float().mean() > 0.9


def test_sampled_columns_give_unbiased_sums():
    set_seed()
    priorities = torch.tensor([4, 0.3, 0, 0.2, 0.2, 0.1, 0.1]).expand(20_000, -1)
    for sample_size, tolerance in [(3, 0.1), (7, 0)]:
        columns, multipliers = sample_columns(priorities, sample_size)
        means = torch.zeros(priorities.shape).scatter_add_(1, columns, multipliers).mean(dim=0)
        assert_close(means, (priorities[0] > 0).float(), atol=tolerance, rtol=0)


def test_factors_are_those_of_ials():
    set_seed()
    (actual,) = factors.Factors.fit(GRAPHS, make_settings("H2OPlus", als_factors=4), CPU).values()
    settings = make_settings("IALS", embedding_size=4, reg_weight=60, alpha=19, sweeps=5, solver_steps=2)
    set_seed()
    fitted = IALS(settings, GRAPHS).fit()
    assert_close(actual, fitted["items"] @ compute_whitening(fitted["gram"])[1].T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("k", [1, 4, 30])
@pytest.mark.parametrize("seen", ["exclude", "include"])
@pytest.mark.parametrize("allowed", [None, np.arange(ITEM_COUNT) % 3 == 1])
def test_lists_from_shortlists_equal_those_from_all_scores(model, k, seen, allowed):
    pipeline = InferencePipeline(make_prepared_data(PAIRS, side_information=True), model, model.encode)
    users = np.r_[np.arange(USER_COUNT - 1, 0, -1), 5]
    seen_items, excluded = (to_csr(make_random_pairs(len(users), ITEM_COUNT, 0.2, seed)) for seed in (1, 2))
    request = Request(
        users, seen_items, allowed_items=allowed, query=Query(None, seen), excluded_items=excluded
    )
    (actual,) = pipeline.iter_top_k(request, k, len(users))
    scores, items = select_top_k(pipeline.compute_scores(request), k, torch.from_numpy(users))
    assert_close(actual.scores, scores)
    assert torch.equal(actual.items, items)


def test_score_is_the_base_score_plus_the_residual(model):
    batch = model.ranker.pipeline.build_candidate_batch(GRAPHS.interactions, GRAPHS.friends)
    expected = model.catalogue.encode().scores(ALL_USERS)
    for user, (items, logits) in enumerate(
        zip(batch.items, model.ranker.network(batch.features), strict=True)
    ):
        items, logits = items[items > 0], logits[items > 0]
        assert not PAIRS[user, items].any()
        expected[user, items] += (logits - logits.mean()).clamp(min=0)
    assert_close(model.encode().scores(ALL_USERS), expected)
    assert_close(
        model.encode().score_candidates(ALL_USERS, torch.arange(ITEM_COUNT).expand(USER_COUNT, -1)), expected
    )


@pytest.mark.parametrize("allowed", [None, np.arange(ITEM_COUNT) % 3 == 0])
def test_residuals_do_not_depend_on_the_block_size(model, monkeypatch, allowed):
    together = model.ranker.compute_residuals(GRAPHS.interactions, GRAPHS.friends, allowed)
    monkeypatch.setattr(neighbours, "_MAX_BLOCK_ENTRIES", 1)
    assert_close(model.ranker.compute_residuals(GRAPHS.interactions, GRAPHS.friends, allowed), together)


def test_item_filter_keeps_the_scores_above_its_cutoff_and_raises_no_other_above_it():
    scorer, allowed = fit_model(embeddings_below=0).encode(), np.arange(ITEM_COUNT) % 3 == 1
    unfiltered, filtered = (side.scores(ALL_USERS)[:, allowed] for side in (scorer, scorer.among(allowed)))
    is_above = unfiltered > scorer.get_filter_cutoff()
    assert is_above.any() and (filtered > unfiltered).any()
    assert_close(filtered[is_above], unfiltered[is_above])
    assert (filtered[~is_above] <= scorer.get_filter_cutoff()).all()


def test_item_filter_adds_candidates_and_changes_no_feature(model):
    history, friends = GRAPHS.interactions[[3]], GRAPHS.friends[[3]]
    unfiltered = model.ranker.pipeline.build_candidate_batch(history, friends)
    allowed = np.ones(ITEM_COUNT, dtype=bool)
    allowed[unfiltered.items[0, :9]] = False
    filtered = model.ranker.pipeline.build_candidate_batch(history, friends, allowed)
    assert filtered.items.all() and allowed[filtered.items].sum() == unfiltered.items.numel()
    assert_close(filtered.features[filtered.is_unfiltered], unfiltered.features[0])

    encoded = model.encode().among(allowed)
    residuals = encoded.scores(torch.tensor([3])) - encoded.base.scores(torch.tensor([3]))
    assert set(residuals[0].nonzero()[:, 0].tolist()) - set(unfiltered.items[0].tolist())


def test_filter_to_items_with_a_residual_keeps_their_scores(model):
    for user in torch.arange(1, 20).split(1):
        encoded = model.encode()
        scores = encoded.scores(user)[0]
        has_residual = scores > encoded.base.scores(user)[0]
        assert has_residual.sum() > 1
        assert_close(encoded.among(has_residual.numpy()).scores(user)[0][has_residual], scores[has_residual])


def test_user_without_votes_gets_no_residual(model):
    unseen_item, no_friends = to_csr(np.eye(ITEM_COUNT)[[-1]]), to_csr(np.zeros((1, USER_COUNT)))
    assert not model.ranker.compute_residuals(unseen_item, no_friends, None)[1].any()


def test_user_is_not_their_own_neighbour_when_item_users_are_sampled(monkeypatch):
    for module in (base, neighbours):
        monkeypatch.setattr(module, "MAX_USERS_PER_ITEM", 8)
    pipeline = fit_model().ranker.pipeline
    (source,) = (source for source in pipeline.sources if isinstance(source, SimilarUsers))
    similar = source.find_neighbours(pipeline.build_user_batch(GRAPHS.interactions, GRAPHS.friends))
    assert similar.nnz and not similar.diagonal().any()


def test_item_ids_do_not_decide_which_items_are_regressed():
    regressed = np.isin(np.arange(ITEM_COUNT), fit_model(regression_items=40).fitted["regression.items"])
    assert 30 < regressed.sum() <= 40
    assert PAIRS.sum(axis=0)[regressed].min() > PAIRS.sum(axis=0)[~regressed].max()


@pytest.mark.parametrize("allowed", [np.ones(ITEM_COUNT, dtype=bool), np.arange(ITEM_COUNT) % 3 == 0])
def test_fold_in_scores_and_explanations_match_a_training_user(model, allowed):
    encoded, items = model.encode().among(allowed), torch.arange(1, ITEM_COUNT - 1)
    for user in (2, 5):
        scores = encoded.scores(torch.tensor([user]))
        assert_close(model.newcomer_scores(encoded, make_profile(user)), scores)
        parts = model.explain(encoded, make_profile(user), items)
        assert_close(
            sum(part.contributions.sum(dim=1) for part in parts), scores[0, items], atol=1e-4, rtol=0
        )
        (friend_part,) = (part for part in parts if part.source == "friends")
        assert (friend_part.contributions.numpy() <= 99 * PAIRS[friend_part.via][:, items].T).all()


@pytest.mark.parametrize(("threshold", "has_parameters"), [(None, True), (0, False), (2, False), (2.1, True)])
def test_embeddings_are_trained_only_below_the_degree_threshold(threshold, has_parameters):
    pairs = np.zeros((5, 9), dtype=bool)
    pairs[1, 1] = pairs[1:4, 2] = True  # Items with no interaction do not count, so the mean is 2.
    model = H2OPlus(
        make_settings("H2OPlus", embeddings_below=threshold, embedding_passes=0), make_graphs(pairs)
    )
    assert bool(list(model.parameters())) == has_parameters


DISABLED_SOURCES = dict.fromkeys(
    ["item_neighbours", "user_neighbours", "spectral_rank", "als_factors", "regression_items"], 0
)


@pytest.mark.parametrize("overrides", [{}, DISABLED_SOURCES], ids=["all sources", "none"])
@pytest.mark.parametrize("pairs", [np.eye(6)[::-1], np.ones((6, 6)), np.eye(6)[[1]].T * np.ones(6)])
def test_degenerate_data_gives_finite_scores(pairs, overrides):
    pairs = pairs.astype(bool)
    pairs[0] = pairs[:, 0] = False
    model = fit_model(make_graphs(pairs), embeddings_below=0, **overrides)
    assert model.encode().scores(torch.arange(6)).isfinite().all()


def test_added_source_provides_candidates_features_and_an_explanation(monkeypatch):
    item = int(np.flatnonzero(PAIRS.any(axis=0) & ~PAIRS[2])[0])

    class Promotion(base.Source):
        name = "promotion"

        def build_vote_matrix(self):
            return to_csr(np.eye(ITEM_COUNT)[[item]])

        def compute_voter_weights(self, users, vote_totals, has_votes):
            return to_csr(np.ones((len(has_votes), 1)))

        def compute_features(self, users, candidates):
            return base.Features(pair={"is promoted": np.float32(candidates.items == item)})

    monkeypatch.setattr("recbole_h2o.models.h2oplus.pipeline.SOURCE_TYPES", (*SOURCE_TYPES, Promotion))
    model = fit_model(embeddings_below=0)
    batch = model.ranker.pipeline.build_candidate_batch(GRAPHS.interactions[[2]], GRAPHS.friends[[2]])
    assert batch.items[0, 0] == item
    assert batch.features[0, :, batch.pair_sources.index("promotion")].nonzero().tolist() == [[0]]
    assert model.explain(model.encode(), make_profile(2), batch.items[0])[-1].source == "promotion"

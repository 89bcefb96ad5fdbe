"""Interaction masking, contrastive pair sampling and category hyperedges."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import make_graphs, make_random_pairs, make_settings, to_csr

from recbole_h2o.data.graphs import spawn_rng
from recbole_h2o.models.h2ognn import H2OGNN
from recbole_h2o.ops import hypergraphs
from recbole_h2o.ops.hypergraphs import ContrastSampler, build_category_hyperedges
from recbole_h2o.ops.masking import InteractionMasker, sample_targets
from recbole_h2o.ops.sparse import Edges

CPU = torch.device("cpu")
matrices = st.builds(
    make_random_pairs,
    st.integers(3, 12),
    st.integers(3, 15),
    st.sampled_from([0.1, 0.5, 1]),
    st.integers(0, 99),
)


@given(matrices, st.sampled_from([0, 0.01, 0.3, 0.9]), st.booleans(), st.sampled_from([0, 4]))
def test_a_batch_masks_exactly_its_targets(pairs, ratio, exclude_visible, softmax_items):
    users = np.arange(1, len(pairs), 2)
    masker = InteractionMasker(to_csr(pairs), ratio, exclude_visible, softmax_items)
    batch = masker.sample_batch(torch.from_numpy(users))
    (chunk,), targets, counts = batch.chunks, np.zeros_like(pairs[users]), pairs[users].sum(axis=1)
    targets[chunk.target_users.numpy(), chunk.targets.numpy()] = True
    assert not (targets & ~pairs[users]).any()
    expected_counts = np.minimum(counts, np.maximum(1, np.rint(ratio * counts))) if ratio else counts
    assert np.array_equal(targets.sum(axis=1), expected_counts)

    expected_mask = np.zeros_like(pairs)
    expected_mask[users] = targets & bool(ratio)
    assert np.array_equal(
        Edges(to_csr(pairs)).build_edge_mask(batch.masked_edges).numpy(),
        expected_mask[pairs],
    )
    negatives = batch.negatives.numpy()
    assert negatives.all() and len(set(negatives)) == len(negatives) == min(
        softmax_items or 99, pairs.shape[1] - 1
    )
    expected_indices = np.flatnonzero((pairs[users] if exclude_visible else targets)[:, negatives])
    assert sorted(chunk.excluded_indices[chunk.exclusion_weights > 0].tolist()) == expected_indices.tolist()


def test_every_item_of_a_user_is_masked_equally_often():
    pairs = to_csr(np.tile(np.arange(11) > 0, (3000, 1)))
    targets, _ = sample_targets(pairs, np.arange(3000), 0.3, spawn_rng())
    assert targets.toarray().mean(axis=0)[1:] == pytest.approx(0.3, abs=0.03)


@given(matrices)
def test_pairs_are_inside_then_outside_their_hyperedge(pairs):
    pairs[1, 1:] = True
    hyperedges, anchors = np.nonzero(pairs)
    sampler = ContrastSampler([to_csr(pairs.T), to_csr(pairs)], CPU)
    nodes, is_usable = sampler.sample_nodes(
        torch.tensor(pairs.shape[1] + hyperedges), torch.tensor(anchors), 3
    )
    sizes = pairs.sum(axis=1)[hyperedges]
    assert np.array_equal(is_usable, (sizes > 1) & (sizes < pairs.shape[1] - 1))
    assert np.array_equal(nodes[:, 0], anchors) and nodes.max() < pairs.shape[1]
    nodes = nodes[is_usable].numpy()
    assert (pairs[hyperedges[is_usable.numpy(), None], nodes] == [1, 1, 1, 1, 0, 0, 0]).all()
    assert (nodes[:, 1:] != nodes[:, :1]).all() and nodes.all()


@pytest.mark.parametrize("anchor", [2, 3, 7])
def test_pairs_are_uniform(anchor):
    members = np.isin(np.arange(9), [2, 3, 5, 7])
    nodes, _ = ContrastSampler([to_csr([members])], CPU).sample_nodes(
        torch.tensor([0]), torch.tensor([anchor]), 6000
    )
    inside, outside = (np.bincount(half, minlength=9) / 6000 for half in nodes[0, 1:].chunk(2))
    assert inside == pytest.approx((members & (np.arange(9) != anchor)) / 3, abs=0.025)
    assert outside == pytest.approx((~members & (np.arange(9) > 0)) / 4, abs=0.025)


def test_anchors_are_paired_within_item_and_category_hyperedges():
    # Users 1 and 2 share item 1. User 3 shares only a category hyperedge with user 1.
    pairs = np.zeros((6, 7), dtype=bool)
    pairs[[1, 1, 2, 2, 3, 4], [1, 2, 1, 2, 3, 4]] = True
    hyperedges = np.zeros((6, 6))
    hyperedges[1, [1, 3]] = 1
    settings = make_settings("H2OGNN", contrast_anchors=200, contrast_pairs=1, hide_ratio=0.5)
    graphs = make_graphs(pairs)
    graphs.get_or_compute(("category_hyperedges", settings.category_neighbours), lambda: to_csr(hyperedges))
    network = H2OGNN(settings, graphs)
    batch = network.sample_batch(torch.tensor([1]), 0.5)
    item_nodes, user_nodes = network.sample_contrast_nodes(batch).nodes.numpy()
    (masked,) = batch.chunks[0].targets.tolist()
    assert {tuple(row) for row in item_nodes[:, :2]} == {(masked, 3 - masked)}
    assert {tuple(row) for row in user_nodes[:, :2]} == {(1, 2), (1, 3)}


def compute_category_cosines(graphs):
    profiles = graphs.interactions.toarray() @ graphs.categories.toarray()
    normalized = profiles / np.linalg.norm(profiles, axis=1, keepdims=True).clip(min=1e-9)
    return normalized @ normalized.T


@pytest.mark.parametrize("neighbour_count", [1, 4, 100])
def test_category_hyperedges_match_brute_force(neighbour_count, monkeypatch):
    monkeypatch.setattr(hypergraphs, "_USERS_PER_CHUNK", 7)
    graphs = make_graphs(make_random_pairs(40, 25, 0.12))
    hyperedges, cosines = (
        build_category_hyperedges(graphs, neighbour_count).toarray() > 0,
        compute_category_cosines(graphs),
    )
    assert np.array_equal(hyperedges.diagonal(), cosines.diagonal() > 0)
    np.fill_diagonal(hyperedges, False)
    np.fill_diagonal(cosines, 0)
    for hyperedge, row in zip(hyperedges, cosines, strict=True):
        # Cosines are compared, because ties may be broken either way.
        assert np.sort(row[hyperedge]) == pytest.approx(np.sort(row[row > 0])[-neighbour_count:], abs=1e-5)


def test_blocked_search_finds_similar_users(monkeypatch):
    monkeypatch.setattr(hypergraphs, "_USERS_PER_BLOCK", 30)
    graphs = make_graphs(make_random_pairs(100, 25, 0.2))
    hyperedges, cosines = build_category_hyperedges(graphs, 2).toarray() > 0, compute_category_cosines(graphs)
    assert np.array_equal(hyperedges.sum(axis=1), 3 * (cosines.diagonal() > 0))
    assert cosines[hyperedges & ~np.eye(100, dtype=bool)].mean() > np.quantile(cosines, 0.7)


def test_category_hyperedges_are_empty_without_categories_or_neighbours():
    pairs = make_random_pairs(9, 9)
    assert build_category_hyperedges(make_graphs(pairs, side_information=False), 3).nnz == 0
    assert build_category_hyperedges(make_graphs(pairs), 0).nnz == 0

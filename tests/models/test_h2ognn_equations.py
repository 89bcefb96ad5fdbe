"""H2OGNN against the literal equations: values and gradients."""

from functools import partial

import numpy as np
import pytest
import reference_equations as reference
import torch
from model_helpers import (
    assert_same_function,
    make_graphs,
    make_random_doubles,
    make_random_pairs,
    make_settings,
    randomize_parameters,
    set_seed,
    to_csr,
)
from torch.autograd import gradcheck
from torch.nn.functional import normalize
from torch.testing import assert_close

from recbole_h2o.models import Batch, h2ognn
from recbole_h2o.models.h2ognn import H2OGNN, Channels, ContrastNodes, HeterophilyAttention, Interests
from recbole_h2o.ops import losses, masking, scoring
from recbole_h2o.ops.masking import InteractionMasker
from recbole_h2o.ops.scoring import Encoded, GatedInterests, score_all_items
from recbole_h2o.ops.sparse import Edges

PAIRS = make_random_pairs(9, 11)
USERS = np.flatnonzero(PAIRS.any(axis=1))
REAL_ITEMS = np.arange(11) > 0
SMALL_SETTINGS = {
    "embedding_size": 5, "n_heads": 2, "head_size": 3, "dropout": 0, "mu": 0.7, "n_interests": 3,
    "multi_interest": True, "tau": 0.4, "lambda1": 0.3, "lambda2": 0.6, "beta": 0.9, "contrast_anchors": 5,
    "contrast_pairs": 2, "rescale_interests": True, "hide_ratio": 0.3, "exclude_visible": True,
    "ranking_loss": "softmax", "softmax_items": 0, "correlation_reduction": "mean", "item_residual": False,
    "target_weight_power": 0, "shrinkage": 0, "contrast_mlp": True, "share_outsiders": False,
    "softmax_temperature": 0, "popularity_weight": 0, "input_smoothing": 0,
}  # fmt: skip


def build_network(graphs, **changes):
    settings = make_settings("H2OGNN", **SMALL_SETTINGS | {"category_neighbours": 2} | changes)
    network = randomize_parameters(H2OGNN(settings, graphs))
    return settings, network, network.objective


@pytest.mark.usefixtures("segment_backend")
@pytest.mark.parametrize(
    ("heads", "group_size", "mu", "has_mask"),
    [(1, 1, 0, False), (3, 1, 1.0, False), (2, 1, 2.5, True), (3, 3, 1.0, True)],
)
def test_attention_matches_the_reference(heads, group_size, mu, has_mask):
    layer, users, items = (
        randomize_parameters(HeterophilyAttention(heads, 6 // heads, mu)),
        make_random_doubles(9, 6),
        make_random_doubles(11, 6),
    )
    visible, edge_mask = PAIRS, None
    if has_mask:
        visible = PAIRS & (np.random.random(PAIRS.shape) < 0.7)
        visible[USERS[0]] = False
        edge_mask = torch.tensor(~visible[PAIRS])
    actual = layer(Edges(to_csr(np.kron(np.eye(group_size), PAIRS))), users, items, edge_mask)
    expected = reference.attend_both_sides(layer, visible, users, items, mu)
    assert_same_function(torch.cat(actual), torch.cat(expected), [users, items, *layer.parameters()])


def test_channels_are_two_aggregations_under_shared_attention():
    layer, channels = (
        randomize_parameters(HeterophilyAttention(2, 3, 1.0)),
        randomize_parameters(Channels(2, 3)),
    )
    users, items = make_random_doubles(9, 6), make_random_doubles(11, 6)
    aggregate = partial(reference.attend, PAIRS, users, items, layer.user_side, 1.0)
    homophily = aggregate(lambda head, vector: vector @ channels.to_homophily[head])
    heterophily = aggregate(lambda head, vector: vector @ (torch.eye(3) - channels.to_homophily[head]))
    aggregated, _ = layer(Edges(to_csr(PAIRS)), users, items)
    inputs = [users, items, layer.user_side, channels.to_homophily]
    assert_same_function(torch.stack(channels(aggregated)), torch.stack([homophily, heterophily]), inputs)
    assert_close(sum(channels(aggregated)), aggregated)


def test_absolute_correlation_matches_pearson_and_is_zero_for_a_constant_row():
    first, second = make_random_doubles(6, 5), make_random_doubles(6, 5)
    expected = torch.stack(
        [reference.absolute_correlation(*pair) for pair in zip(first, second, strict=True)]
    )
    assert_same_function(losses.compute_absolute_correlation(first, second), expected, [first, second])
    constant = torch.ones(2, 4, requires_grad=True)
    value = losses.compute_absolute_correlation(constant, torch.randn(2, 4))
    value.sum().backward()
    assert not value.any() and constant.grad.isfinite().all()


def compute_reference_contrast(objective, settings, users, items, sample):
    theta = objective.theta if settings.contrast_mlp else lambda vector: vector
    sides = zip((objective.item_channels, objective.user_channels), (items, users), *sample, strict=True)
    return torch.stack(
        [reference.contrastive_loss(theta, *side, settings.tau, settings.share_outsiders) for side in sides]
    )


@pytest.mark.parametrize(("has_mlp", "share_outsiders"), [(True, False), (False, True)])
def test_contrastive_loss_matches_the_reference(has_mlp, share_outsiders):
    settings, _, objective = build_network(
        make_graphs(PAIRS), contrast_mlp=has_mlp, share_outsiders=share_outsiders
    )
    users, items, nodes = make_random_doubles(9, 6), make_random_doubles(11, 6), torch.randint(9, (2, 4, 7))
    sample = ContrastNodes(nodes, torch.tensor([[True] * 4, [False, True, False, True]]))
    assert_same_function(
        objective.contrastive_loss(users, items, objective.build_channel_matrices(), sample),
        compute_reference_contrast(objective, settings, users, items, sample),
        [users, items, *objective.parameters()],
    )
    assert not objective.contrastive_loss(
        users, items, objective.build_channel_matrices(), ContrastNodes(nodes, nodes[:, :, 0] < 0)
    ).any()


@pytest.mark.parametrize(("count", "rescale"), [(1, True), (3, True), (2, False)])
def test_interest_scores_match_the_reference(count, rescale):
    layer, users, items = (
        randomize_parameters(Interests(4, count, rescale)),
        make_random_doubles(3, 4),
        make_random_doubles(5, 4),
    )
    expected = torch.stack([reference.score_interests(layer, user, items, rescale) for user in users])
    assert_same_function(score_all_items(layer(users), items), expected, [users, items, *layer.parameters()])


@pytest.mark.parametrize("query_count", [1, 4, 6])
def test_scores_do_not_depend_on_chunks(query_count, monkeypatch):
    monkeypatch.setattr(scoring, "get_chunk_size", lambda *_, **__: 3)
    scorer_class = Encoded if query_count == 1 else GatedInterests
    encoded, users = (
        scorer_class(torch.randn(9, query_count, 4), torch.randn(11, 4)),
        torch.tensor([4, 4, 0, 8, 2]),
    )
    expected, candidates = score_all_items(encoded.queries, encoded.items)[users], torch.randint(11, (5, 6))
    assert_close(encoded.scores(users), expected)
    assert_close(encoded.score_candidates(users, candidates), expected.gather(1, candidates))


def get_target_mask(batch):
    targets = np.zeros((len(batch.users), 11), dtype=bool)
    for chunk in batch.chunks:
        targets[chunk.users][chunk.target_users.numpy(), chunk.targets.numpy()] = True
    return targets


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("exclude_visible", [False, True])
@pytest.mark.parametrize(("queries_per_user", "chunk_size"), [(1, 100), (4, 3)])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_softmax_loss_matches_the_reference(
    binary, exclude_visible, queries_per_user, chunk_size, is_sampled, monkeypatch
):
    monkeypatch.setattr(masking, "get_chunk_size", lambda *_, **__: chunk_size)
    pairs = PAIRS.copy()
    pairs[2] = REAL_ITEMS
    # The last user has no items, and the second has them all.
    batch = InteractionMasker(to_csr(pairs), 0.4, exclude_visible, 6 * is_sampled, 0.7).sample_batch(
        torch.arange(1, 9)
    )
    if is_sampled:  # The reference has no log-Q correction, which the next test covers.
        batch = batch._replace(negative_log_q=torch.zeros(6))
    queries, items = make_random_doubles(8, queries_per_user, 3), make_random_doubles(11, 3)
    targets = get_target_mask(batch)
    candidates = targets | (np.isin(np.arange(11), batch.negatives) & ~(pairs[1:] & exclude_visible))
    weights = targets.sum(axis=1).clip(min=1) ** -0.7
    expected = reference.cross_entropy(score_all_items(queries, items), targets, candidates, weights, binary)
    loss = partial(losses.sampled_softmax_loss, batch=batch, binary=binary)
    assert_same_function(loss(queries, items), expected, [queries, items])
    assert gradcheck(loss, (queries, items), fast_mode=True)


def test_sampled_softmax_estimates_its_denominator_without_bias():
    pairs = np.random.random((30, 40)) < np.linspace(0.9, 0, 40)
    pairs[0] = pairs[:, 0] = pairs[1] = False
    pairs[1, 7] = True
    masker = InteractionMasker(to_csr(pairs), 0.3, True, 24)
    query, items = 0.5 * make_random_doubles(1, 1, 3).detach(), make_random_doubles(40, 3).detach()
    masses = (items @ query[0, 0]).exp()
    # With one target, exp(loss) is the denominator over the target's own term.
    batches = (masker.sample_batch(torch.tensor([1])) for _ in range(400))
    sampled_losses = [losses.sampled_softmax_loss(query, items, batch) for batch in batches]
    estimates = torch.stack(sampled_losses).exp() * masses[7]
    error = estimates.std() / 20
    assert 0 < error < 0.03 * masses.sum()
    assert abs(estimates.mean() - masses[1:].sum()) < 3 * error


@pytest.mark.parametrize(
    "changes",
    [
        {"shrinkage": 2.5, "item_residual": True, "contrast_mlp": False, "share_outsiders": True},
        {"item_residual": True, "multi_interest": False, "target_weight_power": 0.5, "hide_ratio": 0.6},
        {
            "ranking_targets": "all",
            "rescale_interests": False,
            "ranking_loss": "binary",
            "correlation_reduction": "sum",
        },
        {"hide_ratio": 0, "popularity_weight": 0.4},
        {
            "softmax_temperature": 0.3,
            "popularity_weight": 0.4,
            "input_smoothing": 1.5,
            "shrinkage": 2.5,
            "item_residual": True,
        },
        {
            "softmax_temperature": 0.3,
            "popularity_weight": 0.4,
            "multi_interest": False,
            "item_residual": True,
        },
    ],
    ids=["default", "one interest", "as written", "no masking", "cosine", "cosine of one interest"],
)
def test_total_loss_matches_the_reference(changes):
    settings, network, objective = build_network(make_graphs(PAIRS), **changes)
    set_seed()
    actual = network.loss(Batch(*3 * [torch.from_numpy(USERS)]))
    set_seed()
    batch = network.sample_batch(torch.from_numpy(USERS), settings.hide_ratio)
    sample = network.sample_contrast_nodes(batch)

    targets, visible = get_target_mask(batch), PAIRS.copy()
    if settings.hide_ratio:
        visible[USERS] &= ~targets
    if settings.ranking_targets == "all":
        targets = PAIRS[USERS]
    adjacency, item_inputs = torch.tensor(visible).double(), network.item_embedding
    counts = adjacency.sum(dim=0)
    if settings.shrinkage:
        item_inputs = item_inputs * (counts / (counts + settings.shrinkage))[:, None]
    if settings.input_smoothing:
        adjacency = adjacency / torch.outer(adjacency.sum(dim=1), counts).sqrt().clamp(min=1)
        user_inputs = adjacency @ item_inputs
        item_inputs = item_inputs + settings.input_smoothing * adjacency.T @ user_inputs
    else:
        user_inputs = network.user_embedding
    projected_users = user_inputs @ network.user_projection.weight.T
    projected_items = item_inputs @ network.item_projection.weight.T
    users, items = reference.attend_both_sides(
        network.attention, visible, projected_users, projected_items, settings.mu
    )
    items = items + projected_items if settings.item_residual else items
    queries, keys, temperature = users[USERS], items, settings.softmax_temperature
    if temperature:
        queries, keys = normalize(queries), normalize(keys)
    scores = queries @ keys.T / (temperature or 1)
    if settings.multi_interest:
        arguments = keys, settings.rescale_interests, temperature
        scores = torch.stack(
            [reference.score_interests(network.interests, query, *arguments) for query in queries]
        )
    scores = scores + settings.popularity_weight * counts.log1p()
    weights = targets.sum(axis=1) ** -float(settings.target_weight_power)
    candidates, binary = REAL_ITEMS & (targets | ~PAIRS[USERS]), settings.ranking_loss == "binary"
    sides = ((objective.user_channels, users), (objective.item_channels, items))
    terms = [
        reference.absolute_correlation(*reference.split_channels(layer, node))
        for layer, nodes in sides
        for node in nodes[1:]
    ]
    item_loss, user_loss = compute_reference_contrast(objective, settings, users, items, sample)
    expected = (
        reference.cross_entropy(scores, targets, candidates, weights, binary)
        + settings.lambda1 * item_loss
        + settings.lambda2 * user_loss
        + settings.beta * sum(terms) / (len(terms) if settings.correlation_reduction == "mean" else 1)
    )
    assert_same_function(actual, expected, [*network.parameters(), *objective.parameters()])


@pytest.mark.parametrize(
    ("extra_items", "changes", "expected"),
    [
        (1, {}, (0, 0, 0.6, 0.9)),
        (0, {}, (0.1, 2, 0.2, 0.3)),
        (0, {"input_smoothing": 0.5, "regularisation_scale": 1}, (0.1, 0.5, 0.6, 0.9)),
    ],
)
def test_unset_values_depend_on_the_catalogue_size_and_survive_retraining(
    extra_items, changes, expected, monkeypatch
):
    monkeypatch.setattr(h2ognn, "_MIN_ITEM_DEGREE", 2)
    monkeypatch.setattr(h2ognn, "_LARGE_ITEM_COUNT", (PAIRS.sum(axis=0) >= 2).sum() + extra_items)
    settings, graphs = make_settings("H2OGNN", dropout=0.6, lambda2=0.9, **changes), make_graphs(PAIRS)
    frozen = settings.model_copy(update=H2OGNN.settled(dict(settings), graphs))
    more_data = make_graphs(np.outer(np.arange(9), np.arange(11)) > 0)
    for network in (H2OGNN(settings, graphs), H2OGNN(frozen, more_data)):
        keys = "softmax_temperature", "input_smoothing", "dropout", "lambda2"
        assert [getattr(network.settings, key) for key in keys] == pytest.approx(expected)


def test_a_masked_edge_carries_no_message():
    _, network, _ = build_network(make_graphs(PAIRS))
    user, item = np.argwhere(PAIRS)[0]
    for is_masked in (False, True):
        users, _ = network((torch.arange(PAIRS.sum()) == 0) & is_masked)
        (gradient,) = torch.autograd.grad(users[user].sum(), network.item_embedding)
        assert gradient[item].any() != is_masked

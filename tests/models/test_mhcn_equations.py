"""MHCN against the literal equations: motifs, values and gradients."""

import numpy as np
import pytest
import reference_equations as reference
import torch
from model_helpers import assert_same_function, make_graphs, make_random_pairs, randomize_parameters, to_csr
from torch.testing import assert_close

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import Batch
from recbole_h2o.models.mhcn import MHCN, count_motifs

USERS, ITEMS = 12, 9
SMALL_SETTINGS = {"embedding_size": 4, "n_layers": 2, "min_shared_items": 2, "max_co_buyers": 5}
SMALL_SETTINGS |= {"ssl_weight": 0.3, "reg_weight": 0.7}


def make_linked_graphs(users=USERS, seed=0):
    links = make_random_pairs(users, users, 0.4, seed=seed + 100) & ~np.eye(users, dtype=bool)
    return Graphs(to_csr(make_random_pairs(users, ITEMS, 0.55, seed=seed)), to_csr(links), {})


def compute_ten_motifs(graphs):
    """The paper's table of motif adjacencies. B holds the mutual links and U the others."""
    R, S = graphs.interactions.toarray(), graphs.links.toarray()
    B = S * S.T
    U = S - B

    def symmetrize(counts):
        return counts + counts.T

    return [
        symmetrize(U @ U * U.T),
        symmetrize(B @ U * U.T + U @ B * U.T + U @ U * B),
        symmetrize(B @ B * U + B @ U * B + U @ B * B),
        B @ B * B,
        symmetrize(U @ U * U + U @ U.T * U + U.T @ U * U),
        U @ B * U + B @ U.T * U.T + U.T @ U * B,
        U.T @ B * U.T + B @ U * U + U @ U.T * B,
        R @ R.T * B,
        symmetrize(R @ R.T * U),
        R @ R.T,
    ]


def compute_channels(graphs, min_shared, max_co_buyers):
    motifs = compute_ten_motifs(graphs)
    social, joint = sum(motifs[:7]), sum(motifs[7:9])
    purchase = motifs[9] - joint
    for row in purchase:
        row[row < min_shared] = 0
        while np.count_nonzero(row) > max_co_buyers:
            row[row == row[row > 0].min()] = 0
    return [social, joint, purchase]


def average_neighbours(matrix, vectors):
    return torch.tensor(matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)).double() @ vectors


def normalize_rows(vectors):
    return torch.stack([vector / vector.norm() if vector.any() else vector for vector in vectors])


def apply_gate(gates, index, users):
    weight, bias = (parameter.split(users.shape[1])[index] for parameter in (gates.weight, gates.bias))
    return torch.stack([user * (weight @ user + bias).sigmoid() for user in users])


def attend(model, channels):
    mixed = []
    for vectors in zip(*channels, strict=True):
        logits = torch.stack([model.attention_vector @ model.attention_matrix @ vector for vector in vectors])
        mixed.append(reference.softmax(logits) @ torch.stack(vectors))
    return torch.stack(mixed)


def compute_outputs(model, hypergraphs):
    R = model.graphs.interactions.toarray()
    R = torch.tensor(R / np.sqrt(np.outer(R.sum(axis=1), R.sum(axis=0)).clip(min=1))).double()
    P = [[apply_gate(model.channel_gates, c, model.user_embedding)] for c in range(len(hypergraphs))]
    P_r, Q = [apply_gate(model.interaction_gate, 0, model.user_embedding)], [model.item_embedding]
    for layer in range(model.settings.n_layers):
        for A, P_c in zip(hypergraphs, P, strict=True):
            P_c.append(average_neighbours(A, P_c[layer]))
        P_r.append(R @ Q[layer])
        Q.append(R.T @ (attend(model, [P_c[layer] for P_c in P]) + P_r[layer] / 2))

    def sum_layers(layers):
        return layers[0] + sum(normalize_rows(layer) for layer in layers[1:])

    return attend(model, [sum_layers(P_c) for P_c in P]) + sum_layers(P_r) / 2, sum_layers(Q)


def self_supervised_loss(model, hypergraphs, users):
    rows, columns = torch.randperm(len(users)), torch.randperm(users.shape[1])
    loss = 0
    for channel, A in enumerate(hypergraphs):
        P = apply_gate(model.ssl_gates, channel, users)
        Z = average_neighbours(A, P)
        h = Z.mean(dim=0)
        for p, z, shuffled in zip(P, Z, Z[rows][:, columns], strict=True):
            loss -= (p @ z - p @ shuffled).sigmoid().log() + (z @ h - shuffled @ h).sigmoid().log()
    return loss / len(users)


@pytest.mark.parametrize("block_size", [1, 400, 10**6])
@pytest.mark.parametrize("min_shared, max_co_buyers", [(1, 100), (3, 100), (1, 4), (2, 9), (50, 1)])
def test_count_motifs_matches_the_papers_motif_table(min_shared, max_co_buyers, block_size, monkeypatch):
    monkeypatch.setattr("recbole_h2o.ops.neighbours._MAX_BLOCK_ENTRIES", block_size)
    graphs = make_linked_graphs(users=20, seed=max_co_buyers)
    assert all(motif.any() for motif in compute_ten_motifs(graphs))
    for actual, expected in zip(
        count_motifs(graphs, min_shared, max_co_buyers),
        compute_channels(graphs, min_shared, max_co_buyers),
        strict=True,
    ):
        assert np.array_equal(actual.toarray(), expected) and actual.data.all()


@pytest.mark.parametrize(
    "has_links, changes",
    [
        *((True, {"n_layers": layers}) for layers in range(4)),
        (True, {"ssl_weight": 0, "reg_weight": 0}),
        (False, {}),
        (False, {"min_shared_items": 50}),
    ],
    ids=str,
)
def test_scores_and_loss_match_the_reference(has_links, changes):
    settings = MHCN.Settings(**SMALL_SETTINGS | changes)
    graphs = (
        make_linked_graphs()
        if has_links
        else make_graphs(make_random_pairs(USERS, ITEMS), side_information=False)
    )
    model = randomize_parameters(MHCN(settings, graphs))
    model.set_fitted(model.fit())
    hypergraphs = compute_channels(graphs, settings.min_shared_items, settings.max_co_buyers)
    hypergraphs = hypergraphs if has_links else hypergraphs[2:]
    users, items = compute_outputs(model, hypergraphs)
    scores = users @ items.T
    assert_close(model.encode().scores(torch.arange(USERS)), scores, rtol=1e-5, atol=1e-5)

    batch_users, positives, negatives = torch.randint(USERS, (20,)), *torch.randint(ITEMS, (2, 20))
    squares = model.user_embedding.square().sum() + model.item_embedding.square().sum()
    with torch.random.fork_rng():
        expected = (
            -(scores[batch_users, positives] - scores[batch_users, negatives]).sigmoid().log().mean()
            + settings.ssl_weight * self_supervised_loss(model, hypergraphs, users)
            + settings.reg_weight * squares / graphs.interactions.nnz
        )
    assert_same_function(
        model.loss(Batch(batch_users, positives, negatives)), expected, model.parameters(), 1e-5
    )

"""SHT against the literal equations, with one attention weight for each node, hyperedge and head."""

import numpy as np
import pytest
import torch
from model_helpers import assert_same_function, make_graphs, make_random_pairs
from torch.nn.functional import leaky_relu, relu
from torch.testing import assert_close

from recbole_h2o.errors import UserError
from recbole_h2o.models.base import Batch
from recbole_h2o.models.sht import EMBEDDING_SCALE, SHT
from recbole_h2o.settings.schema import validate_schema

USERS, ITEMS = 7, 8
PAIRS = make_random_pairs(USERS, ITEMS, 0.6)
IS_SEEN = PAIRS.any(axis=0)
SMALL_SETTINGS = {
    "embedding_size": 6, "n_layers": 2, "transformer_layers": 2, "n_hyperedges": 5, "n_heads": 2,
    "ssl_weight": 0.7, "ssl_pairs": 100, "reg_weight": 0.1, "transformer_reg_weight": 0.3,
}  # fmt: skip
BATCH = Batch(*torch.tensor([[5, 1, 5, 3, 2, 1, 4], [4, 4, 6, 1, 4, 2, 3], [1, 3, 2, 5, 5, 7, 6]]))
CHANGES = [{}, {"n_heads": 3, "transformer_layers": 3}, {"n_heads": 1, "n_layers": 0, "ssl_pairs": 2}]


def build_model(**changes):
    return SHT(SHT.Settings(**SMALL_SETTINGS | changes), make_graphs(PAIRS)).double()


def compute_local_embeddings(model):
    user_scales, item_scales = (np.diag(PAIRS.sum(axis).clip(min=1) ** -0.5) for axis in (1, 0))
    graph = torch.tensor(user_scales @ PAIRS @ item_scales)
    hops = [(EMBEDDING_SCALE * model.nodes).split([USERS, ITEMS])]
    for _ in range(model.settings.n_layers):
        hops.append((graph @ hops[-1][1], graph.T @ hops[-1][0]))
    return [sum(side) for side in zip(*hops, strict=True)]


def attend(queries, keys, values, heads):
    head_inputs = zip(*(matrix.chunk(heads, dim=1) for matrix in (queries, keys, values)), strict=True)
    return torch.cat([(query @ key.T) @ value for query, key, value in head_inputs], dim=1)


def apply_transformer(side, nodes, settings):
    keys, layers = nodes @ side.key, [nodes]
    for _ in range(settings.transformer_layers):
        real_keys, real_values = keys[1:], layers[-1][1:] @ side.value
        hyperedges = attend(side.hyperedges, real_keys, real_values, settings.n_heads) / len(real_keys)
        for mixing in side.mixings:
            hyperedges = leaky_relu(mixing @ hyperedges + hyperedges, 0.5)
        layers.append(attend(keys, side.hyperedges, hyperedges @ side.value, settings.n_heads))
    return sum(layers)


def compute_expected_scores(model):
    users, items = compute_local_embeddings(model)
    settings = model.settings
    return (
        apply_transformer(model.user_side, users, settings)
        @ apply_transformer(model.item_side, items, settings).T
    )


def compute_solidity(model, user, item):
    endpoints = []
    for side, node in ((model.user_side, user), (model.item_side, item)):
        mean = side.hyperedges.mean(dim=0)
        weight = side.meta_weight(mean).reshape(len(node), len(node))
        endpoints.append(leaky_relu((node @ side.key) @ weight + side.meta_bias(mean), 0.5))
    hidden = model.pair.weight @ torch.cat(endpoints) + endpoints[0] + endpoints[1] + model.pair.bias
    return torch.sigmoid(model.solidity.weight[0] @ leaky_relu(hidden, 0.5))


def compute_expected_loss(model, batch):
    settings, scores, (users, items) = (
        model.settings,
        compute_expected_scores(model),
        compute_local_embeddings(model),
    )
    loss = relu(1 - (scores[batch.users, batch.positives] - scores[batch.users, batch.negatives])).mean()
    edges = list(zip(users[batch.users], items[batch.positives], strict=True))
    pairs = min(settings.ssl_pairs, len(edges) // 2)
    for first, second in zip(edges[:pairs], edges[pairs:], strict=False):
        predicted, labelled = torch.dot(*first) - torch.dot(*second), compute_solidity(model, *first)
        loss += (
            settings.ssl_weight * relu(1 - predicted * (labelled - compute_solidity(model, *second))) / pairs
        )
    for name, weights in model.named_parameters():
        reg_weight = (
            settings.reg_weight * EMBEDDING_SCALE**2 if name == "nodes" else settings.transformer_reg_weight
        )
        loss += reg_weight * weights.square().sum() / PAIRS.sum()
    return loss


@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_scores_match_the_reference(changes):
    model = build_model(**changes)
    scores, (users, items) = model.encode().scores(torch.arange(USERS)), compute_local_embeddings(model)
    assert_close(scores[:, IS_SEEN], compute_expected_scores(model)[:, IS_SEEN], rtol=1e-5, atol=1e-5)
    assert (scores - users @ items.T)[:, IS_SEEN].abs().max() > 0.01


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_loss_matches_the_reference(changes, batch_size):
    model, batch = build_model(**changes), Batch(*(column[:batch_size] for column in BATCH))
    assert_same_function(
        model.loss(batch), compute_expected_loss(model, batch), model.parameters(), tolerance=1e-5
    )


def test_the_padding_gets_no_gradient():
    model = build_model()
    model.loss(BATCH).backward()
    assert not model.nodes.grad[[0, USERS]].any()


def test_n_heads_must_divide_embedding_size():
    with pytest.raises(UserError, match=r"n_heads must divide embedding_size \(6\)"):
        validate_schema(SHT.Settings, SMALL_SETTINGS | {"n_heads": 4})

"""DGNN against the literal equations, one edge at a time: values and gradients."""

from dataclasses import replace

import numpy as np
import pytest
import reference_equations as reference
import torch
from model_helpers import assert_same_function, make_graphs, make_random_pairs, randomize_parameters
from torch.testing import assert_close

from recbole_h2o.models.base import Batch
from recbole_h2o.models.dgnn import DGNN

USERS, ITEMS = 7, 8


def compute_message(encoder, target, source):
    """(sum over memory units m of eta(target, m) W_m) source."""
    dim = len(target)
    etas = reference.leaky_relu(encoder.linear2.weight @ target + encoder.linear2.bias)
    units = [unit.reshape(dim, dim) for unit in encoder.linear1.weight.T]
    return sum(eta * unit for eta, unit in zip(etas, units, strict=True)) @ source


def update_nodes(layer, graphs, nodes, target):
    interactions, categories = graphs.interactions.toarray(), graphs.categories.toarray()
    relations = {
        "user": {"user": graphs.links.toarray(), "item": interactions},
        "item": {"user": interactions.T, "category": categories},
        "category": {"item": categories.T},
    }[target]
    outputs = []
    for index, node in enumerate(nodes[target]):
        messages = [
            compute_message(layer.encoders[f"{source}_to_{target}"], node, nodes[source][neighbour])
            for source, matrix in relations.items()
            for neighbour in np.flatnonzero(matrix[index])
        ]
        mean = torch.stack(messages).mean(dim=0) if messages else torch.zeros_like(node)
        self_message = compute_message(layer.self_encoder, node, node)
        outputs.append(reference.leaky_relu(reference.layer_norm(layer.norm, mean) + self_message))
    return torch.stack(outputs)


def compute_outputs(model):
    states = [dict(model.embeddings)]
    for layer in model.layers:
        node_types = ("user", "item") if layer is model.layers[-1] else states[0]
        states.append(
            {node_type: update_nodes(layer, model.graphs, states[-1], node_type) for node_type in node_types}
        )
    users, items = (
        torch.stack(
            [reference.layer_norm(model.norm, row) for row in torch.cat([d[node_type] for d in states], 1)]
        )
        for node_type in ("user", "item")
    )
    links = model.graphs.links.toarray()
    taus = [users[[user, *np.flatnonzero(row)]].mean(dim=0) for user, row in enumerate(links)]
    return users + torch.stack(taus), items


def build_model(n_layers, missing_inputs=()):
    full, bare = (
        make_graphs(make_random_pairs(USERS, ITEMS), side_information) for side_information in (True, False)
    )
    graphs = replace(full, **{name: getattr(bare, name) for name in missing_inputs})
    settings = DGNN.Settings(embedding_size=4, memory_units=3, n_layers=n_layers, reg_weight=0.1)
    return randomize_parameters(DGNN(settings, graphs))


@pytest.mark.parametrize(
    "n_layers, missing_inputs",
    [*((layers, ()) for layers in range(4)), (2, ["links"]), (2, ["relations"]), (2, ["links", "relations"])],
    ids=str,
)
def test_scores_and_loss_match_the_reference(n_layers, missing_inputs):
    model = build_model(n_layers, missing_inputs)
    users, items = compute_outputs(model)
    scores = users @ items.T / users.shape[1]
    assert_close(model.encode().scores(torch.arange(USERS)), scores, rtol=1e-5, atol=1e-5)

    # A batch with fewer items than the catalogue and a larger one take different paths.
    for size in (3, 20):
        batch_users, positives, negatives = torch.randint(USERS, (size,)), *torch.randint(ITEMS, (2, size))
        squares = sum(
            vectors.square().sum() for vectors in (users[batch_users], items[positives], items[negatives])
        )
        weight = model.settings.reg_weight * (USERS + ITEMS) / model.graphs.interactions.nnz
        expected = (
            -(scores[batch_users, positives] - scores[batch_users, negatives]).sigmoid().log().mean()
            + weight * squares / size
        )
        loss = model.loss(Batch(batch_users, positives, negatives))
        assert_same_function(loss, expected, model.parameters(), 1e-5)
        # This raises if the model has a parameter that it never uses.
        torch.autograd.grad(loss, list(model.parameters()))


def test_chunking_does_not_change_the_outputs(monkeypatch):
    model = build_model(n_layers=2)
    expected = torch.cat(model())
    monkeypatch.setattr("recbole_h2o.ops.chunks.MAX_UNCHUNKED_ELEMENTS", 0)
    monkeypatch.setattr("recbole_h2o.ops.chunks.get_chunk_size", lambda *_: 3)
    assert_same_function(torch.cat(model()), expected, model.parameters())

"""CoHet4Rec against the literal equations: values and gradients."""

import numpy as np
import pytest
import reference_equations as reference
import torch
from model_helpers import (
    ModelHarness,
    assert_same_function,
    make_graphs,
    make_random_doubles,
    make_random_pairs,
    make_settings,
    randomize_parameters,
    to_csr,
)
from torch.testing import assert_close

from recbole_h2o.data.graphs import Relation
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.models import Batch
from recbole_h2o.models.cohet4rec import CoHet4Rec, build_joint_graph
from recbole_h2o.ops.cosine_softmax import CosineSoftmaxSettings
from recbole_h2o.ops.layers import RelationAttention
from recbole_h2o.settings.files import find_config_file, read_yaml

USERS, ITEMS = 7, 8
SWITCHES = [
    "use_attention", "use_layer_norm", "use_output_norm", "use_self_loop", "concat_layers", "use_links",
    "use_categories", "scale_scores", "regularise_outputs",
]  # fmt: skip
SMALL_SETTINGS = {"embedding_size": 4, "attention_size": 3, "n_layers": 2, "reg_weight": 0.1}
SMALL_SETTINGS |= dict.fromkeys(SWITCHES, True) | {"cosine_softmax": False}


def make_graphs_with_cities():
    graphs = make_graphs(make_random_pairs(USERS, ITEMS))
    graphs.relations["city"] = Relation(
        "user", to_csr(make_random_pairs(USERS, 4, 0.6, seed=5)), list("wxyz")
    )
    return graphs


def build_expected_adjacency(graphs, settings):
    """Eq. 1: users, items, categories, cities."""
    categories = graphs.categories.toarray()[:, : None if settings.use_categories else 0]
    first_city = USERS + ITEMS + categories.shape[1]
    adjacency = np.zeros((first_city + 4,) * 2, dtype=bool)
    adjacency[:USERS, :USERS] = graphs.links.toarray() * settings.use_links
    adjacency[:USERS, USERS : USERS + ITEMS] = graphs.interactions.toarray()
    adjacency[USERS : USERS + ITEMS, USERS + ITEMS : first_city] = categories
    adjacency[:USERS, first_city:] = graphs.relations["city"].members.toarray()
    return adjacency | adjacency.T


def test_relation_attention_matches_the_per_edge_reference():
    encoder, targets, sources = (
        randomize_parameters(RelationAttention(4, 3)),
        make_random_doubles(5, 4),
        make_random_doubles(5, 4),
    )
    expected = [reference.compute_message(encoder, *edge) for edge in zip(targets, sources, strict=True)]
    assert_same_function(
        encoder(targets, sources), torch.stack(expected), [targets, sources, *encoder.parameters()]
    )


@pytest.mark.parametrize(
    "changes", [{}, *({switch: False} for switch in SWITCHES), *({"n_layers": n} for n in (0, 1, 3))], ids=str
)
def test_scores_and_loss_match_the_reference(changes):
    settings, graphs = make_settings("CoHet4Rec", **SMALL_SETTINGS | changes), make_graphs_with_cities()
    adjacency = build_expected_adjacency(graphs, settings)
    assert np.array_equal(build_joint_graph(settings, graphs).toarray(), adjacency)
    network = randomize_parameters(CoHet4Rec(settings, graphs))
    outputs = reference.compute_cohet_outputs(network, adjacency, settings)
    users, items = outputs[:USERS], outputs[USERS : USERS + ITEMS]
    scores = users @ items.T / (outputs.shape[1] if settings.scale_scores else 1)
    expected_scores = scores.masked_fill(torch.from_numpy(graphs.interactions.sum(axis=0) == 0), -1e6)
    assert_close(network.encode().scores(torch.arange(USERS)), expected_scores, rtol=1e-5, atol=1e-5)

    # A batch smaller than the graph and a larger one take different code paths.
    for size in (3, 20):
        batch_users, positives, negatives = torch.randint(USERS, (size,)), *torch.randint(ITEMS, (2, size))
        if settings.regularise_outputs:
            penalty = (
                sum(
                    vectors.square().sum()
                    for vectors in (users[batch_users], items[positives], items[negatives])
                )
                / size
            )
        else:
            penalty = sum(weights.square().sum() for weights in network.parameters())
        expected = (
            -(scores[batch_users, positives] - scores[batch_users, negatives]).sigmoid().log().mean()
            + settings.reg_weight * penalty
        )
        assert_same_function(
            network.loss(Batch(batch_users, positives, negatives)), expected, network.parameters(), 1e-5
        )


@pytest.mark.parametrize(
    ("short_history", "expected_weight"), [(None, 0.1), (9, 0.1), (3, 0.1), (1.5, 0.025), (0.5, 0.015)]
)
def test_reg_weight_falls_with_the_squared_mean_history_to_a_minimum(short_history, expected_weight):
    pairs = np.zeros((USERS, ITEMS), dtype=bool)
    pairs[1, 1:3] = pairs[2, 1:5] = True  # Users with no interaction do not count, so the mean is 3.
    batch = Batch(torch.tensor([1, 2]), torch.tensor([1, 4]), torch.tensor([5, 6]))
    scaled, baseline = (
        CoHet4Rec(make_settings("CoHet4Rec", **SMALL_SETTINGS | changes), make_graphs(pairs))
        for changes in (
            {"short_history": short_history, "hardest_of": 1},
            {"short_history": None, "reg_weight": expected_weight},
        )
    )
    baseline.load_state_dict(scaled.state_dict())
    assert_close(scaled.loss(batch), baseline.loss(batch))


@pytest.mark.parametrize(
    ("short_history", "hardest_of", "expected_count"), [(3, 3, 1), (1.5, 3, 2), (0.5, 3, 3), (0.5, 2, 2)]
)
def test_long_histories_use_the_hardest_of_several_negatives(short_history, hardest_of, expected_count):
    pairs = np.zeros((USERS, ITEMS), dtype=bool)
    pairs[1, 1:3] = pairs[2, 1:5] = True
    torch.manual_seed(0)
    users, positives, negatives = (torch.randint(1, size, (40,)) for size in (3, ITEMS, ITEMS))
    hard, baseline = (
        CoHet4Rec(
            make_settings(
                "CoHet4Rec", **SMALL_SETTINGS | {"short_history": short_history, "hardest_of": limit}
            ),
            make_graphs(pairs),
        )
        for limit in (hardest_of, 1)
    )
    baseline.load_state_dict(hard.state_dict())
    scores = baseline.encode()._score_unmasked(users)
    candidates = [[negatives[(row + step) % 40] for step in range(expected_count)] for row in range(40)]
    chosen = torch.stack(
        [max(items, key=row.__getitem__) for row, items in zip(scores, candidates, strict=True)]
    )
    assert_close(
        hard.loss(Batch(users, positives, negatives)), baseline.loss(Batch(users, positives, chosen))
    )


@pytest.mark.parametrize("use_layer_norm", [False, True])
def test_stored_settings_without_the_newer_keys_keep_their_model(use_layer_norm):
    settings = make_settings(
        "CoHet4Rec", **SMALL_SETTINGS | {"use_layer_norm": use_layer_norm, "use_output_norm": use_layer_norm}
    )
    newer_keys = {"use_output_norm", *CosineSoftmaxSettings.model_fields}
    stored_settings = CoHet4Rec.Settings(**settings.model_dump(exclude=newer_keys))
    expected, stored = (
        CoHet4Rec(values, make_graphs_with_cities()) for values in (settings, stored_settings)
    )
    stored.load_state_dict(expected.state_dict())
    assert torch.equal(*(network.encode().scores(torch.arange(USERS)) for network in (stored, expected)))


def test_the_literal_preset_leaves_plain_bpr_with_a_penalty_on_the_weights():
    preset = read_yaml(find_config_file("papers/cohet4rec-literal.yaml"))
    changes = {key: value for key, value in preset.items() if key in CoHet4Rec.Settings.model_fields}
    settings = make_settings("CoHet4Rec", embedding_size=4, **changes)
    graphs = make_graphs(make_random_pairs(USERS, 60, 0.9))  # The histories exceed short_history.
    network = randomize_parameters(CoHet4Rec(settings, graphs))
    users, items = network(torch.arange(USERS + 60)).split([USERS, 60])
    batch = Batch(*torch.randint(1, USERS, (3, 20)))
    margins = (users[batch.users] * (items[batch.positives] - items[batch.negatives])).sum(dim=1)
    penalty = sum(weights.square().sum() for weights in network.parameters())
    assert_close(network.loss(batch), -margins.sigmoid().log().mean() + settings.reg_weight * penalty)


def test_extra_relations_adds_trained_nodes():
    baseline = ModelHarness("CoHet4Rec").build_model().network
    harness = ModelHarness(
        "CoHet4Rec", open_dataset("sample", extra_relations=["brand"]), extra_relations=["brand"]
    )
    model = harness.build_model()
    model.calculate_loss(harness.batch).backward()
    brands = model.network.embedding.grad[len(baseline.embedding) :]
    assert len(brands) == 24 and brands.any(dim=1).all()
    assert len(model.network.mean_of_neighbours.rows) == len(baseline.mean_of_neighbours.rows) + 2 * (
        model.n_items - 1
    )

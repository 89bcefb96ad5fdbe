"""The fast baselines compute what RecBole's upstream classes compute."""

import numpy as np
import pytest
import torch
from model_helpers import (
    ModelHarness,
    load_sample_data,
    make_prepared_data,
    make_random_pairs,
    seeded_rngs,  # noqa: F401
    set_seed,
)
from recbole.data.interaction import Interaction
from torch.testing import assert_close

from recbole_h2o.errors import TooLargeError
from recbole_h2o.runtime import memory

TRAINED_CASES = [
    ("BPR", {}),
    ("LightGCN", {"n_layers": 3, "reg_weight": 0.5, "require_pow": True}),
    ("LightGCN", {"n_layers": 0, "reg_weight": 0.5, "require_pow": False}),
    ("NGCF", {"message_dropout": 0, "node_dropout": 0, "reg_weight": 0.5, "hidden_size_list": [16, 8, 12]}),
    ("NGCF", {"message_dropout": 0, "node_dropout": 0, "hidden_size_list": [8]}),
    *[
        ("SGL", {"type": augmentation, "drop_ratio": 0.3, "reg_weight": 50.0})
        for augmentation in ("ND", "ED", "RW")
    ],
]


def build_both(harness):
    fast, upstream = harness.build_model(), harness.build_model(stock=True)
    assert type(upstream).__module__.startswith("recbole.model") and type(fast) is not type(upstream)
    return fast, upstream


def assert_near(fast, upstream):
    assert upstream.any()
    assert_close(fast, upstream, rtol=1e-4, atol=2e-5 * upstream.abs().max().item(), check_dtype=False)


def assert_same_step(fast, upstream, batch):
    losses = []
    for model in (fast, upstream):
        set_seed()
        losses.append(model.train().calculate_loss(batch))
        losses[-1].backward()
    assert_close(*losses, rtol=1e-5, atol=0)
    for actual, expected in zip(fast.parameters(), upstream.parameters(), strict=True):
        assert_near(actual.grad, expected.grad)


@torch.no_grad()
def assert_same_scores(fast, upstream):
    fast.eval(), upstream.eval()
    all_users = Interaction({"user_id": torch.arange(fast.n_users)})
    assert_near(fast.full_sort_predict(all_users), upstream.full_sort_predict(all_users).flatten())
    users, items = torch.randint(fast.n_users, (200,)), torch.randint(fast.n_items, (200,))
    pairs = Interaction({"user_id": users, "item_id": items})
    assert_near(fast.predict(pairs), upstream.predict(pairs))


@pytest.mark.parametrize(("name", "settings"), TRAINED_CASES, ids=str)
def test_parameters_loss_gradients_and_scores_match_upstream(name, settings):
    harness = ModelHarness(name, **settings)
    fast, upstream = build_both(harness)
    assert_close(fast.state_dict(), upstream.state_dict(), rtol=0, atol=0)
    assert_same_step(fast, upstream, harness.batch)
    assert_same_scores(fast, upstream)


def test_ngcf_node_dropout_matches_upstream_for_the_same_seed():
    harness = ModelHarness("NGCF", node_dropout=0.3, message_dropout=0)
    fast, upstream = build_both(harness)
    # Both then order the edges alike, and keep those whose uniform sample is at least the rate.
    upstream.norm_adj_matrix = upstream.norm_adj_matrix.coalesce()
    assert_same_step(fast, upstream, harness.batch)
    assert_same_scores(fast, upstream)


def test_ngcf_message_dropout_has_the_upstream_rate_in_training_only():
    harness = ModelHarness("NGCF", message_dropout=0.4, node_dropout=0, hidden_size_list=[64, 64])
    fast, upstream = build_both(harness)
    for model in (fast, upstream):
        users, _ = model.forward()
        assert (users[1:, 64:] == 0).float().mean().item() == pytest.approx(0.4, abs=0.015)
    means = [
        np.mean([model.calculate_loss(harness.batch).item() for _ in range(10)]) for model in (fast, upstream)
    ]
    assert means[0] == pytest.approx(means[1], rel=0.02)
    upstream.message_dropout = 0
    assert_same_scores(fast, upstream)


def test_sgl_samples_new_views_each_epoch_but_not_when_scoring():
    model = ModelHarness("SGL").build_model().train()
    view = model.sub_graph1
    model.full_sort_predict(Interaction({"user_id": torch.tensor([1])}))
    assert model.sub_graph1 is view
    assert not torch.equal(model.train().sub_graph1.columns, view.columns)


@pytest.mark.parametrize("shape", [(30, 70), (70, 30)], ids=["fewer users", "fewer items"])
@pytest.mark.parametrize("reg_weight", [0.5, 250.0])
def test_ease_matches_upstream(shape, reg_weight):
    fast, upstream = build_both(
        ModelHarness("EASE", make_prepared_data(make_random_pairs(*shape)), reg_weight=reg_weight)
    )
    assert_near(torch.tensor(fast.item_similarity), torch.tensor(np.asarray(upstream.item_similarity)))
    assert not fast.item_similarity[:, 0].any() and not fast.item_similarity[0].any()
    assert_same_scores(fast, upstream)


def test_ease_raises_if_its_matrix_exceeds_the_free_memory(monkeypatch):
    harness = ModelHarness("EASE")
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 10_000)
    with pytest.raises(TooLargeError, match="240 items"):
        harness.build_model()


@pytest.mark.parametrize(("k", "shrink"), [(5, 0.0), (100, 10.0), (1000, 0.0)])
def test_item_knn_matches_upstream(k, shrink):
    assert_same_scores(*build_both(ModelHarness("ItemKNN", k=k, shrink=shrink)))


def test_pop_counts_training_interactions():
    data = load_sample_data()
    scores = (
        ModelHarness("Pop", data).build_model().full_sort_predict(Interaction({"user_id": torch.tensor([3])}))
    )
    counts = torch.tensor(data.splits["train"].toarray().sum(axis=0))
    assert_close(scores, counts / counts.max())

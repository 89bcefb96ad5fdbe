"""The cosine softmax against the full softmax that it estimates."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.testing import assert_close

from recbole_h2o.ops.cosine_softmax import CosineSoftmax, CosineSoftmaxSettings, compute_temperature
from recbole_h2o.ops.scoring import UNSEEN_SCORE

ITEM_COUNTS = torch.tensor([0, 3, 0, 1, 7, 1, 0])
USERS, ITEMS, TEMPERATURE = 8, len(ITEM_COUNTS), 0.4


def build_softmax(popularity_weight, negative_count=16):
    pairs = np.arange(USERS)[::-1, None] < ITEM_COUNTS.numpy()
    settings = CosineSoftmaxSettings(
        softmax_temperature=TEMPERATURE, popularity_weight=popularity_weight, softmax_negatives=negative_count
    )
    return CosineSoftmax(settings, sp.csr_array(pairs.astype(np.float32)))


def make_embeddings():
    torch.manual_seed(0)
    return torch.randn(USERS + ITEMS, 5, requires_grad=True)


def compute_expected_scores(nodes, popularity_weight):
    cosines = cosine_similarity(nodes[:USERS, None], nodes[None, USERS:], dim=2)
    scores = cosines / TEMPERATURE + popularity_weight * ITEM_COUNTS.log1p()
    return scores.masked_fill(ITEM_COUNTS == 0, UNSEEN_SCORE)


@pytest.mark.parametrize("popularity_weight", [0, 0.7])
def test_scores_are_scaled_cosines_plus_the_popularity_term(popularity_weight):
    nodes = make_embeddings().detach()
    scorer = build_softmax(popularity_weight).encode(*nodes.split([USERS, ITEMS]))
    assert_close(scorer.scores(torch.arange(USERS)), compute_expected_scores(nodes, popularity_weight))


def test_negatives_follow_the_popularity_term_and_are_training_items():
    torch.manual_seed(0)
    frequencies = build_softmax(1, 20_000).sample_negatives().bincount(minlength=ITEMS) / 20_000
    assert_close(frequencies, torch.tensor([0, 4, 0, 2, 8, 2, 0]) / 16, atol=0.01, rtol=0)
    assert not frequencies[ITEM_COUNTS == 0].any()


def test_proportional_negatives_give_the_gradient_of_the_full_softmax(monkeypatch):
    softmax, nodes = build_softmax(1), make_embeddings()
    negatives = torch.arange(ITEMS).repeat_interleave((ITEM_COUNTS + 1) * (ITEM_COUNTS > 0))
    monkeypatch.setattr(softmax, "sample_negatives", lambda: negatives)
    users, positives = torch.tensor([7, 2, 7, 5, 7]), torch.tensor([1, 4, 3, 4, 5])
    loss = softmax(nodes.__getitem__, users, positives)
    expected = cross_entropy(compute_expected_scores(nodes, 1)[users], positives)
    assert_close(loss - ITEM_COUNTS[positives].log1p().mean(), expected)
    assert_close(torch.autograd.grad(loss, nodes), torch.autograd.grad(expected, nodes))


@pytest.mark.parametrize(
    ("interaction_count", "expected"),
    [(0, 0.3), (12_500, 0.3), (100_000, 0.2), (225_000, 0.4 / 3), (10**8, 0.1)],
)
def test_a_scaled_temperature_falls_with_the_square_root_of_the_size(interaction_count, expected):
    scaled, fixed = (
        CosineSoftmaxSettings(softmax_temperature=0.2, scale_temperature=value) for value in (True, False)
    )
    assert compute_temperature(scaled, interaction_count) == pytest.approx(expected)
    assert compute_temperature(fixed, interaction_count) == 0.2

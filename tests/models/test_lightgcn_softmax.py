"""LightGCN's option of CoHet4Rec's loss."""

import numpy as np
import pytest
import torch
from model_helpers import ModelHarness, make_prepared_data, make_random_pairs, set_seed
from recbole.model.general_recommender.lightgcn import LightGCN
from torch.nn.functional import normalize
from torch.testing import assert_close

from recbole_h2o.errors import UserError

USERS, ITEMS = 9, 12
PAIRS = make_random_pairs(USERS, ITEMS)
SETTINGS = {"cosine_softmax": True, "softmax_temperature": 0.25, "popularity_weight": 0.5, "reg_weight": 0.0}


@pytest.fixture(scope="module")
def harness():
    return ModelHarness("LightGCN", make_prepared_data(PAIRS), **SETTINGS)


def test_the_loss_and_the_scores_use_cosines_of_the_propagated_embeddings(harness):
    model, batch = harness.build_model(), harness.batch
    users, items = map(normalize, model.forward())
    logits, counts = users @ items.T / 0.25, PAIRS.sum(axis=0)
    expected_scores = logits + 0.5 * torch.from_numpy(np.log1p(counts)).float()
    assert_close(model.encode().scores(torch.arange(USERS))[:, counts > 0], expected_scores[:, counts > 0])
    set_seed()
    log_partitions = logits[:, model.softmax.sample_negatives()].logsumexp(dim=1)
    expected_loss = (log_partitions[:, None] - logits)[batch["user_id"], batch["item_id"]].mean()
    set_seed()
    assert_close(model.calculate_loss(batch).sum(), expected_loss)


def test_a_subclass_rejects_the_option_that_it_would_ignore(harness):
    subclass = type("SoftmaxSubclass", (LightGCN,), {})
    with pytest.raises(UserError, match="cosine_softmax must be false"):
        subclass(harness.config, harness.train.dataset)

"""An item with no training interaction is in the catalogue only because a held-out interaction has it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import (
    get_fast_settings,
    make_graphs,
    make_random_pairs,
    make_settings,
    randomize_parameters,
    set_seed,
)

from recbole_h2o.models.cohet4rec import CoHet4Rec
from recbole_h2o.models.h2ognn import H2OGNN
from recbole_h2o.models.h2oplus import H2OPlus


def fit_h2oplus(settings, graphs):
    changes = get_fast_settings("H2OPlus") | {"ranker_lists": 12, "candidates": 20}
    model = H2OPlus(settings.model_copy(update=changes), graphs)
    model.set_fitted(model.fit())
    return model


MODEL_FACTORIES = {"H2OGNN": H2OGNN, "CoHet4Rec": CoHet4Rec, "H2OPlus": fit_h2oplus}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
@given(seed=st.integers(0, 9999), side_information=st.booleans())
@torch.no_grad()
def test_unseen_items_rank_below_trained_items_for_any_parameters(name, seed, side_information):
    pairs = make_random_pairs(12, 20, 0.15, seed)
    set_seed(seed)
    network = MODEL_FACTORIES[name](
        make_settings(name, embedding_size=4), make_graphs(pairs, side_information)
    )
    encoded, users = randomize_parameters(network).eval().encode(), torch.arange(12)
    is_trained = torch.from_numpy(pairs.any(axis=0))
    for scores in (encoded.scores(users), encoded.score_candidates(users, torch.arange(20).expand(12, -1))):
        assert scores[:, ~is_trained].max() < scores[:, is_trained].min()

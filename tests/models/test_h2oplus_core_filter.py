"""H2OPlus's ranker must not learn that a k-core filter guarantees held-out interactions to rare items."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import Graphs, build_binary_matrix, get_column_degrees
from recbole_h2o.models.h2oplus.folds import iter_folds, iter_next_item_folds

USER_COUNT, ITEM_COUNT = 300, 1500


def build_graphs(min_degree):
    """Return random sequences whose item degrees follow a power law from `min_degree`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    degrees = (min_degree * (1 + rng.pareto(1.5, ITEM_COUNT))).astype(int).clip(max=100)
    users = 1 + np.concatenate([rng.choice(USER_COUNT, degree, replace=False) for degree in degrees])
    items = 1 + np.arange(ITEM_COUNT).repeat(degrees)
    table = EventTable.from_columns(users=users, items=items, positions=rng.permutation(len(users)))
    interactions = build_binary_matrix(users, items, (USER_COUNT + 1, ITEM_COUNT + 1))
    return Graphs(interactions, sp.csr_array((USER_COUNT + 1,) * 2), {}, event_table=table)


@pytest.mark.parametrize("iterate", [iter_folds, iter_next_item_folds])
def test_degrees_below_the_core_get_no_more_weight_per_interaction_than_the_others(iterate):
    for fold in iterate(build_graphs(min_degree=5), 600):
        degrees = get_column_degrees(fold.graphs.interactions)
        weights, counts = fold.targets.sum(axis=0), get_column_degrees(fold.targets)
        is_core = degrees >= 5
        core_rate = counts[is_core].sum() / degrees[is_core].sum()
        assert_allclose(weights[is_core], counts[is_core])
        for is_rare in (degrees == 2, degrees == 3, degrees == 4):
            assert counts[is_rare].sum() > 1.2 * core_rate * degrees[is_rare].sum()
            assert_allclose(weights[is_rare].sum(), core_rate * degrees[is_rare].sum(), rtol=1e-4)


@pytest.mark.parametrize("iterate", [iter_folds, iter_next_item_folds])
def test_unfiltered_data_keeps_unit_weights(iterate):
    assert {weight for fold in iterate(build_graphs(min_degree=1), 600) for weight in fold.targets.data} == {
        1
    }

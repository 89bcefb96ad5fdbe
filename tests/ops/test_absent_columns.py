"""AbsentColumns against the probabilities of a dense matrix."""

import numpy as np
import pytest
import torch
from model_helpers import make_random_pairs, to_csr

from recbole_h2o.ops.negatives import AbsentColumns


@pytest.mark.parametrize("weights", [None, np.array([5.0, 1, 0, 3, 9, 2, 0.5, 4])])
def test_evenly_spaced_uniforms_give_each_absent_column_its_probability(weights):
    pairs, draw_count = make_random_pairs(9, 8, density=0.5), 1000
    sampler = AbsentColumns(to_csr(pairs), weights)
    expected = ~pairs * (np.ones(8) if weights is None else weights)
    expected[:, 0] = 0
    for row, probabilities in enumerate(expected / expected.sum(axis=1, keepdims=True)):
        columns = sampler.select(torch.full((draw_count,), row), torch.linspace(0, 1, draw_count))
        assert columns.all() and not pairs[row, columns].any()
        assert np.bincount(columns, minlength=8) / draw_count == pytest.approx(probabilities, abs=0.002)


@pytest.mark.parametrize("weights", [None, np.array([0.0, 1, 1, 0])])
def test_a_full_row_gets_the_padding_and_a_last_absent_column_needs_no_weight(weights):
    sampler = AbsentColumns(to_csr([[0, 1, 1, 1], [0, 1, 1, 0], [0, 1, 1, 1]]), weights)
    assert sampler.select(torch.arange(3), torch.full((3,), 0.5)).tolist() == [0, 3, 0]

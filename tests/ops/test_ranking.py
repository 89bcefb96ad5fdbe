"""Top-k selection against a full sort, and its tie rule."""

import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from recbole_h2o.errors import DivergedError
from recbole_h2o.ops.ranking import select_sparse_top_k, select_top_k, select_top_k_async


def assert_columns_match(scores, values, columns):
    for row_scores, row_values, row_columns in zip(scores, values, columns, strict=True):
        is_filled = row_values > -torch.inf
        assert torch.equal(row_scores[row_columns[is_filled]], row_values[is_filled])
        assert len(row_columns[is_filled].unique()) == is_filled.sum()
        assert not row_columns[~is_filled].any()


@given(k=st.sampled_from([1, 5, 40, 10**12]), density=st.sampled_from([0, 0.05, 0.5, 1]))
def test_dense_candidate_and_sparse_selection_break_ties_identically(k, density):
    torch.manual_seed(0)
    scores = torch.randint(1, 4, (20, 30)).float() * (torch.rand(20, 30) < density)
    masked, keys = scores.masked_fill(scores == 0, -torch.inf), torch.randperm(20)
    values, expected = select_top_k(masked, min(k, 40), keys)
    candidates = torch.rand(20, 30).argsort()
    assert torch.equal(select_top_k(masked.gather(1, candidates), min(k, 40), keys, candidates)[1], expected)
    selected, is_filled = select_sparse_top_k(sp.csr_array(scores.numpy()), k, keys.numpy()), values > 0
    assert selected.indices.tolist() == expected[is_filled].tolist()
    assert selected.indptr[1:].tolist() == is_filled.sum(dim=1).cumsum(0).tolist()


@pytest.mark.parametrize("column_count", [1, 5, 6, 21, 391, 1351, 40_003])
@given(
    k=st.sampled_from([1, 5, 20]),
    level_count=st.sampled_from([1, 3, 50, 10**6]),
    masked_fraction=st.sampled_from([0, 0.5, 0.999, 1]),
)
def test_top_k_equals_a_full_sort(column_count, k, level_count, masked_fraction):
    scores = (
        torch.randint(level_count, (3, column_count))
        .float()
        .masked_fill(torch.rand(3, column_count) < masked_fraction, -torch.inf)
    )
    scores[0, -1] = level_count  # Beyond the last complete group of columns.
    before = scores.clone()
    values, columns = select_top_k(scores, k, torch.arange(3))
    padded = torch.cat([scores, torch.full((3, k + 1), -torch.inf)], dim=1)
    assert torch.equal(values, padded.sort(descending=True).values[:, :k])
    assert_columns_match(scores, values, columns)
    assert torch.equal(scores, before)


@pytest.mark.parametrize("column_count", [100, 128, 300, 3001, 33_001])
@pytest.mark.parametrize("k", [1, 20, 40])
@pytest.mark.parametrize("level_count", [3, 10**4, 10**7])
def test_tied_and_short_rows_among_others_equal_torch_topk(column_count, k, level_count):
    torch.manual_seed(0)
    scores = torch.randint(level_count, (60, column_count)).float()
    scores[0, 5:] = scores[1, ::2] = -torch.inf
    scores[2] = 1
    scores[3, -1] = scores[4, [7, 9, -1]] = level_count
    values, columns = select_top_k(scores, k, torch.randperm(60))
    assert torch.equal(values, scores.topk(k).values)
    assert_columns_match(scores, values, columns)


@pytest.mark.parametrize("column_count", [12, 400])
def test_ties_are_uniform_within_the_list_and_at_its_last_rank(column_count):
    scores = torch.zeros(6000, column_count)
    scores[:, [3, 4, 9]], scores[:, [0, 1, 5, 8, 11]] = 2, 1
    _, columns = select_top_k(scores, 5, torch.arange(6000))
    for rank, tied in enumerate([[3, 4, 9]] * 3 + [[0, 1, 5, 8, 11]] * 2):
        counts = columns[:, rank].bincount(minlength=column_count)[tied]
        assert counts.sum() == 6000 and chisquare(counts).pvalue > 0.001


def test_a_list_depends_neither_on_its_batch_nor_on_the_random_state():
    scores, keys = torch.randint(4, (30, 900)).float(), torch.randperm(30)
    state = torch.get_rng_state()
    _, batched = select_top_k(scores, 10, keys)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    single = [select_top_k(scores[[row]], 10, keys[[row]])[1] for row in range(30)]
    assert torch.equal(batched, torch.cat(single))


@pytest.mark.parametrize("column_count", [2, 50, 300, 40_003])
@pytest.mark.parametrize("column", [0, 1, -1])
def test_one_nan_is_an_error(column_count, column):
    scores = torch.randn(3, column_count)
    scores[1, column] = torch.nan
    with pytest.raises(DivergedError, match="NaN"):
        select_top_k(scores, 5, torch.arange(3))
    assert select_top_k_async(scores, 5, torch.arange(3))[1].tolist() == [False, True, False]


@pytest.mark.parametrize("has_candidates", [False, True])
@pytest.mark.parametrize("column_count", [3, 17, 300, 9001])
def test_resolved_lists_on_a_gpu_equal_those_of_a_cpu(column_count, has_candidates, gpu):
    torch.manual_seed(0)
    scores, keys = torch.randint(column_count // 3 + 1, (20, column_count)).float(), torch.randperm(20)
    scores[0], scores[1, 2:], scores[2, -1] = 1, -torch.inf, torch.inf
    scores[3] = torch.tensor([0.0, -0.0] + [-torch.inf] * (column_count - 2))
    inputs = [scores, keys, *[torch.rand(scores.shape).argsort()] * has_candidates]
    expected = select_top_k(scores, 5, *inputs[1:])[1]
    device_scores, *others = (tensor.to(gpu) for tensor in inputs)
    items, is_unresolved = (tensor.cpu() for tensor in select_top_k_async(device_scores, 5, *others))
    assert is_unresolved.tolist() == [column_count > 3] + [False] * 19
    assert torch.equal(items[~is_unresolved], expected[~is_unresolved])

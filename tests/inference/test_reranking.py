"""The vectorised rules against a literal per-user reference."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_helpers import make_prepared_data
from rules_reference import rerank

from recbole_h2o.errors import DivergedError, UserError
from recbole_h2o.inference import reranking
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.ranking import select_top_k
from recbole_h2o.settings.rules import Rules, parse_rules

RULES = st.fixed_dictionaries(
    {
        "max_per": st.dictionaries(st.sampled_from(["brand", "tags"]), st.integers(1, 3)),
        "boost": st.dictionaries(st.sampled_from(["margin", "sale"]), st.sampled_from([-2, 0, 0.5, 1, 8])),
        "diversity": st.sampled_from([0, 0, 0.25, 1, 16]),
        "diversity_by": st.sampled_from(["brand", "tags"]),
    }
)


def build_data(**columns):
    item_count = len(next(iter(columns.values())))
    data = make_prepared_data(np.zeros((2, item_count), dtype=bool))
    data.product_columns = columns
    return data


def draw_problem(seed, item_count=70, row_count=6):
    """Return data with skewed, multi-valued and empty cells, and scores with ties and masked items."""
    rng = np.random.RandomState(seed)

    def draw_column(draw_cell):
        empty_fraction = rng.choice([0, 0.2])
        return [None, *(None if rng.rand() < empty_fraction else draw_cell() for _ in range(item_count - 1))]

    data = build_data(
        brand=draw_column(lambda: [str(rng.geometric(0.75))]),
        tags=draw_column(lambda: list(rng.choice(list("abcdefgh"), rng.randint(1, 4), replace=False))),
        margin=draw_column(lambda: round(rng.randn(), 1)),
        sale=draw_column(lambda: float(rng.rand() < 0.2)),
    )
    scores = rng.randint(rng.choice([3, 30, 10**6]), size=(row_count, item_count)).astype(np.float32)
    scores[rng.rand(*scores.shape) < rng.choice([0, 0.3, 0.9, 1], (row_count, 1))] = scores[:, 0] = -np.inf
    return data, torch.from_numpy(scores), torch.arange(row_count) + 1


@settings(max_examples=80)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 9, 80]), RULES)
def test_lists_equal_the_reference(seed, k, rules):
    data, scores, users = draw_problem(seed, item_count=30 if k == 80 else 70, row_count=4)
    reranker, original = Reranker(Rules(**rules), data), scores.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reranking, "_MAX_CANDIDATES_PER_CHUNK", 100)
        top_scores, items = reranker.select_top_k(scores, k, users)
        sparse = reranker.select_sparse_top_k(sp.csr_array((scores + 1).relu().numpy()), k, users.numpy())
    assert sparse.indices.tolist() == items[items > 0].tolist()
    assert sparse.data.tolist() == (top_scores[items > 0] + 1).tolist()
    assert np.diff(sparse.indptr).tolist() == (items > 0).sum(dim=1).tolist()
    assert torch.equal(scores, original)
    assert torch.equal(top_scores, scores.gather(1, items))
    columns = {name: dict(enumerate(cells)) for name, cells in data.product_columns.items()}
    for row, order in enumerate(select_top_k(scores, scores.shape[1], users)[1].tolist()):
        expected = rerank({item: scores[row, item].item() for item in order if item}, k, columns, **rules)
        assert items[row].tolist() == expected + [0] * (k - len(expected))
    shallow_scores, shallow_items = select_top_k(scores, 12, users)
    is_unknown = torch.arange(12) >= (users % 13)[:, None]
    is_exhaustive = ((shallow_items == 0) & ~is_unknown).any(dim=1).numpy()
    *shallow, is_complete = reranker.rerank_candidates(
        shallow_scores.masked_fill(is_unknown, -np.inf), shallow_items * ~is_unknown, k, is_exhaustive
    )
    for actual, expected in zip(shallow, (top_scores, items), strict=True):
        assert torch.equal(actual[is_complete], expected[is_complete])


@given(st.integers(0, 10**6), RULES)
def test_lists_depend_only_on_the_order_of_scores_and_of_boosted_values(seed, rules):
    data, scores, users = draw_problem(seed)
    expected = Reranker(Rules(**rules), data).select_top_k(scores, 8, users)[1]
    margins = [None if cell is None else 1000 * 2.0**cell for cell in data.product_columns["margin"]]
    reranker = Reranker(Rules(**rules), build_data(**data.product_columns | {"margin": margins}))
    assert torch.equal(reranker.select_top_k(scores.double() ** 3 / 7 - 5, 8, users)[1], expected)


def test_a_worked_example():
    data = build_data(
        brand=[None, ["a"], ["a"], ["a", "b"], ["b"], None], sale=[None, 0.0, 0.0, 0.0, 0.0, 1.0]
    )
    scores, users = torch.tensor([[-np.inf, 5, 4, 3, 2, 1]]), torch.tensor([1])

    def rank(**rules):
        return Reranker(Rules(**rules), data).select_top_k(scores, 4, users)[1][0].tolist()

    assert rank(max_per={"brand": 1}) == [1, 4, 5, 0]
    assert rank(boost={"sale": 1}) == [1, 2, 5, 3]  # 5 / 2 lies between 2 and 3.
    assert rank(diversity=2, diversity_by="brand") == [1, 4, 5, 2]


def test_a_list_is_filled_from_the_end_of_the_ranking():
    data = build_data(brand=[None, *[["a"]] * 4998, ["b"]])
    scores = -torch.arange(5000.0)[None].index_fill(1, torch.tensor(0), np.inf)
    reranker = Reranker(Rules(max_per={"brand": 2}), data)
    assert reranker.select_top_k(scores, 4, torch.tensor([1]))[1].tolist() == [[1, 2, 4999, 0]]
    top = select_top_k(scores, 100, torch.tensor([1]))
    assert not reranker.rerank_candidates(*top, 3, np.array([False]))[2].item()
    _, items, is_complete = reranker.rerank_candidates(*top, 2, np.array([False]))
    assert is_complete.item() and items.tolist() == [[1, 2]]


def test_a_gpu_gives_the_same_lists(gpu):
    data, scores, users = draw_problem(0)
    reranker = Reranker(Rules(max_per={"brand": 1}, boost={"margin": 0.5}), data)
    expected = reranker.select_top_k(scores, 6, users)
    actual = reranker.select_top_k(scores.to(gpu), 6, users.to(gpu))
    assert all(map(torch.equal, (tensor.cpu() for tensor in actual), expected))


def test_nan_scores_are_rejected():
    data, scores, users = draw_problem(0)
    scores[0, 5] = torch.nan
    with pytest.raises(DivergedError):
        Reranker(Rules(max_per={"brand": 1}), data).select_top_k(scores, 3, users)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"max_per": {"brand": 0}}, "rules.max_per.brand cannot be 0"),
        ({"max_per": {"brand": True}}, "must be a number"),
        ({"max_per": 2}, "rules.max_per cannot be 2"),
        ({"boost": {"margin": float("nan")}}, "rules.boost.margin cannot be nan"),
        ({"boost": {"margin": 101}}, "100"),
        ({"diversity": -1}, "rules.diversity cannot be -1"),
        ({"maxper": {}}, "nearest match is 'max_per'"),
        ("category=2", "must be a mapping"),
    ],
)
def test_invalid_rules_are_named(rules, message):
    with pytest.raises(UserError, match=message):
        parse_rules(rules)

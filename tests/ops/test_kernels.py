"""Sparse and dense operations against plain torch, and gradcheck on each hand-written backward."""

import subprocess
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from model_helpers import assert_same_function, make_random_doubles, make_random_pairs, to_csr
from torch.autograd import gradcheck
from torch.nn.functional import normalize
from torch.testing import assert_close

from recbole_h2o.ops import dense, losses, propagation
from recbole_h2o.ops.dense import compute_inner_products, l2_normalize
from recbole_h2o.ops.layers import dropout
from recbole_h2o.ops.sparse import Edges, segment_softmax

PAIRS = make_random_pairs(7, 9)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("has_values", [False, True])
def test_sparse_products_match_dense_products(by_column, has_values):
    entries = PAIRS * np.arange(63.0).reshape(7, 9)
    edges, vectors, values = (
        Edges(to_csr(entries)),
        make_random_doubles(7 if by_column else 9, 3),
        make_random_doubles(PAIRS.sum()),
    )
    matrix = torch.tensor(entries)
    if has_values:
        matrix = matrix.masked_scatter(torch.tensor(PAIRS), values)
    product = edges.sum_by_column if by_column else edges.sum_by_row
    inputs = (vectors, values) if has_values else (vectors,)
    assert_same_function(product(*inputs), (matrix.T if by_column else matrix) @ vectors, inputs)
    assert gradcheck(product, inputs)


def test_edge_dot_matches_the_dense_product():
    edges, rows, columns = Edges(to_csr(PAIRS)), make_random_doubles(7, 3), make_random_doubles(9, 3)
    assert_same_function(edges.dot(rows, columns), (rows @ columns.T)[torch.tensor(PAIRS)], [rows, columns])
    assert gradcheck(edges.dot, (rows, columns))


@pytest.mark.usefixtures("segment_backend")
def test_segment_softmax_matches_a_softmax_per_segment():
    segments, logits = torch.tensor([3, 0, 3, 5, 0, 3, 1, 1]), make_random_doubles(8)
    expected = torch.stack(
        [logits[edge].exp() / logits[segments == segments[edge]].exp().sum() for edge in range(8)]
    )
    assert_same_function(segment_softmax(logits, segments, 7), expected, [logits])


@pytest.mark.usefixtures("segment_backend")
def test_segment_softmax_is_finite_for_extreme_and_masked_logits():
    logits = torch.tensor([1e4, 1e4, -1e4, -1e4, -torch.inf, -torch.inf, -torch.inf, -3], requires_grad=True)
    weights = segment_softmax(logits, torch.arange(8) // 2, 5)
    assert weights.tolist() == [0.5, 0.5, 0.5, 0.5, 0, 0, 0, 1]
    weights.backward(torch.arange(8.0))
    assert logits.grad.tolist() == [-0.25, 0.25, -0.25, 0.25, 0, 0, 0, 0]


def test_softmax_uses_torch_scatter_when_it_is_installed(monkeypatch):
    scatter = pytest.importorskip("torch_scatter")
    monkeypatch.setattr(scatter, "scatter", Mock(wraps=scatter.scatter))
    segment_softmax(torch.randn(4), torch.tensor([0, 0, 1, 1]), 2)
    assert scatter.scatter.called


def test_fused_logsumexp_matches_torch():
    scores = make_random_doubles(3, 5)
    users = torch.arange(len(scores)).repeat_interleave(2)
    actual = losses._LogPartition.apply(500 * scores[:, 2:], 500 * scores[:, :2].flatten(), users)
    assert_same_function(actual, (500 * scores).logsumexp(dim=1), [scores])


def test_eager_gradient_passes_gradcheck():
    def apply_eagerly(*inputs):
        return losses._EagerGradient.apply(lambda left, right: (left @ right).sin().sum(), *inputs)

    assert gradcheck(apply_eagerly, (make_random_doubles(2, 3), make_random_doubles(3, 4)))


@pytest.mark.parametrize("chunk_size", [2, 100])
def test_weighted_logsumexp_matches_torch(chunk_size, monkeypatch):
    monkeypatch.setattr(losses, "get_chunk_size", lambda *_, **__: chunk_size)
    weights, queries, keys = (
        torch.tensor([1, 4, 2, 1, 3]),
        make_random_doubles(5, 3),
        make_random_doubles(6, 3),
    )
    for scale in (1, 1000):
        expected = (weights * (scale * queries @ keys.T).logsumexp(dim=1)).sum()
        assert_same_function(
            losses.compute_weighted_logsumexp(weights, scale * queries, keys), expected, [queries, keys]
        )
    assert gradcheck(lambda *inputs: losses.compute_weighted_logsumexp(weights, *inputs), (queries, keys))


def test_propagate_and_sum_matches_dense_products():
    patterns = [make_random_pairs(7, 7, seed=seed) for seed in (1, 2)]
    first, second = (torch.tensor(pattern).double() for pattern in patterns)
    graphs, nodes = [Edges(to_csr(matrix.numpy())) for matrix in (first, second)], make_random_doubles(7, 2)
    expected = nodes + first @ nodes + second @ first @ nodes
    assert_same_function(propagation.propagate_and_sum(graphs, nodes), expected, [nodes])
    assert gradcheck(lambda vectors: propagation.propagate_and_sum(graphs, vectors), nodes)


@pytest.mark.parametrize("sizes", [(5, 7, 3), (5, 2, 9), (1, 1, 1), (4, 1, 3), (1, 6, 2), (3, 4, 1)])
def test_inner_products_match_matmul_in_any_memory_layout(sizes):
    rows, columns, dim = sizes
    assert gradcheck(
        compute_inner_products, (make_random_doubles(rows, dim), make_random_doubles(columns, dim))
    )
    for layout in (
        lambda x: x[:, ::2].contiguous(),
        lambda x: x[:, ::2],
        lambda x: x[:, ::2].T.contiguous().T,
    ):
        inputs = [torch.randn(count, 2 * dim, requires_grad=True) for count in (rows, columns)]
        left, right = map(layout, inputs)
        assert_same_function(compute_inner_products(left, right), left @ right.T, inputs, 1e-5)


@pytest.mark.parametrize(
    "operators",
    [
        {},
        {"_linear_pointwise": lambda left, right: left @ right.T},
        {"_linear_pointwise": Mock(side_effect=NotImplementedError)},
        {"_linear_pointwise": lambda left, right, *_: left @ right},
    ],
    ids=["missing", "other arguments", "no kernel", "another meaning"],
)
def test_inner_products_fall_back_without_the_onednn_operator(operators, monkeypatch):
    monkeypatch.setattr(dense, "_is_onednn_usable", cache(dense._is_onednn_usable.__wrapped__))
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    left, right = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    assert_same_function(compute_inner_products(left, right), left @ right.T, [left, right], 1e-5)


def test_l2_normalize_matches_torch():
    assert gradcheck(l2_normalize, make_random_doubles(4, 3))
    vectors = torch.cat([make_random_doubles(4, 3), 0 * make_random_doubles(1, 3)])
    assert_same_function(l2_normalize(vectors), normalize(vectors), [vectors])


def test_dropout_keeps_the_mean_and_is_off_in_evaluation():
    ones = torch.ones(100_000)
    dropped = dropout(ones, 0.2, training=True)
    assert_close(dropped.unique(), torch.tensor([0, 1.25]))
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(dropout(ones, 0.2, training=False), ones)


def test_models_do_not_import_recbole():
    code = """
import importlib, pkgutil, sys, recbole_h2o.models as models
for module in pkgutil.walk_packages(models.__path__, "recbole_h2o.models."):
    importlib.import_module(module.name)
assert "recbole_h2o.models.h2ognn" in sys.modules and "recbole" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

import json
import tracemalloc
from itertools import permutations
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

from recbole_h2o.cli.app import app
from recbole_h2o.data import homophily as module
from recbole_h2o.data.homophily import compute_homophily, compute_user_homophily
from recbole_h2o.errors import UserError


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).output


def to_csr(dense):
    return sp.csr_array(dense, dtype=np.float32)


@pytest.fixture
def arguments(tmp_path):
    """Write a small dataset, and return the arguments of `inspect` for it."""
    pairs = "user_id:token,item_id:token "
    files = {
        "train.inter": pairs + "a,x a,y b,x c,x",
        "valid.inter": pairs + "b,y",
        "test.inter": pairs + "a,z b,x",
        "item": "item_id:token,categories:token_seq x,red y,red z,",
        "user": "user_id:token,age:token a,20 b,20 c,30",
        "net": "source_id:token,target_id:token a,b",
    }
    (tmp_path / "shop").mkdir()
    for suffix, text in files.items():
        (tmp_path / "shop" / f"shop.{suffix}").write_text(text.replace(" ", "\n").replace(",", "\t"))
    return ["shop", "--data_path", tmp_path]


def test_the_summary_equals_hand_computed_values(arguments):
    summary = json.loads(run_inspect(*arguments, "--json", "--user-attribute", "age"))
    expected = {
        "users": 3,
        "items": 3,
        "interactions": 6,
        "density": 6 / 9,
        "repeats_across_splits": 1,
        "cold_users": 1,
        "unseen_users": 0,
        "unseen_items": 1 / 3,
        "test_rows_with_unseen_item": 1,
        "links": 1,
        "link_coverage": 2 / 3,
        "link_reciprocity": 0,
        "category_coverage": 2 / 3,
        # a has the agreeing pair x-y among three pairs, b has x-y alone, and c has no pair.
        "hypergraph_homophily": (1 / 3 + 1) / 2,
        "edge_homophily": 2 / 4,
        "node_homophily": (2 / 3 + 2 / 3 + 0) / 3,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["user_degrees"] == pytest.approx(
        {"min": 1, "p25": 1, "median": 2, "p75": 3, "p99": 3, "max": 3, "mean": 2, "gini": 2 / 9}
    )
    assert summary["user_hypergraph"]["hypergraph_homophily"] == pytest.approx((1 / 3 + 1) / 2)
    assert "hypergraph 0.6667, edge 0.5000, node 0.4444" in run_inspect(*arguments)


def test_homophily_without_categories_is_unknown_not_zero(arguments):
    (arguments[-1] / "shop" / "shop.item").unlink()
    assert json.loads(run_inspect(*arguments, "--json"))["hypergraph_homophily"] is None
    assert "unknown" in run_inspect(*arguments)


@pytest.mark.parametrize(
    ("field", "message"), [("agee", "nearest match is 'age'"), ("categories", "field of the .user file")]
)
def test_an_unknown_user_attribute_is_rejected(arguments, field, message):
    with pytest.raises(UserError, match=message):
        run_inspect(*arguments, "--user-attribute", field)


def test_ml_100k_has_its_known_hypergraph_homophily():
    assert json.loads(run_inspect("ml-100k", "--json"))["hypergraph_homophily"] == pytest.approx(
        0.4633, abs=5e-5
    )


@settings(max_examples=60)
@given(
    arrays(bool, (5, 8), fill=st.nothing()),
    arrays(bool, (8, 3), fill=st.nothing()),
    st.sampled_from([1, 1000]),
)
def test_homophily_equals_a_count_over_all_pairs(hyperedges, labels, block_size):
    pairs = [
        (edge, a, (labels[a] & labels[b]).any())
        for edge, members in enumerate(hyperedges)
        for a, b in permutations(np.flatnonzero(members), 2)
    ]

    def compute_fractions(position, size):
        groups = [[pair[2] for pair in pairs if pair[position] == index] for index in range(size)]
        return [np.mean(group) if group else np.nan for group in groups]

    with patch.object(module, "PAIRS_PER_BLOCK", block_size):
        np.testing.assert_allclose(
            compute_user_homophily(to_csr(hyperedges), to_csr(labels)), compute_fractions(0, 5)
        )
        measures = compute_homophily(to_csr(hyperedges), to_csr(labels))
    expected = [None] * 3
    if pairs:
        expected = [
            np.mean([pair[2] for pair in pairs]),
            np.nanmean(compute_fractions(1, 8)),
            np.nanmean(compute_fractions(0, 5)),
        ]
    assert [measures.edge, measures.node, measures.hypergraph] == pytest.approx(expected)


def test_memory_does_not_grow_with_the_square_of_a_history():
    def measure_peak_bytes(item_count):
        # The worst case: no two label sets are equal, and all overlap.
        labels = sp.hstack([sp.eye_array(item_count), np.ones((item_count, 1))], format="csr")
        tracemalloc.start()
        assert compute_user_homophily(to_csr(np.ones((1, item_count))), labels) == [1]
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(8000) < 2 * measure_peak_bytes(2000)


def test_a_user_attribute_may_share_its_name_with_an_item_field(arguments, tmp_path):
    expected = run_inspect(*arguments, "--user-attribute", "age")
    users = tmp_path / "shop" / "shop.user"
    users.write_text(users.read_text().replace("age:", "categories:"))
    assert run_inspect(*arguments, "--user-attribute", "categories") == expected.replace(
        "by age", "by categories"
    )

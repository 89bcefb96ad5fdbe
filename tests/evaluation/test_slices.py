from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.evaluation.per_user import aggregate_by_user, compute_ranking_metrics
from recbole_h2o.evaluation.slices import Slice, _compute_balanced_bins, build_slices
from recbole_h2o.storage.results import Rankings


def test_a_users_several_rankings_count_as_one_observation():
    values = aggregate_by_user(np.array([1.0, 0.0, 1.0, 1.0]), np.array([4, 4, 4, 9]))
    assert len(values) == 2
    assert values.mean() == pytest.approx(0.75)


def test_an_item_slice_keeps_ranks_and_counts_only_its_own_items():
    rankings = Rankings(
        users=np.array([1, 2]),
        items=np.array([[1, 2, 3], [1, 2, 3]]),
        hits=np.array([[True, False, True], [True, False, False]]),
        positives=np.array([3, 1]),
    )
    targets = sp.csr_array([[0, 1, 0, 1, 1], [0, 1, 0, 0, 0]])
    cold = Slice.from_targets("", "", targets, targets.indices >= 3)
    values = compute_ranking_metrics(
        cold.select_rankings(rankings), ["recall@3", "ndcg@3", "hit@2", "itemcoverage@3"]
    )
    expected = {"recall@3": 0.5, "ndcg@3": 0.5 / (1 + 1 / np.log2(3)), "hit@2": 0}
    assert {key: value for key, (value,) in values.items()} == pytest.approx(expected)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_slices_follow_the_training_split(protocol):
    data = open_dataset("sample", protocol=protocol, eval_args={"split": {"RS": [0.4, 0.2, 0.4]}})
    train, test = data.splits["train"].toarray(), data.splits["test"]
    users = np.flatnonzero(get_row_degrees(test)) if protocol == "full" else get_row_indices(test)
    positives = get_row_degrees(test)[users] if protocol == "full" else np.ones(len(users), int)
    cold_users, cold_items, *quartiles = build_slices(data, Rankings(users, None, None, positives))

    assert 0 < cold_users.positives.sum() == test.toarray()[train.sum(axis=1) < 5].sum()
    assert 0 < cold_items.positives.sum() == test.toarray()[:, train.sum(axis=0) < 10].sum()
    for group, by_user in {"interactions": train.sum(axis=1), "links": data.links.sum(axis=1)}.items():
        slices = [subset for subset in quartiles if subset.group == f"Users by {group}"]
        assert (sum(subset.positives for subset in slices) == positives).all()
        values = [by_user[users[subset.ranking_mask]] for subset in slices]
        assert all(low.max() < high.min() for low, high in pairwise(values))
        assert slices[-1].name == f"{values[-1].min():.0f} to {values[-1].max():.0f}"
    assert sum(subset.group == "Users by homophily" for subset in quartiles) == 4

    by_popularity = [subset.positives for subset in quartiles if subset.group == "Items by popularity"]
    assert (sum(by_popularity) == positives).all()
    assert [counts.sum() / test.nnz for counts in by_popularity] == pytest.approx([0.25] * 4, abs=0.1)

    slices = build_slices(data, Rankings(users, None, None, positives), user_bins=[6, 7], item_bins=[3, 999])
    sizes = {(subset.group[:8], subset.name): subset.positives.sum() for subset in slices}
    popularity = train.sum(axis=0)
    assert 0 < sizes["Users by", "6"] == test.toarray()[train.sum(axis=1) == 6].sum()
    assert 0 < sizes["Items by", "0 to 2"] == test.toarray()[:, popularity < 3].sum()
    assert 0 < sizes["Items by", "3 to 998"] == test.toarray()[:, popularity >= 3].sum()
    assert sizes["Items by", "999 or more"] == 0


def test_a_frequent_count_leaves_the_other_bins_balanced():
    assert _compute_balanced_bins(np.array([0] * 94 + [1, 2, 3, 4, 5, 6])) == [1, 3, 5]
    assert _compute_balanced_bins(np.array([7, 7])) == []

"""The headline claims no more than the tests show."""

from types import SimpleNamespace

import numpy as np

from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult, MeanStd
from recbole_h2o.leaderboard.summary import _compare_entries

METRIC, USER_COUNT = "ndcg@10", 400


def conclude_from_means(test_means, seeds=3):
    """Return the conclusion for `test_means`, given in validation order. Only `base` is a baseline."""
    rng = np.random.default_rng(0)
    values, rows = {}, []
    for label, mean in test_means.items():
        noise = rng.normal(0, 0.1, (seeds, USER_COUNT))
        values[label] = [{METRIC: mean + seed_noise - seed_noise.mean()} for seed_noise in noise]
        row = EntryResult(
            label=label, model=label, is_baseline=label == "base", is_deterministic=False, status="finished"
        )
        row.test = {METRIC: MeanStd(mean=mean, std=None, values=[])}
        row.runs = [SimpleNamespace(was_cut_short=False)] * seeds
        rows.append(row)
    return build_conclusion(
        DatasetLeaderboard.model_construct(
            rows=rows,
            reference="base",
            control=None,
            comparisons=_compare_entries(values, np.arange(USER_COUNT), ["base"], METRIC, is_ranked=True),
            metric=METRIC,
            metric_names={METRIC: "NDCG@10"},
            is_tested=True,
            stock=False,
            rules=[],
        )
    )


def test_the_first_entry_is_best_only_if_it_beats_every_entry():
    means = {"a": 0.5, "b": 0.3, "c": 0.3, "base": 0.2}
    assert conclude_from_means(means).headline == "a is best, and the difference is real."
    tied = conclude_from_means(means | {"c": 0.499})
    assert tied.headline == "a really beats base, but is within noise of c."
    assert any(detail.startswith("Against another entry, c ") for detail in tied.details)
    assert "loses to c on test" in conclude_from_means(means | {"c": 0.6}).headline


def test_a_leading_baseline_must_beat_every_entry_too():
    assert conclude_from_means({"base": 0.5, "b": 0.3, "c": 0.499}).headline.endswith("within noise of c.")


def test_one_seed_proves_no_difference():
    headline = conclude_from_means({"a": 0.5, "base": 0.2}, seeds=1).headline
    assert headline == "a leads, but one seed cannot show that the difference is real."

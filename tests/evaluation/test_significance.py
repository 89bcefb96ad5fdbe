"""The paired test's false positive rate and power, and Holm's correction."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from recbole_h2o.evaluation.significance import apply_holm_correction, run_paired_test

simulate = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "significance.py")["simulate"]


@pytest.mark.parametrize(
    ("seeds", "other_seeds", "users", "ratio", "min_power"),
    [
        (2, 1, 100, 8, 0.2),
        (3, 1, 100, 8, 0.55),
        (5, 1, 100, 8, 0.85),
        (2, 2, 100, 1, 0.14),
        (3, 1, 20, 0, 0.85),
    ],
)
def test_the_false_positive_rate_is_bounded_and_the_power_is_sufficient(
    seeds, other_seeds, users, ratio, min_power
):
    rates = simulate(seeds, other_seeds, users, ratio, trials=2500)
    assert rates.false_at_5_percent <= 0.06
    assert rates.false_at_1_percent <= 0.016
    assert rates.power > min_power


def test_seeds_that_nearly_agree_take_no_degrees_of_freedom_from_the_users():
    baseline, noise = np.random.default_rng(0).random((2, 1, 10_000))
    gains = np.array([0.019, 0.021])
    result = run_paired_test(baseline + (noise - noise.mean()) + gains[:, None], baseline)
    expected = stats.ttest_1samp(gains, 0)
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("seeds", [(1, 1), (2, 1), (1, 3), (3, 3), (5, 2)])
@pytest.mark.parametrize("seed_std", [0, 0.05, 1])
def test_the_interval_ends_where_the_p_value_meets_the_level(seeds, seed_std):
    rng = np.random.default_rng(1)
    first, second = (rng.random((count, 30)) + rng.normal(0, seed_std, (count, 1)) for count in seeds)
    for end in run_paired_test(first, second).interval:
        assert run_paired_test(first - end, second).p_value == pytest.approx(0.05)


@pytest.mark.parametrize(("users", "interval"), [(2, None), (5, None), (6, (1, 1))])
def test_the_same_gain_for_every_user_uses_the_sign_test(users, interval):
    result = run_paired_test(np.ones((3, users)), np.zeros((1, users)))
    assert result.p_value == pytest.approx(stats.binomtest(users, users).pvalue)
    assert result.interval == interval


def test_with_one_seed_the_test_is_scipys_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 1, 40))
    result, expected = run_paired_test(first, second), stats.ttest_rel(first[0], second[0])
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(("seed_std", "is_plain_test_inflated"), [(0.0, False), (0.05, True)])
def test_equal_models_differ_significantly_in_at_most_5_percent_of_samples(seed_std, is_plain_test_inflated):
    rng = np.random.default_rng(1)
    positives, plain_positives = [], []
    for _ in range(300):
        first, second = rng.normal(0, 0.1, (2, 3, 300)) + rng.normal(0, seed_std, (2, 3, 1))
        positives.append(run_paired_test(first, second).p_value < 0.05)
        plain_positives.append(stats.ttest_rel(first.mean(axis=0), second.mean(axis=0)).pvalue < 0.05)
    assert np.mean(positives) <= 0.06
    assert (np.mean(plain_positives) > 0.5) == is_plain_test_inflated


@pytest.mark.parametrize(("seeds", "level"), [(3, 0.01), (5, 0.001)])
def test_a_true_difference_is_significant(seeds, level):
    first, second = np.random.default_rng(2).normal(0, 0.1, (2, seeds, 300))
    assert run_paired_test(first + 0.03, second).p_value < level


def test_identical_runs_and_a_single_user_have_a_p_value_of_1():
    values = np.random.default_rng(3).random((1, 50))
    assert run_paired_test(values.repeat(3, axis=0), values).p_value == 1
    assert run_paired_test(np.ones((2, 1)), np.zeros((2, 1))).p_value == 1


def test_holm_correction_matches_a_worked_example():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.005, 0.9]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.025, 0.9]
    )
    assert apply_holm_correction([0.6, 0.7]) == [1, 1]
    assert apply_holm_correction([]) == []

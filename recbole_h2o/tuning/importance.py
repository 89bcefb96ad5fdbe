"""Hyperparameter importance, by forward stepwise regression on the trials' ranks."""

from typing import Any

import numpy as np
from scipy import stats

from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.state import SweepState

_SIGNIFICANCE_LEVEL = 0.05


def get_min_trial_count(state: SweepState) -> int:
    """Return the trial count that `compute_importances` requires. Fewer often miss real effects."""
    return max(12, 4 * len(state.space))


def compute_importances(state: SweepState) -> dict[str, float] | None:
    """Return the fraction of the variance in ranks that each setting explains, or None with too few trials.

    A setting enters the regression if an F-test finds it significant, and has importance 0 otherwise. Pruning
    distorts ranks less than scores. Trial 0 is excluded: it may be outside the space, and is never pruned.
    """
    trials = [trial for trial in state.trials[1:] if trial.status in ("completed", "pruned")]
    if len(trials) < get_min_trial_count(state):
        return None
    ranks = stats.rankdata([state.get_objective(trial.score) for trial in trials])
    candidates = {
        key: _encode_values(dimension, [trial.params[key] for trial in trials])
        for key, dimension in state.dimensions.items()
    }
    importances, design = dict.fromkeys(candidates, 0.0), np.ones((len(trials), 1))
    total_sum_of_squares = float(ranks.var() * len(ranks))
    while candidates:
        tests = {key: _run_f_test(design, columns, ranks) for key, columns in candidates.items()}
        key = min(tests, key=lambda key: tests[key][0])
        p_value, sum_of_squares = tests[key]
        if p_value >= _SIGNIFICANCE_LEVEL:
            break
        importances[key], design = sum_of_squares / total_sum_of_squares, np.c_[design, candidates.pop(key)]
    return dict(sorted(importances.items(), key=lambda pair: -pair[1]))


def _encode_values(dimension: Dimension, values: list[Any]) -> np.ndarray:
    """Return one-hot columns, or for numbers a linear and a quadratic one, which can fit an interior peak."""
    if dimension.is_categorical and not all(type(value) in (int, float) for value in values):
        return np.eye(len(dimension.values))[[dimension.values.index(value) for value in values]]
    quantiles = stats.rankdata(values) / len(values)
    return np.c_[quantiles, quantiles**2]


def _run_f_test(design: np.ndarray, columns: np.ndarray, ranks: np.ndarray) -> tuple[float, float]:
    """Return the p-value of adding `columns` to `design`, and the sum of squares that they explain."""
    reduced_error, reduced_rank = _fit_least_squares(design, ranks)
    full_error, full_rank = _fit_least_squares(np.c_[design, columns], ranks)
    added_dof, residual_dof = full_rank - reduced_rank, len(ranks) - full_rank
    if not added_dof or not residual_dof or np.isclose(reduced_error, full_error):
        return 1.0, 0.0
    statistic = (reduced_error - full_error) / added_dof / max(full_error / residual_dof, 1e-12)
    return float(stats.f.sf(statistic, added_dof, residual_dof)), reduced_error - full_error


def _fit_least_squares(design: np.ndarray, targets: np.ndarray) -> tuple[float, int]:
    """Return the residual sum of squares, and the matrix rank of `design`."""
    weights, _, matrix_rank, _ = np.linalg.lstsq(design, targets, rcond=1e-9)
    return float(np.square(targets - design @ weights).sum()), int(matrix_rank)

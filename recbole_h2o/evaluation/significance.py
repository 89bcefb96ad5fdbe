"""Significance tests of the difference between two models, over users and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit  # Student's t. scipy.stats takes half a second to import.

SIGNIFICANCE_LEVEL = 0.05
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class PairedTestResult:
    mean_difference: float
    interval: tuple[float, float] | None  # at a confidence of 1 - SIGNIFICANCE_LEVEL
    p_value: float


def run_paired_test(first: np.ndarray, second: np.ndarray) -> PairedTestResult:
    """Test `first - second`, two (seeds, users) arrays, with the most conservative of several t-tests.

    A seed's effect on all users at once would pass a paired test over users as a better model. So the
    variance has one component for the users and one for each model's seeds. The difference is tested against
    their sum, with Satterthwaite's degrees of freedom, and against each component alone: a few seeds often
    agree by chance, and the sum then takes its degrees of freedom from the users. All tests are two-sided.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    mean = float(differences.mean())
    if len(differences) < 2:
        return PairedTestResult(mean, None, 1.0)
    # Per-user noise counts in the seed components too. Subtracting it would often leave them at zero.
    samples = [differences, first.mean(axis=1), second.mean(axis=1)]
    # Averaging equal runs leaves rounding errors, which must not count as variance.
    samples = [sample for sample in samples if np.ptp(sample) > _ROUNDING_TOLERANCE]
    if not samples:
        if abs(mean) < _ROUNDING_TOLERANCE:
            return PairedTestResult(mean, (mean, mean), 1.0)
        # The difference is equal for all users, which can be chance with few users: use the sign test.
        p_value = 2.0 ** (1 - len(differences))
        return PairedTestResult(mean, (mean, mean) if p_value < SIGNIFICANCE_LEVEL else None, p_value)
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    component_dofs = np.array([len(sample) - 1 for sample in samples])
    standard_errors = np.sqrt(np.append(variances, variances.sum()))
    dofs = np.append(component_dofs, variances.sum() ** 2 / (variances**2 / component_dofs).sum())
    margin = float((-stdtrit(dofs, SIGNIFICANCE_LEVEL / 2) * standard_errors).max())
    p_value = float(2 * stdtr(dofs, -abs(mean) / standard_errors).max())
    return PairedTestResult(mean, (mean - margin, mean + margin), p_value)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method, which bounds the family-wise error rate."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()

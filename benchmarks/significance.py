"""Simulate how often the leaderboard's test finds a false difference, and how often a true one.

    python benchmarks/significance.py [--trials N] [--users N ...]

Per-user values are like NDCG@10 with one held-out item: mostly zero. The ratio is the variance that a
model's lucky seeds add to the difference, over the variance that the users add. Power is for a true
difference of four standard errors.
"""

import argparse
from itertools import product
from typing import NamedTuple

import numpy as np

from recbole_h2o.evaluation.significance import run_paired_test

GAINS = np.append(1 / np.log2(np.arange(2, 12)), np.zeros(20))
# The share of users whose value stays the same under a new seed.
STABLE_FRACTION = 0.7


class Rates(NamedTuple):
    false_at_5_percent: float
    false_at_1_percent: float
    power: float


def simulate(seeds: int, other_seeds: int, users: int, ratio: float, trials: int) -> Rates:
    """Compares two equally good models. One with a single seed is deterministic."""
    random = np.random.default_rng(0)
    counts = (seeds, other_seeds)
    user_variance = (
        sum(STABLE_FRACTION**2 + (1 - STABLE_FRACTION**2) / count for count in counts) * GAINS.var() / users
    )
    error = np.sqrt(user_variance * (1 + ratio * sum(count > 1 for count in counts)))

    def draw_runs(count: int) -> np.ndarray:
        values = GAINS[random.integers(len(GAINS), size=(count + 1, users))]
        seed_effect = random.normal(0, np.sqrt(ratio * user_variance * count), (count, 1)) * (count > 1)
        return np.where(random.random((count, users)) < STABLE_FRACTION, values[0], values[1:]) + seed_effect

    tests = [run_paired_test(draw_runs(seeds), draw_runs(other_seeds)) for _ in range(trials)]
    p_values = np.array([test.p_value for test in tests])
    # A true difference moves the interval and leaves its width.
    is_detected = [test.interval is not None and test.interval[0] + 4 * error > 0 for test in tests]
    return Rates(
        float(np.mean(p_values < 0.05)), float(np.mean(p_values < 0.01)), float(np.mean(is_detected))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--users", type=int, nargs="+", default=[300])
    options = parser.parse_args()
    print("seeds", "other_seeds", "users", "ratio", *Rates._fields, sep="\t")
    for seeds, is_seeded, users, ratio in product((2, 3, 5), (False, True), options.users, (0, 1, 8, 100)):
        case = (seeds, seeds if is_seeded else 1, users, ratio)
        print(*case, *(f"{rate:.1%}" for rate in simulate(*case, options.trials)), sep="\t", flush=True)


if __name__ == "__main__":
    main()

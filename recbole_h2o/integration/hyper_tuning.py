"""RecBole's `HyperTuning` and `objective_function`, repaired for current hyperopt, numpy and Ray."""

import sys
from types import SimpleNamespace

import numpy as np
from recbole.trainer import hyper_tuning

from recbole_h2o.integration.module_proxy import make_module_proxy


class _RandomState(np.random.RandomState):
    integers = np.random.RandomState.randint  # The exhaustive search passes this to hyperopt.


def apply_repairs() -> None:
    hyper_tuning.np = make_module_proxy(
        np, str=np.str_, random=make_module_proxy(np.random, RandomState=_RandomState)
    )


def disable_ray_test_reports() -> None:
    """Stop `objective_function` from reporting test scores to Ray Tune as the search objective.

    Its module imports Ray, which is slow, so this runs when a Config is built and not in `register()`.
    """
    if quick_start := sys.modules.get("recbole.quick_start.quick_start"):
        vars(quick_start)["tune"] = SimpleNamespace(report=lambda **test_scores: None)

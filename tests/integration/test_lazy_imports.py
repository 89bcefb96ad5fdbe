"""RecBole's uses of scikit-learn, which is imported only when one of them is called."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from recbole.evaluator import metrics
from recbole.model.general_recommender import nceplrec, slimelastic
from run_helpers import run_model
from sklearn.linear_model import ElasticNet
from sklearn.utils.extmath import randomized_svd

from recbole_h2o.integration.lazy_imports import defer_optional_imports


@pytest.mark.parametrize(("name", "expected"), [("AUC", 0.75), ("MAE", 0.4), ("RMSE", 0.225**0.5)])
def test_sklearn_metrics_match_hand_computed_values(name, expected):
    metric = getattr(metrics, name)({"metric_decimal_place": 6})
    assert metric.metric_info(np.array([0.1, 0.6, 0.3, 0.8]), np.array([0, 0, 1, 1])) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("model", "module", "sklearn_callable", "settings"),
    [
        ("SLIMElastic", slimelastic, ElasticNet, {"alpha": 1e-6}),  # So weak that it does not converge.
        ("NCEPLRec", nceplrec, randomized_svd, {}),
    ],
)
def test_models_score_the_same_with_stubs_and_with_sklearn(
    model, module, sklearn_callable, settings, monkeypatch
):
    assert getattr(module, sklearn_callable.__name__) is not sklearn_callable
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="sklearn")
        deferred = run_model(model, **settings).test_result
    monkeypatch.setattr(module, sklearn_callable.__name__, sklearn_callable)
    assert run_model(model, checkpoint_dir="again", **settings).test_result == deferred


def test_the_stubs_are_removed_after_the_block(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "sklearn"]:
        monkeypatch.delitem(sys.modules, name)
    with defer_optional_imports():
        assert "sklearn.metrics" in sys.modules
    assert not [name for name in sys.modules if name.startswith(("sklearn", "kmeans_pytorch"))]


def test_no_stub_is_installed_if_sklearn_is_already_imported():
    with defer_optional_imports():
        from sklearn import linear_model
        from sklearn.linear_model import ElasticNet as ImportedInBlock
    assert ImportedInBlock is linear_model.ElasticNet is ElasticNet


def test_the_deferred_import_preserves_the_random_state():
    script = """
import random, sys, numpy, torch, recbole_h2o
recbole_h2o.register()
from recbole.evaluator.metrics import mean_absolute_error
from recbole.utils import init_seed

def draw_after(action):
    init_seed(1, True)
    action()
    return random.random(), numpy.random.rand(), torch.rand(1).item()

assert "sklearn" not in sys.modules
assert draw_after(lambda: mean_absolute_error([1], [2])) == draw_after(lambda: None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

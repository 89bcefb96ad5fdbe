"""Sampling, on synthetic learning curves."""

import statistics
from collections import Counter
from unittest.mock import Mock

import optuna
import pytest
from sweep_helpers import UNIT_SPACE, create_controller, simulate_search

from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.space import Dimension


def test_trial_zero_has_the_defaults_even_outside_the_space_and_is_best_in_a_tie():
    state = simulate_search(
        create_controller(Plan(trials=12), {"x": Dimension("loguniform", [0.5, 1])}), lambda params: 1.0
    )
    assert state.best_trial.params == {"x": 0.1}
    assert len(state.trials) == 12
    assert all(0.5 <= trial.params["x"] <= 1 for trial in state.trials[1:])


@pytest.mark.parametrize("sign", [1, -1])
def test_tpe_converges_to_the_optimum(sign):
    controller = create_controller(Plan(trials=35), valid_metric_bigger=sign > 0)
    state = simulate_search(controller, lambda params: -sign * abs(params["x"] - 0.8))
    # Uniform draws would have a median distance of 0.3.
    assert statistics.median(abs(trial.params["x"] - 0.8) for trial in state.trials[20:]) < 0.12
    assert state.best_trial.params["x"] == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("method", ["grid", "random", "tpe"])
def test_each_point_of_a_finite_space_is_tried_once(method):
    space = {"x": Dimension("grid", [0.1, [2, 3]]), "y": Dimension("int", [1, 3])}
    state = simulate_search(create_controller(Plan(search=method), space), lambda params: params["y"])
    tried = sorted(str(list(trial.params.values())) for trial in state.trials)
    assert tried == sorted(str([x, y]) for x in (0.1, [2, 3]) for y in (1, 2, 3))


def test_sampled_trials_cycle_through_the_grid_values():
    state = simulate_search(
        create_controller(Plan(trials=13), UNIT_SPACE | {"y": Dimension("grid", [1, 2, 3])}),
        lambda params: params["y"],
    )
    assert Counter(trial.params["y"] for trial in state.trials[1:]) == {1: 4, 2: 4, 3: 4}


def test_a_resumed_sweep_samples_the_same_params(tmp_path):
    expected = simulate_search(create_controller(Plan(trials=12)), lambda params: params["x"])
    (tmp_path / "sweep.json").unlink()
    simulate_search(create_controller(Plan(trials=9)), lambda params: params["x"])
    interrupted_trial = create_controller(Plan(trials=12)).start_next_trial()
    resumed = create_controller(Plan(trials=12))
    assert resumed.state.trials[-1] == interrupted_trial
    simulate_search(resumed, lambda params: params["x"])
    assert [trial.params for trial in resumed.state.trials] == [trial.params for trial in expected.trials]


def test_tpe_options_do_not_depend_on_the_optuna_version(monkeypatch):
    sampler_class = Mock(wraps=optuna.samplers.TPESampler)
    monkeypatch.setattr(optuna.samplers, "TPESampler", sampler_class)
    simulate_search(create_controller(Plan(trials=2)), lambda params: 1)
    assert sampler_class.call_args.kwargs.items() >= {("constant_liar", True), ("multivariate", True)}

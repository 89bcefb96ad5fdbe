"""Sampling the next trial's parameters. The functions are stateless, so a resumed sweep samples the same."""

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings, get_nested_value
from recbole_h2o.tuning.options import TPE_STARTUP_TRIALS
from recbole_h2o.tuning.space import Dimension, Space
from recbole_h2o.tuning.state import SweepState, Trial

_MAX_SAMPLING_ATTEMPTS = 200
_MAX_GRID_SIZE = 100_000


def suggest_params(space: Space, state: SweepState) -> Settings | None:
    """Return the defaults for trial 0, then untried parameters, and None once `space` is exhausted."""
    if not state.trials:
        return {key: get_nested_value(state.settings, key) for key in space}
    points = build_grid(space, state.search["method"], state.search["seed"])
    candidates = points if state.search["method"] == "grid" else _sample_candidates(space, state, points)
    tried = [trial.params for trial in state.trials]
    return next((params for params in candidates if params not in tried), None)


def build_grid(space: Space, method: str, seed: int) -> list[Settings]:
    """Return every combination of the grid dimensions, shuffled because a sweep may stop early."""
    space = {key: dimension for key, dimension in space.items() if "grid" in (method, dimension.distribution)}
    axes: list[Sequence[Any]] = []
    for key, dimension in space.items():
        if dimension.is_continuous:
            raise UserError(f"A grid search cannot cover the range of {key}. List it, as {{grid: [...]}}.")
        axes.append(_list_values(dimension))
    if (size := math.prod(map(len, axes))) > _MAX_GRID_SIZE:
        raise UserError(f"The grid has {size:,} points. List fewer values, or use --search tpe.")
    points = [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]
    random.Random(seed).shuffle(points)
    return points


def count_points(space: Space) -> float:
    """Return the number of distinct settings in `space`, which is infinite with a real-valued range."""
    if any(dimension.is_continuous for dimension in space.values()):
        return math.inf
    return math.prod(len(_list_values(dimension)) for dimension in space.values())


def _list_values(dimension: Dimension) -> Sequence[Any]:
    values = dimension.values
    return values if dimension.is_categorical else range(values[0], values[1] + 1)


def is_tpe_ready(space: Space, state: SweepState) -> bool:
    """Return whether enough trials have ended for TPE to model their scores instead of sampling at random."""
    observed = [trial for trial in _select_trials_in_space(space, state) if trial.status != "unfinished"]
    return len(observed) >= TPE_STARTUP_TRIALS


def _select_trials_in_space(space: Space, state: SweepState) -> list[Trial]:
    return [
        trial
        for trial in state.trials
        if all(dimension.contains(trial.params[key]) for key, dimension in space.items())
    ]


def _build_study(space: Space, state: SweepState) -> optuna.Study:
    """Return an Optuna study of the trials. A pruned trial has its best score, and a failed one -inf.

    An unfinished trial is RUNNING, so that `constant_liar` keeps concurrent suggestions apart.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize")
    distributions = _build_distributions(space)
    for trial in _select_trials_in_space(space, state):
        params = {
            key: space[key].values.index(value) if space[key].is_categorical else value
            for key, value in trial.params.items()
        }
        trial_state, value = TrialState.RUNNING, None
        if trial.status != "unfinished":
            trial_state = TrialState.COMPLETE
            value = state.get_objective(None if trial.has_failed else trial.score)
        study.add_trial(
            optuna.trial.create_trial(
                state=trial_state, params=params, distributions=distributions, value=value
            )
        )
    return study


def _sample_candidates(space: Space, state: SweepState, grid_points: list[Settings]) -> Iterator[Settings]:
    """Yield candidate parameters for the next trial. The trials cycle through `grid_points`."""
    number = len(state.trials)
    seed = random.Random(f"{state.search['seed']}/{number}").getrandbits(32)
    study = _build_study(space, state)
    random_sampler = optuna.samplers.RandomSampler(seed)
    # In Optuna 4 these two options are off by default, and marked as experimental.
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        tpe = optuna.samplers.TPESampler(
            n_startup_trials=TPE_STARTUP_TRIALS, seed=seed, constant_liar=True, multivariate=True
        )
    for attempt in range(_MAX_SAMPLING_ATTEMPTS):
        # In a small space TPE repeats its best point, so only the first candidate is from TPE.
        study.sampler = tpe if state.search["method"] == "tpe" and attempt == 0 else random_sampler
        sample = study.ask(_build_distributions(space)).params
        params = {
            key: dimension.values[sample[key]] if dimension.is_categorical else sample[key]
            for key, dimension in space.items()
        }
        # Every combination with this trial's grid point may have been tried.
        ignores_grid_point = attempt >= _MAX_SAMPLING_ATTEMPTS // 2
        yield params if ignores_grid_point else params | grid_points[number % len(grid_points)]


def _build_distributions(space: Space) -> dict[str, BaseDistribution]:
    return {key: _build_distribution(dimension) for key, dimension in space.items()}


def _build_distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.is_categorical:
        # Indices, because Optuna's choices cannot be lists.
        return CategoricalDistribution(range(len(dimension.values)))
    low, high = dimension.values
    return (FloatDistribution if dimension.is_continuous else IntDistribution)(
        low, high, log=dimension.is_log
    )

"""A heatmap of a sweep's validation scores over two of its settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from recbole_h2o.reporting import charts
from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.state import SweepState

_MAX_TICK_COUNT = 7
_BIN_COUNT = 4  # for a numeric setting with more than _MAX_TICK_COUNT distinct values


def plot_best_scores(state: SweepState, keys: Sequence[str]) -> Axes:
    """Plot the best completed trial's score for each pair of values, or of bins, of the two `keys`."""
    trials = [trial for trial in state.trials if trial.status == "completed"]
    ticks, indices = {}, []
    for key in keys:
        ticks[key], key_indices = _bin_values([trial.params[key] for trial in trials], state.dimensions[key])
        indices.append(key_indices)
    objectives = np.full([len(key_ticks) for key_ticks in ticks.values()], np.nan)
    np.fmax.at(objectives, tuple(indices), [state.get_objective(trial.score) for trial in trials])
    return charts.plot_heatmap(state.sign * objectives, ticks, f"best validation {state.metric}")


def _bin_values(values: list[Any], dimension: Dimension) -> tuple[list[str], list[int]]:
    """Return the tick labels, and the index among them of each of `values`."""
    if not all(type(value) in (int, float) for value in values):
        ticks = sorted(set(map(str, values)))
        return ticks, [ticks.index(str(value)) for value in values]
    distinct = np.unique(values)
    has_bins = len(distinct) > _MAX_TICK_COUNT and not dimension.is_categorical
    bins = np.array_split(distinct, _BIN_COUNT if has_bins else len(distinct))
    ticks = [" to ".join(dict.fromkeys([f"{chunk[0]:.3g}", f"{chunk[-1]:.3g}"])) for chunk in bins]
    return ticks, np.searchsorted([chunk[-1] for chunk in bins], values).tolist()

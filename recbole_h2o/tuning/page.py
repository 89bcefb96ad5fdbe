"""The sweep's HTML page, and the tables that the terminal output shares with it."""

import itertools
from collections import Counter
from typing import Any

from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from recbole_h2o.reporting import charts
from recbole_h2o.reporting.page import render_page
from recbole_h2o.reporting.tables import Cell, Table, make_number_cell
from recbole_h2o.settings.files import get_nested_value
from recbole_h2o.tuning.heatmap import plot_best_scores
from recbole_h2o.tuning.importance import compute_importances, get_min_trial_count
from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.state import SweepState, Trial

_PLOTTED_STATUSES = ("completed", "pruned")


def render_sweep_page(state: SweepState, best_trial: Trial) -> str:
    importances = compute_importances(state)
    heatmap_keys = list(importances or state.dimensions)[:2]
    return render_page(
        "recbole_h2o.tuning",
        "sweep.html",
        state=state,
        summary=summarize_sweep(state, best_trial),
        settings=build_params_table(state, best_trial),
        test=build_test_table(best_trial),
        progress=_render_progress_chart(state, best_trial),
        importance=_render_importance_chart(importances) if importances else None,
        heatmap=charts.render_svg(plot_best_scores(state, heatmap_keys)) if len(heatmap_keys) == 2 else None,
        min_trial_count=get_min_trial_count(state),
        parameters={
            key: _render_parameter_chart(state, best_trial, key, dimension)
            for key, dimension in state.dimensions.items()
        },
        trials=_build_trials_table(state, best_trial),
    )


def summarize_sweep(state: SweepState, best_trial: Trial) -> list[str]:
    """Return the sentences that summarize the sweep."""
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(trial.status for trial in state.trials).items()
    )
    default_trial = state.trials[0]
    default_result = (
        f"score {default_trial.score:.4f}"
        if default_trial.status == "completed"
        else f"ended with the status '{default_trial.status}'"
    )
    lines = [
        f"{len(state.trials)} trials in {state.seconds:.0f} s: {counts}.",
        f"Trial {best_trial.number} is the best, with validation {state.metric} {best_trial.score:.4f}.",
        f"The defaults {default_result}.",
    ]
    if insignificant_keys := [
        key for key, importance in (compute_importances(state) or {}).items() if not importance
    ]:
        lines.append(
            f"These settings had no statistically significant effect: {', '.join(insignificant_keys)}."
        )
    if state.placement.get("use_gpu") and best_trial.device == "cpu":
        lines.append("It was given a GPU but trained on the CPU, since torch on its node cannot use CUDA.")
    if best_trial.test_result and state.settings.get("retrain"):
        lines.append("For the test, it was retrained on the training and validation splits.")
    if (tested_count := sum(trial.test_result is not None for trial in state.trials)) > 1:
        lines.append(f"The sweep was extended, so {tested_count} successive best trials have been tested.")
    return lines


def build_params_table(state: SweepState, best_trial: Trial) -> Table:
    rows = [
        [Cell(key), _make_cell(value), _make_cell(get_nested_value(state.settings, key))]
        for key, value in best_trial.params.items()
    ]
    return Table(["setting", "best trial", "default"], rows)


def build_test_table(best_trial: Trial) -> Table | None:
    if not best_trial.test_result:
        return None
    return Table(
        ["metric", "test score"],
        [[Cell(metric), make_number_cell(value)] for metric, value in best_trial.test_result.items()],
    )


def _make_cell(value: Any) -> Cell:
    return (
        make_number_cell(value, ".4g" if isinstance(value, float) else "d")
        if type(value) in (int, float)
        else Cell(str(value))
    )


def _build_trials_table(state: SweepState, best_trial: Trial) -> Table:
    rows = [
        [
            _make_cell(trial.number),
            Cell("best trial", is_best=True)
            if trial is best_trial
            else Cell(trial.status, detail=trial.error),
            make_number_cell(trial.score),
            *map(_make_cell, trial.params.values()),
            _make_cell(trial.epochs),
            make_number_cell(trial.seconds, ".1f"),
        ]
        for trial in sorted(state.trials, key=lambda trial: -state.get_objective(trial.score))
    ]
    return Table(["trial", "status", f"valid {state.metric}", *best_trial.params, "epochs", "seconds"], rows)


def _plot_scores(axes: Any, state: SweepState, best_trial: Trial, get_x: Any) -> None:
    """Plot the validation score of each completed or pruned trial against `get_x(trial)`."""
    groups = {
        status: [trial for trial in state.trials if trial.status == status] for status in _PLOTTED_STATUSES
    }
    groups |= {"best trial": [best_trial]}
    styles: dict[str, dict[str, Any]] = {
        "completed": {"color": charts.COLORS[0], "marker": "o"},
        "pruned": {"color": charts.COLORS[-1], "marker": "x"},
        "best trial": {"color": charts.COLORS[1], "marker": "*", "markersize": 12},
    }
    handles = {
        name: axes.plot(
            [get_x(trial) for trial in trials],
            [trial.score for trial in trials],
            linestyle="",
            **styles[name],
        )[0]
        for name, trials in groups.items()
        if trials
    }
    axes.set_ylabel(f"validation {state.metric}")
    charts.add_legend(axes, list(handles.values()), list(handles))


def _render_progress_chart(state: SweepState, best_trial: Trial) -> Markup:
    completed = sorted(
        (trial for trial in state.trials if trial.status == "completed"), key=lambda trial: trial.ended_at
    )
    best_scores = [
        state.sign * objective
        for objective in itertools.accumulate((state.get_objective(trial.score) for trial in completed), max)
    ]
    with charts.create_chart() as axes:
        end_times = [*(trial.ended_at for trial in completed), state.seconds]
        axes.step(end_times, [*best_scores, best_scores[-1]], where="post", color=charts.COLORS[1])
        _plot_scores(axes, state, best_trial, lambda trial: trial.ended_at)
        axes.set(xlabel="seconds", xlim=(0, None))
        return charts.render_svg(axes)


def _render_parameter_chart(state: SweepState, best_trial: Trial, key: str, dimension: Dimension) -> Markup:
    default = get_nested_value(state.settings, key)
    with charts.create_chart() as axes:
        if dimension.is_categorical or not isinstance(default, int | float):
            tried_values = [trial.params[key] for trial in state.trials]
            values = [*dimension.values, default] if dimension.is_categorical else tried_values
            _plot_scores(axes, state, best_trial, lambda trial: values.index(trial.params[key]))
            ticks = sorted({values.index(value) for value in values})
            axes.set_xticks(ticks, [charts.format_label(_make_cell(values[index]).text) for index in ticks])
        else:
            _plot_scores(axes, state, best_trial, lambda trial: trial.params[key])
            if dimension.is_log and default > 0:
                charts.set_log_scale(axes)
            elif not dimension.is_continuous:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel(charts.format_label(key))
        return charts.render_svg(axes)


def _render_importance_chart(importances: dict[str, float]) -> Markup:
    with charts.create_chart() as axes:
        axes.barh([charts.format_label(key) for key in importances], list(importances.values()))
        axes.invert_yaxis()
        axes.set(xlabel="fraction of the variance in the trials' ranks", xlim=(0, 1))
        return charts.render_svg(axes)

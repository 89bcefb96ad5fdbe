"""One dataset's charts. Each function returns the axes, for `charts.render_svg` or `charts.render_image`."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult, SliceResult
from recbole_h2o.reporting import charts

_MIN_LOG_VALUE = 1e-3  # A log axis has no zero.
_ASPECT_RATIO = 0.68
_COST_LABELS = {"train_seconds": "Training time, seconds", "peak_memory_mb": "Peak memory, MiB"}


def iter_paper_figures(board: DatasetLeaderboard) -> Iterator[tuple[str, Axes]]:
    """Yield the name and the axes of each chart of `board`, at the width of a paper's column."""
    width = charts.COLUMN_WIDTH
    if not board.finished_rows:
        return
    if board.comparisons:
        yield "differences", plot_differences(board, width)
    yield "validation by time", plot_validation_curves(board, width)
    if board.trained_rows:
        yield "validation by epoch", plot_validation_by_epoch(board, width)
        yield "loss", plot_losses(board.trained_rows, width)
    yield "accuracy by time", plot_accuracy_by_cost(board, "train_seconds", width)
    yield "accuracy by memory", plot_accuracy_by_cost(board, "peak_memory_mb", width)
    for group, slices in board.slices_by_group.items():
        if any(result.results for result in slices):
            yield group, plot_slices(board, slices, width)


def plot_differences(board: DatasetLeaderboard, width: float = charts.DEFAULT_WIDTH) -> Axes:
    """Plot each entry's difference from the reference, with its confidence interval."""
    rows = board.finished_rows
    height = max(3.7, 0.9 + 0.33 * len(rows)) * width / charts.DEFAULT_WIDTH
    with charts.create_chart(width, height) as axes:
        axes.axvline(0, color="#667085", linewidth=1)
        for index, row in enumerate(rows):
            test = board.get_comparison(row.label, board.reference, board.metric)
            difference = test.difference if test else 0.0
            low, high = test.interval if test and test.interval else (difference, difference)
            errors = [[difference - low], [high - difference]]
            style = charts.get_series_style(index)
            axes.errorbar(difference, index, xerr=errors, capsize=3 * bool(test), **style)
        axes.set_yticks(range(len(rows)), [charts.format_label(row.label) for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=int(width))
        axes.set_xlabel(f"Difference in test {board.metric_name}", loc="right")
    return axes


def plot_validation_curves(board: DatasetLeaderboard, width: float = charts.DEFAULT_WIDTH) -> Axes:
    """Plot the validation metric against training time, for each run, with a marker at the best epoch."""
    with charts.create_chart(width, _ASPECT_RATIO * width) as axes:
        handles = []
        for index, row in enumerate(board.finished_rows):
            style: dict[str, Any] = charts.get_series_style(index) | {"linewidth": 1.1}
            for run in row.runs:
                seconds, scores = np.array(run.curve).T
                best_indices = [int(scores.argmax())]
                (line,) = axes.plot(seconds.clip(_MIN_LOG_VALUE), scores, markevery=best_indices, **style)
            handles.append(line)
        axes.set(xlabel=_COST_LABELS["train_seconds"], ylabel=f"Validation {board.metric_name}")
        charts.set_log_scale(axes)
        _add_entry_legend(axes, handles, board)
    return axes


def plot_validation_by_epoch(board: DatasetLeaderboard, width: float = charts.DEFAULT_WIDTH) -> Axes:
    """Plot the validation metric by epoch for each run of `board.trained_rows`, and mark the best epoch."""
    with charts.create_chart(width, _ASPECT_RATIO * width) as axes:
        handles = {}
        for index, row in enumerate(board.finished_rows):
            style: dict[str, Any] = charts.get_series_style(index) | {"linewidth": 1.1}
            for run in (run for run in row.runs if run.curve_epochs):
                scores = [score for _, score in run.curve]
                best_indices = [int(np.argmax(scores))]
                (handles[row.label],) = axes.plot(run.curve_epochs, scores, markevery=best_indices, **style)
        axes.set(xlabel="Epoch", ylabel=f"Validation {board.metric_name}")
        axes.locator_params(axis="x", integer=True, nbins=6)
        charts.add_legend(axes, list(handles.values()), list(handles))
    return axes


def plot_losses(rows: Sequence[EntryResult], width: float = charts.DEFAULT_WIDTH) -> Axes:
    """Plot the first run's loss and its terms by epoch. Scales differ, so each of `rows` has a panel."""
    column_count = min(2, len(rows))
    row_count = -(-len(rows) // column_count)
    height = max(_ASPECT_RATIO * width, 1.3 * row_count)
    with charts.create_subplots(len(rows), column_count, width, height) as panels:
        handles = {}
        for axes, row in zip(panels, rows, strict=True):
            run = row.runs[0]
            terms = {
                f"term {index + 1}": values for index, values in enumerate(zip(*run.loss_terms, strict=True))
            }
            for index, (name, values) in enumerate({"loss": run.losses, **terms}.items()):
                style: dict[str, Any] = charts.get_series_style(index) | {"markersize": 3, "linewidth": 1.1}
                epochs = range(1, len(values) + 1)
                (handles[name],) = axes.plot(epochs, values, markevery=[run.best_epoch - 1], **style)
            axes.set_title(charts.format_label(row.label), size=min(9, 4 * width / column_count))
            axes.locator_params(axis="x", integer=True, nbins=4)
            axes.locator_params(axis="y", nbins=4)
            axes.tick_params(labelsize=8)
        for axes in panels[-column_count:]:
            axes.set_xlabel("Epoch")
        charts.add_legend(axes, list(handles.values()), list(handles))
    return axes


def plot_accuracy_by_cost(
    board: DatasetLeaderboard, cost_field: str, width: float = charts.DEFAULT_WIDTH
) -> Axes:
    """Plot the primary metric against `cost_field`, a key of _COST_LABELS."""
    with charts.create_chart(width, _ASPECT_RATIO * width) as axes:
        handles = []
        for index, row in enumerate(board.finished_rows):
            score = board.get_scores(row)[board.metric]
            cost = max(getattr(row.cost, cost_field), _MIN_LOG_VALUE)
            style = charts.get_series_style(index)
            handles.append(axes.errorbar(cost, score.mean, score.std, markersize=7, capsize=3, **style)[0])
        axes.set(
            xlabel=_COST_LABELS[cost_field], ylabel=f"{board.reported_split.capitalize()} {board.metric_name}"
        )
        if cost_field.endswith("seconds"):
            charts.set_log_scale(axes)
        _add_entry_legend(axes, handles, board)
    return axes


def plot_slices(
    board: DatasetLeaderboard, slices: Sequence[SliceResult], width: float = charts.DEFAULT_WIDTH
) -> Axes:
    """Plot the primary metric in one group's `slices`, with a bar for each entry."""
    with charts.create_chart(width, _ASPECT_RATIO * width) as axes:
        bar_spacing, handles = 0.8 / len(board.finished_rows), []
        centers = np.array([index for index, result in enumerate(slices) if result.results])
        for index, row in enumerate(board.finished_rows):
            scores = [result.results[row.label][board.metric] for result in slices if result.results]
            bars = axes.bar(
                centers - 0.4 + (index + 0.5) * bar_spacing,
                [score.mean for score in scores],
                0.92 * bar_spacing,
                yerr=[score.std or 0 for score in scores],
                error_kw={"linewidth": 0.8},
                color=charts.get_series_style(index)["color"],
                hatch="//" * (index // len(charts.COLORS)),
            )
            handles.append(bars)
        line_length = int(12 * width / len(slices))
        tick_labels = [
            "\n".join(
                textwrap.fill(text, line_length)
                for text in (result.name, f"{result.users:,} user{'s' * (result.users != 1)}")
            )
            for result in slices
        ]
        axes.set_xticks(range(len(slices)), tick_labels, size=8)
        axes.set(xlim=(-0.5, len(slices) - 0.5), xlabel=slices[0].group, ylabel=f"Test {board.metric_name}")
        axes.set_ylim(bottom=0)
        axes.grid(False, axis="x")
        _add_entry_legend(axes, handles, board)
    return axes


def _add_entry_legend(axes: Axes, handles: Sequence[Any], board: DatasetLeaderboard) -> None:
    charts.add_legend(axes, handles, [row.label for row in board.finished_rows])

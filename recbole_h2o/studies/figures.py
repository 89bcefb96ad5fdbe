"""A study's charts, drawn at the width of a paper's column so that their text is not scaled down."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE

from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult, MeanStd
from recbole_h2o.leaderboard.summary import format_metric_name
from recbole_h2o.reporting import charts
from recbole_h2o.reporting.charts import COLUMN_WIDTH
from recbole_h2o.studies.channels import ChannelSnapshot

_HEIGHT = 2.3
_GRAY = "#667085"


def plot_scores(board: DatasetLeaderboard, metric: str) -> Axes:
    """Plot each variant's `metric`, with a vertical line at the reference's."""
    rows = board.finished_rows
    with charts.create_chart(COLUMN_WIDTH, 0.7 + 0.24 * len(rows)) as axes:
        for index, row in enumerate(rows):
            score = board.get_scores(row)[metric]
            if row.label == board.reference:
                axes.axvline(score.mean, color=_GRAY, linewidth=1, zorder=1)
            axes.errorbar(score.mean, index, xerr=score.std, capsize=3, **charts.get_series_style(0))
        axes.set_yticks(range(len(rows)), [charts.format_label(row.label) for row in rows], size=8)
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=_format_axis_label(board, metric))
        axes.locator_params(axis="x", nbins=3)
    return axes


def plot_sweep(board: DatasetLeaderboard, metric: str, key: str, points: Mapping[str, EntryResult]) -> Axes:
    """Plot `metric` against the setting `key`. `points` maps each formatted value to its result."""
    series = {"validation": [row.valid.get(metric) for row in points.values()]}
    if board.is_tested:
        series["test"] = [row.test.get(metric) for row in points.values()]
    tick_labels = [charts.format_label(value) for value in points]
    return _plot_lines(tick_labels, series, charts.format_label(key), format_metric_name(metric))


def plot_scores_by_board(
    boards: Sequence[DatasetLeaderboard],
    x: Sequence[float] | Sequence[str],
    x_label: str,
    labels: Sequence[str],
    metric: str,
) -> Axes:
    """Plot `metric` against `x`, which has a value for each of `boards`, with a line for each of `labels`."""
    series = {
        label: [board.get_scores(board.get_row(label)).get(metric) for board in boards] for label in labels
    }
    return _plot_lines(x, series, charts.format_label(x_label), _format_axis_label(boards[0], metric))


def plot_channel_correlation(curves: Mapping[str, Sequence[Sequence[float]]]) -> Axes:
    """Plot the correlation by epoch. `curves` maps each variant's label to one curve for each seed."""
    with charts.create_chart(COLUMN_WIDTH, _HEIGHT) as axes:
        handles = []
        for index, seed_curves in enumerate(curves.values()):
            style: dict[str, Any] = charts.get_series_style(index) | {"linewidth": 1.1}
            for curve in seed_curves:
                epochs = range(1, len(curve) + 1)
                (line,) = axes.plot(epochs, curve, markevery=max(1, len(curve) // 6), **style)
            handles.append(line)
        axes.set(xlabel="Epoch", ylabel="Mean |r| of the channels")
        axes.set_ylim(bottom=0)
        axes.locator_params(axis="x", integer=True, nbins=6)
        charts.add_legend(axes, handles, list(curves))
    return axes


def plot_tsne(snapshots: Mapping[int, ChannelSnapshot]) -> Axes:
    """Plot a t-SNE panel for each epoch in `snapshots`. A gray line joins a node's two channels."""
    column_count = min(2, len(snapshots))
    row_count = -(-len(snapshots) // column_count)
    with charts.create_subplots(len(snapshots), column_count, COLUMN_WIDTH, 1.75 * row_count) as panels:
        for axes, (epoch, snapshot) in zip(panels, snapshots.items(), strict=True):
            channels = np.concatenate([snapshot.users, snapshot.items], axis=1)
            vectors = channels.reshape(-1, channels.shape[2])
            tsne = TSNE(perplexity=min(30, len(vectors) / 4), init="random", random_state=0)
            coordinates = tsne.fit_transform(vectors).reshape(2, -1, 2)
            axes.plot(coordinates[..., 0], coordinates[..., 1], color="#d0d5dd", linewidth=0.15, zorder=1)
            for channel, color in zip(coordinates, charts.COLORS, strict=False):
                for points, marker in zip(np.split(channel, [snapshot.users.shape[1]]), "o^", strict=True):
                    axes.scatter(points[:, 0], points[:, 1], s=5, linewidths=0, color=color, marker=marker)
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"Epoch {epoch}", size=9)
        styles = zip([*charts.COLORS[:2], _GRAY, _GRAY], "sso^", strict=True)
        handles = [Line2D([], [], color=color, marker=marker, linestyle="") for color, marker in styles]
        charts.add_legend(axes, handles, ["homophily", "heterophily", "users", "items"])
    return axes


def _plot_lines(
    x: Sequence[float] | Sequence[str],
    series: Mapping[str, Sequence[MeanStd | None]],
    x_label: str,
    y_label: str,
) -> Axes:
    """Plot each of `series` against `x`. Strings in `x` are evenly spaced, and None leaves a gap."""
    with charts.create_chart(COLUMN_WIDTH, _HEIGHT) as axes:
        is_categorical, handles = isinstance(x[0], str), []
        positions = np.arange(len(x)) if is_categorical else np.array(x)
        for index, scores in enumerate(series.values()):
            means = [score.mean if score else np.nan for score in scores]
            stds = [score.std or np.nan if score else np.nan for score in scores]
            errors = None if np.isnan(stds).all() else stds
            style = charts.get_series_style(index)
            handles.append(axes.errorbar(positions, means, errors, capsize=3, **style)[0])
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5)
        if is_categorical:
            axes.set_xticks(positions, map(str, x))
        charts.add_legend(axes, handles, list(series))
    return axes


def _format_axis_label(board: DatasetLeaderboard, metric: str) -> str:
    return f"{board.reported_split.capitalize()} {format_metric_name(metric)}"

"""The tables, figures and measurements that a study adds to the leaderboard's reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult
from recbole_h2o.leaderboard.report import Leaderboard, ReportArtifacts
from recbole_h2o.leaderboard.summary import format_metric_name
from recbole_h2o.leaderboard.tables import build_score_cells, format_latex_label
from recbole_h2o.reporting import charts
from recbole_h2o.reporting.tables import Cell, Table, make_number_cell
from recbole_h2o.settings.files import Settings
from recbole_h2o.studies import figures
from recbole_h2o.studies.channels import read_snapshots
from recbole_h2o.studies.definition import format_sweep_label, format_sweep_value
from recbole_h2o.studies.planning import StudyPlan
from recbole_h2o.studies.subsets import compute_subset_statistics

_TSNE_PANEL_COUNT = 4
_ERROR_BAR_NOTE = "Error bars are standard deviations over seeds."


@dataclass
class _DatasetReport:
    """One dataset's results, and the study's artifacts to which its own are added."""

    plan: StudyPlan
    boards: list[DatasetLeaderboard]  # one for each of `plan.groups`
    artifacts: ReportArtifacts
    prefix: str  # of figures' names and captions: the dataset's name if there are several, or else empty
    measurements: dict[str, Any] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        return [resolved.label for resolved in self.plan.groups[0].entries]

    @property
    def split_name(self) -> str:
        return self.boards[0].reported_split.capitalize()

    def get_point_row(self, point: Settings) -> EntryResult:
        label = format_sweep_label(point)
        return self.boards[0].get_row(self.plan.duplicates.get(label, label))

    def add_figure(self, name: str, axes: Axes, caption: str) -> None:
        self.artifacts.add_figure(
            f"{self.prefix} {name}", axes, f"{self.prefix}: " * bool(self.prefix) + caption
        )

    def add_table(
        self, name: str, headers: list[str], rows: list[list[Cell]], caption: str, note: str = ""
    ) -> None:
        label = format_latex_label(self.plan.dataset, name)
        self.artifacts.tables.append(Table(headers, rows, caption, note, label=label))


def build_artifacts(plans: Sequence[StudyPlan], leaderboard: Leaderboard) -> ReportArtifacts:
    """Return the study's tables and figures, and store their extra values in `leaderboard.measurements`."""
    study, artifacts, boards = plans[0].study, ReportArtifacts(), iter(leaderboard.boards)
    reports = [
        _DatasetReport(
            plan, list(islice(boards, len(plan.groups))), artifacts, plan.dataset * (len(plans) > 1)
        )
        for plan in plans
    ]
    reports = [report for report in reports if any(board.finished_rows for board in report.boards)]
    if reports:
        artifacts.tables += [_build_sweep_table(reports, key, values) for key, values in study.sweeps.items()]
    for report in reports:
        if study.homophily_subsets:
            _add_homophily_artifacts(report)
        elif report.plan.group_indices:
            _add_shared_sweep_artifacts(report)
        elif study.sweep_points:
            _add_sweep_figures(report)
        else:
            _add_variant_figures(report)
        if study.grid:
            _add_grid_artifacts(report)
        if study.record_channels:
            _add_channel_artifacts(report)
        if report.measurements:
            leaderboard.measurements |= (
                {report.prefix: report.measurements} if report.prefix else report.measurements
            )
    return artifacts


def _add_variant_figures(report: _DatasetReport) -> None:
    (board,) = report.boards
    for metric in report.plan.plot_metrics:
        caption = f"{format_metric_name(metric)}. {_ERROR_BAR_NOTE}"
        report.add_figure(metric, figures.plot_scores(board, metric), caption)
    report.artifacts.add_dataset_figures(board, report.prefix)


def _add_sweep_figures(report: _DatasetReport) -> None:
    for key, values in report.plan.study.sweeps.items():
        points = {format_sweep_value(value): report.get_point_row({key: value}) for value in values}
        for metric in report.plan.plot_metrics:
            caption = f"{format_metric_name(metric)} against {key}. {_ERROR_BAR_NOTE}"
            report.add_figure(
                f"{key} {metric}", figures.plot_sweep(report.boards[0], metric, key, points), caption
            )


def _build_sweep_table(reports: Sequence[_DatasetReport], key: str, values: Sequence[Any]) -> Table:
    """Return a row for each of the `values` of the setting `key`, with columns for each dataset."""
    headers, columns = [key], []
    for report in reports:
        scores = [report.boards[0].get_scores(report.get_point_row({key: value})) for value in values]
        for metric in report.plan.plot_metrics:
            headers.append(format_metric_name(metric))
            columns.append(build_score_cells([score.get(metric) for score in scores], metric))
    datasets = ", ".join(report.plan.dataset for report in reports)
    return Table(
        headers,
        [[Cell(format_sweep_value(value)), *cells] for value, *cells in zip(values, *columns, strict=True)],
        f"{reports[0].split_name} results on {datasets}: {reports[0].plan.study.control} with each {key}.",
        groups=[(report.prefix, len(report.plan.plot_metrics)) for report in reports if report.prefix],
        label=format_latex_label("sweep", key),
    )


def _add_grid_artifacts(report: _DatasetReport) -> None:
    (board,), grid = report.boards, report.plan.study.grid
    (row_key, row_values), (column_key, column_values) = grid.items()
    ticks = {key: list(map(format_sweep_value, values)) for key, values in grid.items()}
    points = [report.get_point_row({row_key: y, column_key: x}) for y in row_values for x in column_values]
    for metric in report.plan.plot_metrics:
        scores_by_split = {"validation": [row.valid.get(metric) for row in points]}
        if board.is_tested:
            scores_by_split["test"] = [row.test.get(metric) for row in points]
        for split, scores in scores_by_split.items():
            title = f"{split.capitalize()} {format_metric_name(metric)}"
            means = np.reshape([score.mean if score else np.nan for score in scores], (len(row_values), -1))
            axes = charts.plot_heatmap(means, ticks, title, charts.COLUMN_WIDTH)
            report.add_figure(f"grid {split} {metric}", axes, f"{title} by {row_key} and {column_key}.")
        cells = iter(build_score_cells(scores_by_split[board.reported_split], metric))
        report.add_table(
            f"grid {metric}",
            [row_key, *(format_sweep_label({column_key: value}) for value in column_values)],
            [[Cell(tick), *islice(cells, len(column_values))] for tick in ticks[row_key]],
            f"{report.split_name} {format_metric_name(metric)} of {board.control} on {board.title}.",
        )


def _add_shared_sweep_artifacts(report: _DatasetReport) -> None:
    for key, indices in report.plan.group_indices.items():
        values, boards = report.plan.study.shared_sweeps[key], [report.boards[index] for index in indices]
        ticks = list(map(format_sweep_value, values))
        is_numeric = all(type(value) in (int, float) for value in values)
        x = values if is_numeric and values == sorted(values) else list(map(charts.format_label, ticks))
        for metric in report.plan.plot_metrics:
            name = format_metric_name(metric)
            axes = figures.plot_scores_by_board(boards, x, key, report.labels, metric)
            report.add_figure(f"{key} {metric}", axes, f"{name} against {key}. {_ERROR_BAR_NOTE}")
            report.add_table(
                f"{key} {metric}",
                [key, *report.labels],
                [
                    [Cell(tick), *_build_variant_cells(report, board, metric)]
                    for tick, board in zip(ticks, boards, strict=True)
                ],
                f"{report.split_name} {name} on {report.plan.dataset}, with each {key}.",
                "All rows share the held-out interactions; a row's best is bold. "
                "Differences between rows are not tested.",
            )


def _build_variant_cells(report: _DatasetReport, board: DatasetLeaderboard, metric: str) -> list[Cell]:
    return build_score_cells(
        [board.get_scores(board.get_row(label)).get(metric) for label in report.labels], metric
    )


def _add_homophily_artifacts(report: _DatasetReport) -> None:
    subsets = [compute_subset_statistics(group.data) for group in report.plan.groups if group.data]
    report.measurements["subsets"] = subsets
    ratios = [subset["homophily"] for subset in subsets]
    for metric in report.plan.plot_metrics:
        name = format_metric_name(metric)
        axes = figures.plot_scores_by_board(
            report.boards, ratios, "Hypergraph homophily ratio", report.labels, metric
        )
        report.add_figure(f"homophily {metric}", axes, f"{name} against homophily. {_ERROR_BAR_NOTE}")
        rows = []
        for number, (subset, board) in enumerate(zip(subsets, report.boards, strict=True), start=1):
            statistics = map(make_number_cell, subset.values(), (".3f", ",", ",.1f", ","))
            rows.append([Cell(str(number)), *statistics, *_build_variant_cells(report, board, metric)])
        report.add_table(
            f"homophily {metric}",
            ["Subset", "Homophily", "Users", "Mean history", "Items seen", *report.labels],
            rows,
            f"{report.split_name} {name} on the subsets of {report.plan.dataset}.",
            "Each subset is trained separately; a row's best is bold. Homophily, history and items are those "
            "of its training split. Differences between subsets are not tested.",
        )


def _add_channel_artifacts(report: _DatasetReport) -> None:
    curves: dict[str, list[list[float]]] = {}
    rows, tsne_figures = [], []
    for number, row in enumerate(report.boards[0].rows, start=1):
        if not row.runs:
            continue
        snapshots_by_seed = [read_snapshots(run.run_dir, run.epochs) for run in row.runs]
        curves[row.label] = [
            [float(snapshot.correlation[0]) for snapshot in snapshots] for snapshots in snapshots_by_seed
        ]
        first_best_last = [
            [curve[0], curve[run.best_epoch - 1], curve[-1]]
            for curve, run in zip(curves[row.label], row.runs, strict=True)
        ]
        rows.append([Cell(row.label), *map(make_number_cell, np.mean(first_best_last, axis=0).tolist())])
        first_run = row.runs[0]
        panels = {epoch: snapshots_by_seed[0][epoch - 1] for epoch in select_panel_epochs(first_run.epochs)}
        caption = (
            f"t-SNE of the channels: {row.label}, seed {first_run.seed}. Each panel is fitted separately."
        )
        tsne_figures.append((f"tsne {number} {row.label}", figures.plot_tsne(panels), caption))
    report.measurements["channel_correlation"] = curves
    caption = "Channel correlation, one line for each seed."
    report.add_figure("correlation", figures.plot_channel_correlation(curves), caption)
    for figure in tsne_figures:
        report.add_figure(*figure)
    report.add_table(
        "correlation",
        ["Model", "First epoch", "Selected epoch", "Last epoch"],
        rows,
        f"Channel correlation on {report.plan.dataset}.",
        "The absolute Pearson correlation of a node's two channels: the mean over nodes and seeds.",
    )


def select_panel_epochs(epoch_count: int) -> list[int]:
    """Return evenly spaced epochs for the t-SNE panels: for 120 epochs, the paper's 1, 40, 80 and 120."""
    interval_count = _TSNE_PANEL_COUNT - 1
    return sorted({max(1, round(epoch_count * step / interval_count)) for step in range(_TSNE_PANEL_COUNT)})

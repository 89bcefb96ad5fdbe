"""One dataset's tables, independent of the output format."""

import json
from collections.abc import Sequence
from dataclasses import replace

from recbole.evaluator import smaller_metrics

from recbole_h2o.evaluation.significance import SIGNIFICANCE_LEVEL
from recbole_h2o.leaderboard.conclusion import format_p_value
from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult, MeanStd, Setting, SliceResult
from recbole_h2o.reporting.tables import MISSING, Cell, Table, make_number_cell
from recbole_h2o.reporting.text import slugify

# RecBole divides the entropy by the number of distinct recommended items, so fewer items score higher.
_UNRANKED_METRIC = "shannonentropy"
_MAX_SETTINGS_TABLE_LENGTH = 2000  # characters. A LaTeX float must fit on one page.


def build_dataset_tables(board: DatasetLeaderboard) -> list[Table]:
    """Return the non-empty tables of the Markdown and LaTeX reports, with the accuracy table first."""
    tables = [
        build_accuracy_table(board),
        build_significance_table(board),
        build_accuracy_table(board, all_metrics=True),
        build_cost_table(board),
        *(build_slice_table(board, slices) for slices in board.slices_by_group.values()),
    ]
    return [table for table in tables if table.rows]


def build_accuracy_table(board: DatasetLeaderboard, all_metrics: bool = False) -> Table:
    """Return the metrics at the primary cutoff, or `all_metrics` without standard deviations."""
    metrics = [metric for metric in board.metric_names if all_metrics or metric.endswith(f"@{board.cutoff}")]
    if not all_metrics:
        metrics.sort(key=lambda metric: metric != board.metric)
    headers = [board.metric_names[metric] for metric in metrics]
    columns = [build_metric_column(board, metric) for metric in metrics]
    if all_metrics:
        columns = [[replace(cell, detail="") for cell in column] for column in columns]
    elif board.is_tested:
        headers.append(f"Valid {board.metric_name}")
        columns.append(build_score_cells([row.valid.get(board.metric) for row in board.rows], board.metric))
    if board.is_tuned:
        headers.append("Trials")
        columns.append([Cell(row.format_trials(), row.trials) for row in board.rows])
    rows = [[_make_label_cell(row), *cells] for row, *cells in zip(board.rows, *columns, strict=True)]
    return Table(
        ["Model", *headers],
        rows,
        f"{board.reported_split.capitalize()} results on {board.title}: {board.task_name}.",
        _build_accuracy_note(board, has_std=not all_metrics),
        label=format_latex_label(board.title, "all metrics" if all_metrics else "accuracy"),
    )


def build_validation_table(board: DatasetLeaderboard) -> Table:
    """Return all metrics on the validation split."""
    untested = board.model_copy(update={"is_tested": False, "comparisons": []})
    return build_accuracy_table(untested, all_metrics=True)


def build_significance_table(board: DatasetLeaderboard) -> Table:
    """Return the comparisons on the primary metric."""
    rows = [
        [
            Cell(test.label),
            Cell(test.against),
            make_number_cell(test.difference, "+.4f"),
            Cell(f"{test.interval[0]:+.4f} to {test.interval[1]:+.4f}", test.interval[0])
            if test.interval
            else Cell(MISSING),
            Cell(format_p_value(test.p_corrected), test.p_corrected),
            Cell(test.finding),
        ]
        for test in board.comparisons
        if test.metric == board.metric
    ]
    return Table(
        ["Model", "Against", "Difference", "95% interval", "Corrected p", "Finding"],
        rows,
        f"Differences in test {board.metric_name} on {board.title}.",
        "Paired t-tests over users and seeds, of which the most conservative counts. "
        "The p-values have Holm's correction; the intervals have none.",
        label=format_latex_label(board.title, "significance"),
    )


def build_cost_table(board: DatasetLeaderboard, is_brief: bool = False) -> Table:
    """Return each finished entry's time, memory and size, with coverage and popularity if measured.

    is_brief: whether to leave out the epoch and test times, so that the table fits a terminal.
    """
    has_epoch_time, has_test_time = not is_brief, board.is_tested and not is_brief
    has_coverage = any(row.coverage for row in board.rows)
    headers = ["Model", "Train s", *["Epoch s"] * has_epoch_time, "Eval s", *["Test s"] * has_test_time]
    headers += ["Best epoch", "Peak MiB", "Params"]
    headers += ["Coverage", "Popularity"] * has_coverage
    rows = []
    for row in board.finished_rows:
        assert row.cost is not None
        epochs = Cell(f"{row.cost.best_epoch:.0f}", row.cost.best_epoch, f"of {row.cost.epochs:.0f}")
        cells = [
            _make_label_cell(row),
            _make_seconds_cell(row.cost.train_seconds),
            *[_make_seconds_cell(row.cost.epoch_seconds)] * has_epoch_time,
            _make_seconds_cell(row.cost.evaluation_seconds),
            *[_make_seconds_cell(row.cost.test_seconds)] * has_test_time,
            epochs if row.cost.parameters else Cell(MISSING),
            make_number_cell(row.cost.peak_memory_mb, ",.0f"),
            make_number_cell(row.cost.parameters, ","),
        ]
        if row.coverage and row.popularity:
            cells.append(make_number_cell(row.coverage.mean, ".1%"))
            cells.append(make_number_cell(row.popularity.mean, ",.1f"))
        rows.append(cells)
    devices = ", ".join(sorted({run.device for row in board.rows for run in row.runs}))
    memory = (
        "the memory of the run's process, libraries included"
        if board.memory_includes_libraries
        else "the memory that the run added to its process, beyond libraries and loaded data"
    )
    note = (
        f"Train: building the model and all its epochs{', and the retraining' * board.is_retrained}. "
        f"{'Epoch: the mean training epoch. ' * has_epoch_time}Eval: one pass over the validation split."
        f"{' Test: loading the selected weights and one pass over the test split.' * has_test_time} "
        f"Peak: {memory}."
    )
    if has_coverage:
        note += (
            f" Coverage: the fraction of items in some user's top {board.cutoff} on the test split. "
            "Popularity: the mean number of training interactions of a recommended item."
        )
        note += " Only each user's sampled candidates are ranked." * (board.protocol == "sampled")
    caption = f"Cost on {board.title} ({devices})."
    return Table(headers, rows, caption, note, label=format_latex_label(board.title, "cost"))


def build_slice_table(board: DatasetLeaderboard, slices: Sequence[SliceResult]) -> Table:
    """Return the primary metric, with one column for each of one group's `slices`."""
    labels = [row.label for row in board.finished_rows]
    columns = [
        build_score_cells([result.results.get(label, {}).get(board.metric) for label in labels], board.metric)
        for result in slices
    ]
    rows = [[Cell(label), *cells] for label, *cells in zip(labels, *columns, strict=True)]
    return Table(
        ["Model", *(result.name for result in slices)],
        rows,
        f"{slices[0].group} on {board.title}: test {board.metric_name}.",
        footer_rows=[
            [Cell("Users"), *(make_number_cell(result.users, ",") for result in slices)],
            [Cell("Test interactions"), *(make_number_cell(result.test_rows, ",") for result in slices)],
        ],
        label=format_latex_label(board.title, slices[0].group),
    )


def build_settings_table(settings: Sequence[Setting]) -> Table:
    rows = [
        [Cell(setting.key), Cell(_format_setting_value(setting)), Cell(setting.origin)]
        for setting in settings
    ]
    return Table(["Setting", "Value", "From"], rows)


def build_used_settings_tables(board: DatasetLeaderboard) -> list[Table]:
    """Return the shared settings and each entry's. A model's later entries list only their differences."""

    def format_settings(settings: Sequence[Setting]) -> dict[str, str]:
        return {setting.key: f"{setting.key}={_format_setting_value(setting)}" for setting in settings}

    shared = format_settings(board.rules)
    texts = [("All models", ", ".join(shared.values()))]
    first_rows: dict[str, EntryResult] = {}
    for row in board.rows:
        settings, first = format_settings(row.settings), first_rows.setdefault(row.model, row)
        inherited, prefix = shared, ""
        if first is not row and {setting.key for setting in first.settings} <= settings.keys():
            inherited, prefix = shared | format_settings(first.settings), f"as {first.label}"
        differences = ", ".join(text for key, text in settings.items() if inherited.get(key) != text)
        texts.append((row.label, ", but ".join(filter(None, [prefix, differences])) or MISSING))
    chunks: list[list[list[Cell]]] = []
    for label, text in texts:
        if (
            not chunks
            or sum(len(cells[1].text) for cells in chunks[-1]) + len(text) > _MAX_SETTINGS_TABLE_LENGTH
        ):
            chunks.append([])
        chunks[-1].append([Cell(label), Cell(text)])
    return [
        Table(
            ["Model", "Settings"],
            rows,
            f"Settings on {board.title}{', continued' * bool(index)}.",
            label=format_latex_label(board.title, "settings"),
            wraps_last_column=True,
        )
        for index, rows in enumerate(chunks)
    ]


def format_latex_label(*texts: str) -> str:
    return f"tab:{slugify(*texts)}"


def build_score_cells(scores: Sequence[MeanStd | None], metric: str) -> list[Cell]:
    """Return a cell for each of `scores`, with `is_best` set on the best mean of `metric`."""
    name = metric.partition("@")[0]
    means = [score.mean for score in scores if score and name != _UNRANKED_METRIC]
    best_mean = (min if name in smaller_metrics else max)(means, default=None)

    def make_cell(score: MeanStd) -> Cell:
        std = "" if score.std is None else f"±{score.std:.4f}"
        return Cell(f"{score.mean:.4f}", score.mean, std, is_best=score.mean == best_mean)

    return [make_cell(score) if score else Cell(MISSING) for score in scores]


def build_metric_column(board: DatasetLeaderboard, metric: str) -> list[Cell]:
    """Return each entry's cell of `metric`, with its significance mark."""
    cells = build_score_cells([board.get_scores(row).get(metric) for row in board.rows], metric)
    marks = [board.get_mark(row.label, metric) for row in board.rows]
    return [replace(cell, mark=mark) for cell, mark in zip(cells, marks, strict=True)]


def describe_marks(board: DatasetLeaderboard) -> str:
    """Return the legend of the significance marks `*` and `†`."""
    if board.baselines == [board.reference]:
        return f"* better and † worse than {board.reference}"
    references = f"each of {', '.join(board.baselines)}" if board.baselines else "every other entry"
    role = "baseline" if board.baselines else "entry"
    return f"* better than {references}; † worse than {board.reference}, the best {role} on validation"


def _make_label_cell(row: EntryResult) -> Cell:
    return Cell(row.label, detail="" if row.status == "finished" else f"({row.status})")


def _format_setting_value(setting: Setting) -> str:
    return json.dumps(setting.value, ensure_ascii=False)


def _make_seconds_cell(seconds: float | None) -> Cell:
    if seconds is None:
        return Cell(MISSING)
    return make_number_cell(seconds, ",.0f" if seconds >= 100 else ".1f" if seconds >= 1 else ".3f")


def _build_accuracy_note(board: DatasetLeaderboard, has_std: bool) -> str:
    note = f"{board.protocol.capitalize()} ranking. "
    if (seed_count := max(len(row.runs) for row in board.rows)) > 1:
        has_deterministic = any(row.is_deterministic for row in board.finished_rows)
        note += f"Mean{' ± standard deviation' * has_std} over {seed_count} seeds"
        note += f"{' (deterministic models run once)' * has_deterministic}. "
    order = f"Rows are in order of validation {board.metric_name}; a"
    note += f"{'A' if board.control else order} column's best is bold."
    if any(metric.startswith(_UNRANKED_METRIC) for metric in board.metric_names):
        note += (
            " ShannonEntropy has no best: RecBole divides it by the number of distinct recommended items, "
            "so a higher value is not more diverse."
        )
    note += " Trials: of tuning, on validation." if board.is_tuned else " No tuning trials are recorded."
    if board.comparisons:
        note += (
            f" {describe_marks(board)} (paired t-tests "
            f"over users and seeds, Holm-corrected p < {SIGNIFICANCE_LEVEL})."
        )
    return note + " Not comparable with results that are not stock." * board.stock

"""A paper's main table: models by datasets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from recbole_h2o.evaluation.significance import SIGNIFICANCE_LEVEL
from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult
from recbole_h2o.leaderboard.tables import build_metric_column, describe_marks
from recbole_h2o.reporting.tables import MISSING, Cell, Table, make_number_cell

_MAX_METRIC_COLUMNS = 12  # More do not fit a page's width at a readable size.


def build_main_tables(boards: Sequence[DatasetLeaderboard]) -> list[Table]:
    """Return one table of all `boards`, or several if they exceed _MAX_METRIC_COLUMNS."""
    chunks: list[list[DatasetLeaderboard]] = []
    for board in (board for board in boards if board.finished_rows):
        if not chunks or sum(map(len, map(_select_metrics, [*chunks[-1], board]))) > _MAX_METRIC_COLUMNS:
            chunks.append([])
        chunks[-1].append(board)
    return [
        _build_table(chunk, "tab:main" + f"-{number}" * (number > 1))
        for number, chunk in enumerate(chunks, start=1)
    ]


def _select_metrics(board: DatasetLeaderboard) -> list[str]:
    """Return the primary metric and its conventional companion, at the primary and the largest cutoff."""
    primary, companion = board.metric.partition("@")[0], "recall" if board.protocol == "full" else "hit"
    names = [companion, "ndcg" if primary == companion else primary]
    max_cutoff = max(int(metric.partition("@")[2] or 0) for metric in board.metric_names)
    metrics = (f"{name}@{cutoff}" for cutoff in dict.fromkeys([board.cutoff, max_cutoff]) for name in names)
    return [metric for metric in metrics if metric in board.metric_names]


def _build_table(boards: Sequence[DatasetLeaderboard], latex_label: str) -> Table:
    rows = [row for board in boards for row in board.rows]
    if not any(board.control for board in boards):
        rows.sort(key=lambda row: (not row.is_baseline, row.label.lower()))
    labels = list(dict.fromkeys(row.label for row in rows))
    headers, columns, improvements = ["Model"], [], []
    for board in boards:
        for metric in _select_metrics(board):
            column = build_metric_column(board, metric)
            cells = {row.label: cell for row, cell in zip(board.rows, column, strict=True)}
            improvements.append(_compute_improvement(board, metric))
            headers.append(board.metric_names[metric])
            columns.append([replace(cells.get(label, Cell(MISSING)), detail="") for label in labels])
    footer = [Cell("Improvement"), *(make_number_cell(value, "+.1%") for value in improvements)]
    return Table(
        headers,
        [[Cell(label), *cells] for label, *cells in zip(labels, *columns, strict=True)],
        f"{boards[0].reported_split.capitalize()} results.",
        _build_note(boards),
        footer_rows=[footer] if any(map(_select_proposed_entry, boards)) else [],
        groups=[(board.title, len(_select_metrics(board))) for board in boards],
        label=latex_label,
    )


def _select_proposed_entry(board: DatasetLeaderboard) -> EntryResult | None:
    """Return the best entry on validation that is not a baseline, if there is a baseline and no control."""
    if board.control or not any(row.is_baseline for row in board.finished_rows):
        return None
    return next((row for row in board.finished_rows if not row.is_baseline), None)


def _compute_improvement(board: DatasetLeaderboard, metric: str) -> float | None:
    """Return the relative gain in `metric` of the proposed entry over the baseline with the highest value."""
    if not (proposed := _select_proposed_entry(board)):
        return None
    best_mean = max(board.get_scores(row)[metric].mean for row in board.finished_rows if row.is_baseline)
    return board.get_scores(proposed)[metric].mean / best_mean - 1 if best_mean else None


def _build_note(boards: Sequence[DatasetLeaderboard]) -> str:
    note = "A column's best is bold."
    if any(board.comparisons for board in boards):
        note += f" Marks need a Holm-corrected p < {SIGNIFICANCE_LEVEL}."
    titles_by_description = defaultdict(list)
    for board in boards:
        titles_by_description[_describe_board(board)].append(board.title)
    for description, titles in titles_by_description.items():
        note += f" {'; '.join(titles)}: {description}."
    for caveat in dict.fromkeys(caveat for board in boards for caveat in board.cautions):
        titles = [board.title for board in boards if caveat in board.cautions]
        note += f" On {', '.join(titles)}:" * (len(titles) < len(boards)) + f" {caveat}"
    return note


def _describe_board(board: DatasetLeaderboard) -> str:
    seed_count = max(len(row.runs) for row in board.rows)
    seeds = f"mean of {seed_count} seeds" if seed_count > 1 else "one seed"
    if seed_count > 1 and any(row.is_deterministic for row in board.finished_rows):
        seeds += " (deterministic models run once)"
    clauses = [f"{board.task_name}, {board.protocol} ranking, {seeds}"]
    if board.comparisons:
        clauses.append(describe_marks(board))
    if proposed := _select_proposed_entry(board):
        clauses.append(f"improvement of {proposed.label} over each column's best baseline")
    trials = ", ".join(f"{row.label} {row.format_trials()}" for row in board.rows)
    return "; ".join([*clauses, f"tuning trials: {trials if board.is_tuned else 'none recorded'}"])

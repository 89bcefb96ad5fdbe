"""A leaderboard's progress bars and final tables in the terminal."""

from contextlib import AbstractContextManager
from pathlib import Path

from recbole_h2o.cli.console import out
from recbole_h2o.cli.run_display import show_epoch_progress
from recbole_h2o.evaluation.slices import REPEATS_GROUP, RETURNING_USERS_GROUP
from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.jobs import EpochCallback, Job
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.leaderboard.tables import build_accuracy_table, build_cost_table, build_slice_table
from recbole_h2o.reporting.tables import render_terminal
from recbole_h2o.reporting.text import escape_unprintable


def show_job_progress(job: Job) -> AbstractContextManager[EpochCallback]:
    names = {"model": escape_unprintable(job.label), "dataset": escape_unprintable(job.settings["dataset"])}
    return show_epoch_progress(job.settings | names)


def print_leaderboard(leaderboard: Leaderboard, output_directory: Path) -> None:
    """Print each dataset's main tables and conclusion, and the paths of the reports."""
    for board in leaderboard.boards:
        slice_tables = [
            build_slice_table(board, slices)
            for group, slices in board.slices_by_group.items()
            if group in (REPEATS_GROUP, RETURNING_USERS_GROUP)
        ]
        tables = [build_accuracy_table(board), *slice_tables, build_cost_table(board, is_brief=True)]
        for table in tables:
            if table.rows:
                out.print()
                out.print(render_terminal(table))
                out.print(escape_unprintable(table.full_caption))
        conclusion = build_conclusion(board)
        out.print("\n" + escape_unprintable(f"{board.title}: {conclusion.headline}"), style="bold")
        for line in [*conclusion.details, *conclusion.caveats]:
            out.print(escape_unprintable(line))
    if leaderboard.notes:
        out.print("", *map(escape_unprintable, leaderboard.notes), sep="\n")
    report_path = escape_unprintable(output_directory / "leaderboard.html")
    out.print(f"\nReport: {report_path}, with .json, .csv, .md and .tex beside it.")
    if leaderboard.figure_files:
        out.print(f"Figures: {escape_unprintable(output_directory / 'figure-*')}, as .pdf and .png.")

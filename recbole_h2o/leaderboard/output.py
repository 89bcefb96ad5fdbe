"""Writing leaderboard.json, .csv, .md, .tex and .html, and the figure files."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.main_table import build_main_tables
from recbole_h2o.leaderboard.records import DatasetLeaderboard
from recbole_h2o.leaderboard.report import Leaderboard, ReportArtifacts, render_html
from recbole_h2o.leaderboard.tables import build_dataset_tables, build_used_settings_tables
from recbole_h2o.reporting.spreadsheet import render_csv
from recbole_h2o.reporting.tables import render_latex, render_markdown
from recbole_h2o.reporting.text import escape_markdown, make_unique_name
from recbole_h2o.storage.files import atomic_write, check_format_version
from recbole_h2o.storage.migrations.leaderboard import FORMAT_VERSION

_MAX_PENDING_FLOATS = 40  # LaTeX fails at 52 floats that wait for a page.


def validate_output_directory(output_directory: Path) -> None:
    """Raise UserError if its leaderboard.json is not a leaderboard, or has a newer format version."""
    path = output_directory / "leaderboard.json"
    if path.exists():
        try:
            version = json.loads(path.read_bytes())["format_version"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UserError(f"{path} is not a leaderboard. Move it, or choose another directory.") from None
        check_format_version(path, version, FORMAT_VERSION)


def write_reports_with_figures(leaderboard: Leaderboard, output_directory: Path) -> None:
    """Call `write_reports`, and save each dataset's figures as files."""
    artifacts = ReportArtifacts()
    for board in leaderboard.boards:
        artifacts.add_dataset_figures(board, prefix=board.title if len(leaderboard.boards) > 1 else "")
    write_reports(leaderboard, output_directory, artifacts)


def write_reports(
    leaderboard: Leaderboard, output_directory: Path, artifacts: ReportArtifacts | None = None
) -> None:
    """Write all report files. None is replaced until all are written, so a full disk keeps the old set."""
    from recbole_h2o.reporting import charts  # Imported here, so that no run waits for matplotlib.

    artifacts = artifacts or ReportArtifacts()
    files = {
        f"figure-{name}.{image_format}": charts.render_image(axes, image_format)
        for name, (axes, _) in artifacts.figures.items()
        for image_format in ("pdf", "png")
    }
    leaderboard.figure_files = list(files)
    stale_figures = [path for path in _find_previous_figures(output_directory) if path.name not in files]
    texts = {
        "json": leaderboard.model_dump_json(indent=1) + "\n",
        "csv": render_csv(leaderboard.to_dicts()),
        "md": _render_markdown_report(leaderboard, artifacts),
        "tex": _render_latex_report(leaderboard, artifacts),
        "html": render_html(leaderboard, artifacts),
    }
    files |= {f"leaderboard.{suffix}": text.encode() for suffix, text in texts.items()}
    with ExitStack() as stack:
        for name, content in files.items():
            file = stack.enter_context(atomic_write(output_directory / name))
            file.write(content)
            file.flush()
    for path in stale_figures:
        path.unlink()


def _find_previous_figures(output_directory: Path) -> list[Path]:
    """Return the figure files that the existing leaderboard.json lists."""
    record_path = output_directory / "leaderboard.json"
    names = json.loads(record_path.read_bytes()).get("figure_files", []) if record_path.exists() else []
    return [path for path in output_directory.glob("figure-*") if path.name in names]


def _render_markdown_report(leaderboard: Leaderboard, artifacts: ReportArtifacts) -> str:
    blocks = [
        *map(escape_markdown, leaderboard.notes),
        *map(render_markdown, [*leaderboard.build_merged_tables(), *artifacts.tables]),
        *map(_render_markdown_section, leaderboard.boards),
    ]
    return "\n\n".join(blocks) + "\n"


def _render_markdown_section(board: DatasetLeaderboard) -> str:
    conclusion = build_conclusion(board)
    headline, details = escape_markdown(conclusion.headline), escape_markdown(" ".join(conclusion.details))
    blocks = [
        f"## {escape_markdown(board.title)}",
        f"**{headline}** {details}".rstrip(),
        *(f"Note: {escape_markdown(note)}" for note in [*conclusion.caveats, *board.notes]),
        *map(render_markdown, build_dataset_tables(board)),
    ]
    return "\n\n".join(blocks)


def _render_latex_report(leaderboard: Leaderboard, artifacts: ReportArtifacts) -> str:
    tables = [*build_main_tables(leaderboard.boards), *artifacts.tables]
    for board in leaderboard.boards:
        first, *others = build_dataset_tables(board)
        # The caveats go in the note, so that they are copied with the table.
        note = " ".join([first.note, *board.cautions, *board.notes, *leaderboard.notes])
        tables += [replace(first, note=note), *others, *build_used_settings_tables(board)]
    blocks, labels = [r"% For \input. Needs \usepackage{booktabs,graphicx}."], set[str]()
    for number, table in enumerate(tables, start=1):
        label = make_unique_name(table.label, labels)
        labels.add(label)
        blocks.append(render_latex(replace(table, label=label)))
        if number % _MAX_PENDING_FLOATS == 0:
            blocks.append(r"\clearpage")
    return "\n\n".join(blocks) + "\n"

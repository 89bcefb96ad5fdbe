"""`Leaderboard`, the content of leaderboard.json, with its flat and HTML views."""

from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, model_validator

from recbole_h2o.evaluation.slices import REPEATS_GROUP
from recbole_h2o.leaderboard.records import DatasetLeaderboard, EntryResult
from recbole_h2o.reporting.page import render_page
from recbole_h2o.reporting.tables import Table
from recbole_h2o.reporting.text import make_unique_name, slugify
from recbole_h2o.storage.migrations.leaderboard import FORMAT_VERSION, migrate_leaderboard

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass
class ReportArtifacts:
    """A study's tables and figures, shown before the datasets' results. Figures are also saved as files."""

    tables: list[Table] = field(default_factory=list)
    figures: dict[str, tuple["Axes", str]] = field(default_factory=dict)  # name -> (axes, caption)

    def add_figure(self, name: str, axes: "Axes", caption: str = "") -> None:
        """Add a figure. Without a `caption` it is only saved, which suits one that the page already has."""
        self.figures[make_unique_name(slugify(name), self.figures)] = axes, caption

    def add_dataset_figures(self, board: DatasetLeaderboard, prefix: str = "") -> None:
        """Add the charts of the page's section on `board` as files, with `prefix` in their names."""
        from recbole_h2o.leaderboard.figures import iter_paper_figures

        for name, axes in iter_paper_figures(board):
            self.add_figure(f"{prefix} {name}", axes)


class Leaderboard(BaseModel):
    """The results on all datasets."""

    format_version: int = FORMAT_VERSION
    title: str = "Leaderboard"
    notes: list[str] = []
    command: str
    versions: dict[str, str]
    boards: list[DatasetLeaderboard]
    measurements: dict[str, Any] = {}  # a study's values that belong to no entry
    figure_files: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, record: Any) -> Any:
        return migrate_leaderboard(record) if isinstance(record, dict) else record

    @property
    def failures(self) -> list[EntryResult]:
        return [row for board in self.boards for row in board.rows if row.status == "failed"]

    def build_merged_tables(self) -> list[Table]:
        """Return the tables of models by datasets, if there are several datasets."""
        from recbole_h2o.leaderboard.main_table import build_main_tables  # It imports torch.

        return build_main_tables(self.boards) if len(self.boards) > 1 else []

    def to_dicts(self) -> list[dict[str, object]]:
        """Return the rows of leaderboard.csv, best on validation first."""
        return [flatten_row(board, row) for board in self.boards for row in board.rows]

    def to_frame(self) -> "pd.DataFrame":
        """Return the rows of leaderboard.csv as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.to_dicts())

    def to_html(self) -> str:
        """Return the text of leaderboard.html."""
        return render_html(self, ReportArtifacts())

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook's."""
        size = "width: 100%; height: 48em; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{size}" srcdoc="{escape(self.to_html())}"></iframe>'


def render_html(leaderboard: Leaderboard, artifacts: ReportArtifacts) -> str:
    """Return the self-contained page of `leaderboard`, with `artifacts` before the datasets' sections."""
    # Imported here, so that reading a stored leaderboard loads neither matplotlib nor torch.
    from recbole_h2o.leaderboard import conclusion, figures, tables
    from recbole_h2o.reporting import charts

    return render_page(
        "recbole_h2o.leaderboard",
        "leaderboard.html",
        leaderboard=leaderboard,
        artifacts=artifacts,
        build_conclusion=conclusion.build_conclusion,
        tables=tables,
        figures=figures,
        repeats_group=REPEATS_GROUP,
        render_svg=charts.render_svg,
    )


def flatten_row(board: DatasetLeaderboard, row: EntryResult) -> dict[str, object]:
    """Return the values of `row` by column of leaderboard.csv."""
    columns: dict[str, object] = {"dataset": board.dataset, "protocol": board.protocol, "stock": board.stock}
    columns["retrained"] = board.is_retrained
    columns |= row.model_dump(include={"label", "model", "is_baseline", "status", "reason", "trials"})
    reference = next(iter(board.get_references(row.label)), board.reference)
    columns |= {"seeds": len(row.runs), "reference": reference}
    columns |= {f"{split}_fallback_users": count for split, count in row.fallback_user_counts.items()}
    for split, scores in {"valid": row.valid, "test": row.test}.items():
        for metric, score in scores.items():
            columns |= {f"{split}_{metric}": score.mean, f"{split}_{metric}_std": score.std}
            if split == "test":
                comparison = board.get_comparison(row.label, reference, metric)
                columns[f"test_{metric}_p_corrected"] = comparison and comparison.p_corrected
    if row.coverage and row.popularity:
        columns |= {"coverage": row.coverage.mean, "popularity": row.popularity.mean}
    if row.cost:
        columns |= row.cost.model_dump(exclude=None if board.is_tested else {"test_seconds"})
    for result in board.slices_by_group.get(REPEATS_GROUP, []):
        scores, prefix = result.results.get(row.label, {}), f"test_{result.name.replace(' ', '_')}"
        columns |= {f"{prefix}_{metric}": score.mean for metric, score in scores.items()}
    columns |= {"task": board.task_name, "unused_inputs": " ".join(row.unused_inputs)}
    return columns | {"caveats": " ".join([*board.cautions, *board.notes])}

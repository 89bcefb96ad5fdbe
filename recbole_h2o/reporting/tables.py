"""A table model, and its renderers for Markdown, LaTeX and the terminal. HTML is in templates/."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import rich.box
import rich.table
from rich.padding import Padding
from rich.text import Text

from recbole_h2o.reporting.text import escape_latex, escape_markdown, escape_unprintable

MISSING = "-"


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # the sort key in a numeric column
    detail: str = ""  # in a smaller font after the text, such as a standard deviation
    mark: str = ""  # a superscript
    is_best: bool = False


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""  # one short sentence
    note: str = ""  # the legend and the caveats. LaTeX has them below the table
    groups: Sequence[tuple[str, int]] = ()  # (heading, column count), starting at the second column
    footer_rows: Sequence[Sequence[Cell]] = ()
    # For LaTeX only:
    label: str = ""
    wraps_last_column: bool = False

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.note}".strip()

    @property
    def flat_headers(self) -> list[str]:
        """`headers`, each after its heading in `groups`, for the formats with one header row."""
        prefixes = ["", *(f"{heading}: " for heading, span in self.groups for _ in range(span))]
        return [prefix + header for prefix, header in zip_longest(prefixes, self.headers, fillvalue="")]

    @property
    def is_numeric(self) -> list[bool]:
        return [any(row[index].value is not None for row in self.rows) for index in range(len(self.headers))]

    @property
    def widths(self) -> list[tuple[int, int]]:
        """The maximum mark and detail lengths of each column. Padding cells to them aligns the numbers."""
        columns = ([row[index] for row in self.rows] for index in range(len(self.headers)))
        return [
            (max(len(cell.mark) for cell in cells), max(len(cell.detail) for cell in cells))
            if is_numeric
            else (0, 0)
            for cells, is_numeric in zip(columns, self.is_numeric, strict=True)
        ]


def make_number_cell(value: float | None, format_spec: str = ".4f") -> Cell:
    return Cell(MISSING) if value is None else Cell(format(value, format_spec), value)


def render_markdown(table: Table) -> str:
    def render_cell(cell: Cell) -> str:
        text = f"**{escape_markdown(cell.text)}**" if cell.is_best else escape_markdown(cell.text)
        return " ".join(filter(None, [text, escape_markdown(cell.detail), escape_markdown(cell.mark)]))

    rows = [
        [escape_markdown(header) for header in table.flat_headers],
        ["---:" if is_numeric else "---" for is_numeric in table.is_numeric],
        *([render_cell(cell) for cell in row] for row in [*table.rows, *table.footer_rows]),
    ]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{lines}\n\n{escape_markdown(table.full_caption)}" if table.caption else lines


def render_latex(table: Table) -> str:
    """Return `table` as a LaTeX float, scaled down to the line width. It requires booktabs and graphicx."""

    def render_cell(cell: Cell, widths: tuple[int, int]) -> str:
        text = rf"\textbf{{{escape_latex(cell.text)}}}" if cell.is_best else escape_latex(cell.text)
        mark, detail = escape_latex(cell.mark), escape_latex(cell.detail)
        if cell.mark or widths[0]:
            text += rf"\makebox[{0.5 * widths[0]:g}em][l]{{\textsuperscript{{{mark}}}}}"
        if widths[1]:
            return text + rf" \makebox[{0.4 * widths[1]:.1f}em][l]{{\scriptsize {detail}}}"
        return text + (rf" {{\scriptsize {detail}}}" if detail else "")

    def render_row(row: Sequence[Cell]) -> str:
        cells = list(map(render_cell, row, widths))
        if table.wraps_last_column:
            cells[-1] = rf"\parbox[t]{{0.72\linewidth}}{{\raggedright\footnotesize {cells[-1]}\strut}}"
        return " & ".join(cells) + r" \\"

    widths = table.widths
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.is_numeric)
    return "\n".join(
        [
            r"\begin{table*}[htbp]",
            r"\centering",
            rf"\caption{{{escape_latex(table.caption)}}}",
            *[rf"\label{{{table.label}}}"] * bool(table.label),
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *_render_group_headings(table.groups),
            " & ".join(map(escape_latex, table.headers)) + r" \\",
            r"\midrule",
            *map(render_row, table.rows),
            *[r"\midrule"] * bool(table.footer_rows),
            *map(render_row, table.footer_rows),
            r"\bottomrule",
            r"\end{tabular}}",
            *[rf"\par\smallskip{{\footnotesize\raggedright {escape_latex(table.note)}\par}}"]
            * bool(table.note),
            r"\end{table*}",
        ]
    )


def _render_group_headings(groups: Sequence[tuple[str, int]]) -> list[str]:
    headings, rules, first_column = "", "", 2
    for name, span in groups:
        headings += rf" & \multicolumn{{{span}}}{{c}}{{{escape_latex(name)}}}"
        rules += rf"\cmidrule(lr){{{first_column}-{first_column + span - 1}}}"
        first_column += span
    return [headings + r" \\", rules] if groups else []


def render_terminal(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    for header, is_numeric in zip(table.headers, table.is_numeric, strict=True):
        rich_table.add_column(
            Text(escape_unprintable(header)), justify="right" if is_numeric else "left", overflow="fold"
        )

    def render_cell(cell: Cell, widths: tuple[int, int]) -> Padding:
        text = Text(escape_unprintable(f"{cell.text}{cell.mark:{widths[0] or ''}} {cell.detail}".rstrip()))
        text.stylize("bold" if cell.is_best else "")
        cell_width = len(cell.text) + widths[0] + (widths[1] and widths[1] + 1)
        # As padding, since rich strips trailing blanks before it aligns a cell.
        return Padding(text, (0, max(0, cell_width - len(text)), 0, 0))

    widths = table.widths
    for row in [*table.rows, *table.footer_rows]:
        rich_table.add_row(*map(render_cell, row, widths))
    return rich_table

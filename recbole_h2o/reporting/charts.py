"""Matplotlib figures in one style, as inline SVG or as files."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import matplotlib
import matplotlib.rcsetup
import matplotlib.ticker
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recbole_h2o.reporting.text import escape_unprintable

# The Okabe-Ito palette for color-blind readers, without its yellow.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
DEFAULT_WIDTH = 5.0  # inches
COLUMN_WIDTH = 3.4  # of a paper. Figure files have it, so that their text is not scaled down
_MARKERS = "osD^vPX<>"
_MAX_LABEL_LENGTH = 28
_CHARACTERS_PER_INCH = 12.8

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "recbole-h2o",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b3",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eaecf0",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
}


@contextmanager
def create_chart(width: float = DEFAULT_WIDTH, height: float = 3.4) -> Iterator[Axes]:
    """Yield the axes of a new figure of `width` by `height` inches. Pass users' text to `format_label`."""
    with _apply_style():
        yield Figure(figsize=(width, height), layout="constrained").add_subplot()


@contextmanager
def create_subplots(count: int, column_count: int, width: float, height: float) -> Iterator[list[Axes]]:
    """Yield `count` axes in a new figure. Rendering any one of them renders the whole figure."""
    with _apply_style():
        figure = Figure(figsize=(width, height), layout="constrained")
        yield [
            figure.add_subplot(-(-count // column_count), column_count, index + 1) for index in range(count)
        ]


def format_label(text: object) -> str:
    """Return `text` escaped, and truncated in the middle to `_MAX_LABEL_LENGTH` characters."""
    line = escape_unprintable(text)
    half = _MAX_LABEL_LENGTH // 2
    return line if len(line) <= _MAX_LABEL_LENGTH else f"{line[: half - 1]}…{line[-half:]}"


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of series `index`. There are 72 distinct pairs."""
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend below the plot. `names` is explicit, since matplotlib omits labels that start with _."""
    labels = [format_label(name) for name in names]
    figure = _get_figure(axes)
    line_length = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    column_count = max(1, min(4, line_length // (max(map(len, labels), default=0) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // column_count))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, columnspacing=1.2)


def set_log_scale(axes: Axes, axis: str = "x") -> None:
    """Make `axis` logarithmic, with plain tick labels. The default ones need mathtext, which is disabled."""
    axes.set(**{f"{axis}scale": "log"})
    ticks = getattr(axes, f"{axis}axis")
    low, high = sorted(ticks.get_view_interval())
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 4, 5, 6, 8)
    ticks.set_major_locator(matplotlib.ticker.LogLocator(subs=steps))
    ticks.set_major_formatter("{x:g}")
    ticks.set_minor_formatter("")


def plot_heatmap(
    values: np.ndarray, ticks_by_name: Mapping[str, Sequence[str]], title: str, width: float = DEFAULT_WIDTH
) -> Axes:
    """Plot the matrix `values`, in which NaN is blank. `ticks_by_name` has its rows, then its columns."""
    (row_name, row_ticks), (column_name, column_ticks) = ticks_by_name.items()
    with create_chart(width, 0.9 + 0.1 * width * len(row_ticks)) as axes:
        mesh = axes.pcolormesh(values, cmap="Blues", edgecolors="white", linewidth=0.5)
        font_size = min(9, 13 * width / len(column_ticks))
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            color = "white" if np.asarray(mesh.norm(value)) > 0.6 else "black"
            axes.text(
                column + 0.5, row + 0.5, f"{value:.4f}", ha="center", va="center", size=font_size, color=color
            )
        axes.set_xticks(np.arange(len(column_ticks)) + 0.5, map(format_label, column_ticks), size=font_size)
        axes.set_yticks(np.arange(len(row_ticks)) + 0.5, map(format_label, row_ticks), size=font_size)
        axes.set(xlabel=format_label(column_name), ylabel=format_label(row_name), frame_on=False)
        axes.set_title(title, size=9)
        axes.invert_yaxis()
        axes.grid(False)
    return axes


def render_svg(axes: Axes) -> Markup:
    """Return the figure of `axes` as an inline SVG element. Matplotlib escapes its text."""
    file = io.StringIO()
    with _apply_style():
        _get_figure(axes).savefig(
            file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    element = file.getvalue()[file.getvalue().index("<svg") :]
    # Ids must be unique in a page, and the style element would apply to the whole page.
    element = re.sub(r"<style.*?</style>", "", element, flags=re.DOTALL)
    prefix = f"c{sha256(element.encode()).hexdigest()[:8]}-"
    tokens = re.split(r"(<[^>]*>)", element)
    for index in range(1, len(tokens), 2):
        tokens[index] = re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", tokens[index])
    return Markup("".join(tokens))


def render_image(axes: Axes, image_format: str) -> bytes:
    """Return the figure of `axes` as the bytes of a file in `image_format`, such as pdf or png."""
    file = io.BytesIO()
    with _apply_style():
        _get_figure(axes).savefig(file, format=image_format, dpi=300)
    return file.getvalue()


def _get_figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


@contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser renders the text with its fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield

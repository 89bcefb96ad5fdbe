"""Reading ids from a user's files, such as a stock list, with the reader of `convert`."""

from collections.abc import Container, Sequence
from pathlib import Path

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading import values
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.files import find_table_source
from recbole_h2o.convert.reading.reader import Reader
from recbole_h2o.errors import UserError


def read_ids(
    path: Path, role: str, reading: Reading, where: Sequence[str] = (), known_ids: Container[str] = ()
) -> list[str]:
    """Return the ids for `role`, user or item. A line with one of `known_ids` is never a header."""
    layout = Layout("ids", (role,), extra_names={role: ("id",)}, conditions=tuple(where), known_ids=known_ids)
    cells = _read_cells(path, layout, reading)
    return values.parse_ids(cells.filter(cells.get_non_empty_mask(role)), role).to_pylist()


def read_baskets(
    paths: Sequence[Path], reading: Reading, known_ids: Container[str] = ()
) -> dict[str, list[str]]:
    """Return each user's items, in order of first appearance. A row with no item gives an empty basket."""
    layout = Layout("baskets", ("user", "item"), known_ids=known_ids)
    baskets: dict[str, list[str]] = {}
    for cells in (_read_cells(path, layout, reading) for path in paths):
        cells.reject_invalid(
            "user",
            ~cells.get_non_empty_mask("user"),
            "is an empty user. Give each user an id, even a new one.",
        )
        for user, item in zip(
            *(values.parse_ids(cells, role).to_pylist() for role in layout.required), strict=True
        ):
            baskets.setdefault(user, []).extend([item] * bool(item))
    return baskets


def read_pairs(
    paths: Sequence[Path], reading: Reading, known_ids: Container[str] = ()
) -> list[tuple[str, ...]]:
    """Return the user and the item of each row, in order."""
    layout = Layout("pairs", ("user", "item"), known_ids=known_ids)
    pairs: list[tuple[str, ...]] = []
    for cells in (_read_cells(path, layout, reading) for path in paths):
        for role in layout.required:
            cells.reject_invalid(role, ~cells.get_non_empty_mask(role), f"is an empty {role}.")
        pairs += zip(*(values.parse_ids(cells, role).to_pylist() for role in layout.required), strict=True)
    return pairs


def _read_cells(path: Path, layout: Layout, reading: Reading) -> Cells:
    cells = Reader(reading).read_cells(find_table_source(path.expanduser()), layout)
    guessed_roles = [
        role for role, label in cells.labels.items() if isinstance(label, int) and role not in reading.columns
    ]
    if guessed_roles and cells.unused_columns:
        options = " and ".join(f"--{role}-column" for role in guessed_roles)
        raise UserError(f"{path} has no header and further columns. Give a column number as {options}.")
    for role, label in cells.labels.items():
        # The header of a single column needs no check: it is a known id only in Parquet and JSON.
        if (
            label in layout.known_ids
            and role not in reading.columns
            and len(cells.labels) + len(cells.unused_columns) > 1
        ):
            raise UserError(
                f"{path}: {label!r} is both a known id and a column name. "
                f"Give it as --{role}-column if it is a header, or else add a header line."
            )
    return cells

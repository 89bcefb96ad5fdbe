"""The columns of the product files that `--product-columns` names, such as brand or margin."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.reading import values
from recbole_h2o.convert.reading.cells import Cells, match_pattern
from recbole_h2o.convert.reading.columns import Layout, normalize_column_name
from recbole_h2o.convert.reading.reader import Reader, Source
from recbole_h2o.data.product_columns import VALUE_SEPARATOR, format_field_name
from recbole_h2o.errors import UserError, make_unknown_name_error

_ID_ROLE = "category-item"
_RESERVED_FIELDS = ("", "item_id", "category", "categories", "title", "timestamp")
_UNIT_PATTERN = r"[\s\x{a0}\x{202f}]*[\p{Sc}%][\s\x{a0}\x{202f}]*"
# What spreadsheets, databases and people write for a missing number, such as n/a, a dash or #DIV/0!.
_MISSING_NUMBER_PATTERN = (
    r"(?i)^(#?n[/.]?a\.?|nan|null|none|\\N|\p{Pd}+|\?|#(div/0|value|ref|num|null|name)[!?])$"
)
_CODE_PATTERN = r"^(0\d+|\d{16,})$"  # A float would lose its leading zeros or its last digits.


def read_product_columns(
    reader: Reader, sources: Sequence[Source], product_files: Sequence[Cells], names: Sequence[str]
) -> dict[str, pd.Series]:
    """Return each column of `names` by its field name: floats or strings, indexed by item id.

    product_files: the ids, categories and titles of `sources`.
    """
    names_by_field = {}
    for name in names:
        if (field := format_field_name(name)) not in _RESERVED_FIELDS:
            names_by_field[field] = name
        elif not any(format_field_name(str(cells.labels.get(field))) == field for cells in product_files):
            raise UserError(
                f"--product-columns cannot keep {name!r}: the name is reserved. Rename the column."
            )
    if not names_by_field:
        return {}
    roles: dict[str, tuple[str, ...]] = {
        f"product column {field}": (normalize_column_name(name),) for field, name in names_by_field.items()
    }
    layout = Layout("categories", (_ID_ROLE,), tuple(roles), positions=(_ID_ROLE,), override_names=roles)
    files = []
    # A second pass, because a kept column may also be the category or the title.
    for source, cells in zip(sources, product_files, strict=True):
        reading = replace(reader.reading, columns={_ID_ROLE: str(cells.labels[_ID_ROLE])})
        files.append(Reader(reading).read_cells(source, layout))
    for record, cells in zip(reader.stats.sources[-len(files) :], files, strict=True):
        record["columns"] = record["columns"] | cells.labels
        record["unused_columns"] = [
            label for label in record["unused_columns"] if label in cells.unused_columns
        ]
    columns = {}
    for (field, name), role in zip(names_by_field.items(), roles, strict=True):
        if not (files_with_column := [cells for cells in files if role in cells]):
            labels = [label for cells in files for label in (*cells.labels.values(), *cells.unused_columns)]
            raise make_unknown_name_error("column of the product files", name, map(str, labels))
        columns[field] = _parse_column(reader, files_with_column, role)
    return columns


def _parse_column(reader: Reader, files: Sequence[Cells], role: str) -> pd.Series:
    """Return numbers if every cell is one or is missing. Otherwise return each item's values, joined."""
    files = [
        cells.filter(
            cells.get_non_empty_mask(_ID_ROLE)
            & cells.get_non_empty_mask(role)
            & ~cells.get_missing_mask(role, reader.reading.missing)
        )
        for cells in files
    ]
    # Only among numbers: in a column of text, NA or None can be a value.
    numeric_files = [cells.filter(~match_pattern(cells[role], _MISSING_NUMBER_PATTERN)) for cells in files]
    numbers = [_parse_numbers(reader, cells, role) for cells in numeric_files]
    if any(column is None for column in numbers) or not any(len(cells.table) for cells in numeric_files):
        files = [values.explode_column(cells, role, VALUE_SEPARATOR) for cells in files]
        rows = pa.concat_tables(cells.table.select([_ID_ROLE, role]) for cells in files).to_pandas()
        return rows.drop_duplicates().groupby(_ID_ROLE)[role].agg(VALUE_SEPARATOR.join)
    ids = [cells[_ID_ROLE].to_pandas() for cells in numeric_files]
    column = pd.concat(map(pd.Series, numbers, ids))
    if missing_count := sum(len(cells.table) for cells in files) - len(column):
        label = files[0].labels[role]
        reader.stats.notes.append(f"Read {missing_count:,} cell(s) such as n/a in {label!r} as empty.")
    first_values = column[~column.index.duplicated()]
    for cells, file_numbers, file_ids in zip(numeric_files, numbers, ids, strict=True):
        is_conflict = file_numbers != first_values[file_ids].to_numpy()
        cells.reject_invalid(role, is_conflict, "differs from this item's earlier row. Keep one row.")
    return first_values


def _parse_numbers(reader: Reader, cells: Cells, role: str) -> np.ndarray | None:
    """Return column `role` without currency and percent signs as floats, or None if it is text."""
    if match_pattern(cells[role], _CODE_PATTERN).any():
        return None
    text = pc.replace_substring_regex(cells[role], _UNIT_PATTERN, "")
    advice = "If it stands for an empty cell, give it as --missing."
    try:
        return values.parse_numbers(
            replace(cells, table=pa.table({role: text})), role, reader.reading.decimal, advice
        )
    except UserError as error:
        if match_pattern(text, r"^[-+\d.,' ]+$").mean() > 0.5:
            reader.stats.notes.append(f"Kept a product column as text, which cannot boost. {error}")
        return None

"""Parse a table of an id and numeric columns or vector columns."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading.cells import Cells, match_pattern
from recbole_h2o.convert.reading.values import parse_numbers
from recbole_h2o.errors import UserError

_NOT_FINITE = r"[+-]?(?i:nan|inf|infinity|na|n/a|#n/a|null|none)"
_GROUPED_DIGITS = r"[1-9]\d{0,2}([ ,.\x{a0}\x{202f}]\d{3})+"
_NUMBER = rf"[-+(\x{{2212}}]?({_GROUPED_DIGITS}|\d*)([.,]\d*)?([eE][+-]?\d+)?[-)]?"
# Such a column is meant as numbers, so it must be rejected, and not skipped as text.
_NUMBER_WITH_UNIT = r"-?\p{Sc} ?-?[\d.,]+|-?\d[\d.,]*(\pZ?[\p{Sc}%]|\pZ\pL{1,3})"
_SCALAR_PATTERN = rf"^({_NUMBER}|{_NUMBER_WITH_UNIT}|{_NOT_FINITE}|(?i:true|false))$"
_ELEMENT = rf"([+-]?\.?\d[\d.]*([eE][+-]?\d+)?|{_NOT_FINITE})"
_VECTOR_PATTERN = rf"^[\[{{(\s]*{_ELEMENT}([\s,;|]+{_ELEMENT}|\s*[\]}}]$)"
_MISSING_ADVICE = "Fill it in, or leave the whole vector empty."
_SAMPLE_SIZE = 1000


def parse_features(cells: Cells, id_role: str, reading: Reading) -> tuple[pa.Table, dict[str, list]]:
    """Return a fixed-size list column for each field, null where missing, and each field's column labels.

    The numeric columns together are the field `features`, and a vector column NAME is `features_name`.
    A column of text is in no field.
    """
    fields, labels, scalar_roles = {}, {}, []
    for role in cells.table.column_names:
        if role == id_role:
            continue
        if cells[role].type == pa.string():
            cells = _clean_text(cells, role, reading)
        if _holds_scalars(cells[role]):
            scalar_roles.append(role)
        elif pa.types.is_large_list(cells[role].type) or _mostly_matches(cells[role], _VECTOR_PATTERN):
            name = re.sub(r"\W+", "_", f"features_{cells.labels[role]}".lower().partition(":")[0])
            if name in fields:
                raise UserError(
                    f"{cells.file} has two vector columns like {cells.labels[role]!r}. Rename one."
                )
            fields[name], labels[name] = _parse_vectors(cells, role, id_role, reading), [cells.labels[role]]
    if scalar_roles:
        fields["features"] = _parse_scalars(cells, scalar_roles, id_role, reading)
        labels["features"] = [cells.labels[role] for role in scalar_roles]
    if not fields:
        raise UserError(
            f"{cells.file} has no column of numbers or vectors among {list(cells.labels.values())}."
        )
    return pa.table(fields), labels


def build_vector_column(vectors: np.ndarray, is_present: np.ndarray) -> pa.Array:
    """Return a fixed-size list column with the rows of `vectors` where `is_present`, and null elsewhere."""
    lists = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), vectors.shape[1])
    return lists.take(pa.array(np.cumsum(is_present) - 1, mask=~is_present))


def _replace_cells(cells: Cells, role: str, column: pa.ChunkedArray) -> Cells:
    return replace(cells, table=cells.table.set_column(cells.table.column_names.index(role), role, column))


def _clean_text(cells: Cells, role: str, reading: Reading) -> Cells:
    """Empty the missing cells, and remove quotes, as in ['1', '2'] and 1'000."""
    is_missing = cells.get_missing_mask(role, ("[]", "{}", *reading.missing))
    return _replace_cells(
        cells, role, pc.if_else(is_missing, "", pc.replace_substring_regex(cells[role], "['\"]", ""))
    )


def _mostly_matches(column: pa.ChunkedArray, pattern: str) -> bool:
    """A few other cells do not make a column text: they are errors, which parsing locates."""
    if column.type != pa.string():
        return False
    matches = match_pattern(column.filter(pc.not_equal(column, ""))[:_SAMPLE_SIZE], pattern)
    return 2 * matches.sum() >= max(len(matches), 1)


def _holds_scalars(column: pa.ChunkedArray) -> bool:
    if pa.types.is_floating(column.type):
        return column.null_count < len(column)
    return _mostly_matches(column, _SCALAR_PATTERN)


def _reject_rows(cells: Cells, role: str, id_role: str, is_invalid: np.ndarray, problem: str) -> None:
    if is_invalid.any():
        entity_id = cells[id_role][int(is_invalid.argmax())].as_py()
        cells.reject_invalid(role, is_invalid, f"of the id {entity_id!r} {problem}")


def _parse_finite_numbers(cells: Cells, role: str, id_role: str, decimal: str | None) -> np.ndarray:
    if cells[role].type == pa.string():
        is_not_finite = match_pattern(cells[role], f"^({_NOT_FINITE})?$")
        _reject_rows(cells, role, id_role, is_not_finite, f"is not a finite number. {_MISSING_ADVICE}")
        numbers = parse_numbers(cells, role, decimal, "Correct it, or remove the column.")
    else:
        numbers = cells[role].to_numpy()
        _reject_rows(cells, role, id_role, np.isnan(numbers), f"is NaN. {_MISSING_ADVICE}")
    _reject_rows(cells, role, id_role, np.abs(numbers) > np.finfo(np.float32).max, "is too large a number.")
    return numbers


def _parse_scalars(cells: Cells, roles: list[str], id_role: str, reading: Reading) -> pa.Array:
    is_present = np.logical_or.reduce([cells.get_non_empty_mask(role) for role in roles])
    cells, columns = cells.filter(is_present), []
    for role in roles:
        if (column := cells[role]).type == pa.string() and _mostly_matches(column, "(?i)^(true|false)$"):
            column = pc.replace_substring_regex(column, "(?i)^true$", "1")
            cells = _replace_cells(cells, role, pc.replace_substring_regex(column, "(?i)^false$", "0"))
        columns.append(_parse_finite_numbers(cells, role, id_role, reading.decimal))
    return build_vector_column(np.stack(columns, axis=1, dtype=np.float32), is_present)


def _parse_vectors(cells: Cells, role: str, id_role: str, reading: Reading) -> pa.Array:
    lists, decimal = cells[role], None
    if lists.type == pa.string():
        lists, decimal = _split_vectors(lists, reading.decimal)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    is_present = lengths > 0
    dimension = np.bincount(lengths[is_present], minlength=2)[1:].argmax() + 1
    is_ragged = is_present & (lengths != dimension)
    problem = f"has {lengths[is_ragged.argmax()]} numbers, and most vectors have {dimension}."
    _reject_rows(cells, role, id_role, is_ragged, problem)
    rows = pc.list_parent_indices(lists).to_numpy()
    ids = cells[id_role].dictionary_encode().take(rows)
    table = pa.table({id_role: ids, role: pc.list_flatten(lists)})
    elements = replace(cells, table=table, row_numbers=cells.row_numbers[rows])
    numbers = _parse_finite_numbers(elements, role, id_role, decimal)
    return build_vector_column(numbers.reshape(-1, dimension), is_present)


def _split_vectors(text: pa.ChunkedArray, decimal: str | None) -> tuple[pa.ChunkedArray, str | None]:
    """Split cells such as `[1, 2]`, `[1 2]`, `{1,2}` or `1|2`, and return the decimal mark, if known."""
    text = pc.utf8_trim(text, "[]{}() \n")
    text = pc.if_else(pc.equal(text, ""), None, text)
    sample = text.drop_null()[:_SAMPLE_SIZE]
    if match_pattern(sample, r"[|;]|\d\s+[-+.\d]").any():  # A comma can then only be a decimal mark.
        separator = r"\s*[|;]\s*|\s+"
    else:
        separator, decimal = r"\s*,\s*", "."
    return pc.split_pattern_regex(text, separator), decimal

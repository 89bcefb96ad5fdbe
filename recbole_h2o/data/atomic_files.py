"""Reads one atomic file. Every cell stays text exactly as written, so `NA` and `007` are ids."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_h2o.data.quoting import QUOTED_STRING_PATTERN, has_embedded_rows, unquote_string
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import Settings

# With `str`, reading and splitting make a Python object of each cell, and take seven times as long.
_ARROW_STRING = pd.ArrowDtype(pa.large_string())
_QUOTED_LIST_PATTERN = rf"\[?(?:(?:{QUOTED_STRING_PATTERN})(?:, ?)?)*\]?"


@dataclass(frozen=True)
class AtomicFile:
    """A parsed file. Its methods' `setting` is the key that names `field`, for error messages."""

    path: Path
    cells: pd.DataFrame  # indexed by line number, with lower-case field names
    types: dict[str, str]
    seq_separator: str

    def __contains__(self, field: str | None) -> bool:
        return field is not None and field.lower() in self.cells

    def get_text(self, field: str, setting: str) -> pd.Series:
        """Return the cells of `field`. Raise UserError if the file has no such field."""
        if field not in self:
            error = make_unknown_name_error("field", field, self.cells.columns)
            raise UserError(f"{self.path}, line 1: {error} Check {setting} and field_separator.")
        return self.cells[field.lower()]

    def get_ids(self, side: str, settings: Settings) -> pd.Series:
        """Return the cells of the id field of `side`: "user", "item", "net_source" or "net_target"."""
        setting = f"{side.upper()}_ID_FIELD"
        return self.get_text(settings[setting], setting)

    def parse_numbers(self, field: str, setting: str) -> pd.Series:
        """Return `field` as numbers, with NaN for an empty cell. Integers, such as timestamps, stay exact."""
        text = self.get_text(field, setting).str.strip()
        with suppress(pa.ArrowInvalid):  # For integers, this is ten times as fast as `to_numeric`.
            return pd.Series(pa.array(text).cast(pa.int64()).to_numpy(), text.index)
        numbers = pd.to_numeric(text, errors="coerce")
        is_invalid = numbers.isna() & (text != "")
        if is_invalid.any():
            line = is_invalid.idxmax()
            raise UserError(f"{self.path}, line {line}: {field} is {text[line]!r}, which is not a number.")
        return numbers

    def parse_tokens(self, field: str, setting: str, is_sequence: bool = False) -> pd.Series:
        """Return each token of `field`, indexed by its line. `is_sequence` overrides the field's type."""
        text = self.get_text(field, setting)
        text = text[text != ""]
        if not (is_sequence or self.types[field.lower()].endswith("_seq")):
            return text
        # RecBole's Amazon downloads hold Python list literals without the brackets.
        if not is_sequence and text.str.fullmatch(_QUOTED_LIST_PATTERN).mean() > 0.5:
            tokens = text.map(_parse_quoted_list).explode().dropna().astype(str)
        else:
            self._validate_seq_separator(text)
            tokens = (
                text.astype(_ARROW_STRING).str.split(self.seq_separator, regex=False).explode().astype(str)
            )
        return tokens[tokens != ""]

    def _validate_seq_separator(self, cells: pd.Series) -> None:
        """Raise UserError if `cells` use another separator than the default, a space.

        Otherwise `Bars, Wine & Spirits` would give the tokens `Bars,` and `&`, and `A|B` would be one token.
        """
        if self.seq_separator != " ":
            return
        multi_token_count = cells.str.contains(r"[ |,;]").sum()
        for separator in ("|", ", ", ",", ";"):
            has_separator = cells.str.contains(separator, regex=False)
            if 2 * has_separator.sum() > multi_token_count:
                line, config_path = has_separator.idxmax(), self.path.with_name(self.path.parent.name)
                raise UserError(
                    f"{self.path}, line {line}: {cells[line][:60]!r} is joined by {separator!r}, not by "
                    f'spaces. Add seq_separator: "{separator}" to {config_path}.yaml.'
                )


def _parse_quoted_list(cell: str) -> list[str]:
    if not re.fullmatch(_QUOTED_LIST_PATTERN, cell):
        return [cell]
    return [*map(unquote_string, re.findall(QUOTED_STRING_PATTERN, cell))]


def read_atomic_file(path: Path, settings: Settings) -> AtomicFile:
    """Parse `path` with the separators and the encoding in `settings`."""
    separator = settings["field_separator"]
    try:
        table = (
            pd.read_csv(
                path,
                sep=separator if len(separator) == 1 else re.escape(separator),
                engine="c" if len(separator.encode()) == 1 else "python",
                header=None,
                dtype=_ARROW_STRING,
                na_filter=False,
                skip_blank_lines=False,
                # Between tabs, a title that starts with a quote must not extend over the following rows.
                quoting=csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL,
                encoding=settings["encoding"] or "utf-8-sig",
            )
            .fillna("")
            .astype(str)
        )
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} cannot be decoded ({error}). Save it as UTF-8, or set `encoding`.") from None
    except pd.errors.EmptyDataError:
        raise UserError(f"{path}, line 1: a header such as `user_id:token` is missing.") from None
    except pd.errors.ParserError as error:
        detail = str(error).strip().rpartition("error: ")[2]
        raise UserError(f"{path}: {detail}. Line 1 must be the header; check field_separator.") from None
    table.index += 1
    if separator == "\t" or len(separator) > 1:
        _reject_multiline_cells(path, table)
        table = table.apply(_unquote_cells)
    else:
        _reject_embedded_rows(path, table, separator)
    header = [cell.lower().partition(":") for cell in table.iloc[0]]
    fields = [field.strip() for field, _, _ in header]
    for field, _, field_type in header:
        if re.search(r"\W", field_type.strip()):
            cell = f"{field}:{field_type}"
            raise UserError(f"{path}, line 1: {cell!r} is not one `name:type`. Check field_separator.")
    if duplicates := [field for field in fields if field and fields.count(field) > 1]:
        raise UserError(f"{path}, line 1: the field {duplicates[0]!r} appears twice.")
    cells = table.iloc[1:].set_axis(fields, axis="columns")
    if ":" in table.iloc[0, 0]:
        cells = cells[cells.iloc[:, 0] != table.iloc[0, 0]]  # Concatenated files repeat their header.
    is_blank = np.logical_and.reduce([column.str.strip() == "" for _, column in cells.items()])
    types = {field.strip(): field_type.strip() for field, _, field_type in header}
    return AtomicFile(path, cells[~is_blank], types, settings["seq_separator"])


def _reject_embedded_rows(path: Path, table: pd.DataFrame, separator: str) -> None:
    is_multiline = table.apply(lambda column: column.str.contains(r"[\r\n]")).any(axis="columns")
    extra_line_count = 0
    for line, *row in table[is_multiline].replace(r"\r\n?", "\n", regex=True).itertuples():
        if has_embedded_rows(row, separator):
            raise UserError(
                f"{path}, line {line + extra_line_count}: a quoted cell spans lines that look like rows. "
                "Correct its quotes, or put it on one line."
            )
        extra_line_count += "".join(row).count("\n")


def _reject_multiline_cells(path: Path, table: pd.DataFrame) -> None:
    """Raise UserError for a quoted cell with a line break, whose second line would be read as an id."""
    closing_cells = table.iloc[:, 0][table.iloc[:, 0].str.endswith('"')]
    closing_cells = closing_cells[closing_cells.str.fullmatch(r'(?:[^"]|"")*"')]
    if closing_cells.empty:
        return
    for _, column in table.items():
        is_opening = column.str.fullmatch(r'"(?:[^"]|"")*')
        if is_opening.any() and (line := is_opening.idxmax()) < closing_cells.index[-1]:
            raise UserError(
                f"{path}, line {line}: a quoted cell runs over several lines. Put it on one line."
            )


def _unquote_cells(column: pd.Series) -> pd.Series:
    """Remove the quoting that spreadsheets add, from each cell that is one well-formed quoted string."""
    if not column.str.startswith('"').any():
        return column
    is_quoted = column.str.fullmatch(r'"(?:[^"]|"")*"')
    return column.mask(is_quoted, column.str.slice(1, -1).str.replace('""', '"'))

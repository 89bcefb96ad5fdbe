"""Reads a `float` or `float_seq` field of an atomic file as a Feature."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.data.atomic_files import AtomicFile
from recbole_h2o.data.features import Feature
from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings


def load_feature(file: AtomicFile, field: str, side: str, settings: Settings, ids: pd.Index) -> Feature:
    """Return `field` with a row for the padding and for each of `ids`. An empty cell is a missing row."""
    text = file.get_text(field, "feature_fields").str.strip()
    if (field_type := file.types[field.lower()]).startswith("token"):
        raise UserError(
            f"{file.path}: {field} has the type {field_type}, and feature_fields needs float or float_seq. "
            "Name it in extra_relations or, if its values are numbers, correct the header."
        )
    cells = pd.DataFrame({"id": file.get_ids(side, settings), "text": text})[text != ""]
    if not cells["id"].is_unique:  # A file with one line for each category repeats the other cells.
        cells = cells.drop_duplicates()

    def reject_rows(rows: np.ndarray, problem: str) -> None:
        if len(rows):
            line, entity_id = cells.index[rows[0]], cells["id"].iloc[rows[0]]
            raise UserError(f"{file.path}, line {line}: {field} of the {side} {entity_id!r} {problem}")

    reject_rows(np.flatnonzero(cells["id"].duplicated()), "is given again, with another value. Keep one.")
    lists = pc.split_pattern(
        pa.chunked_array([pa.array(cells["text"].to_numpy(), pa.large_string())]), file.seq_separator
    )
    tokens = pc.utf8_trim_whitespace(pc.list_flatten(lists))
    is_token = pc.not_equal(tokens, "")  # RecBole skips empty tokens too.
    numbers = _parse_numbers(tokens.filter(is_token))
    rows = pc.list_parent_indices(lists).filter(is_token).to_numpy()
    reject_rows(
        rows[~np.isfinite(numbers)],
        f"is not finite numbers joined by the seq_separator {file.seq_separator!r}. "
        "For a missing value, leave the cell empty.",
    )
    lengths = np.bincount(rows, minlength=len(cells))
    column_count = np.bincount(lengths, minlength=1).argmax()
    reject_rows(np.flatnonzero(lengths != column_count), f"does not have {column_count} numbers, as most do.")
    indices = np.r_[-1, pd.Index(cells["id"]).get_indexer(ids)]
    padded = np.pad(numbers.reshape(len(cells), column_count), ((0, 1), (0, 0)))  # Row -1 is zeros.
    return Feature(padded[indices], indices >= 0)


def _parse_numbers(tokens: pa.ChunkedArray) -> np.ndarray:
    """Return `tokens` as float32, with NaN for one that is not a number."""
    with suppress(pa.ArrowInvalid):
        return tokens.cast(pa.float32()).to_numpy()
    return pd.to_numeric(tokens.to_pandas(), errors="coerce").to_numpy(np.float32)

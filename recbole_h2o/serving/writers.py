"""Writing tables to files. Ids are unchanged, except that CSV escapes spreadsheet formulas."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recbole_h2o.reporting.spreadsheet import escape_formula_column
from recbole_h2o.storage.files import atomic_write


def write_tables(tables: Iterator[pa.Table], path: Path) -> None:
    """Stream `tables` to `path`, in the format of its suffix, and replace the file atomically."""
    first_table = next(tables)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        _WRITERS[path.suffix.lower()](file, first_table.schema, chain([first_table], tables))


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` to `path`, with its index of ids as the first column."""
    ids = pa.array(frame.index.tolist(), pa.large_string())
    write_tables(
        iter([pa.table({frame.index.name: ids, **dict(frame.reset_index(drop=True).items())})]), path
    )


def _write_csv(file: IO[bytes], schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    column_names = [name for name in schema.names if name != "title"]
    file.write(",".join(column_names).encode() + b"\n")
    for table in tables:
        cells = pa.table({name: escape_formula_column(table[name]) for name in column_names})
        pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=False))


def _write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_json_lines(file: IO[bytes], schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    for table in tables:
        file.writelines(json.dumps(row).encode() + b"\n" for row in table.to_pylist())


_WRITERS: dict[str, Callable[[IO[bytes], pa.Schema, Iterator[pa.Table]], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
}

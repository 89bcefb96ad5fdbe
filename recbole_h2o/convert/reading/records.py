"""Read structured sources: JSON lines, Parquet, workbooks and DataFrames."""

import ast
import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading.cells import format_cell
from recbole_h2o.convert.reading.columns import Layout, select_columns
from recbole_h2o.convert.reading.files import (
    File,
    list_dataset_files,
    open_binary,
    open_text_lines,
    translate_read_errors,
)
from recbole_h2o.convert.reading.header import (
    HEAD_LINES,
    find_header,
    find_named_header,
    is_continuation,
    trim_rows,
)
from recbole_h2o.errors import UserError

BATCH_RECORDS = 10_000
# Numbers stay strings: a float would round a 17-digit id. As in other typed sources, 12.0 is 12.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=lambda number: number.removesuffix(".0"))


def read_json_lines(file: File, layout: Layout, reading: Reading) -> Iterator[pd.DataFrame]:
    with open_text_lines(file, layout, reading) as lines:
        numbered = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
        keys = None
        while batch := dict(islice(numbered, BATCH_RECORDS)):
            rows = _parse_records(file, batch)
            flat = pd.json_normalize(rows) if reading.has_nested_columns else rows
            frame = pd.DataFrame(flat, columns=keys, dtype=object)
            keys = frame.columns
            yield frame.set_axis(pd.Index(batch, name="line")).rename(columns=str)


def _parse_records(file: File, lines: dict[int, str]) -> list[dict[Any, Any]]:
    with suppress(ValueError, RecursionError):  # One call for all lines takes half the time.
        rows = _DECODER.decode(f"[{','.join(lines.values())}]")
        if list(map(type, rows)) == [dict] * len(lines):
            return rows
    return [_parse_record(file, number, line) for number, line in lines.items()]


def _parse_record(file: File, line_number: int, line: str) -> dict[Any, Any]:
    for decode in (_DECODER.decode, ast.literal_eval):  # Amazon's metadata is written as Python prints it.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(record := decode(line.removeprefix("\ufeff")), dict):
                return record
    raise UserError(f"{file}, line {line_number}: not a JSON object. Each line must hold exactly one object.")


def read_parquet(file: File, layout: Layout, reading: Reading) -> Iterator[pd.DataFrame]:
    def convert_to_frame(table: pa.Table) -> pd.DataFrame:
        table = table.flatten() if reading.has_nested_columns else table
        return next(read_frame(table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)))

    with ExitStack() as stack:
        if file.is_dir():
            stack.enter_context(translate_read_errors(file))
            dataset = _open_parquet_dataset(file)
            first = dataset.head(HEAD_LINES)
            read_columns = partial(_read_dataset_columns, dataset)
        else:
            parquet = pq.ParquetFile(stack.enter_context(open_binary(file)))
            first = pa.Table.from_batches(islice(parquet.iter_batches(HEAD_LINES), 1), parquet.schema_arrow)
            read_columns = parquet.read
        yield (head := convert_to_frame(first))
        # Below the head, unused columns stay on disk: a review's text is most of a file.
        used_indices = set(select_columns(str(file), list(head), layout, reading.columns).values())
        rows = convert_to_frame(read_columns([head.columns[index] for index in used_indices]))
        yield rows.iloc[len(head) :].reindex(columns=head.columns)


def _open_parquet_dataset(directory: File) -> ds.Dataset:
    paths = [str(file) for file in list_dataset_files(directory)]
    names = Path(paths[0]).relative_to(str(directory)).parts[:-1]
    # Inferred, a partition's id 007 would become 7.
    keys = pa.schema([(name.partition("=")[0], pa.string()) for name in names])
    return ds.dataset(
        paths,
        pa.unify_schemas([*map(pq.read_schema, paths), keys], promote_options="permissive"),
        partitioning=ds.partitioning(keys, flavor="hive"),
        partition_base_dir=str(directory),
    )


def _read_dataset_columns(dataset: ds.Dataset, names: list[str]) -> pa.Table:
    """A name such as `item.id` selects the whole struct, which the caller flattens."""
    return dataset.to_table(
        list({name if name in dataset.schema.names else name.split(".")[0] for name in names})
    )


def read_workbook(file: File, layout: Layout, reading: Reading) -> Iterator[pd.DataFrame]:
    """Yield the one sheet of `file` that matches `layout`. Raise if another sheet could hold its rows too."""
    with open_binary(file) as binary:
        sheets = pd.read_excel(binary, None, header=None, dtype=object, na_filter=False, engine="calamine")
    heads = {
        name: trim_rows(sheet.index + 1, sheet.head(HEAD_LINES).map(format_cell).to_numpy().tolist())
        for name, sheet in sheets.items()
    }
    sheets_with_header = [
        name for name, head in heads.items() if find_named_header(head, layout, reading) is not None
    ]
    candidates = sheets_with_header or [name for name, head in heads.items() if head]
    if len(candidates) > 1:
        raise UserError(f"{file}: the sheets {candidates} could hold the {layout.table}. Save one as a file.")
    for name in candidates:
        labels, line_offset = find_header(file, heads[name], layout, reading)
        other_sheets = [other for other, head in heads.items() if head and other != name]
        for other in other_sheets:
            if is_continuation(heads[other], [(end, row) for end, row in heads[name] if end > line_offset]):
                raise UserError(
                    f"{file}: sheet {other!r} has no header, and its rows look like those of sheet {name!r}. "
                    "Save each sheet to read as a file, with a header."
                )
        rows = sheets[name].iloc[line_offset:, : len(labels)].set_axis(labels, axis="columns")
        # Workbooks store numbers as floats. Keeping that type lets `parse_ids` detect rounded ids.
        rows = rows.map(lambda cell: float(cell) if type(cell) is int else None if cell == "" else cell)
        rows = rows.set_axis(rows.index + 1).dropna(how="all")
        if other_sheets:
            rows.attrs["notes"] = [
                f"Read the {layout.table} from sheet {name!r} of {file.name}, not from {other_sheets}."
            ]
        yield rows


def read_frame(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    yield frame.rename(columns=str).set_axis(range(1, len(frame) + 1))

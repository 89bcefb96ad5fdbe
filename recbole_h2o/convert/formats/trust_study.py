"""Ciao and Epinions as Tang, Gao and Liu publish them: MATLAB matrices, as .mat or as text."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from recbole_h2o.convert.formats.side_timestamps import make_version_reader, parse_optional_timestamps
from recbole_h2o.convert.options import NONE, Options
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.cells import Cells, format_column
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.files import File, Release, get_suffix, open_binary
from recbole_h2o.convert.reading.reader import LINKS, Reader
from recbole_h2o.convert.reading.values import parse_numbers
from recbole_h2o.errors import UserError

RATINGS = Layout(
    "interactions", ("user", "item", "category", "rating"), ("helpfulness", "time"), header=False
)
TRUST = replace(LINKS, header=False)
TIMED_TRUST = replace(TRUST, optional=("time",))


def read_trust_study(reader: Reader, release: Release, options: Options) -> RawData:
    file = release.find_interactions(r"ratings?(_with_timestamp)?\.(mat|txt)", "rating.mat or rating.txt")
    ratings = _read_matrix(reader, file, RATINGS)
    roles = [role for role in ("user", "item", "rating", "time") if role in ratings]
    raw = RawData(reader.parse_interactions(replace(ratings, table=ratings.table.select(roles))))
    memberships = pa.table({"category-item": ratings["item"], "category": ratings["category"]})
    labels = ratings.labels | {"category-item": ratings.labels["item"]}
    categories = replace(ratings, table=memberships, labels=labels)
    raw.categories = reader.parse_categories(categories, NONE)
    if "time" in ratings:
        timestamps = parse_optional_timestamps(ratings, "time", reader.reading)
        raw.version_readers["categories"] = make_version_reader(
            lambda version_reader, end: version_reader.parse_categories(
                categories.filter(timestamps < end), NONE
            ),
            reader.reading,
        )
    for stem, layout in ((r"trust(_?network)?", TRUST), (r"(\w+_)?trust\w*_with_timestamps?", TIMED_TRUST)):
        if trust := release.find(stem + get_suffix(file)) or release.find(rf"{stem}\.(mat|txt)"):
            links = _read_matrix(reader, trust, layout)
            if "time" in links:
                link_timestamps = pa.array(parse_optional_timestamps(links, "time", reader.reading))
                links = replace(
                    links, table=links.table.drop_columns("time").append_column("time", link_timestamps)
                )
            raw.links = reader.parse_links(links)
            return raw
    note = f"There is no file like trust.mat beside {file.name}, so the dataset has no links."
    reader.stats.notes.append(note)
    return raw


def _read_matrix(reader: Reader, file: File, layout: Layout) -> Cells:
    """Read a .mat or text matrix, and format ids such as 1.0000000e+000 as integers."""
    cells = _read_mat(reader, file, layout) if get_suffix(file) == ".mat" else reader.read_cells(file, layout)
    if cells.unused_columns:
        raise UserError(f"{file} has more columns than {', '.join(layout.roles)}. Try the format `table`.")
    columns = {role: cells[role] for role in cells.labels}
    for role in set(layout.required) - {"rating"}:
        values = parse_numbers(cells, role, ".")
        cells.reject_invalid(role, (values % 1 != 0) | (abs(values) >= 2**53), "is not an integer id.")
        columns[role] = pa.array(values.astype(np.int64)).cast(pa.string())
    if "link-weight" in cells:
        columns["link-weight"] = format_column(cells["link-weight"])
    return replace(cells, table=pa.table(columns))


def _read_mat(reader: Reader, file: File, layout: Layout) -> Cells:
    with open_binary(file) as binary:
        try:
            variables = loadmat(binary)
        except (MatReadError, NotImplementedError, ValueError, OSError, IndexError, TypeError) as error:
            raise UserError(
                f"{file} cannot be read as a MATLAB file of version 7 or older: {error}"
            ) from None
    matrices = [value for value in variables.values() if isinstance(value, np.ndarray) and value.ndim == 2]
    column_counts = range(len(layout.required), len(layout.roles) + 1)
    if len(matrices) != 1 or matrices[0].shape[1] not in column_counts or matrices[0].dtype.kind not in "iuf":
        raise UserError(
            f"{file} must hold one matrix of numbers, with the columns {', '.join(layout.roles)}."
        )
    columns = dict(zip(layout.roles, matrices[0].T.astype(np.float64), strict=False))
    labels: dict[str, str | int] = {role: number for number, role in enumerate(columns, 1)}
    reader.record_source(file, layout.table, columns=labels, unused_columns=[])
    table = pa.table(columns)
    return Cells(str(file), table, pd.RangeIndex(1, len(table) + 1), labels, unused_columns={})

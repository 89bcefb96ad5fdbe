"""Yelp's JSON-lines dump. It has several GB, so each batch is filtered before the next is read."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import NONE, Options
from recbole_h2o.convert.pipeline import UNKNOWN_USER_STEP
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.cells import match_pattern
from recbole_h2o.convert.reading.files import File, Release
from recbole_h2o.convert.reading.reader import CATEGORIES, INTERACTIONS, LINKS, Reader
from recbole_h2o.convert.reading.values import explode_column, split_cell
from recbole_h2o.convert.time_split import filter_date_range

REVIEWS = replace(INTERACTIONS, required=("user", "item", "rating", "time"), optional=())
_NULL_VALUE = "None"


def read_yelp(reader: Reader, release: Release, options: Options) -> RawData:
    reviews = release.find_interactions(_make_file_pattern("review"), "yelp_academic_dataset_review.json")
    batches = (reader.parse_interactions(batch) for batch in reader.iter_batches(reviews, REVIEWS))
    raw = RawData(pa.concat_tables([filter_date_range(batch, options, reader.stats) for batch in batches]))
    if businesses := release.find(_make_file_pattern("business")):
        cells = reader.read_cells(businesses, CATEGORIES)
        categories = explode_column(cells, "category", ",")
        raw.categories = reader.parse_categories(
            categories.filter(~match_pattern(categories["category"], f"^{_NULL_VALUE}$")), NONE
        )
        raw.titles = reader.parse_titles(cells)
    if users := release.find(_make_file_pattern("user")):
        raw.links = _read_friendships(reader, users, set(pc.unique(raw.interactions["user"]).to_pylist()))
    return raw


def _make_file_pattern(table_name: str) -> str:
    return rf"(.*_)?{table_name}(s|es)?\.(json|jsonl)"


def _read_friendships(reader: Reader, file: File, reviewers: set[str]) -> pa.Table:
    """Return the links in the user `file` whose two users are both among `reviewers`."""
    schema = pa.schema({"source": pa.string(), "target": pa.string()})
    tables = []
    for batch in reader.iter_batches(file, LINKS):
        link_count, sources, targets = 0, [], []
        for user, cell in zip(batch["source"].to_pylist(), batch["target"].to_pylist(), strict=True):
            friends = cell if isinstance(cell, list) else [] if cell == _NULL_VALUE else split_cell(cell, ",")
            reviewer_friends = (
                [friend for friend in friends if friend in reviewers] if user in reviewers else []
            )
            link_count += len(friends)
            sources += [user] * len(reviewer_friends)
            targets += reviewer_friends
        reader.stats.add_row_count("links", "read", link_count)
        reader.stats.add_row_count("links", UNKNOWN_USER_STEP, len(targets) - link_count)
        tables.append(pa.table([sources, targets], schema=schema))
    return pa.concat_tables(tables)

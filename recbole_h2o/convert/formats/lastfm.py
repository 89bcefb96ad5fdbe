"""HetRec 2011's Last.fm release. Play counts become ratings, and tags become categories."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.files import Release
from recbole_h2o.convert.reading.reader import INTERACTIONS, LINKS, TITLES, Reader

TAGGINGS = Layout("categories", ("users-id", "category-item", "category"))
TAG_NAMES = Layout("tag names", ("tagid", "tagvalue"), encoding="latin-1", quotes=False)


def read_lastfm(reader: Reader, release: Release, options: Options) -> RawData:
    plays = release.find_interactions(r"user_artists\.dat", "user_artists.dat")
    raw = RawData(reader.parse_interactions(reader.read_cells(plays, INTERACTIONS)))
    if friends := release.find(r"user_friends\.dat"):
        raw.links = reader.parse_links(reader.read_cells(friends, LINKS))
    if tagged := release.find(r"user_taggedartists\.dat") or release.find(
        r"user_taggedartists-timestamps\.dat"
    ):
        taggings = reader.read_cells(tagged, TAGGINGS)
        tags = taggings["category"]
        if names_file := release.find(r"tags\.dat"):
            names = reader.read_cells(names_file, TAG_NAMES)
            rows = pc.index_in(tags, names["tagid"].combine_chunks())
            taggings.reject_invalid(
                "category", np.asarray(rows.is_null()), f"is a tag that {names_file.name} lacks."
            )
            tags = names["tagvalue"].take(rows)
        raw.categories = pa.table(
            {"user": taggings["users-id"], "item": taggings["category-item"], "category": tags}
        )
        reader.stats.add_row_count("categories", "read", len(tags))
    if artists := release.find(r"artists\.dat"):
        raw.titles = reader.parse_titles(reader.read_cells(artists, replace(TITLES, quotes=False)))
    return raw

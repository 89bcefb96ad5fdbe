"""The games, genres and friends tables of Condensing Steam (O'Neill et al.), exported as text."""

from dataclasses import replace

from recbole_h2o.convert.options import NONE, Options
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.files import Release
from recbole_h2o.convert.reading.reader import CATEGORIES, INTERACTIONS, LINKS, TITLES, Reader

_TEXT_SUFFIX_PATTERN = r"\.(csv|tsv|txt)"
# Ownership is the interaction. Play times are ignored, and the only date is that of the crawl.
GAMES = replace(INTERACTIONS, optional=(), header=False)


def read_steam(reader: Reader, release: Release, options: Options) -> RawData:
    games = release.find_interactions(rf"games(_[12])?{_TEXT_SUFFIX_PATTERN}", "games.csv or Games_2.csv")
    raw = RawData(reader.parse_interactions(reader.read_cells(games, GAMES)))
    if genres := release.find(rf"(games_)?genres{_TEXT_SUFFIX_PATTERN}"):
        raw.categories = reader.parse_categories(
            reader.read_cells(genres, replace(CATEGORIES, header=False)), NONE
        )
    if friends := release.find(rf"friends{_TEXT_SUFFIX_PATTERN}"):
        raw.links = reader.parse_links(reader.read_cells(friends, replace(LINKS, header=False)))
    if apps := release.find(rf"app_id_info{_TEXT_SUFFIX_PATTERN}"):
        raw.titles = reader.parse_titles(reader.read_cells(apps, replace(TITLES, header=False)))
    return raw

"""GroupLens's MovieLens releases: 100k (u.data), 1M and 10M (ratings.dat), and the CSV ones."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.cells import match_pattern
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.files import File, Release, get_normalized_name
from recbole_h2o.convert.reading.reader import CATEGORIES, INTERACTIONS, Reader

# In the order of u.item's flags.
GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War"),
    "Western",
)
_GENRE_FLAGS = tuple(f"is {genre}" for genre in GENRES)
MOVIES_100K = Layout(
    "categories",
    ("category-item", "title", *_GENRE_FLAGS),
    positions=("category-item", "title", "released", "video released", "url", *_GENRE_FLAGS),
    separator="|",
    encoding="latin-1",
    header=False,
    quotes=False,
)
MOVIES = replace(CATEGORIES, positions=("category-item", "title", "category"), header=False)
USERS = {
    "u.user": Layout("users", ("users-id", "age", "gender", "occupation", "zip_code"), header=False),
    "users.dat": Layout("users", ("users-id", "gender", "age", "occupation", "zip_code"), header=False),
}


def read_movielens(reader: Reader, release: Release, options: Options) -> RawData:
    ratings = release.find_interactions(r"u\.data|ratings\.(dat|csv)", "ratings.dat, ratings.csv or u.data")
    raw = RawData(reader.parse_interactions(reader.read_cells(ratings, replace(INTERACTIONS, header=False))))
    if movies := release.find(r"u\.item"):
        raw.categories, raw.titles = _read_100k_movies(reader, movies)
    elif movies := release.find(r"movies\.(dat|csv)"):
        # 10M, which has tags, and the CSV releases are UTF-8.
        is_1m = get_normalized_name(movies) == "movies.dat" and not release.find(r"tags\.dat")
        cells = reader.read_cells(movies, replace(MOVIES, encoding="latin-1" if is_1m else None))
        has_genres = ~match_pattern(cells["category"], r"^\(no genres listed\)$")
        raw.categories, raw.titles = (
            reader.parse_categories(cells.filter(has_genres), "|"),
            reader.parse_titles(cells),
        )
    if users := release.find(r"u\.user|users\.dat"):
        raw.users = reader.parse_users(reader.read_cells(users, USERS[get_normalized_name(users)]))
    return raw


def _read_100k_movies(reader: Reader, movies: File) -> tuple[pa.Table, pa.Table | None]:
    """Return the categories and the titles in u.item, which has a 0/1 column for each genre."""
    cells = reader.read_cells(movies, MOVIES_100K)
    for flag in _GENRE_FLAGS:
        cells.reject_invalid(flag, ~match_pattern(cells[flag], "^[01]$"), "is not a genre flag, 0 or 1.")
    genres, rows = np.nonzero([match_pattern(cells[flag], "1") for flag in _GENRE_FLAGS])
    reader.stats.add_row_count("categories", "read", len(rows))
    pairs = pa.table({"item": cells["category-item"].take(rows), "category": pa.array(GENRES).take(genres)})
    return pairs, reader.parse_titles(cells)

"""Each published format, on a few synthetic rows."""

import json
import zipfile

import numpy as np
import pytest
from scipy.io import savemat

from recbole_h2o.convert.reading import records
from recbole_h2o.errors import UserError

TITLE = "Été, Un (1990)"
MOVIELENS = {
    "100k": {
        "u.data": "1\t10\t4\t900000000\n2\t20\t2\t900000001\n",
        "u.item": (f"10|{TITLE}|||url|0|1|0|0|1{'|0' * 14}\n20|B|||url{'|0' * 19}\n").encode("latin-1"),
        "u.user": "1|25|F|writer|01234\n",
    },
    "1m": {
        "ratings.dat": "1::10::4::900000000\n2::20::2::900000001\n",
        "movies.dat": f"10::{TITLE}::Children's|Action\n20::B::\n".encode("latin-1"),
        "users.dat": "1::F::25::writer::01234\n",
    },
    "csv": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,10,4.0,900000000\n2,20,2.0,900000001\n",
        "movies.csv": f'movieId,title,genres\n10,"{TITLE}",Action|Children\'s\n20,B,(no genres listed)\n',
        "links.csv": "movieId,imdbId,tmdbId\n10,1,2\n",
    },
}


@pytest.mark.parametrize("release", MOVIELENS)
def test_movielens_is_read_from_zip(release, tmp_path, run_convert):
    with zipfile.ZipFile(tmp_path / "ml.zip", "w") as archive:
        for name, content in MOVIELENS[release].items():
            archive.writestr(f"ml/{name}", content)
    result = run_convert("movielens", tmp_path / "ml.zip")
    assert result.interactions == [("1", "10", "4", "900000000"), ("2", "20", "2", "900000001")]
    assert result.get_rows("item") == [("10", "Action|Children's", TITLE), ("20", "", "B")]
    if release != "csv":
        fields = result.files["data.user"].decode().split("\n")[0].replace(":token", "").split("\t")
        user = dict(zip(fields, result.get_rows("user")[0], strict=True))
        assert user == {
            "user_id": "1",
            "age": "25",
            "gender": "F",
            "occupation": "writer",
            "zip_code": "01234",
        }


def test_side_files_are_found_next_to_ratings_file(write_file, run_convert):
    write_file("ml/movies.dat", "10::A::Drama\n")
    write_file("ml/ratings.dat", "9::10::1::900000000\n")
    result = run_convert("movielens", write_file("ml/all.tsv", "1\t10\t5\n"))
    assert (result.interactions, result.get_rows("item")) == ([("1", "10", "5")], [("10", "Drama", "A")])


def test_two_releases_in_one_directory_are_rejected(write_file, run_convert, tmp_path):
    write_file("both/a/ratings.dat", "1::10::4::900000000\n")
    write_file("both/b/u.data", "1\t10\t4\t900000000\n")
    with pytest.raises(UserError, match=r"Both .*ratings.dat and .*u.data"):
        run_convert("movielens", tmp_path / "both")


@pytest.mark.parametrize("column_count", [4, 5, 6])
@pytest.mark.parametrize("suffix", ["mat", "txt"])
def test_trust_study_is_read_from_mat_and_text(column_count, suffix, tmp_path, run_convert):
    ratings = np.array([[1, 7, 3, 5, 2, 1298876400], [2, 7, 4, 1, 2, 1298876500]])[:, :column_count]
    for name, matrix in {"rating": ratings, "trustnetwork": np.array([[1, 2], [2, 9]])}.items():
        if suffix == "mat":
            savemat(tmp_path / f"{name}.mat", {name: matrix})
        else:
            np.savetxt(tmp_path / f"{name}.txt", matrix, fmt="%16.7e", newline="\r\n")
    result = run_convert("trust-study", tmp_path)
    expected = [("1", "7", "5", "1298876400"), ("2", "7", "1", "1298876500")]
    assert result.interactions == [row[: 4 if column_count == 6 else 3] for row in expected]
    assert result.get_rows("item") == [("7", "3|4")]
    assert result.get_rows("net") == [("1", "2"), ("2", "1")]


def test_corrupt_mat_file_is_rejected(write_file, run_convert):
    with pytest.raises(UserError, match=r"rating\.mat cannot be read"):
        run_convert("trust-study", write_file("rating.mat", "not a matrix" * 20))


@pytest.mark.parametrize(("format_list", "empty_value"), [(list, []), (", ".join, None), (", ".join, "None")])
def test_yelp_accepts_lists_and_comma_separated_fields(
    format_list, empty_value, write_file, run_convert, monkeypatch
):
    monkeypatch.setattr(records, "BATCH_RECORDS", 2)
    days = {
        "early": "2017-12-31 23:59:59",
        "a": "2018-01-01",
        "b": "2018-12-31 23:59:59",
        "late": "2019-01-01",
    }
    files = {
        "review": [
            {
                "review_id": "r",
                "user_id": user,
                "business_id": business_id,
                "stars": 4.0,
                "text": "a\nb",
                "date": day,
            }
            for user, day in days.items()
            for business_id in "xy"
        ],
        "business": [
            {
                "business_id": "x",
                "name": "Joe's",
                "stars": 3,
                "categories": format_list(["Hair Salons", "Bars"]),
            },
            {"business_id": "y", "name": "Y", "stars": 3, "categories": empty_value},
        ],
        "user": [
            {"user_id": "a", "name": "A", "friends": format_list(["b", "late", "unknown"])},
            {"user_id": "b", "name": "B", "friends": empty_value},
            {"user_id": "late", "name": "L", "friends": format_list(["a"])},
        ],
    }
    for table_name, rows in files.items():
        path = write_file(f"yelp/yelp_academic_dataset_{table_name}.json", "\n".join(map(json.dumps, rows)))
    result = run_convert("yelp", path.parent, "--since", "2018-01-01", "--until", "2018-12-31")
    assert [row[:2] for row in result.interactions] == [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")]
    assert result.get_rows("item") == [("x", "Bars|Hair Salons", "Joe's"), ("y", "", "Y")]
    assert result.get_rows("net") == [("a", "b"), ("b", "a")]
    assert (
        result.get_dropped_count("interactions", "date"),
        result.get_dropped_count("links", "no interactions"),
    ) == (4, 3)


def test_lastfm_ignores_tags_of_held_out_interactions(write_file, run_convert):
    plays = write_file(
        "fm/user_artists.dat", "userID\tartistID\tweight\r\n" + "".join(f"1\t{n}\t9\r\n" for n in range(10))
    )
    write_file("fm/user_friends.dat", "userID\tfriendID\n1\t2\n2\t1\n")
    write_file("fm/artists.dat", 'id\tname\turl\n0\t"Odd" Al\tx\n')
    untagged = run_convert("lastfm", plays.parent)
    held_out = [row[1] for split in ("valid", "test") for row in untagged.get_rows(f"{split}.inter")]
    training_artist = untagged.get_rows("train.inter")[0][1]
    write_file("fm/tags.dat", "tagID\ttagValue\n1\tleak\n2\tmétal lourd\n3\trare\n".encode("latin-1"))
    taggings = [(1, held_out[0], 1), (1, held_out[1], 1), (1, training_artist, 1)]
    taggings += [(1, training_artist, 2), (5, held_out[0], 2), (1, training_artist, 3)]
    lines = "".join(f"{user}\t{artist}\t{tag}\t1\n" for user, artist, tag in taggings)
    write_file("fm/user_taggedartists.dat", "userID\tartistID\ttagID\tday\n" + lines)
    result = run_convert("lastfm", plays.parent, "--top-tags", 1)
    tags = {artist: tags for artist, tags, _ in result.get_rows("item") if tags}
    assert tags == {training_artist: "métal lourd", held_out[0]: "métal lourd"}
    assert result.get_rows("item")[0][2] == '"""Odd"" Al"'


@pytest.mark.parametrize("has_headers", [True, False])
def test_steam_is_read_with_and_without_headers(has_headers, write_file, run_convert):
    a, b = "76561190000000001", "76561190000000002"
    for name, header, body in (
        (
            "Games_2.csv",
            "steamid,appid,playtime_2weeks,playtime_forever,dateretrieved",
            f"{a},10,,5,x\n{b},10,1,5,x",
        ),
        ("Games_Genres.txt", "appid,Genre", "10,Free to Play\n10,Action"),
        ("Friends.csv", "steamid_a,steamid_b,relationship", f"{a},{b},friend"),
    ):
        path = write_file(f"steam/{name}", f"{header}\n{body}" if has_headers else body)
    result = run_convert("steam", path.parent)
    assert result.interactions == [(a, "10"), (b, "10")]
    assert result.get_rows("item") == [("10", "Action|Free to Play")]
    assert result.get_rows("net") == [(a, b), (b, a)]

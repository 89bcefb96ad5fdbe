import gzip
import json
import re
import zipfile
from datetime import UTC, datetime

import pandas as pd
import pytest

from recbole_h2o.convert import convert_frames
from recbole_h2o.convert.reading import delimited
from recbole_h2o.errors import UserError

BODY = "007,NA,4.5,2021-03-14\n7,東京,3,2021-03-02\n90000000000000001,a b,5,2020-12-31\n"
HEADER = "user_id,item_id,rating,timestamp\n"
REFERENCE_CSV = HEADER + BODY
EXPECTED = [
    ("007", "NA", "4.5", "1615680000"),
    ("7", "東京", "3", "1614643200"),
    ("90000000000000001", "a b", "5", "1609372800"),
]


def reformat_dates(format_date):
    return re.sub(
        r"\d{4}-\d\d-\d\d", lambda day: format_date(datetime.fromisoformat(day[0] + "T00:00Z")), REFERENCE_CSV
    )


def map_lines(format_line, text=REFERENCE_CSV):
    return "".join(format_line(line.split(",")) + "\n" for line in text.splitlines())


CSV_VARIANTS = {
    "clean": REFERENCE_CSV,
    "no header": BODY,
    "bom and crlf": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "bom, no header": "\ufeff" + BODY,
    "cr": REFERENCE_CSV.replace("\n", "\r"),
    "decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "decimal commas, no header": "sep=;\n" + BODY.replace(",", ";").replace(".", ","),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "double colons": BODY.replace(",", "::"),
    "blanks": REFERENCE_CSV.replace("a b", '"a b"').replace(",", "   "),
    "other names": " User ID ,ProductId,STARS ,Date\n" + BODY,
    "atomic header": "user_id:token,item_id:token,rating:float,timestamp:float\n" + BODY,
    "title": "Ratings, by user\n\n" + REFERENCE_CSV,
    "empty rows": REFERENCE_CSV.replace("\n", "\n\n,,,\n  \n"),
    "quoted": map_lines(lambda cells: ", ".join(f'"{cell}"' for cell in cells) + " "),
    "reversed": map_lines(lambda cells: ",".join(reversed(cells))),
    "trailing separator": REFERENCE_CSV.replace("\n", ",\n"),
    "review over lines": map_lines(lambda cells: ",".join(cells) + ',"so ""good"",\nreally"'),
    "joined exports": REFERENCE_CSV.replace("\n7,", "\n\ufeff" + HEADER + "7,"),
    "day first": reformat_dates(lambda day: day.strftime("%d/%m/%Y")),
    "month first": reformat_dates(lambda day: day.strftime("%m/%d/%Y %I:%M %p")),
    "dots": reformat_dates(lambda day: day.strftime("%d.%m.%Y %H:%M")),
    "month name": reformat_dates(lambda day: day.strftime('"%b %d, %Y"')),
    "compact": reformat_dates(lambda day: day.strftime("%Y%m%d")),
    "offset": reformat_dates(lambda day: day.strftime("%Y-%m-%dT05:30:00+05:30")),
    "thousands": reformat_dates(lambda day: f'"{int(day.timestamp()):,}"'),
    "milliseconds": reformat_dates(lambda day: str(int(day.timestamp()) * 1000)),
}


@pytest.mark.parametrize("variant_name", CSV_VARIANTS)
def test_csv_variant_equals_reference(variant_name, write_file, run_convert):
    assert run_convert("table", write_file("rows.csv", CSV_VARIANTS[variant_name])).interactions == EXPECTED


def test_containers_and_typed_sources_equal_reference(write_file, run_convert, read_converted, tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("export/rows.csv", REFERENCE_CSV)
        archive.writestr("__MACOSX/export/._rows.csv", "")
    frame = pd.read_csv(
        write_file("directory/rows.csv", REFERENCE_CSV), dtype={"user_id": str}, keep_default_na=False
    )
    lines = "".join(json.dumps(row) + "\n" for row in frame.to_dict("records"))
    frame["timestamp"] = pd.to_datetime(frame["timestamp"], utc=True).dt.tz_convert("Asia/Tokyo")
    frame.to_parquet(tmp_path / "rows.parquet")
    for source in (
        tmp_path / "directory",
        tmp_path / "rows.zip",
        tmp_path / "rows.zip/export/rows.csv",
        tmp_path / "rows.parquet",
        write_file("rows.csv.gz", gzip.compress(REFERENCE_CSV.encode())),
        write_file("rows.jsonl", lines.replace('"90000000000000001"', "90000000000000001")),
    ):
        assert run_convert("table", source).interactions == EXPECTED, source
    for index, variant in enumerate((frame, frame.set_index("user_id"), frame.astype(object))):
        convert_frames(variant, f"frame{index}", tmp_path)
        assert read_converted(tmp_path / f"frame{index}").interactions == EXPECTED


def test_float_ids_in_frames_are_formatted_as_integers(tmp_path, read_converted):
    rows = pd.DataFrame({"user": [1, 2], "item": [10, 20]})
    genres = pd.DataFrame({"item": [10.0, 20.0, None], "genres": [["a, b", "c"], None, ["d"]]})
    convert_frames(rows, "data", tmp_path, categories=genres)
    assert read_converted(tmp_path / "data").get_rows("item") == [("10", "a, b|c"), ("20", "")]
    with pytest.raises(UserError, match=r"row 1, column 'user'.*rounded"):
        convert_frames(rows.assign(user=[9e16 + 1, 2.0]), "other", tmp_path)


# (file content, expected message, options that resolve the ambiguity, expected first interaction)
AMBIGUOUS_FILES = [
    ("u,i\na,b\n", "line 1.*--user-column", "--user-column u --item-column i", ("a", "b")),
    ("ann,tea\nbob,jam\n", "line 1.*--no-header", "--no-header", ("ann", "tea")),
    ("0,1\n5,6\n", "line 1.*a header", "--header --user-column 1 --item-column 2", ("5", "6")),
    ("V1,V2\na1,b1\n", "line 1.*a header", "--user-column V1 --item-column V2", ("a1", "b1")),
    ("user,customer,item\na,b,c\n", "columns 1 .* and 2 .*--user-column", "--user-column 2", ("b", "c")),
    ("1,2,1600000000\n", "line 1, column 3.*--time-column", "--time-column 3", ("1", "2", "1600000000")),
    ("1 2 4,5\n", "could be split.*--separator", "--separator blank", ("1", "2", "4.5")),
    (
        'user,item,rating\na,b,"1,234"\n',
        "line 2, column 'rating'.*--decimal",
        "--decimal .",
        ("a", "b", "1234"),
    ),
    ("user\titem\trating\na\tb\t1.234\n", "line 2.*--decimal", "--decimal ,", ("a", "b", "1234")),
    (
        "user,item,date\na,b,01/02/1970\n",
        "line 2.*--time-format",
        "--time-format %m/%d/%Y",
        ("a", "b", "86400"),
    ),
    (
        "user,item,date\na,b,25570.5\n",
        "line 2.*spreadsheet",
        "--time-format spreadsheet",
        ("a", "b", "129600"),
    ),
    ("user,item,date\na,b,now\n", "line 2.*--time-column none", "--time-column none", ("a", "b")),
    ("user,item\n\na,\nb,c\n", "line 3, column 'item'.*--drop-incomplete", "--drop-incomplete", ("b", "c")),
    ('user,item\na,b"\nc,"d\ne,f\n', "line 3.*--no-quotes", "--no-quotes", ("a", 'b"')),
    ('user\titem\treview\na\tb\t"c\nd\te\tf"\n', "line 2.*--no-quotes", "--no-quotes", ("a", "b")),
    ("user,item\né,b\n".encode("cp1252"), "--encoding", "--encoding cp1252", ("é", "b")),
    ("user,item\né,b\n".encode("utf-16"), "--encoding", "--encoding utf-16", ("é", "b")),
]


@pytest.mark.parametrize(("content", "message", "options", "first_row"), AMBIGUOUS_FILES)
def test_ambiguous_file_error_names_the_resolving_option(
    content, message, options, first_row, write_file, run_convert
):
    source = write_file("rows.csv", content)
    with pytest.raises(UserError, match=f"rows.csv.*{message}"):
        run_convert("table", source)
    assert run_convert("table", source, *options.split()).interactions[0] == first_row


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", REFERENCE_CSV + "a,b,4,5,2021-01-01\n", "line 5: 5 cells where 4"),
        ("a.csv", REFERENCE_CSV + "a,b,NaN,2021-01-01\n", "line 5, column 'rating': 'NaN' is not a number"),
        ("a.csv", REFERENCE_CSV + "a,b,1,2021-02-30\n", "line 5, column 'timestamp'"),
        ("a.csv", REFERENCE_CSV + "9.00E+16,b,1,2021-01-01\n", "line 5.*rounded"),
        ("a.csv", "user,item\n1,2\nTotal,2\n", "line 3.*totals"),
        ("a.csv", "user,item,time\n1,2,1600000000\n1,3,1600000000000\n", "line 2.*another unit"),
        ("a.csv", "user;item;rating\n1;2;4,5\n1;3;3.5\n", "line 3.*decimal point"),
        ("a.csv", "1,2,3,4,5\n", "no header, and columns beyond"),
        ("a.csv", "", "is empty"),
        ("a.csv", HEADER, "No interactions"),
        ("a.csv.gz", gzip.compress(REFERENCE_CSV.encode(), mtime=0)[:-9], "corrupt"),
        ("a.zip", "text", "corrupt"),
        ("a.parquet", "text", "a.parquet cannot be read"),
        ("a.xlsx", "text", "a.xlsx cannot be read"),
        ("a.jsonl", '{"user": 1, "item": 2}\n\n{"user": 1,\n', "line 3: not a JSON"),
    ],
)
def test_invalid_file_error_names_the_location(name, content, message, write_file, run_convert):
    with pytest.raises(UserError, match=message):
        run_convert("table", write_file(name, content))


def test_batch_boundaries_preserve_rows_and_line_numbers(write_file, run_convert, monkeypatch):
    monkeypatch.setattr(delimited, "HEAD_LINES", 2)
    monkeypatch.setattr(delimited, "BATCH_LINES", 4)
    text = "user,item,review\n" + "".join(
        f'{n},i,"a\nb\nc"\n' if n % 7 == 0 else f"{n},i,\n" for n in range(1, 50)
    )
    assert run_convert("table", write_file("a.csv", text)).interactions == sorted(
        (str(n), "i") for n in range(1, 50)
    )
    with pytest.raises(UserError, match=f"line {len(text.splitlines()) + 1},"):
        run_convert("table", write_file("a.csv", text + "50,,\n"))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("item,genres\n1,Science Fiction | Drama\n2,\n", []),
        ("id,category\n1,Science Fiction\n1,Drama\n1,Drama\n", []),
        ("1\tScience Fiction\t1\n1\tDrama\t1\n", []),
        ("item,tags\n1,\"['Science Fiction', 'Drama']\"\n2,[]\n", []),
        ('item,genres\n1,"Science Fiction, Drama"\n', ["--category-separator", ","]),
        ('item,genres\n1,"Science Fiction, Drama"\n1,Drama\n', ["--category-separator", ","]),
        ("1\tAlien\tScience Fiction|Drama\n", ["--category-column", "3"]),
    ],
)
def test_categories_are_read_from_lists_or_rows(content, options, write_file, run_convert):
    arguments = [
        "table",
        write_file("rows.csv", "user,item\na,1\na,2\n"),
        "--categories",
        write_file("categories.txt", content),
    ]
    assert run_convert(*arguments, *options).get_rows("item") == [("1", "Drama|Science Fiction"), ("2", "")]
    if options:
        with pytest.raises(UserError, match=options[0]):
            run_convert(*arguments)


def test_user_column_option_does_not_apply_to_users_file(write_file, run_convert):
    users = write_file("users.csv", "user,Home Town\n1,2\n2,1\n")
    result = run_convert(
        "table", write_file("a.csv", "5,1\n"), "--user-column", 2, "--item-column", 1, "--users", users
    )
    assert result.files["data.user"] == b"user_id:token\thome_town:token\n1\t2\n"


def test_skipped_input_and_similar_ids_are_reported(write_file, run_convert):
    printed = run_convert(
        "table", write_file("a.csv", "Report\n\nuser,item,price\nAnn,1,2\nann,1,2\n")
    ).output
    assert "Skipped 2 line(s)" in printed
    assert "not used: price" in printed
    assert "'Ann' and 'ann'" in printed


def test_a_word_among_numeric_ids_is_reported(write_file, run_convert):
    (note,) = run_convert("table", write_file("a.csv", "user,item\n1,a\n2,b\n3,c\n#REF!,4\n")).record["notes"]
    assert "user ids are integers except 1, such as '#REF!'" in note


def test_timestamps_keep_fractional_seconds(write_file, run_convert):
    expected = datetime(2031, 5, 6, 7, 8, 9, 250000, UTC)
    (row,) = run_convert(
        "table", write_file("a.csv", f"user,item,time\na,b,{expected.isoformat()}\n")
    ).interactions
    assert float(row[2]) == pytest.approx(expected.timestamp(), abs=1e-6)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("['Sci/Fi' 'War film']", []),
        ("[u'Sci/Fi', nan, None, u'War film']", []),
        (r'["Sci\/Fi", null, "War film"]', []),
        ("[['Sci/Fi'], ['War film']]", []),
        ("{'Sci/Fi', 'War film'}", []),
        ("('Sci/Fi', 'War film')", []),
        ("[Sci/Fi, War film]", ["--category-separator", ","]),
        ('{Sci/Fi,"War film"}', ["--category-separator", ","]),
    ],
)
def test_list_literals_are_parsed(write_file, run_convert, cell, options):
    categories = write_file("categories.tsv", f"item\tgenres\n1\t{cell}\n")
    result = run_convert(
        "table", write_file("a.csv", "user,item\na,1\n"), "--categories", categories, *options
    )
    assert result.get_rows("item") == [("1", "Sci/Fi|War film")]


def test_typed_lists_are_flattened_and_their_names_kept(write_file, run_convert):
    categories = write_file(
        "categories.jsonl", json.dumps({"item": 1, "genres": [["[18]", "It's\u00a0on"], ["a\\b", None]]})
    )
    result = run_convert("table", write_file("a.csv", "user,item\na,1\n"), "--categories", categories)
    assert result.get_rows("item") == [("1", "It's\u00a0on|[18]|a\\b")]


def test_a_list_of_friends_gives_a_link_to_each(write_file, run_convert):
    links = write_file(
        "links.jsonl", '{"user": 1, "friends": [2, 3]}\n{"user": 2, "friends": []}\n{"user": 3}\n'
    )
    result = run_convert(
        "table", write_file("a.csv", "user,item\n1,x\n2,x\n3,x\n"), "--links", links, "--directed-links"
    )
    assert result.get_rows("net") == [("1", "2"), ("1", "3")]


INDEXED_ROWS = "".join(f"{row},{row % 3 + 1},{row % 2 + 1}\n" for row in range(12))


@pytest.mark.parametrize(
    ("interactions", "links", "message"),
    [
        ('user,item\n1,"[7, 8]"\n', "from,to\n", "line 2, column 'item'.*is a list"),
        ("user,item\n1,7\nitem,user\n8,2\n", "from,to\n", "line 3.*a second header"),
        (INDEXED_ROWS, "from,to\n", "is a row index.*--user-column"),
        ("user,item\n1,7\n2,7\n", INDEXED_ROWS, "is a row index.*--source-column"),
        ("user,item\n1,7\n2,7\n", "from,to\n1,2.0\n", "targets of the links name no user"),
        ("user,item\n1,7\n2,7\n", "user,friends\n1,2\n2,1|3\n", "line 3.*names several ids"),
    ],
)
def test_misparsed_ids_are_rejected(write_file, run_convert, interactions, links, message):
    with pytest.raises(UserError, match=message):
        run_convert("table", write_file("a.csv", interactions), "--links", write_file("links.csv", links))


def test_column_numbers_skip_a_row_index(write_file, run_convert):
    options = ["--user-column", 2, "--item-column", 3]
    assert len(run_convert("table", write_file("a.csv", INDEXED_ROWS), *options).interactions) == 6


@pytest.mark.parametrize(
    "text",
    [
        "user,item\n----,----\na,x\nb,y\n",
        "| user | item |\n|---|:--|\n| a | x |\n| b | y |\n",
        "user,item\na,x\nUser,ITEM\nb,y\n",
        f'user,item,review\na,x,"{"long " * 30_000}"\nb,y,short\n',
    ],
    ids=["underlined", "markdown", "header again", "long cell"],
)
def test_only_rows_of_data_become_interactions(write_file, run_convert, text):
    assert run_convert("table", write_file("a.csv", text)).interactions == [("a", "x"), ("b", "y")]


def test_an_id_that_was_also_saved_as_a_float_is_reported(write_file, run_convert):
    assert "'1' and '1.0'" in run_convert("table", write_file("a.csv", "user,item\n1,a\n1.0,b\n")).output


def test_parquet_is_read_across_row_groups_with_row_numbers(tmp_path, run_convert):
    rows = [{"review": "-", "product": {"size": "S", "id": n}, "user": f"u{n}"} for n in range(500)]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "a.parquet", row_group_size=150)
    expected = sorted((f"u{n}", str(n)) for n in range(500))
    assert run_convert("table", path, "--item-column", "product.id").interactions == expected
    pd.DataFrame([*rows, {"user": "v"}]).to_parquet(path)
    with pytest.raises(UserError, match=r"row 501, column 'product\.id'.*empty item"):
        run_convert("table", path, "--item-column", "product.id")


def test_a_parquet_file_of_links_may_have_no_rows(tmp_path, write_file, run_convert):
    pd.DataFrame(columns=["from", "to"], dtype=str).to_parquet(links := tmp_path / "links.parquet")
    assert (
        run_convert("table", write_file("a.csv", REFERENCE_CSV), "--links", links).record["counts"]["links"]
        == 0
    )


"""Parsing of delimited text, containers and list cells."""

"""Inputs that could be silently misparsed."""

import io
import json
import shlex
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recbole_h2o.convert import Options, Reading, convert_frames
from recbole_h2o.convert.reading import records
from recbole_h2o.errors import UserError

ORDERS = "user,item\neve,7\nivy,7\njoe,8\n"
COLUMN_NUMBER_OPTIONS = ("--user-column", 1, "--item-column", 2)


def build_workbook(**sheets):
    book, file = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("separator", [",", ";", "|", "\t", " "])
@pytest.mark.parametrize("inner_row_count", [0, 300])
def test_quoted_cell_that_spans_rows_is_rejected(separator, inner_row_count, write_file, run_convert):
    inner_rows = "".join(f"u{n},1,-\n" for n in range(inner_row_count))
    source = write_file("a.csv", f'user,item,review\na,1,"oh\n{inner_rows}b,1,7"\n'.replace(",", separator))
    with pytest.raises(UserError, match=r"a\.csv, line 2.*look like rows.*--no-quotes.*--quotes"):
        run_convert("table", source)
    assert len(run_convert("table", source, "--no-quotes").interactions) == inner_row_count + 2
    assert run_convert("table", source, "--quotes").interactions == [("a", "1")]


@pytest.mark.parametrize("title", ["My Book Club", "The Customer Service Book", "time"])
@pytest.mark.parametrize("index", [0, 2])
def test_column_names_inside_a_title_do_not_indicate_a_header(title, index, write_file, run_convert):
    rows = [("1", "Dune", "5"), ("2", "Emma", "4"), ("3", "Ulysses", "3")]
    rows.insert(index, ("4", title, "2"))
    source = write_file("a.csv", "".join(",".join(row) + "\n" for row in rows))
    assert run_convert("table", source, *COLUMN_NUMBER_OPTIONS).interactions == sorted(rows)


def test_header_like_data_row_requires_no_header(write_file, run_convert):
    source = write_file("a.csv", "m1,pen\nvisitor,game\nm2,ink\n")
    with pytest.raises(UserError, match=r"line 2 looks like a header.*--no-header"):
        run_convert("table", source)
    links = write_file("links.csv", "to,from\nm1,m2\n")
    result = run_convert("table", source, "--no-header", "--links", links, "--directed-links")
    assert result.interactions == [("m1", "pen"), ("m2", "ink"), ("visitor", "game")]
    assert result.get_rows("net") == [("m2", "m1")]


def test_no_header_applies_to_first_row(write_file, run_convert):
    assert (
        len(run_convert("table", write_file("a.csv", "member,song\nm2,ink\n"), "--no-header").interactions)
        == 2
    )


@pytest.mark.parametrize("header", ["shopper,ean8", "k1,k2", "sha256,md5"])
def test_header_with_digits_is_not_read_as_data(header, write_file, run_convert):
    source = write_file("a.csv", f"{header}\nS1,E1\nS2,E1\n")
    with pytest.raises(UserError, match=r"line 1.*a header\?"):
        run_convert("table", source)
    assert run_convert("table", source, "--header", *COLUMN_NUMBER_OPTIONS).interactions == [
        ("S1", "E1"),
        ("S2", "E1"),
    ]


@pytest.mark.parametrize("encoded_table", ["interactions", "links", "categories", "users"])
def test_each_file_has_its_own_encoding(encoded_table, write_file, run_convert):
    texts = {
        "interactions": "user,item\nzoë,thé\nal,thé\n",
        "links": "from,to\nzoë,al\n",
        "categories": "item,genre\nthé,Été\n",
        "users": "user,town\nzoë,Liège\n",
    }
    paths = {
        table_name: write_file(
            f"{table_name}.csv", text.encode("cp1252" if table_name == encoded_table else "utf-8")
        )
        for table_name, text in texts.items()
    }
    arguments = [
        "table",
        paths.pop("interactions"),
        *(f"--{table_name}={path}" for table_name, path in paths.items()),
    ]
    option = "--encoding" if encoded_table == "interactions" else f"--{encoded_table}-encoding"
    with pytest.raises(UserError, match=f"{encoded_table}.csv.* {option} cp1252"):
        run_convert(*arguments)
    result = run_convert(*arguments, option, "cp1252")
    assert result.get_rows("item") == [("thé", "Été")]
    assert result.get_rows("net") == [("al", "zoë"), ("zoë", "al")]
    assert result.get_rows("user") == [("al", ""), ("zoë", "Liège")]


def test_similar_id_in_side_file_adds_a_note(write_file, run_convert):
    categories, links = (
        write_file("categories.csv", "item,genre\nthe\u0301,A\n7,B\n"),
        write_file("links.csv", "from,to\nEve,ivy\nivy,eve\n"),
    )
    result = run_convert(
        "table", write_file("a.csv", ORDERS + "eve,thé\n"), "--categories", categories, "--links", links
    )
    assert "'eve' and 'Eve'" in result.output
    assert r"'th\xe9' and 'the\u0301'" in result.output


def build_orders_csv(column, date_template="2023-05-{:02}"):
    return f"user,item,{column}\n" + "".join(
        f"a,i{day},{date_template.format(day)}\n" for day in range(13, 29)
    )


@pytest.mark.parametrize("column", ["PurchaseDate", "event_time"])
def test_leave_one_out_recognizes_event_time_columns(column, write_file, run_convert):
    result = run_convert("table", write_file("a.csv", build_orders_csv(column)), "--split", "leave-one-out")
    assert [result.get_rows(f"{split}.inter")[0][1] for split in ("valid", "test")] == ["i27", "i28"]


@pytest.mark.parametrize(
    ("column", "date_template"), [("fecha", "{}/05/2023"), ("when", "16000000{}"), ("shipDate", "{}")]
)
def test_leave_one_out_rejects_unrecognized_time_column(column, date_template, write_file, run_convert):
    arguments = [
        "table",
        write_file("a.csv", build_orders_csv(column, date_template)),
        "--split",
        "leave-one-out",
    ]
    with pytest.raises(UserError, match=f"--time-column {column}, or --time-column none"):
        run_convert(*arguments)
    assert run_convert(*arguments, "--time-column", column).get_rows("test.inter")[0][1] == "i28"
    assert len(run_convert(*arguments, "--time-column", "none").get_rows("test.inter")[0]) == 2


@pytest.mark.parametrize("cell", ["7;8", "7|8|9", "8, 7"])
def test_cell_with_several_ids_is_rejected(cell, write_file, run_convert):
    source = write_file("a.csv", f'{ORDERS}kim,"{cell}"\n')
    with pytest.raises(UserError, match=r"line 5, column 'item'.*several ids.*--whole-ids"):
        run_convert("table", source)
    assert ("kim", cell) in run_convert("table", source, "--whole-ids").interactions


def test_id_may_contain_a_comma(write_file, run_convert):
    assert (
        len(run_convert("table", write_file("a.csv", 'user,item\na,Paris\na,"Paris, Texas"\n')).interactions)
        == 2
    )


def test_placeholder_note_suggests_missing_option(write_file, run_convert):
    categories = write_file("categories.csv", "item,genre\n7,Pop\n8,\\N\n")
    arguments = [
        "table",
        write_file("a.csv", ORDERS + "\\N,7\nnull,8\neve,None\n"),
        "--categories",
        categories,
    ]
    kept = run_convert(*arguments)
    assert len(kept.interactions) == 6
    advice = [word for note in kept.record["notes"] for word in shlex.split(note.partition(" add ")[2])]
    dropped = run_convert(*arguments, *advice)
    assert dropped.interactions == [("eve", "7"), ("ivy", "7"), ("joe", "8")]
    assert dropped.get_rows("item") == [("7", "Pop"), ("8", "")]
    assert dropped.get_dropped_count("interactions", "--missing in column 'user'") == 2
    assert dropped.get_dropped_count("interactions", "--missing in column 'item'") == 1


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_object_as_id_is_rejected(suffix, write_file, run_convert):
    rows = [{"user": "a", "product": {"code": 90000000000000001, "size": size}} for size in "SM"]
    source = write_file(f"a.{suffix}", "\n".join(map(json.dumps, rows)))
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), source)
    with pytest.raises(UserError, match=r"1, column 'product'.*nested object.*--item-column product\."):
        run_convert("table", source)
    assert run_convert("table", source, "--item-column", "product.code").interactions == [
        ("a", "90000000000000001")
    ]


def test_object_as_category_is_rejected(write_file, run_convert):
    categories = write_file("categories.jsonl", json.dumps({"item": 7, "genres": [{"id": 1, "name": "War"}]}))
    with pytest.raises(UserError, match="nested object"):
        run_convert("table", write_file("a.csv", ORDERS), "--categories", categories)


@pytest.mark.parametrize(
    ("links", "options"),
    [
        ("from,to,sign\neve,ivy,1\neve,joe,-1\nivy,joe,0\n", []),
        ("from;to;Weight\neve;ivy;0,5\neve;joe;-0,5\nivy;joe;0,0\n", []),
        ("from,to,trust\neve,ivy,1\neve,joe,(1)\nivy,joe,1-\n", []),
        ("eve ivy 0\neve joe -1\nivy joe -10\n", []),
        ("from,to,vote\neve,ivy,1\neve,joe,-1\nivy,joe,-1\n", ["--weight-column", "vote"]),
    ],
)
def test_links_with_non_positive_weight_are_dropped(links, options, write_file, run_convert):
    arguments = ["table", write_file("a.csv", ORDERS), "--links", write_file("links.csv", links)]
    result = run_convert(*arguments, *options)
    assert result.get_rows("net") == [("eve", "ivy"), ("ivy", "eve")]
    assert result.get_dropped_count("links", "negative") == 2
    assert len(run_convert(*arguments, "--weight-column", "none").get_rows("net")) == 6
    if options:
        with pytest.raises(UserError, match="--link-weight-column vote"):
            run_convert(*arguments)


def test_backslash_escapes_option_reads_escaped_quotes(write_file, run_convert):
    categories = write_file("categories.csv", 'item,title,genre\n"7","Say \\"Hi\\", C:\\\\",A\n"8",\\N,B\n')
    arguments = ["table", write_file("a.csv", ORDERS), "--categories", categories]
    with pytest.raises(UserError, match=r"categories\.csv, line 2.*--backslash-escapes"):
        run_convert(*arguments)
    assert run_convert(*arguments, "--backslash-escapes").get_rows("item") == [
        ("7", "A", 'Say "Hi", C:\\'),
        ("8", "B", "\\N"),
    ]


def test_python_dict_lines_are_parsed(write_file, run_convert, monkeypatch):
    monkeypatch.setattr(records, "BATCH_RECORDS", 1)
    rows = [
        {"asin": 8, "title": None, "categories": None},
        {"asin": "7", "title": "It's", "categories": [["A", "B"]]},
    ]
    categories = write_file("meta.json", "\n".join(map(repr, rows)))
    result = run_convert("table", write_file("a.csv", ORDERS), "--categories", categories)
    assert result.get_rows("item") == [("7", "A|B", "It's"), ("8", "", "")]


def test_workbook_provides_each_table_from_its_sheet(write_file, run_convert):
    orders = [
        ["Orders"],
        [],
        ["Customer ID", "SKU", "Stars", "Date"],
        ["007", 71053, 1.234, datetime(1970, 1, 2)],
        [],
        [7, "NA", 4, datetime(1970, 1, 2, 0, 1)],
    ]
    book = write_file(
        "shop.xlsx",
        build_workbook(notes=[["Hello"]], orders=orders, categories=[["sku", "genre"], [71053, "A"]]),
    )
    result = run_convert("table", book, "--categories", book)
    assert result.interactions == [("007", "71053", "1.234", "86400"), ("7", "NA", "4", "86460")]
    assert result.get_rows("item") == [("71053", "A"), ("NA", "")]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"a": [["user", "item"], [1, 2], [1234567890123450, 2]]}, "row 3, column 'user'.*rounded"),
        ({"a": [["user", "item"], ["x", 2], [1234567890123450, 2]]}, "row 3, column 'user'.*rounded"),
        ({year: [["user", "item"], [1, 2]] for year in ("2010", "2011")}, "sheets .'2010', '2011'"),
        ({}, "is empty"),
    ],
)
def test_ambiguous_or_lossy_workbook_is_rejected(sheets, message, write_file, run_convert):
    with pytest.raises(UserError, match=message):
        run_convert("table", write_file("a.xlsx", build_workbook(**sheets)))


@pytest.mark.parametrize("rating", [np.float32(4.1), 4.1, Decimal("4.1")])
@pytest.mark.parametrize("time", [date(1970, 1, 2), pd.Timestamp("1970-01-02 09:00+09:00"), 86400])
def test_typed_columns_are_not_parsed_again(rating, time, tmp_path, run_convert, read_converted):
    frame = pd.DataFrame({"user": pd.Categorical([1]), "item": [2.0], "rating": [rating], "time": [time]})
    reading = Reading(decimal=None if isinstance(rating, Decimal) else ",", time_format="unix")
    convert_frames(frame, "data", tmp_path, options=Options(min_rating=4.1), reading=reading)
    frame.to_parquet(tmp_path / "a.parquet")
    for result in (read_converted(tmp_path / "data"), run_convert("table", tmp_path / "a.parquet")):
        assert result.interactions == [("1", "2", "4.1", "86400")]


def test_lone_surrogate_is_rejected_only_in_a_used_column(write_file, run_convert):
    source = write_file("a.jsonl", '{"user": 1, "item": 2, "review": "\\ud83d"}')
    assert run_convert("table", source, "--split", "leave-one-out").interactions == [("1", "2")]
    with pytest.raises(UserError, match="not text"):
        run_convert("table", source, "--item-column", "review")


def test_binary_ids_are_rejected(tmp_path, run_convert):
    pq.write_table(pa.table({"user": [b"\xff"], "item": [1]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="Export ids as text"):
        run_convert("table", tmp_path / "a.parquet")


def test_a_side_file_can_lack_the_header_that_the_interactions_have(write_file, run_convert):
    arguments = [
        "table",
        write_file("a.csv", ORDERS),
        "--links",
        write_file("links.csv", "eve,ivy\nivy,joe\n"),
    ]
    with pytest.raises(UserError, match=r"links\.csv, line 1.*--target-column.*give them numbers"):
        run_convert(*arguments)
    result = run_convert(*arguments, "--source-column", 1, "--target-column", 2, "--directed-links")
    assert (len(result.interactions), result.get_rows("net")) == (3, [("eve", "ivy"), ("ivy", "joe")])


def test_multiline_first_row_is_read_without_header(write_file, run_convert):
    options = [*COLUMN_NUMBER_OPTIONS, "--rating-column", "none", "--no-header"]
    source = write_file("a.csv", '1,7,"so\ngood"\n2,8,-\n')
    assert run_convert("table", source, *options).interactions == [("1", "7"), ("2", "8")]
    with pytest.raises(UserError, match="line 1: a quoted cell is not closed"):
        run_convert("table", write_file("a.csv", '1,7,"so" good\n2,8,-\n3,8,-\n'), *options)


@pytest.mark.parametrize("line", ['{"user": 1, "item": 2}, {"user": 3, "item": 4}', "[1, 2]", "7"])
def test_a_json_line_must_be_one_object(line, write_file, run_convert):
    with pytest.raises(UserError, match="line 2: not a JSON object"):
        run_convert("table", write_file("a.jsonl", '{"user": 1, "item": 2}\n' + line))

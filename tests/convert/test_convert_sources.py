"""Timestamps, conditions, containers and in-memory tables, which are read completely or rejected."""

import shlex
import struct
import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recbole_h2o.convert import Reading, convert_frames
from recbole_h2o.convert.reading.cells import format_cell
from recbole_h2o.convert.reading.frames import is_frame
from recbole_h2o.convert.reading.values import find_space_joined_ids
from recbole_h2o.errors import UserError

DAYS = [datetime(2025, 11, 20, tzinfo=UTC) + timedelta(days=7 * index) for index in range(12)]
TIMESTAMPS = [day.timestamp() for day in DAYS]
STATUSES = 'user,item,status,quantity\na,1,paid,1\nb,2,cancelled,1\nc,3,refunded,0\nd,4,"held, unpaid",1\n'


def build_csv(timestamps):
    return "user,item,date\n" + "".join(
        f"u,i{index:02},{timestamp}\n" for index, timestamp in enumerate(timestamps)
    )


def get_timestamps(result):
    return [float(row[2]) for row in result.interactions]


@pytest.mark.parametrize("pattern", ["%d%m%Y", "%m%d%Y", "%d%m%y", "%y%m%d", "%d%m%Y%H%M%S", "%Y%m%d%H"])
@pytest.mark.parametrize("cell_type", [str, int, float])
def test_digit_dates_need_their_pattern(pattern, cell_type, write_file, run_convert):
    source = write_file("a.csv", build_csv(cell_type(day.strftime(pattern)) for day in DAYS))
    with pytest.raises(UserError, match=r"a\.csv, line \d.*--time-format"):
        run_convert("table", source)
    assert get_timestamps(run_convert("table", source, "--time-format", pattern)) == TIMESTAMPS


def test_year_first_dates_may_be_floats(write_file, run_convert):
    source = write_file("a.csv", build_csv(f"{day:%Y%m%d}.0" for day in DAYS))
    assert get_timestamps(run_convert("table", source)) == TIMESTAMPS


@pytest.mark.parametrize("placeholder", ["00000000", "0", "99999999"])
@pytest.mark.parametrize("placeholder_count", [1, 20])
def test_a_placeholder_does_not_turn_dates_into_seconds(
    placeholder, placeholder_count, write_file, run_convert
):
    source = write_file(
        "a.csv", build_csv([placeholder] * placeholder_count + [f"{day:%Y%m%d}" for day in DAYS])
    )
    with pytest.raises(UserError, match=r"line 2.*--missing"):
        run_convert("table", source)
    assert get_timestamps(run_convert("table", source, "--missing", placeholder)) == TIMESTAMPS


@pytest.mark.parametrize("upper_bound", [10**4, 10**6, 10**8, 2 * 10**9])
def test_other_integers_remain_seconds(upper_bound, write_file, run_convert):
    timestamps = np.random.default_rng(0).integers(upper_bound, size=40).tolist()
    assert get_timestamps(run_convert("table", write_file("a.csv", build_csv(timestamps)))) == timestamps


def test_extreme_dates_print_as_dates_with_a_note(write_file, run_convert):
    timestamps = ["0001-01-01", *(f"{day:%Y-%m-%d}" for day in DAYS), "9999-12-31"]
    if pd.__version__ < "3":
        pytest.skip("pandas 2 cannot represent these years, and they are rejected")
    record = run_convert("table", write_file("a.csv", build_csv(timestamps))).record
    assert (record["windows"][0]["first"], record["windows"][-1]["last"]) == ("0001-01-01", "9999-12-31")
    assert any(
        note.startswith("2 row(s)") and "0001-01-01 and 9999-12-31" in note for note in record["notes"]
    )


def test_zero_among_unix_timestamps_adds_a_note(write_file, run_convert):
    record = run_convert("table", write_file("a.csv", build_csv([0, *TIMESTAMPS]))).record
    assert record["windows"][0]["first"] == "1970-01-01"
    assert any("implausible time, such as 1970-01-01" in note for note in record["notes"])


def test_timestamps_without_an_offset_are_utc(write_file, run_convert):
    timestamps = [
        "00:00:00 UTC",
        "03:00:00+02:00",
        "02:00:00",
        "03:00:00.000 UTC",
        "04:00:00Z",
        "05:00:00 GMT",
    ]
    source = write_file("a.csv", build_csv(f"2025-11-20 {timestamp}" for timestamp in timestamps))
    assert get_timestamps(run_convert("table", source)) == [TIMESTAMPS[0] + 3600 * hour for hour in range(6)]


@pytest.mark.parametrize(
    ("condition", "expected_users"),
    [
        ("status!=cancelled,refunded", "ad"),
        ("status!=('cancelled', 'refunded')", "ad"),
        ("status=paid or refunded", "ac"),
        ("status!=cancelled and quantity>0", "ad"),
        ("status!=cancelled & status!=paid", "cd"),
    ],
)
def test_a_misspelled_condition_is_rejected_with_its_correction(
    condition, expected_users, write_file, run_convert
):
    source = write_file("a.csv", STATUSES)
    with pytest.raises(UserError, match="no row has") as raised:
        run_convert("table", source, "--where", condition)
    correction = shlex.split(str(raised.value).rpartition(": ")[2])
    assert (
        "".join(user for user, _ in run_convert("table", source, *correction).interactions) == expected_users
    )


def test_a_condition_must_match_a_row_of_some_file(write_file, run_convert):
    sources = [
        write_file("a.csv", STATUSES),
        write_file("b.csv", "user,item,status,quantity\ne,5,canceled,1\n"),
    ]
    with pytest.raises(UserError, match=r"no row has 'canceled'.*include 'cancelled'"):
        run_convert("table", sources[0], "--where=status!=canceled")
    assert len(run_convert("table", *sources, "--where=status!=canceled").interactions) == 4


def test_a_value_may_contain_a_comma_and_an_unmatched_alternative_is_noted(write_file, run_convert):
    result = run_convert("table", write_file("a.csv", STATUSES), "--where=status=held, unpaid|lost")
    assert result.interactions == [("d", "4")]
    assert any("no row has 'lost'" in note for note in result.record["notes"])


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["a b c", "a", "b", "c", "b c"], ["a b c", "b c"]),
        (["N1 N22 N3", "N4 N5", "N6"], ["N1 N22 N3", "N4 N5"]),
        (["apple", "pie", "apple pie", "green tea", "fig jam"], []),
        (["SKU 1", "SKU 2", "555 123 4567", "A1 B2"], []),
        (["020 7946 0001", "0161 4960002"], []),
    ],
)
def test_space_joined_ids_differ_from_names(ids, expected):
    assert find_space_joined_ids(pa.chunked_array([ids]), pa.array(ids)).to_pylist() == expected


def write_workbook(path, **sheets):
    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, index=False)
    return path


def test_no_sheet_is_dropped_silently(tmp_path, run_convert):
    orders = [["user", "item"], ["u1", 7]]
    with pytest.raises(UserError, match=r"sheet 'overflow' has no header.*sheet 'orders'"):
        run_convert("table", write_workbook(tmp_path / "a.xlsx", orders=orders, overflow=[["u2", 8]]))
    result = run_convert(
        "table", write_workbook(tmp_path / "a.xlsm", orders=orders, about=[["Made by", "Eve"]])
    )
    assert result.interactions == [("u1", "7")]
    assert (
        "Read the interactions from sheet 'orders' of a.xlsm, not from ['about']." in result.record["notes"]
    )


def test_decimal_ids_are_formatted_as_integers(tmp_path, run_convert):
    ids = ["0", "100", "12345678901234567890123"]
    column = pa.array(map(Decimal, ids), pa.decimal128(38, 9))
    pq.write_table(pa.table({"user": column, "item": column}), tmp_path / "a.parquet")
    assert run_convert("table", tmp_path / "a.parquet").interactions == list(zip(ids, ids, strict=True))


@pytest.mark.parametrize("value", [10, 10.0, np.float32(10), Decimal("10.00"), pa.scalar(10.0), " 10"])
def test_format_cell_gives_equal_numbers_one_id(value):
    assert format_cell(value) == "10"


@pytest.mark.parametrize("partition_columns", [[], ["user"], ["a", "b", "c", "user"]])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_spark_directory_is_one_table(partition_columns, is_nested, tmp_path, write_file, run_convert):
    expected = sorted((f"00{index % 2}", str(index)) for index in range(500))
    rows = [
        {"user": user, "item": {"id": item} if is_nested else item, "a": "x", "b": "y", "c": "z"}
        for user, item in expected
    ]
    for index in range(2):
        table, name = pa.Table.from_pylist(rows[index::2]), f"part-0000{index}-{{i}}.snappy.parquet"
        pq.write_to_dataset(table, tmp_path / "orders", partition_columns, basename_template=name)
    write_file("orders/_SUCCESS", "")
    write_file("orders/._SUCCESS.crc", "crc")
    options = ["--item-column", "item.id"] * is_nested
    assert run_convert("table", tmp_path / "orders", *options).interactions == expected
    write_file("orders/_delta_log/0.json", "{}")
    with pytest.raises(UserError, match="Delta table"):
        run_convert("table", tmp_path / "orders")


def test_other_directories_are_not_merged(tmp_path, write_file, run_convert):
    write_file("text/_SUCCESS", "")
    write_file("text/part-00000.csv", "user,item\na,1\n")
    assert run_convert("table", tmp_path / "text").interactions == [("a", "1")]
    write_file("text/part-00001.csv", "user,item\nb,1\n")
    with pytest.raises(UserError, match=r"text/part-\*"):
        run_convert("table", tmp_path / "text")
    for name in ("train", "test"):
        write_file(f"split/{name}.parquet", "")
    with pytest.raises(UserError, match="Name the one to read"):
        run_convert("table", tmp_path / "split")


@pytest.mark.parametrize(("flags", "method", "cause"), [(1, 0, "encrypted"), (0, 9, "compression")])
def test_an_unsupported_zip_is_rejected(flags, method, cause, tmp_path, write_file, run_convert):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "user,item\na,1\n")
    content = bytearray((tmp_path / "a.zip").read_bytes())
    struct.pack_into("<HH", content, content.index(b"PK\x01\x02") + 8, flags, method)
    with pytest.raises(UserError, match=f"a.csv cannot be read.*{cause}.*Unpack"):
        run_convert("table", write_file("a.zip", bytes(content)))


def test_arrow_tables_convert_as_dataframes_do(tmp_path, read_converted):
    # Polars exports its strings as views.
    items = pa.array(["x", "y", "z"], pa.string_view())
    orders = pa.table({"user": [90000000000000001, 2, None], "item": items, "date": [date(1970, 1, 2)] * 3})
    genres = pa.array([["A", "B"], None, ["C"]], pa.large_list(pa.string_view()))
    products = pa.record_batch({"item": items, "genres": genres})[:2]
    convert_frames(orders, "data", tmp_path, categories=products, reading=Reading(drop_incomplete=True))
    result = read_converted(tmp_path / "data")
    assert result.interactions == [("2", "y", "86400"), ("90000000000000001", "x", "86400")]
    assert result.get_rows("item") == [("x", "A|B"), ("y", "")]
    assert not any(map(is_frame, (orders["user"], pd.Series([1]), "orders.csv")))
    with pytest.raises(UserError, match="got a dict"):
        convert_frames(orders.to_pydict(), "other", tmp_path)


def test_a_json_number_follows_the_id_rule_and_a_string_does_not(write_file, run_convert):
    source = write_file("a.jsonl", '{"user": 10.0, "item": "10.0", "rating": 4.05}')
    assert run_convert("table", source).interactions == [("10", "10.0", "4.05")]


def test_space_joined_ids_are_rejected_and_product_names_are_not(write_file, run_convert):
    source = write_file("a.tsv", "user\titem\nu\tN7\nv\tN7 N8\nw\tN8\n")
    with pytest.raises(UserError, match=r"line 3.*several ids.*--whole-ids"):
        run_convert("table", source)
    assert ("v", "N7 N8") in run_convert("table", source, "--whole-ids").interactions
    names = write_file("b.csv", "user,item\nu,fig\nu,jam\nu,fig jam\nu,green tea\n")
    assert len(run_convert("table", names).interactions) == 4

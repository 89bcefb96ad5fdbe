"""`--product-columns`, from product files to the loaded dataset."""

from pathlib import Path

import pandas as pd
import pytest

from recbole_h2o.convert import Options, Reading, convert_files
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError

ORDERS = pd.DataFrame([(f"u{user}", item) for user in range(4) for item in "abc"], columns=["user_id", "sku"])


def convert_products(texts, names, **reading):
    """Return the cells of the items a, b, c and any new one, and the conversion's notes."""
    paths = [Path(f"products{index}.csv") for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, "utf-8")
    options = Options(product_columns=names)
    record = convert_files(
        "table", ORDERS, "shop", categories=paths, options=options, reading=Reading(**reading)
    )
    columns = open_dataset("shop", "atomic_data").product_columns
    return {name: cells[1:] for name, cells in columns.items()}, record["notes"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "", "-2"], [1.5, None, -2]),
        (["1,5 €", "(2)", "1.234,5"], [1.5, -2, 1234.5]),
        (["35%", "5 %", "NULL"], [35, 5, None]),
        (["1.5", "n/a", "#DIV/0!"], [1.5, None, None]),
        (["\N{EM DASH}", "-1", "#N/A"], [None, -1, None]),
        (["NA", "", "NA"], [["NA"], None, ["NA"]]),
        (["007", "7", ""], [["007"], ["7"], None]),
        (["x | y", "['y', 'z']", "Smith, Jones"], [["x", "y"], ["y", "z"], ["Smith, Jones"]]),
        (['"""A"" b"', "NA", "=1+1"], [['"A" b'], ["NA"], ["=1+1"]]),
        (["", "", ""], [None, None, None]),
    ],
)
def test_cells_are_numbers_or_values(cells, expected):
    text = "sku;title;Unit Price\n" + "".join(
        f"{item};t;{cell}\n" for item, cell in zip("abc", cells, strict=True)
    )
    reading = {"missing": ("NULL",)} | ({"decimal": ","} if "€" in text else {})
    assert convert_products([text], ("unit price",), **reading)[0] == {"unit_price": expected}


def test_columns_can_come_from_several_files_and_rows_and_be_the_category():
    texts = ["sku,category,brand\na,x,p\na,y,q\nb,x,p\nnew,x,r\n", "sku,margin\nc,3\nnew,4\nc,3\n"]
    columns, _ = convert_products(texts, ("category", "brand", "margin"))
    assert columns == {"brand": [["p", "q"], ["p"], None, ["r"]], "margin": [None, None, 3, 4]}


def test_the_command_takes_names_with_commas(command):
    ORDERS.to_csv("orders.csv", index=False)
    Path("products.csv").write_text("sku,title,brand,margin,cost\na,t,p,1,2\n")
    arguments = "convert table orders.csv --products products.csv --name shop --product-columns brand,margin"
    assert "not used: cost" in " ".join(command(*arguments.split()).split())
    assert list(open_dataset("shop", "atomic_data").product_columns) == ["brand", "margin"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("XL", "line 3, column 'size': 'XL' is not a number"), ("n/a", "1 cell(s) such as n/a in 'size'")],
)
def test_a_word_among_numbers_gets_a_note(cell, expected):
    _, notes = convert_products([f"sku,title,size\na,t,1\nb,t,{cell}\nc,t,2\n"], ("size",))
    assert any(expected in note for note in notes)


@pytest.mark.parametrize("word", ["Total", "GRAND TOTAL:", "Subtotal"])
def test_a_row_of_totals_is_rejected_unless_it_is_an_ordered_item(word):
    with pytest.raises(UserError, match=f"line 3, column 'sku': '{word}' looks like a row of totals"):
        convert_products([f"sku,title,margin\na,t,1\n{word},,1\nb,t,2\n"], ())
    convert_files("table", ORDERS.replace("c", word), "shop", categories=Path("products0.csv"))
    assert word in open_dataset("shop", "atomic_data").items


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("sku,title,margin\na,t,1\n", "margn", "nearest match is 'margin'"),
        ("sku,title,margin\na,t,1\na,t,2\n", "margin", "line 3.*differs from this item's earlier row"),
        ("sku,title,timestamp\na,t,1\n", "timestamp", "reserved"),
    ],
)
def test_invalid_columns_are_named(text, name, message):
    with pytest.raises(UserError, match=message):
        convert_products([text], (name,))

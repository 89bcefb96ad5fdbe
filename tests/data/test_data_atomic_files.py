"""Atomic files with other separators, quotes and list spellings."""

import pytest

from recbole_h2o.data.atomic_files import read_atomic_file
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError


@pytest.fixture
def load_categories(tmp_path):
    def load_categories(cells, **settings):
        (tmp_path / "d").mkdir(exist_ok=True)
        for suffix, header, values in (("inter", "user_id:token", "uuu"), ("item", "genre:token_seq", cells)):
            rows = "".join(f"i{index}\t{value}\n" for index, value in enumerate(values))
            (tmp_path / "d" / f"d.{suffix}").write_text(f"item_id:token\t{header}\n{rows}")
        relation = open_dataset("d", tmp_path, **settings).relations["categories"]
        return [{relation.labels[index] for index in relation.members[[row]].indices} for row in (1, 2, 3)]

    return load_categories


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(text, separator, encoding="utf-8"):
        (tmp_path / "d.item").write_bytes(text.encode(encoding))
        settings = {"field_separator": separator, "seq_separator": " ", "encoding": None}
        return read_atomic_file(tmp_path / "d.item", settings).cells.to_numpy().tolist()

    return read_rows


@pytest.mark.parametrize("settings", [{}, {"seq_separator": ", "}])
@pytest.mark.parametrize("template", ["{}", "[{}]"])
def test_quoted_tokens_are_not_split(load_categories, template, settings):
    cells = ["'Shoes, Hats & Bags', \"Kids' Toys\"", "'Pens', 'Shoes, Hats & Bags'", '"Kids\' Toys"']
    assert load_categories(map(template.format, cells), **settings) == [
        {"Shoes, Hats & Bags", "Kids' Toys"},
        {"Shoes, Hats & Bags", "Pens"},
        {"Kids' Toys"},
    ]


@pytest.mark.parametrize("separator", [", ", ",", "|", ";"])
def test_another_seq_separator_is_rejected_with_the_setting_to_use(load_categories, separator):
    cells = ["Pubs", f"Beer & Wine{separator}Pubs", f"Cafes{separator}Pubs"]
    with pytest.raises(UserError) as error:
        load_categories(cells)
    assert "d.item, line 3" in str(error.value)
    assert f'seq_separator: "{separator}"' in str(error.value)
    assert load_categories(cells, seq_separator=separator) == [
        {"Pubs"},
        {"Beer & Wine", "Pubs"},
        {"Cafes", "Pubs"},
    ]


def test_a_stray_comma_or_apostrophe_keeps_the_space_separator(load_categories):
    assert load_categories(["Children's War", "A,B C", "'80s Pop"]) == [
        {"Children's", "War"},
        {"A,B", "C"},
        {"'80s", "Pop"},
    ]


@pytest.mark.parametrize("separator", ["\t", ",", "::", "||", "§"])
def test_every_field_separator_gives_the_same_cells(read_rows, separator):
    text = 'id:token~title:token\r\n007~"a ""b"""\r\n\r\nNA\r\n'
    assert read_rows(text.replace("~", separator), separator) == [["007", 'a "b"'], ["NA", ""]]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_rows_between_stray_quotes_are_not_read_as_one_cell(read_rows, line_ending):
    text = 'id:token,title:token\n1,"two\nlines"\n2,"Heroes\n3,Low\n4,Single 12"\n'.replace("\n", line_ending)
    with pytest.raises(UserError, match=r"line 4.*look like rows"):
        read_rows(text, ",")
    assert (
        len(read_rows(text.replace('"two', "").replace(f'{line_ending}lines"', "").replace(",", "\t"), "\t"))
        == 4
    )


def test_a_multiline_quoted_cell_is_rejected_between_tabs(read_rows):
    with pytest.raises(UserError, match=r"line 2.*several lines"):
        read_rows('id:token\ttitle:token\tgenre:token\n1\t"Low\nLife"\tRock\n', "\t")


@pytest.mark.parametrize("separator", [",", ";", " "])
def test_a_header_with_another_separator_is_rejected(read_rows, separator):
    with pytest.raises(UserError, match=r"line 1.*field_separator"):
        read_rows("item_id:token~genre:token\n1~Rock\n".replace("~", separator), "\t")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_rejected(read_rows, encoding):
    with pytest.raises(UserError, match="encoding"):
        read_rows("item_id:token\tgenre:token\n1\tÉté\n", "\t", encoding)

"""A numeric column that matches a side table by chance is not suggested in place of a chosen column."""

import pandas as pd
import pytest

from recbole_h2o.convert import Reading, convert_frames


@pytest.mark.parametrize(("columns", "expected"), [({}, True), ({"user": "user"}, False)])
def test_row_numbers_are_not_suggested_for_a_chosen_user_column(tmp_path, columns, expected):
    reviews = pd.DataFrame({"user": 1 + row // 5 * 20, "item": row % 7, "serial": row} for row in range(50))
    links = pd.DataFrame({"source": range(49), "target": range(1, 50)})
    record = convert_frames(reviews, "data", tmp_path, links=links, reading=Reading(columns=columns))
    assert any("--user-column serial" in note for note in record["notes"]) == expected

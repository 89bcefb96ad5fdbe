"""The eTrust release of Epinions, whose links have timestamps."""

import numpy as np
import pytest
from scipy.io import savemat

RATINGS = np.array([[1, 7, 3, 5, 2, 1], [2, 7, 4, 1, 2, 11], [3, 7, 4, 1, 2, 11]])


@pytest.mark.parametrize("suffix", ["mat", "txt"])
def test_third_link_column_is_read_as_timestamp(suffix, tmp_path, run_convert):
    links = np.array([[1, 2, 11], [3, 1, -1]])
    for name, matrix in {"rating_with_timestamp": RATINGS, "epinion_trust_with_timestamp": links}.items():
        if suffix == "mat":
            savemat(f"{name}.mat", {"matrix": matrix})
        else:
            np.savetxt(f"{name}.txt", matrix)
    result = run_convert("trust-study", tmp_path)
    assert sorted(result.get_rows("net")) == [
        ("1", "2", "11"),
        ("1", "3", "-1"),
        ("2", "1", "11"),
        ("3", "1", "-1"),
    ]
    assert "no links" not in result.output


def test_categories_in_ratings_file_are_versioned_by_timestamp(tmp_path, run_convert):
    np.savetxt("rating_with_timestamp.txt", RATINGS)
    result = run_convert("trust-study", tmp_path, "--split", "global-time")
    assert result.get_rows("train.item") == [("7", "3")]
    assert result.get_rows("item") == [("7", "3|4")]


def test_missing_trust_file_adds_a_note(tmp_path, run_convert):
    savemat("rating.mat", {"rating": RATINGS})
    assert "so the dataset has no links" in run_convert("trust-study", tmp_path).output

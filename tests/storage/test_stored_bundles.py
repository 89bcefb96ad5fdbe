"""A bundle of format version 2, with its dataset, as release 0.3.0 wrote them from generated data."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import recbole_h2o
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError


def test_a_version_2_bundle_gives_its_stored_recommendations():
    shutil.unpack_archive(Path(__file__).parent / "bundles" / "0.3.0.zip")
    assert json.loads(Path("bundle/bundle.json").read_text())["format_version"] == 2
    actual = recbole_h2o.load("bundle").recommend(all_users=True, k=5).drop(columns="title")
    pd.testing.assert_frame_equal(actual, pd.read_csv("lists.csv"), check_dtype=False, atol=1e-5)
    assert (
        open_dataset("tiny").without_positions().fingerprint
        == PreparedData.load(Path("bundle/data.safetensors")).fingerprint
    )
    with pytest.raises(UserError, match="Export it again from its run"):
        recbole_h2o.refresh("bundle", dataset="tiny")

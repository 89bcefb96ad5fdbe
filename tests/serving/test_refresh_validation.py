"""Refresh rejects data that does not continue the bundle's, validates the new model, and can roll back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.data.events import SECONDS_PER_DAY, EventTable
from recbole_h2o.errors import UserError

polars = pytest.importorskip("polars")

RANDOM = np.random.RandomState(0)
ORDERS = pd.DataFrame(
    {
        "user": [f"{7000 + index}" for index in RANDOM.randint(80, size=720)],
        "item": [f"SKU{index}" for index in RANDOM.randint(40, size=720)],
        "time": pd.date_range("2025-01-01 01:00", periods=720, freq="4h").strftime("%Y-%m-%d %H:%M"),
    }
)
PRODUCTS = pd.DataFrame(
    {"item": f"SKU{index}", "title": f"Title {index}", "category": f"c{index % 4}"} for index in range(40)
)
LINKS = pd.DataFrame({"source": f"{7000 + index}", "target": f"{7001 + index}"} for index in range(40))
NEXT_DAY = ORDERS.head(8).assign(time="2025-05-01 09:00", item="SKU39")
MISTYPED = ORDERS.head(3).assign(time="2052-05-01 09:00", user="7001")
OVERFLOW = "1 + 1e38 * (categories.sum(1, keepdim=True) == 0).float()"
CATEGORY_MEAN = """
import torch
from recbole_h2o.models import Encoded, GraphModel

class CategoryMean(GraphModel):
    def encode(self):
        categories = torch.tensor(self.graphs.categories.toarray()).float()
        items = categories / categories.sum(1, keepdim=True)
        items[0] = 0
        return Encoded(torch.tensor(self.graphs.interactions.toarray()).float() @ items, items)
"""


def export_bundle(directory, model="RecentPop", orders=ORDERS, where=()):
    convert_frames(
        orders, "orders", directory, categories=PRODUCTS, links=LINKS, options=Options(where=where)
    )
    settings = {"data_path": directory, "checkpoint_dir": str(directory / "runs"), "use_gpu": False}
    result = experiment.run(experiment.configure(model, "orders", overrides=settings))
    recbole_h2o.load(result.run_dir, model if ":" in model else None).export(directory / "bundle")
    return directory / "bundle"


@pytest.fixture(scope="module")
def exported_bundle(tmp_path_factory):
    return export_bundle(tmp_path_factory.mktemp("refresh"))


@pytest.fixture
def bundle(exported_bundle):
    return shutil.copytree(exported_bundle, Path("bundle"))


def run_refresh(*orders, categories=PRODUCTS, links=LINKS, **options):
    for name, table in {"orders": pd.concat(orders), "products": categories, "links": links}.items():
        table.to_csv(f"{name}.csv", index=False)
    lines = []
    recbole_h2o.refresh(
        "bundle", "orders.csv", categories="products.csv", links="links.csv", log=lines.append, **options
    )
    return "\n".join(lines)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def get_recommendations():
    return recbole_h2o.load("bundle").recommend(all_users=True, k=3)


def exclude_dates(prefix):
    return ORDERS[~ORDERS["time"].str.startswith(prefix)]


@pytest.mark.parametrize(
    ("orders", "tables", "message", "override"),
    [
        (
            [ORDERS.assign(user=ORDERS["user"] + ".0")],
            {"links": LINKS + ".0"},
            "user ids that do not",
            "new_ids",
        ),
        (
            [ORDERS.assign(item=ORDERS["item"].str.lower())],
            {"categories": PRODUCTS.assign(item=PRODUCTS["item"].str.lower())},
            "item ids that do not overlap.* 'sku0', and the bundle has 'SKU0'",
            "new_ids",
        ),
        ([ORDERS, NEXT_DAY.assign(user=NEXT_DAY["user"] + ".0")], {}, "only in format", "new_ids"),
        ([exclude_dates("2025-01")], {}, "period from 2025-01-01 01:00 to 2025-01-31 21:00", "less_data"),
        ([exclude_dates("2025-03-09"), NEXT_DAY], {}, "period from 2025-03-09 01:00", "less_data"),
        ([ORDERS[ORDERS.index % 6 > 0]], {}, r"lacks \d+ of the bundle's \d+ interactions", "less_data"),
        ([ORDERS], {"categories": PRODUCTS.head(30)}, "has 30 titles, and the bundle has 40", "less_data"),
        ([ORDERS], {"links": LINKS.head(10)}, "has 20 links, and the bundle has 80", "less_data"),
        ([ORDERS, MISTYPED], {}, r"3 timestamp\(s\) long after.* 2052-05-01", "time_gaps"),
        (
            [ORDERS, ORDERS.assign(time=ORDERS["time"].str.replace("2025", "2052"))],
            {},
            "720 time",
            "time_gaps",
        ),
        ([ORDERS, NEXT_DAY.assign(time="1975-05-01 09:00")], {}, "long before", "time_gaps"),
    ],
)
def test_a_discrepancy_is_rejected_unless_its_own_option_is_set(orders, tables, message, override, bundle):
    original_files = read_files(bundle)
    other_options = {f"allow_{name}": name != override for name in ("new_ids", "less_data", "time_gaps")}
    with pytest.raises(UserError, match=f"{message}.* add --allow-{override.replace('_', '-')}"):
        run_refresh(*orders, **tables, **other_options)
    assert read_files(bundle) == original_files
    assert "Note: The new data" in run_refresh(*orders, **tables, **{f"allow_{override}": True})
    assert read_files(bundle) != original_files


def test_growth_an_erased_user_and_a_discontinued_item_are_accepted(bundle):
    new_users = ORDERS.assign(user=[f"new{index}" for index in ORDERS.index], time="2025-05-01 09:00")
    output = run_refresh(ORDERS[ORDERS["user"] != "7070"], new_users, categories=PRODUCTS.iloc[1:])
    assert "The new data" not in output
    assert "7070" not in recbole_h2o.load(bundle).users


def test_corrected_timestamps_are_accepted_after_mistyped_ones(bundle):
    run_refresh(ORDERS, MISTYPED, allow_time_gaps=True)
    run_refresh(ORDERS, MISTYPED, NEXT_DAY)
    assert "to 2025-05-01 09:00" in run_refresh(ORDERS, NEXT_DAY, MISTYPED.assign(time="2025-05-01 09:00"))


@given(st.integers(1, 200), st.integers(2, 50), st.integers(0, 30))
def test_outlier_timestamps_change_neither_now_nor_horizon(outlier_count, offset_years, spread_days):
    indices = np.arange(1000 + outlier_count)
    outliers = offset_years * 365 * SECONDS_PER_DAY + np.linspace(
        0, spread_days * SECONDS_PER_DAY, outlier_count
    )
    events = EventTable.from_columns(
        indices, indices, 1.7e9 + np.append(np.linspace(0, 180 * SECONDS_PER_DAY, 1000), outliers)
    )
    assert events.latest_timestamp == 1.7e9 + 180 * SECONDS_PER_DAY
    assert events.horizon == pytest.approx(18 * SECONDS_PER_DAY, rel=0.02)


@pytest.mark.parametrize("interval_days", [1, 31, 365])
def test_the_last_of_regular_periods_is_the_present(interval_days):
    timestamps = np.repeat(np.arange(8.0), [100] * 7 + [5]) * interval_days * SECONDS_PER_DAY
    assert (
        EventTable.from_columns(np.arange(705), np.arange(705), timestamps).latest_timestamp == timestamps[-1]
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (CATEGORY_MEAN, "NaN"),
        (CATEGORY_MEAN.replace("categories / categories.sum(1, keepdim=True)", OVERFLOW), "not finite"),
    ],
    ids=["NaN scores", "infinite scores from finite weights"],
)
def test_a_model_with_invalid_scores_does_not_replace_the_bundle(source, message, tmp_path):
    Path("custom.py").write_text(source)
    bundle = export_bundle(tmp_path, "custom.py:CategoryMean")
    original_files = read_files(bundle)
    with pytest.raises(UserError, match=f"cannot be served.*{message}"):
        run_refresh(ORDERS, NEXT_DAY.assign(item="VOUCHER"), model="custom.py:CategoryMean")
    assert read_files(bundle) == original_files


def test_a_setting_that_is_newer_than_the_bundle_keeps_the_earlier_behaviour(tmp_path):
    convert_frames(ORDERS, "orders", tmp_path, categories=PRODUCTS, links=LINKS)
    settings = {"data_path": tmp_path, "use_gpu": False, "epochs": 1, "cosine_softmax": False}
    model = recbole_h2o.load(
        experiment.run(experiment.configure("CoHet4Rec", "orders", overrides=settings)).run_dir
    )
    del model.description.training["cosine_softmax"]
    model.export("bundle")
    assert "cosine_softmax" not in recbole_h2o.load("bundle").description.training
    run_refresh(ORDERS, NEXT_DAY)
    assert recbole_h2o.load("bundle").description.training["cosine_softmax"] is False


def test_rollback_restores_the_previous_version_and_can_be_undone(bundle, command):
    with pytest.raises(UserError, match="no previous version"):
        recbole_h2o.refresh(bundle, rollback=True)
    run_refresh(ORDERS)
    previous = get_recommendations()
    run_refresh(ORDERS, NEXT_DAY)
    latest = get_recommendations()
    assert not latest.equals(previous)
    assert len(read_files(bundle)) == 5
    with pytest.raises(UserError, match="takes no data"):
        recbole_h2o.refresh(bundle, "orders.csv", rollback=True)
    assert "Restored" in command("refresh", bundle, "--rollback")
    assert_frame_equal(get_recommendations(), previous)
    recbole_h2o.refresh(bundle, rollback=True)
    assert_frame_equal(get_recommendations(), latest)


def test_rollback_validates_only_the_version_that_it_restores(bundle):
    expected = get_recommendations()
    run_refresh(ORDERS, NEXT_DAY)
    (bundle / f"weights{json.loads((bundle / 'bundle.json').read_text())['stamp']}.safetensors").unlink()
    recbole_h2o.refresh(bundle, rollback=True)
    with pytest.raises(UserError, match="incomplete"):
        recbole_h2o.refresh(bundle, rollback=True)
    assert_frame_equal(get_recommendations(), expected)


def test_refresh_and_rollback_keep_file_modes(bundle):
    for path in bundle.iterdir():
        path.chmod(0o600)
    run_refresh(ORDERS, NEXT_DAY)
    recbole_h2o.refresh(bundle, rollback=True)
    assert {(bundle / name).stat().st_mode & 0o777 for name in read_files(bundle)} == {0o600}


@pytest.mark.parametrize("create_table", [pd.DataFrame, polars.DataFrame, pa.table])
def test_tables_in_memory_give_the_same_model_as_files(create_table, bundle):
    run_refresh(ORDERS, NEXT_DAY)
    expected = get_recommendations()
    recbole_h2o.refresh(bundle, rollback=True)
    orders, products = (
        create_table(table.to_dict("list")) for table in (pd.concat([ORDERS, NEXT_DAY]), PRODUCTS)
    )
    recbole_h2o.refresh(bundle, orders, categories=products, links="links.csv")
    assert_frame_equal(get_recommendations(), expected)


def test_a_stored_condition_that_drops_no_row_today_still_applies_later(tmp_path):
    paid, cancelled = ORDERS.assign(status="paid"), NEXT_DAY.assign(user="canceller", status="cancelled")
    bundle = export_bundle(tmp_path, orders=pd.concat([paid, cancelled]), where=("status!=cancelled",))
    assert "drops no row" in run_refresh(paid)
    assert "drops no row" not in run_refresh(paid, cancelled)
    assert "canceller" not in recbole_h2o.load(bundle).users


def test_refresh_ignores_timestamps_of_side_information(bundle):
    products, links = PRODUCTS.assign(created_at="03/04/2020"), LINKS.assign(date="unknown")
    lines = []
    recbole_h2o.refresh(bundle, [ORDERS, NEXT_DAY], categories=products, links=links, log=lines.append)
    assert any(line.startswith("Refreshed") for line in lines)
    assert not any("leaks into training" in line for line in lines)

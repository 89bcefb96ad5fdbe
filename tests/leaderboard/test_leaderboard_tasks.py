"""A report names its task, and gives repeats and first purchases apart."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.slices import REPEATS_GROUP
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.jobs import JobOutcome, run_job
from recbole_h2o.leaderboard.planning import build_default_entries, plan
from recbole_h2o.leaderboard.running import run_leaderboard
from recbole_h2o.leaderboard.summary import summarize_group

# 20 users with 4 orders of 3 items.
LOG = pd.DataFrame(
    [
        (f"u{user}", f"i{item}", 1.6e9 + 86_400 * order)
        for user in range(20)
        for order in range(4)
        for item in np.random.default_rng([user, order]).choice(25, 3, replace=False)
    ],
    columns=["user_id", "item_id", "timestamp"],
)
POP = [Entry("Pop", "Pop")]


def plan_log(log, split, **settings):
    convert_frames(log, "shop", Path("data"), options=Options(split=split))
    return plan("shop", POP, Setup(Path("runs"), 1, settings={"data_path": "data", **settings}))


def get_task_name(groups):
    return summarize_group(groups[0], dict.fromkeys(groups[0].jobs, JobOutcome("failed"))).task_name


@pytest.mark.parametrize(
    ("columns", "split", "expected"),
    [
        (LOG.columns, "last-order", "next order among unseen items"),
        (LOG.columns, "leave-one-out", "next item among unseen items"),
        (LOG.columns[:2], "leave-one-out", "top-N of unseen items"),
        (LOG.columns, "time", "top-N of unseen items"),
    ],
)
def test_a_converted_datasets_task_follows_its_split(columns, split, expected):
    assert get_task_name(plan_log(LOG[columns], split)) == expected


@pytest.mark.parametrize(("order", "expected"), [("TO", "next item"), ("RO", "top-N")])
def test_leave_one_out_is_the_next_item_only_in_time_order(order, expected):
    Path("data/shop").mkdir(parents=True)
    header = ["user_id:token", "item_id:token", "timestamp:float"]
    LOG.to_csv("data/shop/shop.inter", sep="\t", header=header, index=False)
    settings = {"data_path": "data", "eval_args": {"split": {"LS": "valid_and_test"}, "order": order}}
    assert get_task_name(plan("shop", POP, Setup(Path("runs"), 1, settings=settings))).startswith(expected)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_repeats_and_first_purchases_are_reported_apart(protocol, skip_html):
    (group,) = plan_log(LOG, "last-order", exclude_seen=False, protocol=protocol)
    outcome = run_job(group.jobs[0])
    leaderboard = run_leaderboard([group], Path("out"), lambda jobs: [(jobs[0], outcome)])
    last_orders = LOG[LOG.timestamp == LOG.timestamp.max()]
    earlier_pairs = LOG.drop(last_orders.index)[["user_id", "item_id"]].drop_duplicates()
    repeat_count = len(last_orders.merge(earlier_pairs))
    slices = leaderboard.boards[0].slices_by_group[REPEATS_GROUP]
    assert [result.test_rows for result in slices] == [repeat_count, len(last_orders) - repeat_count]
    (row,) = leaderboard.to_dicts()
    for name, metrics in outcome.result.test_result_by_target_type.items():
        assert row[f"test_{name.replace(' ', '_')}_ndcg@10"] == pytest.approx(metrics["ndcg@10"], abs=1e-5)
    for suffix in ("md", "tex", "csv"):
        report = Path(f"out/leaderboard.{suffix}").read_text()
        assert "next order with repeats" in report
        assert "Inputs that were not read: timestamps, orders (Pop)." in report


def test_entries_must_agree_on_exclude_seen():
    with pytest.raises(UserError, match="sets exclude_seen to False"):
        plan("sample", [*POP, Entry("b", "Pop", settings={"exclude_seen": False})], Setup(Path("runs"), 1))


def test_the_repeat_baselines_are_default_entries_only_if_repeats_count():
    with_repeats, without_repeats = (
        {entry.model for entry in build_default_entries("sample", Setup(Path(), 1, settings=settings))}
        for settings in ({"exclude_seen": False}, {})
    )
    assert with_repeats - without_repeats == {"PersonalPop", "TIFUKNN"}


@pytest.mark.parametrize(("split", "is_expected"), [("leave-one-out", True), ("ratio", False)])
def test_next_item_caveat_states_who_reads_the_validation_item(split, is_expected):
    group = plan_log(LOG, split)[0]
    board = summarize_group(group, dict.fromkeys(group.jobs, JobOutcome("failed")))
    assert any("read them in the test query" in caveat for caveat in board.cautions) == is_expected

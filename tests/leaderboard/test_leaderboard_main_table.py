"""The main table, the default entries, and the estimate of the remaining time."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from model_helpers import get_fast_settings

from recbole_h2o.leaderboard import eta
from recbole_h2o.leaderboard.entries import Setup, parse_entries
from recbole_h2o.leaderboard.main_table import build_main_tables
from recbole_h2o.leaderboard.planning import build_default_entries, plan
from recbole_h2o.leaderboard.process_executor import run_in_subprocesses
from recbole_h2o.models import registry
from recbole_h2o.reporting.tables import render_latex


@pytest.mark.usefixtures("skip_html")
def test_the_main_table_has_models_by_datasets_and_the_retraining_caveat(run_comparison):
    settings = {"retrain": True, "metrics": ["Recall", "NDCG", "GAUC"]}  # The last has no cutoff.
    settings |= get_fast_settings("H2OPlus")
    (board,) = run_comparison(Path("out"), ["a_b=H2OPlus", "Pop"], seeds=1, settings=settings)[0].boards
    for suffix in ("tex", "md", "csv", "json"):
        assert "trained again" in Path(f"out/leaderboard.{suffix}").read_text()
    assert r"\label{tab:main}" in Path("out/leaderboard.tex").read_text()

    boards = [board.model_copy(update={"dataset": f"d_{index}"}) for index in range(4)]
    boards[1] = boards[1].model_copy(update={"rows": [board.get_row("Pop")], "comparisons": []})
    boards[2] = boards[2].model_copy(update={"cautions": []})
    first, second = build_main_tables(boards)
    assert "On d_0, d_1: Each model's epoch" in first.note and "On d_" not in second.note
    assert (first.label, len(first.headers), second.label, len(second.headers)) == (
        "tab:main",
        13,
        "tab:main-2",
        5,
    )
    assert first.headers[1:5] == ["Recall@10", "NDCG@10", "Recall@20", "NDCG@20"]
    pop, h2oplus = first.rows
    assert (pop[0].text, h2oplus[0].text, h2oplus[5].text) == ("Pop", "a_b", "-")
    assert h2oplus[12].value == board.get_row("a_b").test["ndcg@20"].mean
    assert r"\multicolumn{4}{c}{d\_2}" in render_latex(first) and r"\cmidrule(lr){10-13}" in render_latex(
        first
    )


def test_the_default_entries_include_a_social_model_only_with_links():
    with_links, without_links = (
        {entry.model for entry in build_default_entries(name, Setup(Path(), 1))}
        for name in ("sample", "ml-100k")
    )
    assert with_links - without_links == {"MHCN"}
    assert without_links - {"RecentPop"} == {
        *registry.PROJECT_MODELS,
        "LightGCN",
        "NGCF",
        "SGL",
        "EASE",
        "Pop",
        "ChebyCF",
        "XSimGCL",
    }


def test_fast_expands_to_four_models():
    assert [entry.label for entry in parse_entries(["fast", "BPR"])] == [
        "H2OPlus",
        "ChebyCF",
        "IALS",
        "Pop",
        "BPR",
    ]


def test_the_time_estimate_is_logged_early_and_repeats_no_epoch():
    setup = Setup(Path("runs"), 2, settings={"epochs": 11, "stopping_step": 20})
    (group,) = plan("sample", parse_entries(["Pop", "BPR"]), setup)
    events = []

    def monitor(job):
        return nullcontext(lambda epoch: events.append("epoch"))

    outcomes = dict(run_in_subprocesses(group.jobs, monitor, log=events.append))
    assert {outcome.status for outcome in outcomes.values()} == {"finished"}
    assert re.match(r"The rest will take about \d+ s", events[2])
    assert events.count("epoch") == 1 + 2 * 11


def test_the_time_estimate_matches_a_worked_example():
    (group,) = plan("sample", parse_entries(["BPR", "LightGCN"]), Setup(Path("runs"), 2))
    timings = {job: eta.JobTiming(0, 1.0 if job.label == "BPR" else 9.0) for job in group.jobs}
    # 20 s for one epoch of all four runs, and from 10 + 20 to 130 + 20 epochs.
    assert "10 min to 50 min" in eta.describe_remaining_time(timings)
    assert "LightGCN takes 90%" in eta.describe_remaining_time(timings)
    closed_forms = {job: eta.JobTiming(6000) for job in group.jobs if job.label == "BPR"}
    assert "BPR takes 82%" in eta.describe_remaining_time(
        timings | closed_forms
    )  # 12,000 s beside 2 x 9 x 150 s

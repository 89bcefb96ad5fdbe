"""Each statement of a report follows from the runs' records."""

import json
import mmap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o.cli.app import app
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard import figures, tables
from recbole_h2o.leaderboard.entries import Entry, Setup, mark_baselines, parse_entries
from recbole_h2o.leaderboard.jobs import JobOutcome, run_job
from recbole_h2o.leaderboard.main_table import build_main_tables
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.leaderboard.report import Leaderboard, flatten_row
from recbole_h2o.leaderboard.summary import summarize_group
from recbole_h2o.reporting.tables import render_latex
from recbole_h2o.runtime.peak_memory import PeakMemory
from recbole_h2o.storage.results import Epoch

pytestmark = pytest.mark.usefixtures("skip_html")
METRIC = "ndcg@10"


@pytest.fixture(scope="module")
def pop_outcome(tmp_path_factory):
    (group,) = plan("sample", parse_entries(["Pop"]), Setup(tmp_path_factory.mktemp("runs"), 1))
    return update_result(run_job(group.jobs[0]), unused_inputs=[])


def build_board(entries, get_outcome, **options):
    (group,) = plan("sample", entries, Setup(Path("runs"), 1, **options))
    return summarize_group(group, {job: get_outcome(job.label) for job in group.jobs})


def update_result(outcome, **fields):
    return replace(outcome, result=outcome.result.model_copy(update=fields))


def build_scored_board(outcome, hit_rates, baselines=()):
    """`hit_rates` has each entry's fraction of users with a hit, in validation order. None fails."""

    def get_outcome(label):
        if hit_rates[label] is None:
            return JobOutcome("failed")
        hits = np.zeros_like(outcome.rankings.hits)
        hits[: int(hit_rates[label] * len(hits)), 0] = True
        scored = update_result(
            outcome,
            best_valid_result={METRIC: 1 / (1 + list(hit_rates).index(label))},
            test_result={METRIC: hit_rates[label]},
        )
        return replace(scored, rankings=replace(outcome.rankings, hits=hits))

    entries = [Entry(label, "Pop", is_baseline=None if label == "Pop" else False) for label in hit_rates]
    return build_board(mark_baselines(entries, baselines), get_outcome)


@pytest.mark.parametrize(
    ("hit_rates", "baselines", "expected_marks"),
    [
        ({"ported": 0.9, "ours": 0.5, "Pop": 0.1}, [], ["*", "†", "†"]),
        ({"ported": 0.5, "ours": 0.5, "Pop": 0.1}, [], ["", "", "†"]),
        ({"ported": 0.5, "ours": 0.1, "Pop": 0.9}, [], ["", "†", ""]),
        ({"ported": 0.9, "ours": 0.5, "Pop": 0.1}, ["Pop"], ["*", "*", ""]),
        ({"ported": 0.9, "ours": 0.5, "Pop": 0.1}, ["Pop", "ported"], ["", "†", "†"]),
        ({"ours": 0.9, "ported": 0.5, "Pop": 0.1}, ["Pop", "ported"], ["*", "", "†"]),
        ({"ours": 0.5, "ported": 0.1, "Pop": 0.9}, ["Pop", "ported"], ["", "", ""]),
        ({"ported": 0.9, "ours": 0.5, "Pop": None}, ["Pop"], ["*", "†", ""]),
    ],
)
def test_a_star_needs_a_significant_gain_over_every_reference(
    pop_outcome, hit_rates, baselines, expected_marks
):
    board = build_scored_board(pop_outcome, hit_rates, baselines)
    assert [row[1].mark for row in tables.build_accuracy_table(board).rows] == expected_marks
    is_named = baselines and hit_rates["Pop"] is not None
    for table in (tables.build_accuracy_table(board), *build_main_tables([board])):
        assert ("every other entry" in table.note) != bool(is_named)


@pytest.mark.parametrize(
    ("hit_rates", "baselines", "expected"),
    [
        ({"ours": 0.5, "other": 0.9, "Pop": 0.4}, [], ["+25.0%"]),
        ({"ported": 0.5, "ours": 0.6, "Pop": 0.8}, ["Pop", "ported"], ["-25.0%"]),
        ({"ours": 0.5, "Pop": 0.0}, [], ["-"]),
        ({"ours": 0.5, "Pop": None}, [], []),
    ],
)
def test_the_improvement_is_of_the_best_entry_on_validation_over_the_best_baseline(
    pop_outcome, hit_rates, baselines, expected
):
    (table,) = build_main_tables([build_scored_board(pop_outcome, hit_rates, baselines)])
    assert [row[1].text for row in table.footer_rows] == expected
    assert ("improvement of ours" in table.note) == ("Improvement &" in render_latex(table)) == bool(expected)


def test_costs_and_curves_come_from_the_runs_history(pop_outcome):
    history = [
        Epoch(epoch=1, loss=9, loss_terms=[7, 2], train_seconds=1),
        Epoch(epoch=2, loss=5, loss_terms=[4, 1], train_seconds=4, valid_result={METRIC: 0.25}),
    ]
    timings = pop_outcome.result.timings | {"test": 7.5}
    trained = update_result(pop_outcome, history=history, timings=timings, parameters=10, best_epoch=2)
    board = build_board(
        parse_entries(["BPR", "Pop"]), lambda label: pop_outcome if label == "Pop" else trained
    )
    table = tables.build_cost_table(board)
    costs = {row[0].text: dict(zip(table.headers, row, strict=True)) for row in table.rows}
    assert [costs["BPR"]["Epoch s"].text, costs["BPR"]["Test s"].text] == ["2.5", "7.5"]
    assert costs["Pop"]["Epoch s"].value is None
    losses = figures.plot_losses(board.trained_rows).lines
    assert [list(line.get_ydata()) for line in losses] == [[9, 5], [7, 4], [2, 1]]
    assert [line.get_xydata().tolist() for line in figures.plot_validation_by_epoch(board).lines] == [
        [[2, 0.25]]
    ]


def test_the_settings_table_has_each_entrys_differences(pop_outcome):
    entries = [Entry("a", "ItemKNN", settings={"k": 7}), Entry("b", "ItemKNN", settings={"k": 8})]
    (table,) = tables.build_used_settings_tables(build_board(entries, lambda label: pop_outcome))
    shared, first, second = (row[1].text for row in table.rows)
    assert "topk=[5, 10, 20]" in shared and "k=7" in first and "shrink=" in first
    assert second == "as a, but k=8"


def test_the_csv_compares_each_entry_with_the_best_other_entry(pop_outcome):
    board = build_scored_board(pop_outcome, {"ported": 0.9, "ours": 0.5, "Pop": 0.1})
    rows = [flatten_row(board, row) for row in board.rows]
    assert [row["reference"] for row in rows] == ["ours", "ported", "ported"]
    assert all(row[f"test_{METRIC}_p_corrected"] < 0.05 for row in rows)


def test_a_format_1_leaderboard_keeps_its_marks_and_its_memory_caption(pop_outcome):
    board = build_scored_board(pop_outcome, {"ported": 0.9, "ours": 0.5, "Pop": 0.1}, ["Pop"])
    stored = board.model_dump(
        mode="json", exclude={"baselines", "memory_includes_libraries", "task", "exclude_seen"}
    )
    content = {"format_version": 1, "command": "", "versions": {}, "boards": [stored]}
    (opened,) = Leaderboard.model_validate_json(json.dumps(content)).boards
    assert [row[1].mark for row in tables.build_accuracy_table(opened).rows] == ["*", "*", ""]
    assert "libraries included" in tables.build_cost_table(opened).note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baselines Popp", "nearest match is 'Pop'"),
        ("--baselines Pop,EASE", "every entry"),
        ("--user-bins 5,x", "takes integers"),
        ("--item-bins 5,5", "increasing"),
        ("--item-bins 0", "above 0"),
    ],
)
def test_the_command_validates_its_options(options, message, monkeypatch):
    monkeypatch.setattr("recbole_h2o.cli.leaderboard.start_fork_server", lambda: None)
    command = f"leaderboard --dataset sample --out out --models Pop,EASE {options}"
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_the_command_saves_figures_with_the_given_bins(pop_outcome, monkeypatch):
    monkeypatch.setattr("recbole_h2o.cli.leaderboard.start_fork_server", lambda: None)
    monkeypatch.setattr(
        "recbole_h2o.cli.leaderboard.create_executor",
        lambda *arguments: lambda jobs: [(job, pop_outcome) for job in jobs],
    )
    monkeypatch.setattr(
        "recbole_h2o.reporting.charts.render_image",
        lambda axes, image_format: " | ".join(label.get_text() for label in axes.get_xticklabels()).encode(),
    )
    command = "leaderboard --dataset sample --out out --models Pop --figures --user-bins 9 --item-bins 3,30"
    CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert "| 9 or more" in Path("out/figure-users-by-interactions.pdf").read_text()
    assert "| 3 to 29" in Path("out/figure-items-by-popularity.pdf").read_text()


def test_trial_counts_come_from_the_config_files(pop_outcome):
    Path("best.yaml").write_text("# tuning_trials: 40\nreg_weight: 9.0")
    Path("manual.yaml").write_text("reg_weight: 8.0")
    entries = [
        Entry("swept", "EASE", ["best.yaml"], untuned_reason="all the settings of its space were given"),
        Entry("manual", "EASE", ["manual.yaml"]),
        Entry("both", "EASE", ["manual.yaml"], trial_count=6),
        Entry("default", "EASE"),
    ]
    board = build_board(entries, lambda label: pop_outcome)
    assert [row.trials for row in board.rows] == [40, None, 6, 0]
    assert [row[-1].text for row in tables.build_accuracy_table(board).rows] == [
        "40",
        "unknown",
        "6 + unknown",
        "0",
    ]
    assert "swept 40, manual unknown" in build_main_tables([board])[0].note
    assert board.cautions == ["The number of tuning trials behind these files is unknown: manual.yaml."]


def test_a_shared_file_counts_for_the_entries_that_it_configures(pop_outcome):
    Path("best.yaml").write_text("# tuning_trials: 40\nreg_weight: 9.0")
    Path("protocol.yaml").write_text("epochs: 3")
    entries, files = parse_entries(["EASE", "Pop"]), ["best.yaml", "protocol.yaml"]
    board = build_board(entries, lambda label: pop_outcome, config_files=files)
    assert {row.label: row.trials for row in board.rows} == {"EASE": 40, "Pop": 0}


def test_fallback_users_undated_information_and_settings_come_from_the_results(pop_outcome):
    def get_outcome(label):
        return update_result(
            pop_outcome,
            fallback_user_counts={"valid": 7, "test": 12} if label == "EASE" else {"valid": 0, "test": 0},
            undated_side_information=["links"],
            settings=pop_outcome.result.settings | {"reg_weight": 3.0},
        )

    board = build_board(parse_entries(["EASE", "Pop"]), get_outcome)
    undated, fallback = board.cautions
    assert "no timestamps: links." in undated
    assert "7 validation and 12 test users of EASE; 0 validation and 0 test users of Pop" in fallback
    assert flatten_row(board, board.get_row("EASE"))["test_fallback_users"] == 12
    assert {setting.key: setting.value for setting in board.get_row("EASE").settings}["reg_weight"] == 3

    def get_untested_outcome(label):
        return replace(update_result(get_outcome(label), test_result=None), rankings=None)

    untested = build_board(parse_entries(["EASE"]), get_untested_outcome, test=False)
    assert untested.rows[0].fallback_user_counts == {"valid": 7}


def test_entropy_has_no_best_and_coverage_equals_item_coverage(run_comparison, tmp_path):
    settings = {"metrics": ["NDCG", "ShannonEntropy", "ItemCoverage", "GiniIndex"]}
    (board,) = run_comparison(tmp_path, ["EASE", "Pop"], settings=settings)[0].boards
    best = {
        name: [cell.is_best for cell in tables.build_metric_column(board, f"{name}@10")]
        for name in ("shannonentropy", "itemcoverage", "giniindex")
    }
    assert best == {
        "shannonentropy": [False, False],
        "itemcoverage": [True, False],
        "giniindex": [True, False],
    }
    assert [row.coverage for row in board.rows] == [row.test["itemcoverage@10"] for row in board.rows]


def test_peak_memory_excludes_what_the_process_held_before_the_run(pop_outcome):
    def allocate_private(megabytes):
        buffer = mmap.mmap(-1, megabytes * 2**20, flags=mmap.MAP_PRIVATE)
        np.frombuffer(buffer, np.uint8).fill(1)
        return buffer

    with allocate_private(96), PeakMemory(torch.device("cpu")) as memory, allocate_private(48):
        assert memory.increase_megabytes == pytest.approx(48, abs=8)
    board = build_board(parse_entries(["Pop"]), lambda label: pop_outcome)
    assert board.rows[0].cost.peak_memory_mb < pop_outcome.result.peak_memory_mb - 100


@pytest.mark.parametrize(("library", "constructor"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_compare_takes_polars_and_arrow_tables_and_baselines(library, constructor, monkeypatch):
    build_table = getattr(pytest.importorskip(library), constructor)
    monkeypatch.setattr("recbole_h2o.leaderboard.api.get_process_context", lambda: None)
    monkeypatch.setattr(
        "recbole_h2o.leaderboard.process_executor.run_in_subprocesses",
        lambda jobs, log: ((job, run_job(job)) for job in jobs),
    )
    pairs = pd.DataFrame(np.random.default_rng(0).integers(40, size=(600, 2)), columns=["user_id", "item_id"])
    table = build_table(pairs.drop_duplicates().to_dict("list"))
    (board,) = recbole_h2o.compare(table, ["EASE", "Pop"], baselines="Pop", seeds=1).boards
    assert sum(board.sizes[f"{split} rows"] for split in ("train", "valid", "test")) == len(table)
    assert board.baselines == ["Pop"]
    with pytest.raises(UserError, match="test_rows"):
        recbole_h2o.compare(table, ["Pop"], test=table)

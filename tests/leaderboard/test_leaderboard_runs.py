import json
import multiprocessing
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from recbole_h2o.cli.app import app
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.per_user import compute_ranking_metrics
from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.jobs import JobOutcome, run_job
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.leaderboard.process_executor import run_in_subprocesses
from recbole_h2o.runtime import memory
from recbole_h2o.settings.datasets import find_dataset_directory
from recbole_h2o.storage.files import lock_directory

pytestmark = pytest.mark.usefixtures("skip_html")


def get_trained_labels(outcomes):
    return {label for (label, _), outcome in outcomes.items() if not outcome.was_reused}


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_per_user_metrics_agree_with_recboles_evaluator(run_comparison, tmp_path, protocol):
    metrics = ["Recall", "NDCG", "Hit", "MRR", "MAP", "Precision", "AveragePopularity"]
    settings = {"protocol": protocol, "metrics": metrics, "eval_args.split": {"RS": [0.6, 0.2, 0.2]}}
    leaderboard, outcomes = run_comparison(tmp_path, ["BPR", "EASE"], settings=settings)
    (board,) = leaderboard.boards
    ease, bpr = board.rows

    outcome = outcomes["BPR", 2021]
    values = compute_ranking_metrics(outcome.rankings, outcome.result.test_result)
    assert len(values) == 18
    for metric, ranking_values in values.items():
        assert ranking_values.mean() == pytest.approx(outcome.result.test_result[metric], abs=1e-6)
        difference = board.get_comparison("BPR", "EASE", metric).difference
        assert difference == pytest.approx(bpr.test[metric].mean - ease.test[metric].mean, abs=2e-6)
    by_seed = [outcomes["BPR", seed].result.test_result["ndcg@10"] for seed in (2020, 2021)]
    assert bpr.test["ndcg@10"].std == pytest.approx(np.std(by_seed, ddof=1))
    assert bpr.popularity.mean == pytest.approx(bpr.test["averagepopularity@10"].mean, abs=1e-5)
    recommended = set(outcomes["EASE", 2020].rankings.items[:, :10].ravel()) - {0}
    assert ease.coverage.mean == len(recommended) / board.sizes["items"]

    slices = [result for result in board.slices if result.group == "Users by links"]
    weights = [result.users if protocol == "full" else result.test_rows for result in slices]
    weighted_mean = np.average(
        [result.results["BPR"]["recall@20"].mean for result in slices], weights=weights
    )
    assert weighted_mean == pytest.approx(bpr.test["recall@20"].mean, abs=1e-6)


def test_the_order_and_the_best_baseline_come_from_validation(run_comparison, tmp_path):
    def run_with_pop_best_on_validation(job):
        outcome = run_job(job)
        scores = dict.fromkeys(outcome.result.best_valid_result, 0.9 if job.label == "Pop" else 0.1)
        return replace(outcome, result=outcome.result.model_copy(update={"best_valid_result": scores}))

    (board,) = run_comparison(tmp_path, ["EASE", "Pop"], runner=run_with_pop_best_on_validation)[0].boards
    assert board.rows[0].label == board.reference == "Pop"
    assert (
        build_conclusion(board).headline
        == "No clear winner: Pop leads on validation, but loses to EASE on test."
    )


def test_runs_are_reused_across_output_directories_with_and_without_testing(run_comparison, tmp_path):
    runs = tmp_path / "runs"
    untested, first = run_comparison(tmp_path / "a", ["BPR"], runs=runs, test=False)
    assert get_trained_labels(first) == {"BPR"}
    assert not list(runs.glob("*/test_rankings*"))

    tested, second = run_comparison(tmp_path / "b", ["BPR", "Pop"], runs=runs)
    assert get_trained_labels(second) == {"Pop"}
    before, after = (result.boards[0].get_row("BPR") for result in (untested, tested))
    assert (before.valid, before.test) == (after.valid, {})
    assert after.test

    (board,) = run_comparison(tmp_path / "a", ["BPR", "Pop"], runs=runs, test=False)[0].boards
    assert not any([*(row.test or row.coverage for row in board.rows), board.comparisons, board.slices])
    assert "test_" not in (tmp_path / "a" / "leaderboard.csv").read_text()


def test_adding_the_test_keeps_the_peak_memory_of_training(run_comparison, tmp_path):
    run_comparison(tmp_path, ["Pop"], test=False)
    (path,) = tmp_path.glob("runs/*/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peak_memory_increase_mb": 1e6}))
    assert run_comparison(tmp_path, ["Pop"])[0].boards[0].rows[0].cost.peak_memory_mb == 1e6


def test_changed_data_is_trained_again(run_comparison, tmp_path):
    directory = shutil.copytree(find_dataset_directory("sample", None), tmp_path / "data" / "sample")
    settings = {"data_path": "data"}
    assert get_trained_labels(run_comparison(tmp_path, ["Pop"], settings=settings)[1])
    assert not get_trained_labels(run_comparison(tmp_path, ["Pop"], settings=settings)[1])
    lines = (directory / "sample.inter").read_text().splitlines(keepends=True)
    (directory / "sample.inter").write_text("".join(lines[:-1]))
    assert get_trained_labels(run_comparison(tmp_path, ["Pop"], settings=settings)[1])


def test_one_failed_seed_fails_its_model_and_too_little_memory_skips_ease(
    run_comparison, tmp_path, monkeypatch
):
    def run_with_failures(job):
        monkeypatch.setattr(memory, "get_free_bytes", lambda device: 1 if job.label == "EASE" else 2**40)
        return JobOutcome("failed", reason="Diverged.") if job.seed == 2021 else run_job(job)

    leaderboard, _ = run_comparison(tmp_path, ["BPR", "EASE", "Pop"], runner=run_with_failures)
    pop, bpr, ease = leaderboard.boards[0].rows
    assert (pop.status, bpr.status, ease.status) == ("finished", "failed", "skipped")
    assert (bpr.reason, bpr.valid, bpr.test) == ("1 of 2 seeds: Diverged.", {}, {})
    assert "GiB" in ease.reason
    assert leaderboard.failures == [bpr]


def test_stock_baselines_are_never_ranked_with_the_plugins_models(run_comparison, tmp_path):
    stock, plugin = run_comparison(tmp_path, ["CoHet4Rec", "Pop"], stock=True)[0].boards
    assert [(board.stock, [row.label for row in board.finished_rows]) for board in (stock, plugin)] == [
        (True, ["Pop"]),
        (False, ["CoHet4Rec"]),
    ]
    assert stock.metric_names == plugin.metric_names
    assert stock.rows[0].test["ndcg@10"].std > 0  # Each seed has its own split.
    assert "cannot be compared" in " ".join(build_conclusion(stock).caveats)


def test_a_locked_or_newer_output_directory_is_rejected(run_comparison, tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="Another command"):
        run_comparison(tmp_path, ["Pop"])
    (tmp_path / "leaderboard.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        run_comparison(tmp_path, ["Pop"])
    assert not (tmp_path / "runs").exists()


def test_a_killed_job_fails_alone_and_no_job_inherits_memory():
    entries = [Entry("killed", "BPR"), Entry("Pop", "Pop")]
    (group,) = plan("sample", entries, Setup(Path("runs"), 1, settings={"stopping_step": 500}))
    existing_children = set(multiprocessing.active_children())

    def monitor(job):
        def kill_worker(epoch):
            for child in set(multiprocessing.active_children()) - existing_children:
                child.kill()

        return nullcontext(kill_worker if job.label == "killed" else lambda epoch: None)

    parent_allocation = np.ones(2**28, np.uint8)
    killed, pop = (outcome for _, outcome in run_in_subprocesses(group.jobs, monitor))
    assert (killed.status, pop.status) == ("failed", "finished")
    assert "SIGKILL" in killed.reason
    assert (
        pop.result.peak_memory_mb * 2**20 < psutil.Process().memory_info().rss - parent_allocation.nbytes / 2
    )
    assert pop.result.data_fingerprint == open_dataset("sample").fingerprint


def test_the_command_reports_a_failed_model_finishes_the_rest_and_exits_with_1():
    shutil.copytree(find_dataset_directory("sample", None), "data/sample")
    Path("data/other").mkdir()
    shutil.copy("data/sample/sample.inter", "data/other/other.inter")
    Path("diverging.yaml").write_text("learning_rate: 1e30")
    options = "--dataset sample,other --data_path data --out out --seeds 1 --set epochs=3"
    result = CliRunner().invoke(
        app, ["leaderboard", *options.split(), "--models", "[bold]x=BPR:diverging.yaml,Pop"]
    )

    assert result.exit_code == 1, result.output
    assert "[bold]x (failed)" in result.output
    boards = json.loads(Path("out/leaderboard.json").read_text())["boards"]
    assert [board["dataset"] for board in boards] == ["sample", "other"]
    assert [row["status"] for board in boards for row in board["rows"]] == ["finished", "failed"] * 2

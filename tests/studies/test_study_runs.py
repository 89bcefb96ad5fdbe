"""Studies run in this process, on `sample`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr

from recbole_h2o import experiment
from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.jobs import JobOutcome, run_job
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.reporting import charts
from recbole_h2o.settings.files import RESOURCE_DIRECTORY
from recbole_h2o.studies import channels, figures
from recbole_h2o.studies.definition import read_study
from recbole_h2o.studies.planning import plan_study
from recbole_h2o.studies.running import get_job_runner, run_study

# Pop is a baseline and EASE leads, so neither a leaderboard's reference nor its order is the control's.
STUDY_WITH_CONTROL = """
control: mine
variants:
  - {label: pop, model: Pop}
  - {label: mine, model: ItemKNN, settings: {k: 1}}
  - {label: ease, model: EASE}
"""


@pytest.fixture(autouse=True)
def skip_dataset_charts(monkeypatch):
    """Rendering is slow, and tests/leaderboard covers the per-dataset charts."""
    render_image = charts.render_image
    monkeypatch.setattr(charts, "render_svg", lambda axes: f"[chart of {axes.get_ylabel()}]")
    monkeypatch.setattr(
        charts,
        "render_image",
        lambda axes, suffix: render_image(axes, suffix) if "Difference" in axes.get_xlabel() else b"",
    )
    monkeypatch.setattr("recbole_h2o.leaderboard.records.DatasetLeaderboard.slices_by_group", {})


def run_yaml_study(text, runner=None, test=True, datasets=("sample",), **settings):
    Path("study.yaml").write_text(text)
    definition = read_study("study.yaml")
    setup = Setup(Path("runs"), 1, settings={"epochs": 2} | settings, test=test)
    runner = runner or get_job_runner(definition)
    plans = [plan_study(definition, dataset, setup) for dataset in datasets]
    return run_study(plans, Path("out"), lambda jobs: ((job, runner(job)) for job in jobs))


def record_calls(monkeypatch, module, name):
    """Return the list to which each result of the function `name` of `module` is appended."""
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


def test_variants_are_compared_with_the_control_and_stale_figures_are_removed():
    (board,) = run_yaml_study(STUDY_WITH_CONTROL).boards
    assert [row.label for row in board.rows] == ["pop", "mine", "ease"]
    assert {(test.label, test.against) for test in board.comparisons} == {("pop", "mine"), ("ease", "mine")}
    gain = board.get_row("ease").test["ndcg@10"].mean - board.get_row("mine").test["ndcg@10"].mean
    assert board.get_comparison("ease", "mine", "ndcg@10").difference == pytest.approx(gain, abs=1e-5)
    assert f"ease ({gain:+.4f})" in next(
        line for line in build_conclusion(board).details if line.startswith("Better")
    )
    assert Path("out/figure-differences.pdf").read_bytes().startswith(b"%PDF")
    assert Path("out/figure-differences.png").read_bytes().startswith(b"\x89PNG")

    def fail_the_control(job):
        return JobOutcome("failed", reason="No memory.") if job.label == "mine" else run_job(job)

    Path("out/figure-by-user.png").touch()
    (board,) = run_yaml_study(STUDY_WITH_CONTROL, fail_the_control).boards
    assert (board.reference, board.comparisons) == (None, [])
    assert build_conclusion(board).headline.startswith("mine did not finish")
    assert not Path("out/figure-differences.png").exists()
    assert Path("out/figure-ndcg-10.png").exists() and Path("out/figure-by-user.png").exists()


def test_a_grid_on_two_datasets_has_a_heatmap_for_each_and_merged_tables(monkeypatch):
    heatmaps = record_calls(monkeypatch, charts, "plot_heatmap")
    shutil.copytree(RESOURCE_DIRECTORY / "atomic_data/sample", "data/sample")
    Path("data/half").mkdir()
    Path("data/half/half.inter").write_text(
        "".join(Path("data/sample/sample.inter").read_text().splitlines(True)[::2])
    )
    text = "model: ItemKNN\ncontrol: a\nvariants: [{label: a, settings: {k: 9, shrink: 0.0}}]\n"
    text += "grid: {k: [9], shrink: [0.0, 50.0]}\nsweeps: {k: [9]}"
    boards = run_yaml_study(text, datasets=("sample", "half"), test=False, data_path="data").boards
    expected = [
        [board.get_row(label).valid["ndcg@10"].mean for label in ("a", "k=9, shrink=50.0")]
        for board in boards
    ]
    assert len(np.unique(expected)) == 4
    assert [axes.collections[0].get_array().tolist() for axes in heatmaps] == [[row] for row in expected]
    assert Path("out/figure-half-grid-validation-ndcg-10.pdf").exists()
    report = Path("out/leaderboard.md").read_text().replace("**", "")
    assert "| Model | sample: Recall@10 |" in report
    assert "| k | sample: NDCG@10 | half: NDCG@10 |" in report
    assert f"| 9 | {expected[0][0]:.4f} | {expected[1][0]:.4f} |" in report


def test_a_sweep_plots_the_control_at_its_own_value_without_testing(monkeypatch):
    plotted_axes = record_calls(monkeypatch, figures, "plot_sweep")
    text = (
        "model: ItemKNN\ncontrol: base\nvariants: [{label: base, settings: {k: 5}}]\nsweeps: {k: [1, 5, 50]}"
    )
    (board,) = run_yaml_study(text, test=False).boards
    assert len(list(Path("runs").iterdir())) == 3
    (validation,) = plotted_axes[0].lines
    expected = [board.get_row(label).valid["ndcg@10"].mean for label in ("k=1", "base", "k=50")]
    assert list(validation.get_ydata()) == expected
    assert len(set(expected)) == 3
    assert not list(Path("runs").glob("*/test_rankings*"))
    assert f"| 5 | {expected[1]:.4f} |" in Path("out/leaderboard.md").read_text().replace("**", "")


def test_a_robustness_curve_has_a_line_for_each_model_on_one_test_split(monkeypatch):
    monkeypatch.setattr("recbole_h2o.leaderboard.output.render_html", lambda *arguments: "")
    curves = record_calls(monkeypatch, figures, "plot_scores_by_board")
    text = "variants: [{label: a, model: Pop}, {label: b, model: EASE}]\n"
    text += "shared_sweeps: {drop_interactions: [0, 0.5], add_links: [0], perturbation_seed: [1]}"
    clean, sparse = (result := run_yaml_study(text)).boards
    assert sparse.sizes["train rows"] == pytest.approx(clean.sizes["train rows"] / 2, abs=1)
    assert sparse.sizes["test rows"] == clean.sizes["test rows"]
    expected = [
        [[x, board.get_row(label).test["ndcg@10"].mean] for x, board in [(0, clean), (0.5, sparse)]]
        for label in "ab"
    ]
    assert [[line.get_xydata().tolist() for line in axes.lines] for axes in curves] == [expected]
    assert sparse.get_row("b").test["ndcg@10"].mean < clean.get_row("b").test["ndcg@10"].mean
    assert sum("changes nothing" in note for note in result.notes) == 2


def test_each_homophily_subset_is_trained_separately_and_its_ratio_is_eq_3():
    result = run_yaml_study("homophily_subsets: 2\nvariants: [{label: Pop, model: Pop}]")
    subsets = json.loads(Path("out/leaderboard.json").read_text())["measurements"]["subsets"]
    for board, subset in zip(result.boards, subsets, strict=True):
        _, data, _ = experiment.open_run(Path(board.rows[0].runs[0].run_dir))
        categories = data.graphs.categories.toarray()
        fractions = []
        for history in data.splits["train"].toarray()[1:] > 0:
            has_common_category = categories[history] @ categories[history].T > 0
            fractions.append(has_common_category[np.triu_indices(history.sum(), 1)].mean())
        assert (subset["homophily"], subset["users"]) == (pytest.approx(np.mean(fractions)), len(fractions))
    assert subsets[0]["homophily"] < subsets[1]["homophily"]
    assert "[chart of Test NDCG@10]" in Path("out/leaderboard.html").read_text()


def build_job(runs, epochs):
    (group,) = plan("sample", [Entry("a", "H2OGNN")], Setup(Path(runs), 1, settings={"epochs": epochs}))
    return group.jobs[0]


def test_recording_changes_no_run_and_survives_an_interruption(monkeypatch):
    monkeypatch.setattr(channels, "SAMPLE_SIZE", 5)

    def interrupt(epoch):
        if epoch.epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        channels.run_job_with_snapshots(build_job("runs", 3), interrupt)
    result = run_yaml_study("model: H2OGNN\nrecord_channels: true\nvariants: [{label: a}]", epochs=3)
    assert len(list(Path("runs").iterdir())) == 1
    assert Path("out/figure-tsne-1-a.png").is_file()

    plain = run_job(build_job("plain", 3)).result
    (run,) = result.boards[0].rows[0].runs
    recorded_model, _, recorded = experiment.open_run(Path(run.run_dir))
    assert [epoch.loss for epoch in recorded.history] == [epoch.loss for epoch in plain.history]
    plain_weights = experiment.open_run(Path(plain.run_dir))[0].state_dict()
    assert all(torch.equal(value, plain_weights[name]) for name, value in recorded_model.state_dict().items())

    # A run of one epoch holds the weights that the longer one had then.
    model, data, _ = experiment.open_run(Path(run_job(build_job("plain", 1)).result.run_dir))
    train, correlations = data.splits["train"].toarray(), []
    splitters = (model.network.objective.user_channels, model.network.objective.item_channels)
    with torch.no_grad():
        for vectors, split_channels, axis in zip(model.network(), splitters, (1, 0), strict=True):
            pairs = zip(
                *(channel.numpy() for channel in split_channels(vectors[train.any(axis=axis)])), strict=True
            )
            correlations += [abs(pearsonr(*pair).statistic) for pair in pairs]
    (curve,) = result.measurements["channel_correlation"]["a"]
    assert curve[0] == pytest.approx(np.mean(correlations), abs=1e-5)
    assert len(set(curve)) == 3

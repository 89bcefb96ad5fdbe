"""Each .zip holds what that release's commands stored, from generated data. Never make one again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import ray
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o.cli.app import app
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.leaderboard.output import validate_output_directory
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.models.registry import PROJECT_MODELS
from recbole_h2o.settings.files import read_yaml
from recbole_h2o.storage.results import Rankings, RunResult
from recbole_h2o.tuning.state import SweepState

TUNE = "tune --model H2OPlus --dataset tiny --space H2OPlus-embeddings --set epochs=2 --set embedding_size=4"
TUNE += " --config_files presets/h2oplus-embeddings-only.yaml"  # the defaults of those releases
RELEASES = sorted(path.stem for path in Path(__file__).parent.glob("*.zip"))
since_0_1_1 = pytest.mark.parametrize("unpacked", RELEASES[1:], indirect=True)


@pytest.fixture(autouse=True, params=RELEASES)
def unpacked(request, chdir_to_tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"))
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray started"))


def run_tune_command(trials):
    return CliRunner().invoke(
        app, [*TUNE.split(), "--out", "sweep", "--trials", str(trials)], catch_exceptions=False
    )


def test_a_dataset_has_the_fingerprint_that_its_runs_recorded():
    assert {RunResult.load(run).data_fingerprint for run in Path("runs").iterdir()} == {
        open_dataset("tiny").without_positions().fingerprint
    }


def assert_stored_recommendations(directory, stored, **request):
    """Items with no training row may have moved down since. The others keep their order and scores."""
    data = PreparedData.load(Path(directory, "data.safetensors"))
    trained = {data.items[item] for item in data.splits["train"].indices}
    expected = pd.read_csv(stored, keep_default_na=False).drop(columns="rank")
    actual = recbole_h2o.load(directory).recommend(k=len(data.items), **request).fillna({"user_id": ""})
    expected, actual = (frame[frame["item_id"].isin(trained)] for frame in (expected, actual))
    lengths = actual["user_id"].map(expected["user_id"].value_counts())
    actual = actual[actual.groupby("user_id").cumcount() < lengths][expected.columns]
    assert len(expected)
    pd.testing.assert_frame_equal(
        actual.reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False, atol=1e-4
    )


@pytest.mark.parametrize("pattern", ["runs/{}-*", "bundles/{}"])
def test_runs_and_bundles_give_their_stored_recommendations(pattern):
    models = [path.stem for path in Path("lists").iterdir()]
    assert len(models) >= 5
    for model in models:
        (directory,) = Path().glob(pattern.format(model))
        assert_stored_recommendations(directory, f"lists/{model}.csv", all_users=True)


@since_0_1_1
@pytest.mark.parametrize("model", [*PROJECT_MODELS, *REPAIRED_MODELS])
def test_cold_start_users_get_their_stored_recommendations(model):
    friends = ["u2", "u3"] if model in ("H2OPlus", "CoHet4Rec") else None
    request = {"history": ["i1", "i5", "i9"], "friends": friends}
    assert_stored_recommendations(f"bundles/{model}", f"newcomers/{model}.csv", **request)


@since_0_1_1
@pytest.mark.parametrize("pattern", ["*-refit", "bundle"])
def test_a_refit_gives_its_stored_recommendations(pattern):
    (directory,) = Path("refit").glob(pattern)
    assert recbole_h2o.load(directory).description.refit
    assert_stored_recommendations(directory, "refit/lists.csv", all_users=True)


@since_0_1_1
def test_a_leaderboard_opens_with_its_runs():
    validate_output_directory(Path("board"))
    (board,) = Leaderboard.model_validate_json(Path("board/leaderboard.json").read_bytes()).boards
    assert [(row.label, len(row.runs)) for row in board.rows] == [("Pop", 1), ("BPR", 2)]
    for row in board.rows:
        for run, score in zip(row.runs, row.test["hit@10"].values, strict=True):
            directory = Path("board/runs", Path(run.run_dir).name)
            hits = Rankings.load(directory / "test_rankings.safetensors").hits
            assert hits[:, :10].any(axis=1).mean() == pytest.approx(score)
            assert len(recbole_h2o.load(directory).recommend("u1")) == 10


def test_a_finished_sweep_shows_its_result_again():
    before = SweepState.load(Path("sweep"))
    assert f"Trial {before.best_trial.number} is the best" in run_tune_command(2).stdout
    assert SweepState.load(Path("sweep")) == before
    assert Path("sweep/sweep.html").is_file()
    best = read_yaml(Path("sweep/best.yaml"))
    assert (best["candidates"], best["embeddings_below"]) == (0, None)  # H2OPlus as it then was


@pytest.mark.usefixtures("skip_sweep_page")
@pytest.mark.parametrize("trials, changed_since", [(3, {}), (2, {"learning_rate": 0.5})])
def test_a_sweep_that_cannot_resume_still_reports_its_trials(trials, changed_since):
    before = SweepState.load(Path("sweep"))
    before.settings |= changed_since
    before.save(Path("sweep"))
    Path("sweep/trials.csv").unlink()
    with pytest.raises(UserError, match="other versions"):
        run_tune_command(trials)
    assert SweepState.load(Path("sweep")) == before
    assert len(pd.read_csv("sweep/trials.csv")) == 2

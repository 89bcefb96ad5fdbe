"""temporal/0.4.0.zip holds what release 0.4.0 stored for synthetic timed data. Never regenerate it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import ray

import recbole_h2o
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.leaderboard.output import validate_output_directory
from recbole_h2o.leaderboard.report import Leaderboard
from recbole_h2o.storage.results import Rankings, RunResult
from recbole_h2o.tuning.state import SweepState

MODELS = ["H2OGNN", "CoHet4Rec", "H2OPlus", "ChebyCF", "XSimGCL", "IALS", "SHT", "MHCN", "DiffNet", "DGNN"]
MODELS += ["RecentPop", "LightGCN", "EASE"]


@pytest.fixture(autouse=True)
def unpack_archive(chdir_to_tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "temporal" / "0.4.0.zip")
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray started"))


def assert_equal_to_file(recommendations, path):
    expected = pd.read_csv(path)[["item_id", "score"]]
    pd.testing.assert_frame_equal(recommendations[expected.columns], expected, check_dtype=False, atol=1e-4)


def test_the_dataset_has_the_fingerprint_that_its_runs_recorded():
    fingerprints = {RunResult.load(directory).data_fingerprint for directory in Path("runs").iterdir()}
    assert fingerprints == {open_dataset("tiny").fingerprint}


@pytest.mark.parametrize("model", MODELS)
def test_a_run_gives_its_stored_recommendations(model):
    (directory,) = Path("runs").glob(f"{model}-*")
    recommender = recbole_h2o.load(directory)
    assert_equal_to_file(recommender.recommend(all_users=True, k=5), f"lists/{model}.csv")
    assert_equal_to_file(recommender.recommend(history=["i1", "i5", "i9"], k=5), f"cold_start/{model}.csv")


def test_the_refreshed_bundle_gives_its_stored_recommendations():
    assert_equal_to_file(recbole_h2o.load("bundle").recommend(all_users=True, k=5), "refreshed.csv")


def test_the_refreshed_bundle_can_be_refreshed_again(command):
    pd.read_csv("later.csv").tail(1).assign(customer_id="new").to_csv("latest.csv", index=False)
    files = ["orders.csv", "later.csv", "latest.csv", "--products", "products.csv", "--links", "friends.csv"]
    command("refresh", "bundle", *files)
    assert "new" in set(recbole_h2o.load("bundle").recommend(all_users=True, k=1)["user_id"])


def test_the_leaderboard_opens_with_its_runs():
    validate_output_directory(Path("board"))
    (board,) = Leaderboard.model_validate_json(Path("board/leaderboard.json").read_bytes()).boards
    assert {row.label: len(row.runs) for row in board.rows} == {"RecentPop": 1, "BPR": 2}
    for row in board.rows:
        for run, score in zip(row.runs, row.test["hit@10"].values, strict=True):
            rankings = Rankings.load(Path("board/runs", Path(run.run_dir).name, "test_rankings.safetensors"))
            assert rankings.hits[:, :10].any(axis=1).mean() == pytest.approx(score, abs=1e-6)


def test_the_finished_sweep_shows_its_result_again(command):
    best_trial = SweepState.load(Path("sweep")).best_trial
    settings = "--set epochs=2 --set embedding_size=12 --set retrain=false"
    output = command(
        *f"tune --model H2OGNN --dataset tiny {settings} --trials 3 --workers 1 --out sweep".split()
    )
    assert f"Trial {best_trial.number} is the best" in output
    assert len(pd.read_csv("sweep/trials.csv")) == 3

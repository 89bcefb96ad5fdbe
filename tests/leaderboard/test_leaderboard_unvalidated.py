"""Entries whose training does not validate."""

from pathlib import Path

from recbole_h2o.leaderboard.entries import Setup, parse_entry
from recbole_h2o.leaderboard.jobs import run_job
from recbole_h2o.leaderboard.planning import plan
from recbole_h2o.leaderboard.summary import summarize_group


def run_models(*models, **settings):
    (group,) = plan("sample", list(map(parse_entry, models)), Setup(Path("runs"), 1, settings=settings))
    return group, {job: run_job(job) for job in group.jobs}


def test_a_model_that_only_pretrains_is_ranked_by_its_last_epoch():
    board = summarize_group(
        *run_models("RaCT", "Pop", pretrain_epochs=2, mlp_hidden_size=[8], latent_dimension=4)
    )
    assert len(board.finished_rows) == 2
    assert board.get_row("RaCT").valid["ndcg@10"].mean == board.get_row("RaCT").runs[0].curve[-1][1] > 0


def test_a_run_with_no_validation_score_fails_only_its_entry():
    group, outcomes = run_models("EASE", "Pop")
    next(iter(outcomes.values())).result.best_valid_result = None
    board = summarize_group(group, outcomes)
    assert [row.label for row in board.finished_rows] == ["Pop"]
    assert "never validated" in board.get_row("EASE").reason

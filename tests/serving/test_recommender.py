from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.cli.run_recbole import main
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.models.registry import PROJECT_MODELS
from recbole_h2o.serving import tables as tables_module
from recbole_h2o.storage.results import DATA_FILE, RANKINGS_FILE, Rankings, RunResult


def get_id_pairs(data, *split_names):
    return {
        (data.users[user], data.items[item])
        for split_name in split_names
        for user, item in zip(*data.splits[split_name].nonzero(), strict=True)
    }


def get_recommended_pairs(frame):
    return set(zip(frame["user_id"], frame["item_id"], strict=True))


@pytest.mark.parametrize("model", [*PROJECT_MODELS, *REPAIRED_MODELS])
def test_a_run_and_its_bundle_reproduce_the_evaluated_lists_and_metrics(model, train_run, command):
    run = train_run(model)
    command("export", run, "--out", "bundle", "--no-stored-lists")  # The bundle must compute its lists.
    for source, name in ((run, "run.csv"), ("bundle", "bundle.csv")):
        command("recommend", source, "--all", "--k", 20, "--as-evaluated", "test", "--out", name)
    frame = pd.read_csv("run.csv")
    assert list(frame) == ["user_id", "rank", "item_id", "score"]
    pd.testing.assert_frame_equal(frame, pd.read_csv("bundle.csv"), check_exact=True)

    data, rankings = PreparedData.load(run / DATA_FILE), Rankings.load(run / RANKINGS_FILE)
    lists = frame.groupby("user_id")["item_id"].agg(list)
    test, recalls, gains = get_id_pairs(data, "test"), [], []
    discounts = 1 / np.log2(np.arange(2, 22))
    for user, items in zip(rankings.users, rankings.items, strict=True):
        name = data.users[user]
        assert lists[name] == [data.items[item] for item in items]
        hits = np.array([(name, item) in test for item in lists[name]])
        target_count = sum(test_user == name for test_user, _ in test)
        recalls.append(hits.sum() / target_count)
        gains.append(hits @ discounts / discounts[:target_count].sum())
    reported = RunResult.load(run).test_result
    assert [np.mean(recalls), np.mean(gains)] == pytest.approx(
        [reported["recall@20"], reported["ndcg@20"]], abs=1e-6
    )


@pytest.mark.parametrize(
    "as_evaluated, excluded_splits",
    [(None, ["train", "valid", "test"]), ("test", ["train", "valid"]), ("valid", ["train"])],
)
def test_exactly_the_seen_items_are_excluded(as_evaluated, excluded_splits, train_run):
    run = train_run("BPR")
    data = PreparedData.load(run / DATA_FILE)
    frame = recbole_h2o.load(run).recommend(all_users=True, k=10**9, as_evaluated=as_evaluated)
    all_pairs = {(user, item) for user in data.users[1:] for item in data.items[1:]}
    assert get_recommended_pairs(frame) == all_pairs - get_id_pairs(data, *excluded_splits)
    assert len(frame) == len(get_recommended_pairs(frame))


def test_filters_keep_the_models_order_and_titles_follow_their_items(train_run):
    recommender = recbole_h2o.load(train_run("BPR"))
    full_list = recommender.recommend("u3", k=999)
    numbers = full_list["item_id"].str[1:].astype(int)
    assert (full_list["title"] == "Synthetic item " + numbers.astype(str)).all()
    # As benchmarks/synthetic.py assigns categories.
    music = full_list["item_id"][(numbers % 8 == 2) | ((numbers % 8 == 1) & (numbers % 5 == 0))].tolist()
    filtered = recommender.recommend("u3", k=5, categories="Music", exclude_items=music[0])
    assert filtered["item_id"].tolist() == music[1:6]
    assert filtered["rank"].tolist() == [1, 2, 3, 4, 5]
    assert recommender.recommend("u3", items=[music[4], music[2]])["item_id"].tolist() == [music[2], music[4]]


def test_tables_are_bounded_and_do_not_change_the_lists(train_run, monkeypatch):
    recommender = recbole_h2o.load(train_run("Pop"))
    full_list = recommender.recommend(all_users=True)
    monkeypatch.setattr(tables_module, "_ROWS_PER_TABLE", 200)
    monkeypatch.setattr(tables_module, "get_serving_batch_size", lambda items: 7)
    assert max(map(len, recommender.stream(all_users=True))) <= 200
    pd.testing.assert_frame_equal(recommender.recommend(all_users=True), full_list)
    subset = recommender.recommend(["u9", "u1", "u9"])
    assert subset["item_id"].tolist() == full_list.set_index("user_id").loc[["u9", "u1"], "item_id"].tolist()


@pytest.mark.parametrize("explain", [False, True])
@pytest.mark.parametrize("model", ["H2OGNN", "H2OPlus"])
def test_nothing_to_recommend_is_an_empty_frame_with_the_usual_columns(model, explain, train_run):
    recommender = recbole_h2o.load(train_run(model))
    expected = recommender.recommend("u0", explain=explain)
    for empty in (
        recommender.recommend([], explain=explain),
        recommender.recommend("u0", items="i64", explain=explain),
    ):
        assert empty.empty
        assert list(empty) == list(expected)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "exactly one"),
        ({"users": "u1", "friends": ["u2"]}, "exactly one"),
        ({"users": ["u1", "U2", " u3"]}, "Unknown user 'U2': not"),
        ({"users": "[PAD]"}, "Unknown user"),
        ({"history": ["i1", "i01"]}, "Unknown item 'i01'"),
        ({"users": "u1", "k": 0}, "k cannot be 0"),
        ({"users": "u1", "categories": "Musik"}, "nearest match is 'Music'"),
        ({"users": "u1", "items": "i1", "exclude_items": "i1"}, "No item passes"),
        ({"users": "u1", "explain": True}, "cannot explain"),
        ({"users": "u1", "as_evaluated": "train"}, "Unknown split"),
        ({"history": "i1", "as_evaluated": "test"}, "never evaluated"),
        ({"friends": "u1"}, "cannot use friends"),
    ],
)
def test_invalid_requests_are_rejected_before_scoring(arguments, message, train_run):
    with pytest.raises(UserError, match=message):
        recbole_h2o.load(train_run("Pop")).stream(**arguments, strict=True)


def test_refit_trains_on_all_splits_for_the_selected_epochs(tmp_path):
    settings = {"epochs": 30, "stopping_step": 1, "learning_rate": 0.5, "use_gpu": False}
    arguments = ["-m", "BPR", "-d", "sample", "--refit", *(f"--{k}={v}" for k, v in settings.items())]
    main([*arguments, "--result_file=result.json"])
    [directory] = (tmp_path / "saved").glob("*-refit")
    model, data, refit = experiment.open_run(directory)
    selected_model, selected_data, selected = experiment.open_run(Path(refit.refit_of))
    assert len(refit.history) == refit.best_epoch == selected.best_epoch < len(selected.history)
    assert refit.test_result is refit.best_valid_result is RunResult.load(tmp_path).test_result is None
    assert get_id_pairs(data, "train") == get_id_pairs(selected_data, "train", "valid", "test")
    assert not torch.equal(model.item_embedding.weight, selected_model.item_embedding.weight)

    main(arguments)
    assert len(list((tmp_path / "saved").iterdir())) == 2
    config = experiment.configure("BPR", "sample", overrides=settings)
    assert experiment.run(config, reuse=True).run_dir == selected.run_dir
    recommender = recbole_h2o.load(directory)
    assert recommender.description.refit
    with pytest.raises(UserError, match="no test interactions"):
        recommender.recommend("u1", as_evaluated="test")


def test_a_stock_refit_is_rejected_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["-m", "BPR", "-d", "sample", "--refit", "--stock"])
    assert "--refit needs a general model" in capsys.readouterr().err
    assert not (tmp_path / "saved").exists()

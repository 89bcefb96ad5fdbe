"""A custom sequential model, from conversion to serving, and how models without an order get the query."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from run_helpers import configure_model, have_equal_weights, run_model
from sequence_helpers import MarkovChain, convert_histories, make_histories

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Options, convert_frames
from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.ops.sequence_scoring import SequenceScorer
from recbole_h2o.testing import ContractTests

SETTINGS = {"data_path": "dataset", "epochs": 6, "train_batch_size": 32, "topk": [1], "valid_metric": "Hit@1"}


def run_chain(dataset="cycle", **settings):
    return run_model(MarkovChain, dataset, **SETTINGS | settings)


def get_top_items(recommender, *users, **request):
    return recommender.recommend(*users, k=1, **request)["item_id"].tolist()


def get_successors():
    return {items[0]: items[1] for items in make_histories().values()}


class TestMarkovChain(ContractTests):
    model = MarkovChain
    settings = {"decay": 0.9}  # noqa: RUF012


def test_contract_detects_a_scorer_that_ignores_the_query(monkeypatch):
    monkeypatch.setattr(SequenceScorer, "for_query", lambda scorer, query: scorer)

    class Contract(ContractTests):
        model = MarkovChain

    Contract.setup_class()
    with pytest.raises(AssertionError, match="ignores the validation items"):
        Contract().test_scores_read_the_ordered_history_of_the_query()
    Contract.teardown_class()


@pytest.mark.parametrize("settings", [{}, {"eval_args": {"mode": "uni5"}}, {"retrain": True}])
def test_test_query_ends_with_the_validation_item(settings):
    convert_histories(make_histories())
    result = run_chain(**settings)
    assert result.test_result["hit@1"] == 1
    assert result.retrained == ("retrain" in settings)


def test_permuted_ids_give_the_same_metrics():
    histories = make_histories()
    convert_histories({user: [str(99 - int(item)) for item in items] for user, items in histories.items()})
    assert run_chain().test_result["hit@1"] == 1


def test_held_out_items_change_no_weight():
    histories = make_histories()
    convert_histories(histories)
    convert_histories({user: items[:-2] + items[:-3:-1] for user, items in histories.items()}, "swapped")
    assert have_equal_weights(run_chain(epochs=1), run_chain("swapped", epochs=1))


def test_custom_batches_train_on_a_gpu(gpu):
    convert_histories(make_histories())
    config = configure_model(MarkovChain, "cycle", **SETTINGS)
    config["device"] = gpu
    assert experiment.run(config).test_result["hit@1"] == 1


def test_requests_keep_their_order(command):
    histories, successors = make_histories(), get_successors()
    convert_histories(histories)
    recbole_h2o.load(run_chain().run_dir, MarkovChain).export("bundle")
    recommender = recbole_h2o.load("bundle", MarkovChain)
    first, second = histories["0"][0], histories["15"][0]
    assert get_top_items(recommender, "3") == [successors[histories["3"][-1]]]
    assert get_top_items(recommender, "3", as_evaluated="test") == histories["3"][-1:]
    assert get_top_items(recommender, history=[first, second]) == [successors[second]]
    assert get_top_items(recommender, history=[first, second, first, "unknown"]) == [successors[first]]
    assert get_top_items(recommender, ["3", "4"], history=[first, second]) == [successors[second]] * 2
    baskets = {"new": [second, first], "3": [], "4": [second, first, second]}
    expected = [successors[first], successors[histories["3"][-1]], successors[second]]
    assert get_top_items(recommender, baskets=baskets) == expected

    model = f"--model={Path(__file__).parents[1]}/support/sequence_helpers.py:MarkovChain"
    Path("baskets.csv").write_text(f"user,item\na,{first}\nb,{second}\na,{second}\nb,{first}\n")
    for arguments, last_items in {
        ("--history", f"{first},{second}", "--history", first): [first],
        ("--baskets", "baskets.csv"): [second, first],
    }.items():
        command("recommend", "bundle", model, *arguments, "--k", 1, "--out", "lists.csv")
        assert pd.read_csv("lists.csv", dtype=str)["item_id"].tolist() == [
            successors[item] for item in last_items
        ]
        Path("lists.csv").unlink()


def test_a_new_product_in_a_history_is_replaced_by_the_most_similar_trained_item():
    histories, successors = make_histories(), get_successors()
    first, second = histories["0"][0], histories["15"][0]
    Path("categories.csv").write_text(f"item,category\n{first},a\n{second},b\nnew,b\n")
    convert_histories(histories, categories="categories.csv")
    recommender, request = recbole_h2o.load(run_chain().run_dir, MarkovChain), {"items": list(successors)}
    assert get_top_items(recommender, history=[first, "new"], **request) == [successors[second]]
    assert get_top_items(recommender, history=["new", first], **request) == [successors[first]]


def test_refresh_keeps_the_order():
    histories, successors = make_histories(), get_successors()
    rows = [(user, item) for user, items in histories.items() for item in items]
    frame = pd.DataFrame(rows, columns=["user", "item"])
    convert_frames(frame, "cycle", "dataset", options=Options(sequential=True, split="leave-one-out"))
    recbole_h2o.load(run_chain().run_dir, MarkovChain).export("bundle")
    frame.loc[len(frame)] = ("3", histories["15"][0])
    recbole_h2o.refresh("bundle", orders=frame, model=MarkovChain)
    assert get_top_items(recbole_h2o.load("bundle", MarkovChain), "3") == [successors[histories["15"][0]]]
    convert_frames(frame, "unordered", "dataset")
    with pytest.raises(UserError, match="The new data has no order"):
        recbole_h2o.refresh("bundle", dataset="unordered", data_path="dataset", model=MarkovChain)


@pytest.mark.parametrize("model", ["EASE", "ItemKNN", "ChebyCF"])
def test_models_that_score_a_set_of_items_get_the_validation_item(model):
    histories = make_histories()
    data = convert_histories(histories)
    result = run_model(model, "cycle", data_path="dataset")
    recommender = recbole_h2o.load(result.run_dir)
    for request, history in (
        ({"as_evaluated": "test"}, histories["3"][:-1]),
        ({"history": histories["15"][:1]}, histories["3"] + histories["15"][:1]),
    ):
        with torch.no_grad():
            scorer = build_scorer(experiment.open_run(Path(result.run_dir))[0])
            rows = [data.items.index(item) for item in history]
            expected = scorer.score_histories(sp.eye_array(len(data.items), format="csr")[rows]).sum(dim=0)
        served = recommender.recommend("3", k=5, **request)
        indices = [data.items.index(item) for item in served["item_id"]]
        np.testing.assert_allclose(served["score"], expected[indices], atol=1e-5)

"""Metrics against a worked example and RecBole's own collector, and edge cases of ranking."""

import math

import numpy as np
import pytest
import torch
from model_helpers import get_single_pass_settings
from recbole.data.interaction import Interaction
from recbole.evaluator import Collector, Evaluator
from recbole.trainer import Trainer
from run_helpers import (
    ID_HEADER,
    build_recbole_objects,
    configure_model,
    have_equal_weights,
    make_id_pairs,
    run_model,
    write_atomic_file,
    write_split,
)

from recbole_h2o import experiment
from recbole_h2o.errors import DivergedError
from recbole_h2o.models.registry import PROJECT_MODELS

ALL_METRICS = ["Recall", "NDCG", "Hit", "MRR", "Precision", "MAP", "ItemCoverage", "AveragePopularity"]
ALL_METRICS += ["GiniIndex", "ShannonEntropy", "TailPercentage"]


def patch_scores(objects, scores):
    objects.model.full_sort_predict = lambda batch: scores[batch["user_id"]].flatten()
    objects.model.score_candidates = lambda users, items: scores[users[:, None], items]


def write_worked_example():
    """Training counts put the items in the order a, b, c, d, e."""
    other_pairs = [
        (f"crowd{user}", item) for index, item in enumerate("abcde") for user in range(10 - 2 * index)
    ]
    write_split(
        "d", [*other_pairs, ("p", "a"), ("q", "e")], [("p", "b")], [("p", "d"), ("q", "a"), ("q", "c")]
    )


def test_full_ranking_worked_example():
    write_worked_example()
    result = run_model("Pop", "d", topk=[2], valid_metric="NDCG@2")
    # p gets c, d and has the target d. q gets a, b and has the targets a and c.
    second = 1 / math.log2(3)
    expected = {"recall@2": (1 + 1 / 2) / 2, "ndcg@2": (second + 1 / (1 + second)) / 2, "hit@2": 1}
    assert result.test_result == pytest.approx(expected, abs=1e-6)
    assert result.best_valid_result["ndcg@2"] == 1


def test_sampled_ranking_worked_example():
    write_worked_example()
    write_atomic_file(
        "d", "test.negatives", "user_id:token negatives:token_seq", [("p", "b c e"), ("q", "b d")]
    )
    result = run_model("Pop", "d", protocol="sampled", topk=[2], valid_metric="NDCG@2")
    # Each held-out item has its own list: d comes third, a first and c second.
    expected = {"recall@2": 2 / 3, "ndcg@2": (1 + 1 / math.log2(3)) / 3, "hit@2": 2 / 3}
    assert result.test_result == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_metrics_equal_those_of_recboles_collector(protocol):
    objects = build_recbole_objects("BPR", protocol=protocol, metrics=ALL_METRICS, eval_batch_size=1)
    data = objects.dataset.prepared
    scores = torch.rand(len(data.users), len(data.items))
    patch_scores(objects, scores)
    held_out = torch.from_numpy(data.splits["test"].toarray()).bool()
    if protocol == "full":
        is_candidate = torch.from_numpy((data.splits["train"] + data.splits["valid"]).toarray() == 0)
    else:
        is_candidate = held_out.scatter(1, torch.from_numpy(data.negatives["test"]).long(), True)
    is_candidate[:, 0] = False
    users = held_out.any(dim=1)
    collector = Collector(objects.config)
    collector.data_collect(objects.train)
    masked = scores.masked_fill(~is_candidate, -torch.inf)[users]
    collector.eval_batch_collect(masked, None, *held_out[users].nonzero(as_tuple=True))
    expected = Evaluator(objects.config).evaluate(collector.data_struct)
    assert objects.trainer.evaluate(objects.test, load_best_model=False) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
@pytest.mark.parametrize("target", ["a", "i150", "z"])
def test_a_constant_model_scores_at_chance_whatever_the_ids(protocol, target):
    train = [(f"u{user}", f"i{100 + user % 101}") for user in range(600)]
    train = [(user, item) for user, item in train if item != target]
    write_split("d", train, [], [(user, target) for user, _ in train])
    objects = build_recbole_objects("BPR", "d", protocol=protocol)
    patch_scores(objects, torch.zeros(601, 103))
    result = Trainer(objects.config, objects.model).evaluate(objects.test, load_best_model=False)
    assert result["hit@10"] == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_nan_scores_are_an_error(protocol):
    objects = build_recbole_objects("BPR", protocol=protocol)
    objects.model.item_embedding.weight.data[7] = torch.nan
    with pytest.raises(DivergedError, match="NaN"):
        Trainer(objects.config, objects.model).evaluate(objects.test, load_best_model=False)


@pytest.mark.parametrize(("model", "protocol"), [("NGCF", "full"), ("BPR", "sampled")])
def test_the_same_weights_score_the_same_on_every_pass(model, protocol):
    """Upstream NGCF evaluates with dropout on, and upstream uni100 redraws its negatives."""
    objects = build_recbole_objects(model, protocol=protocol, message_dropout=0.5)
    first = objects.trainer.evaluate(objects.test, load_best_model=False)
    objects.model.train()
    assert objects.trainer.evaluate(objects.test, load_best_model=False) == first


def test_a_model_whose_predict_is_broken_ranks_sampled_lists():
    result = run_model("DiffRec", protocol="sampled", epochs=1, dims_dnn=[8], topk=101)
    assert result.test_result["hit@101"] == 1


def test_pop_ranks_by_true_training_counts():
    objects = build_recbole_objects("Pop")
    objects.trainer.fit(objects.train, objects.valid)
    counts = objects.dataset.prepared.splits["train"].sum(axis=0)
    scores = objects.model.full_sort_predict(Interaction({"user_id": torch.tensor([1])}))
    np.testing.assert_allclose(scores, counts / counts.max(), rtol=1e-6)


@pytest.mark.parametrize("model", ["LightGCN", "SpectralCF"])
def test_cached_embeddings_do_not_outlive_their_weights(model):
    objects, other = build_recbole_objects(model), build_recbole_objects(model, seed=1)
    before = objects.trainer.evaluate(objects.test, load_best_model=False)
    objects.model.load_state_dict(other.model.state_dict())
    after = objects.trainer.evaluate(objects.test, load_best_model=False)
    assert before != after == other.trainer.evaluate(other.test, load_best_model=False)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_topk_may_exceed_the_catalogue_and_valid_metric_need_not_be_listed(protocol):
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    result = run_model("BPR", "d", protocol=protocol, topk=500, valid_metric="MRR@3")
    assert result.test_result["recall@500"] == 1
    assert result.best_valid_score == result.best_valid_result["mrr@3"]


@pytest.mark.parametrize("model", [*PROJECT_MODELS, "LightGCN"])
def test_test_interactions_change_no_learned_weight(model):
    pairs = make_id_pairs(items_per_user=13)
    train = [pair for index, pair in enumerate(pairs) if index % 13 > 2]
    train += [(f"owner{item % 6}", f"i{item}") for item in range(60)]
    results = []
    for name, test in {"a": pairs[1::13], "b": pairs[2::13][:25]}.items():
        write_split(name, train, pairs[::13], test)
        write_atomic_file(
            name, "item", "item_id:token class:token", [(f"i{item}", item % 4) for item in range(60)]
        )
        write_atomic_file(
            name, "net", "source_id:token target_id:token", [(f"u{u}", f"u{u + 1}") for u in range(39)]
        )
        negatives = {"distribution": "popularity", "sample_num": 1}
        settings = {"eval_args": {"mode": "uni20"}, "train_neg_sample_args": negatives}
        results.append(run_model(model, name, **settings, **get_single_pass_settings(model)))
    assert have_equal_weights(*results)
    assert results[0].best_valid_result == results[1].best_valid_result
    assert results[0].test_result != results[1].test_result


def test_a_run_can_be_tested_later_without_training():
    untested = experiment.run(configure_model("BPR"), test=False)
    assert untested.test_result is None
    tested = experiment.run(
        configure_model("BPR"), reuse=True, on_epoch=lambda epoch: pytest.fail("trained again")
    )
    assert (tested.run_dir, tested.test_result) == (untested.run_dir, run_model("BPR").test_result)

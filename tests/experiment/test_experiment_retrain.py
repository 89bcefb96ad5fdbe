"""A stored split with no validation file, and retraining on the validation interactions."""

from pathlib import Path

import numpy as np
import pytest
from model_helpers import get_fast_settings, get_single_pass_settings
from recbole.config import Config
from recbole.quick_start import load_data_and_model
from recbole.trainer import Trainer
from run_helpers import (
    ID_HEADER,
    configure_model,
    get_id_pairs,
    have_equal_weights,
    make_id_pairs,
    run_model,
    write_atomic_file,
    write_split,
)

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import PausedError, UserError
from recbole_h2o.ops import cosine_softmax
from recbole_h2o.storage.results import Rankings

PAIRS = make_id_pairs(items_per_user=24)
TRAIN, TEST = [pair for index, pair in enumerate(PAIRS) if index % 6], PAIRS[::6]


@pytest.fixture(autouse=True)
def train_and_test_files(tmp_path):
    write_atomic_file("d", "train.inter", ID_HEADER, TRAIN, tmp_path / "dataset")
    write_atomic_file("d", "test.inter", ID_HEADER, TEST, tmp_path / "dataset")


def test_validation_is_a_seeded_tenth_of_train_and_test_is_unchanged():
    first, same, other = (open_dataset("d", split_seed=seed) for seed in (1, 1, 2))
    assert first.fingerprint == same.fingerprint != other.fingerprint
    assert get_id_pairs(first, "train") | get_id_pairs(first, "valid") == set(TRAIN)
    assert get_id_pairs(first, "test") == get_id_pairs(other, "test") == set(TEST)
    assert np.diff(first.splits["valid"].indptr)[1:].tolist() == [2] * 40


def test_retrain_is_the_default_only_for_a_sampled_validation_split():
    assert configure_model("Pop", "d", split_seed=5)["retrain"] is True
    assert configure_model("Pop")["retrain"] is False
    assert not run_model("Pop", "d", retrain=False).retrained
    assert run_model("Pop", retrain=True).retrained
    with pytest.raises(UserError, match="needs a validation split"):
        configure_model("Pop", "d", stock=True, benchmark_filename=["train", "test"])


@pytest.mark.parametrize("model", ["LightGCN", "H2OPlus", "EASE"])
def test_the_tested_model_is_the_one_trained_on_all_of_train_for_the_chosen_epochs(model):
    settings = {"epochs": 12, "stopping_step": 1, "learning_rate": 0.2} | get_single_pass_settings(model)
    result, selection = run_model(model, "d", **settings), run_model(model, "d", retrain=False, **settings)
    assert (result.best_epoch, result.best_valid_result) == (
        selection.best_epoch,
        selection.best_valid_result,
    )
    assert result.data_fingerprint == selection.data_fingerprint

    write_split("merged", TRAIN, [], TEST)
    reference = run_model(model, "merged", **settings | {"epochs": result.best_epoch})
    assert result.test_result == reference.test_result != selection.test_result
    assert have_equal_weights(result, reference)
    assert result.timings["total"] > result.timings["train"] + result.timings["valid"]
    assert result.timings["retrain"] > 0

    recommender = recbole_h2o.load(result.run_dir)
    tested = Rankings.load(Path(result.run_dir, "test_rankings.safetensors"))
    recommendations = recommender.recommend(all_users=True, k=5, as_evaluated="test")
    assert recommendations["item_id"].tolist() == [
        recommender.items[item - 1] for item in tested.items[:, :5].ravel()
    ]


def test_the_test_split_does_not_affect_the_weights():
    first = run_model("BPR", "d", epochs=5)
    items = [item for _, item in TEST]
    shuffled_test = [
        pair for pair in zip([user for user, _ in TEST], items[::-1], strict=True) if pair not in TRAIN
    ]
    write_atomic_file("d", "test.inter", ID_HEADER, shuffled_test)
    assert have_equal_weights(first, run_model("BPR", "d", epochs=5))


def test_a_selection_is_not_repeated_for_its_test_or_after_a_pause():
    config, epochs = configure_model("BPR", "d", epochs=3), []
    with pytest.raises(PausedError):
        experiment.run(config, on_epoch=epochs.append, pause_after=1)
    untested = experiment.run(config, test=False, reuse=True, on_epoch=epochs.append)
    assert (untested.test_result, untested.retrained, len(epochs)) == (None, False, 3)
    tested = experiment.run(config, reuse=True, on_epoch=epochs.append)
    assert len(epochs) == 3 + tested.best_epoch
    assert experiment.run(config, reuse=True, on_epoch=pytest.fail) == tested
    assert run_model("BPR", "d", epochs=3).test_result == tested.test_result


def test_a_refit_learns_from_every_interaction():
    config = configure_model("Pop", "d")
    refitted = experiment.refit(config, experiment.run(config))
    assert get_id_pairs(experiment.open_run(Path(refitted.run_dir))[1], "train") == set(PAIRS)


def test_recboles_functions_open_a_retrained_model_and_warn_that_they_do_not_retrain(caplog):
    config = configure_model("EASE", "d")
    result = experiment.run(config)
    assert "train only once" not in caplog.text
    config, model, _, train, _, test = load_data_and_model(Path(result.run_dir, "best.pth"))
    assert len(train.dataset) == len(TRAIN)
    assert Trainer(config, model).evaluate(test, load_best_model=False) == result.test_result
    refitted = experiment.refit(configure_model("EASE", "d"), result)
    assert len(load_data_and_model(Path(refitted.run_dir, "best.pth"))[3].dataset) == len(PAIRS)
    Config("EASE", "d")
    assert "train only once" in caplog.text


def test_retraining_keeps_the_model_variant_that_the_selection_run_chose():
    # sample's mean item has 9.4 training interactions, and over 10 with validation.
    config = configure_model(
        "H2OPlus", "sample", epochs=1, retrain=True, embeddings_below=10, **get_fast_settings("H2OPlus")
    )
    result = experiment.run(config)
    for name, run_result in {"retrained": result, "refitted": experiment.refit(config, result)}.items():
        recbole_h2o.load(run_result.run_dir).export(name)
        assert "history embeddings" in set(recbole_h2o.load(name).recommend("u1", explain=True)["source"])


@pytest.mark.parametrize("name", ["CoHet4Rec", "LightGCN"])
def test_retraining_keeps_the_softmax_temperature_of_the_selection_run(name, monkeypatch):
    # The training split alone has the scale 1. With the validation split, it would be lower.
    monkeypatch.setattr(cosine_softmax, "_REFERENCE_INTERACTION_COUNT", open_dataset("d").splits["train"].nnz)
    scaled, fixed = (
        run_model(name, "d", epochs=1, cosine_softmax=True, scale_temperature=value, embedding_size=4)
        for value in (True, False)
    )
    assert scaled.retrained and have_equal_weights(scaled, fixed)

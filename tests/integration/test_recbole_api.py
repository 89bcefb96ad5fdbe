"""RecBole's own functions, after `register()`."""

import json
from pathlib import Path

import pytest
import torch
from model_helpers import get_single_pass_settings
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.quick_start import load_data_and_model, run_recbole
from recbole.trainer import Trainer
from recbole.utils import get_model, get_trainer
from recbole.utils.case_study import full_sort_topk
from recbole.utils.utils import get_flops as upstream_get_flops
from run_helpers import (
    ID_HEADER,
    build_recbole_objects,
    configure_model,
    make_id_pairs,
    run_model,
    run_python,
    write_atomic_file,
)

from recbole_h2o.errors import UserError
from recbole_h2o.models.registry import PROJECT_MODELS
from recbole_h2o.storage.results import Rankings


def reload_and_evaluate(checkpoint):
    config, model, _, _, _, test = load_data_and_model(checkpoint)
    trainer = get_trainer(config["MODEL_TYPE"], config["model"])(config, model)
    return trainer.evaluate(test, load_best_model=False)


@pytest.mark.parametrize("model", [*PROJECT_MODELS, "LightGCN", "EASE"])
def test_recboles_run_recbole_and_its_checkpoint_match_the_plugins_run(model):
    settings = {"epochs": 2} | get_single_pass_settings(model)
    result = run_recbole(model, "sample", config_dict=settings)
    (checkpoint,) = Path("saved").glob("*/best.pth")
    assert (
        result["test_result"] == run_model(model, **settings).test_result == reload_and_evaluate(checkpoint)
    )


def test_a_stock_checkpoint_reloads_with_stock_ids():
    result = run_model("LightGCN", stock=True)
    assert reload_and_evaluate(Path(result.run_dir, "best.pth")) == result.test_result


def test_a_plain_trainer_matches_the_plugins_run():
    objects = build_recbole_objects("CoHet4Rec", lr_decay=0.5)
    trainer = Trainer(objects.config, objects.model)
    trainer.fit(objects.train, objects.valid)
    assert trainer.evaluate(objects.test) == run_model("CoHet4Rec", lr_decay=0.5).test_result


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_a_trainer_subclass_runs_recboles_loops_on_the_plugins_batches(protocol):
    class CustomTrainer(Trainer):
        pass

    objects = build_recbole_objects("CoHet4Rec", protocol=protocol)
    trainer = CustomTrainer(objects.config, objects.model)
    trainer.fit(objects.train, objects.valid)
    assert type(trainer) is CustomTrainer
    expected = pytest.approx(trainer.evaluate(objects.test), abs=2e-6)
    assert objects.trainer.evaluate(objects.test, load_best_model=False) == expected


def test_one_dataset_serves_the_config_of_another_model():
    dataset = create_dataset(Config("BPR", "sample", config_dict={"protocol": "sampled"}))
    config = Config("Pop", "sample", config_dict={"protocol": "sampled"})
    train, _, test = data_preparation(config, dataset)
    trainer = Trainer(config, get_model("Pop")(config, train.dataset))
    assert trainer.evaluate(test, load_best_model=False) == run_model("Pop", protocol="sampled").test_result
    with pytest.raises(UserError, match="made for full ranking"):
        data_preparation(config, create_dataset(Config("BPR", "sample")))


def test_a_dataset_that_the_user_builds_gets_recboles_trainer():
    config = Config("BPR", "sample", config_dict={"epochs": 1})
    train, valid, _ = data_preparation(config, Dataset(config))
    trainer = get_trainer(config["MODEL_TYPE"], "BPR")(config, get_model("BPR")(config, train.dataset))
    assert type(trainer) is Trainer
    assert trainer.fit(train, valid)[0] > 0


def test_full_sort_topk_returns_the_stored_rankings():
    run_directory = Path(run_model("H2OGNN").run_dir)
    _, model, _, _, _, test = load_data_and_model(run_directory / "best.pth")
    rankings = Rankings.load(run_directory / "test_rankings.safetensors")
    _, items = full_sort_topk(rankings.users[:5], model, test, k=20)
    assert items.tolist() == rankings.items[:5].tolist()


def test_reloading_accepts_reordered_interactions_and_rejects_changed_ones():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    result = run_model("BPR", "d")
    checkpoint = Path(result.run_dir, "best.pth")
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs()[::-1])
    assert reload_and_evaluate(checkpoint) == result.test_result
    write_atomic_file(
        "d", "inter", ID_HEADER, [(user.replace("u0", "z"), item) for user, item in make_id_pairs()]
    )
    with pytest.raises(UserError, match="have changed"):
        load_data_and_model(checkpoint)


def test_torch_load_still_rejects_arbitrary_objects():
    torch.save(Path("x"), "other.pth")
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load("other.pth")


def test_trainers_made_in_the_same_second_keep_their_own_checkpoints(monkeypatch):
    monkeypatch.setattr("recbole.trainer.trainer.get_local_time", lambda: "now")
    objects = build_recbole_objects("BPR")
    assert len({Trainer(objects.config, objects.model).saved_model_file for _ in range(2)}) == 2


def test_resume_checkpoint_does_not_modify_the_checkpoint():
    checkpoint = Path(run_model("BPR").run_dir, "best.pth")
    content = checkpoint.read_bytes()
    for epochs in (2, 4):
        objects = build_recbole_objects("BPR", epochs=epochs)
        objects.trainer.resume_checkpoint(checkpoint)
        objects.trainer.fit(objects.train, objects.valid)
        assert objects.trainer.evaluate(objects.test) == run_model("BPR", epochs=epochs).test_result
    assert checkpoint.read_bytes() == content


def test_an_unknown_model_is_named():
    for look_up_model in (get_model, lambda name: Config(name, "sample")):
        with pytest.raises(UserError, match=r"Unknown model 'LightGNC'.*'LightGCN'"):
            look_up_model("LightGNC")


@pytest.mark.parametrize("model", [*PROJECT_MODELS, "LightGCN", "SGL"])
def test_get_flops_imported_before_register_can_copy_the_model(model):
    objects = build_recbole_objects(model, **get_single_pass_settings(model))
    objects.model.eval().full_sort_predict(Interaction({"user_id": torch.tensor([1])}))
    assert upstream_get_flops(objects.model, objects.dataset, "cpu", None, lambda _, rows: rows) >= 0


@pytest.mark.parametrize("model", ["LightGCN", "NGCF"])
def test_stock_graph_models_get_every_edge(model):
    config = configure_model(model, stock=True)
    train, _, _ = data_preparation(config, create_dataset(config))
    network = config.model_class(config, train.dataset)
    assert type(network).__module__.startswith("recbole.")
    assert network.norm_adj_matrix._nnz() == 2 * len(train.dataset)


RELOAD_AND_TRAIN_SCRIPT = """
import json, sys
from recbole.quick_start import load_data_and_model, run_recbole
from recbole.trainer import Trainer
import recbole_h2o

recbole_h2o.register()
recbole_h2o.register()
config, model, _, _, _, test = load_data_and_model(sys.argv.pop())
reloaded = Trainer(config, model).evaluate(test, load_best_model=False)
trained = run_recbole("H2OGNN", "sample", config_dict={"epochs": 2})["test_result"]
print(json.dumps([reloaded, trained]))
"""


def test_a_new_process_that_imported_recbole_first_repeats_a_run():
    result = run_model("H2OGNN")
    process = run_python(RELOAD_AND_TRAIN_SCRIPT, Path(result.run_dir, "best.pth"), OMP_NUM_THREADS="1")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == [result.test_result] * 2

"""Scripts in RecBole's style: HyperTuning, loader attributes, custom metrics and RecBole's datasets."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray
import recbole.data
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataloader import FullSortEvalDataLoader, NegSampleEvalDataLoader
from recbole.data.dataset import Dataset
from recbole.evaluator import AbstractMetric, metric_information, metric_types, metrics_dict
from recbole.model.general_recommender import BPR
from recbole.quick_start import objective_function, run_recbole
from recbole.sampler import Sampler
from recbole.trainer import HyperTuning, Trainer
from recbole.utils import EvaluatorType
from run_helpers import (
    ID_HEADER,
    build_recbole_objects,
    configure_model,
    get_id_pairs,
    run_model,
    run_python,
    write_atomic_file,
    write_split,
)

from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError


class NegatedBPR(BPR):
    def calculate_loss(self, interaction):
        return -super().calculate_loss(interaction)  # So that it cannot be mistaken for its parent.


class CustomTrainer(Trainer):
    pass


@pytest.mark.parametrize(
    ("algo", "model"),
    [("exhaustive", "BPR"), ("exhaustive", NegatedBPR), ("random", "NegatedBPR"), ("bayes", NegatedBPR)],
)
def test_hyper_tuning_chooses_on_validation(algo, model, monkeypatch):
    monkeypatch.setattr("ray.tune.report", lambda *args, **scores: pytest.fail("scores were offered to Ray"))
    monkeypatch.setattr("plotly.offline.plot", lambda figure, filename: figure.write_json(filename))
    monkeypatch.setenv("HYPEROPT_FMIN_SEED", "0")
    Path("fixed.yaml").write_text("dataset: sample\nepochs: 1\n")
    choices = {"model": [model], "learning_rate": [0.001, 0.05]}
    search = HyperTuning(
        objective_function,
        params_dict={"choice": choices},
        fixed_config_file_list=["fixed.yaml"],
        display_file="plot.json",
        algo=algo,
        max_evals=2,
    )
    search.run()
    search.export_result("result.txt")
    assert len(search.score_list) == 2
    assert len(search.params2result) == 2 or algo != "exhaustive"
    best = run_model(model, epochs=1, learning_rate=search.best_params["learning_rate"])
    assert search.best_score == max(search.score_list) == best.best_valid_score
    assert search.params2result[search.params2str(search.best_params)]["test_result"] == best.test_result
    assert search.model == best.model == getattr(model, "__name__", model)
    assert Path("plot.json").is_file()
    assert not ray.is_initialized()


LATE_IMPORT_SCRIPT = """
import sys
import recbole_h2o

recbole_h2o.register()
assert "ray" not in sys.modules
from recbole.quick_start import objective_function

sys.modules["ray.tune"].report = lambda *args, **scores: sys.exit("scores were offered to Ray")
print(objective_function({"model": "Pop", "dataset": "sample"})["best_valid_score"])
assert not sys.modules["ray"].is_initialized()
"""


def test_objective_function_reports_nothing_to_ray_if_imported_after_register():
    process = run_python(LATE_IMPORT_SCRIPT)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout.splitlines()[-1]) == run_model("Pop").best_valid_score


def test_advice_to_run_as_stock_can_be_followed_in_python():
    settings = {"epochs": 1, "eval_args": {"mode": "pop100"}}
    with pytest.raises(UserError, match="stock: true"):
        run_recbole("BPR", "sample", config_dict=settings)
    assert run_recbole("BPR", "sample", config_dict=settings | {"stock": True})["best_valid_score"] > 0


def to_builtin(value):
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [sorted(cell.tolist()) if isinstance(cell, torch.Tensor) else cell for cell in value]
    if hasattr(value, "interaction"):
        return {field: column.tolist() for field, column in value.interaction.items()}
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("phase", ["valid", "test"])
@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_evaluation_loaders_have_the_attributes_of_recboles(protocol, phase):
    objects = build_recbole_objects("BPR", protocol=protocol)
    actual, split_datasets = getattr(objects, phase), objects.dataset.build()
    upstream_class = FullSortEvalDataLoader if protocol == "full" else NegSampleEvalDataLoader
    upstream = upstream_class(
        objects.config,
        split_datasets[SPLIT_NAMES.index(phase)],
        Sampler(list(SPLIT_NAMES), split_datasets).set_phase(phase),
    )
    names = {name for name in vars(upstream) if not name.startswith("_")}
    assert [name for name in names if not hasattr(actual, name)] == []
    uncompared_names = {
        "dataset",
        "generator",
        "transform",
        "sampler",
        "batch_sampler",
        "collate_fn",
        "sampling_func",
    }
    for name in names - uncompared_names - {"step", "batch_size", "uid2history_item"}:
        assert to_builtin(getattr(actual, name)) == to_builtin(getattr(upstream, name)), name
    if protocol == "full":
        users = upstream.uid_list.numpy()
        assert to_builtin(actual.uid2history_item[users]) == to_builtin(upstream.uid2history_item[users])


def test_a_user_with_nothing_held_out_has_no_positive_items():
    write_split("d", [("a", "x"), ("b", "x"), ("b", "y")], [("a", "y")], [("b", "z")])
    test = build_recbole_objects("Pop", "d").test
    assert to_builtin(test.uid2positive_item) == [None, None, [3]]
    assert test.uid2items_num.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("model", "protocol"), [("BPR", "full"), ("H2OGNN", "sampled"), (NegatedBPR, "full")]
)
def test_saved_loaders_load_and_train_to_the_same_result(model, protocol):
    config = Config(model, "sample", config_dict={"epochs": 1, "protocol": protocol})
    recbole.data.save_split_dataloaders(config, data_preparation(config, create_dataset(config)))
    train, valid, test = recbole.data.load_split_dataloaders(config)
    recbole.utils.init_seed(config["seed"], config["reproducibility"])
    trainer = Trainer(config, recbole.utils.get_model(config["model"])(config, train.dataset))
    trainer.fit(train, valid)
    assert trainer.evaluate(test) == run_model(model, epochs=1, protocol=protocol).test_result


@pytest.fixture
def spy_metric(monkeypatch):
    """Return a function that registers the metric Spy, and returns the inputs of each of its calls."""

    def register_spy(*needs):
        recorded_inputs = []

        class Spy(AbstractMetric):
            metric_type, metric_need = EvaluatorType.RANKING, needs

            def calculate_metric(self, collected):
                recorded_inputs.append({name: collected.get(name) for name in needs})
                return {"spy": 0.0}

        for table, value in [
            (metrics_dict, Spy),
            (metric_information, needs),
            (metric_types, Spy.metric_type),
        ]:
            monkeypatch.setitem(table, "spy", value)
        return recorded_inputs

    return register_spy


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_a_custom_metric_receives_the_same_inputs_as_from_recboles_collector(protocol, spy_metric):
    needs = [
        "data.num_users",
        "data.num_items",
        "data.count_users",
        "data.count_items",
        "rec.items",
        "rec.topk",
    ]
    recorded_inputs = spy_metric(
        *needs, "rec.score", "rec.meanrank", *["data.label"] * (protocol == "sampled")
    )
    objects = build_recbole_objects("BPR", protocol=protocol)
    objects.config["metrics"] = ["Spy"]
    upstream = CustomTrainer(objects.config, objects.model)
    upstream.eval_collector.data_collect(objects.train)
    for trainer in (Trainer(objects.config, objects.model), upstream):
        trainer.evaluate(objects.test, load_best_model=False)
    actual, expected = recorded_inputs
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[name], value, check_dtype=False)
        else:
            assert actual[name] == value, name


def test_a_custom_metric_does_not_change_the_other_metrics(spy_metric):
    recorded_inputs = spy_metric("rec.score", "data.count_users")
    result = run_model("BPR", metrics=["NDCG", "Spy"])
    assert result.test_result == run_model("BPR", metrics=["NDCG"]).test_result | {"spy": 0.0}
    data = build_recbole_objects("BPR").dataset.prepared
    counts = {data.users[user]: count for user, count in recorded_inputs[-1]["data.count_users"].items()}
    assert counts == Counter(user for user, _ in get_id_pairs(data, "train"))


def test_a_metric_on_labels_is_rejected_under_full_ranking(spy_metric):
    spy_metric("data.label")
    with pytest.raises(UserError, match=r"data\.label.*protocol: sampled"):
        run_model("Pop", metrics=["Spy"])


def test_a_second_scoring_pass_runs_only_if_a_metric_needs_all_scores(spy_metric):
    spy_metric("rec.score")
    scored = []

    class CountingBPR(BPR):
        def full_sort_predict(self, interaction):
            scored.append(len(interaction))
            return super().full_sort_predict(interaction)

    for metrics, passes in [(["NDCG"], 1), (["Spy"], 2)]:
        config = Config(CountingBPR, "sample", config_dict={"metrics": metrics})
        train, _, test = data_preparation(config, create_dataset(config))
        scored.clear()
        Trainer(config, CountingBPR(config, train.dataset)).evaluate(test, load_best_model=False)
        assert sum(scored) == passes * len(test.uid_list)


@pytest.mark.parametrize("stock", [False, True])
def test_dgcf_trains_in_one_batch(stock):
    assert run_model("DGCF", stock=stock, epochs=1, train_batch_size=4096).best_valid_score > 0


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_dgcf_propagates_once_for_an_evaluation(protocol, monkeypatch):
    objects = build_recbole_objects("DGCF", protocol=protocol)
    forward, calls = objects.model.forward, []
    monkeypatch.setattr(objects.model, "forward", lambda: calls.append(1) or forward())
    objects.trainer.evaluate(objects.test, load_best_model=False)
    assert len(calls) == 1


@pytest.mark.parametrize(("model", "stock"), [("DiffRec", False), ("DiffRec", True), ("LDiffRec", False)])
def test_time_aware_diffusion_requires_a_stock_run_with_timestamps(model, stock):
    settings = {"time-aware": True, "epochs": 1}
    with pytest.raises(UserError, match=r"time-aware.*stock: true.*timestamp.*load_col"):
        run_model(model, stock=stock, **settings)
    assert run_model(
        model, stock=True, load_col={"inter": ["user_id", "item_id", "timestamp"]}, **settings
    ).test_result


def test_pandas_is_unchanged_while_recbole_loads():
    def get_pandas_methods():
        return pd.DataFrame.__getitem__, pd.Series.fillna, pd.Series.agg, pd.read_csv

    recorded_methods = []

    class RecordingDataset(Dataset):
        def _get_load_and_unload_col(self, source):
            recorded_methods.append(get_pandas_methods())
            return super()._get_load_and_unload_col(source)

        def _normalize(self):
            recorded_methods.append(get_pandas_methods())

    RecordingDataset(configure_model("BPR", stock=True))
    assert set(recorded_methods) == {get_pandas_methods()}


def test_stock_discretises_numbers_and_their_sequences():
    write_atomic_file("d", "inter", ID_HEADER, [("a", "x"), ("a", "y"), ("a", "z")])
    write_atomic_file(
        "d",
        "item",
        "item_id:token price:float sizes:float_seq",
        [("x", 0, "0 9"), ("y", "", ""), ("z", 9, "4")],
    )
    thirds = {field: {"method": "ED", "bucket": 3} for field in ("price", "sizes")}
    config = configure_model(
        "BPR", "d", True, load_col=None, numerical_features=list(thirds), discretization=thirds
    )
    items = create_dataset(config).item_feat.iloc[1:]
    assert [bucket for _, bucket in items["price"]] == [1, 2, 3]
    assert [buckets.tolist() for _, buckets in items["sizes"]] == [[1, 3], [], [2]]


def test_stock_reads_sequences_of_entities():
    write_atomic_file("d", "inter", ID_HEADER, [("a", "x"), ("a", "y")])
    write_atomic_file("d", "link", "item_id:token entity_id:token", [("x", "ex"), ("y", "ey")])
    write_atomic_file(
        "d", "kg", "head_id:token relation_id:token tail_id:token", [("ex", "r", "p"), ("ey", "r", "q")]
    )
    write_atomic_file("d", "item", "item_id:token near:token_seq", [("x", "q p"), ("y", "")])
    dataset = create_dataset(configure_model("CKE", "d", load_col=None, alias_of_entity_id=["near"]))
    assert [list(dataset.id2token("near", cell)) for cell in dataset.item_feat["near"]] == [
        [],
        ["q", "p"],
        [],
    ]


def test_a_frame_that_a_subclass_loads_is_processed_too():
    class InMemoryDataset(Dataset):
        def _load_feat(self, path, source):
            return pd.DataFrame(super()._load_feat(path, source))

    write_atomic_file(
        "d", "inter", f"{ID_HEADER} tags:token_seq price:float", [("a", "x", "s t", 2), ("a", "y", "t", "")]
    )
    rows = InMemoryDataset(configure_model("BPR", "d", True, load_col=None)).inter_feat
    assert [cell.tolist() for cell in rows["tags"]] == [[1, 2], [2]]
    assert rows["price"].tolist() == [2, 2]

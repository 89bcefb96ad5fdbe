"""Properties of every built-in model and fast baseline."""

import copy
from functools import cache
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch
from model_helpers import ModelHarness, get_fast_settings, make_prepared_data, make_random_pairs, set_seed
from recbole.data.interaction import Interaction
from recbole.utils import ModelType, get_model
from simulated_gpu import HostRandomMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.models.registry import DEFAULT_REPEAT_MODELS, GRAPH_MODELS
from recbole_h2o.ops import chunks
from recbole_h2o.ops.cosine_softmax import CosineSoftmaxSettings

# RecentPop needs timestamps, which `sample` lacks.
BUILT_IN_MODELS = {name: get_model(name) for name in GRAPH_MODELS if name != "RecentPop"}
MODELS = BUILT_IN_MODELS | REPAIRED_MODELS
# These have no effect without timestamps. The tests of orders, repeats and the next item cover them.
TIME_SETTINGS = {"half_life_days", "popularity_half_life_days", "last_order_folds", "use_transitions"}
TIME_SETTINGS |= {"within_decay_rate", "group_decay_rate", "group_count"}
TRAINED_MODELS = [name for name, model in MODELS.items() if model.type != ModelType.TRADITIONAL]


@cache
def get_harness(name, **settings):
    return ModelHarness(name, **get_fast_settings(name) | settings)


def score_all(model, device="cpu"):
    users = torch.arange(model.n_users, device=device)
    with torch.no_grad():
        return model.full_sort_predict(Interaction({"user_id": users})).view(model.n_users, model.n_items)


def compute_loss(model, batch):
    losses = model.calculate_loss(batch)
    return (sum(losses) if isinstance(losses, tuple) else losses).sum()


def run_steps(model, batches, learning_rate=0.01):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for batch in batches:
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("training", [False, True])
def test_predict_equals_full_sort_predict(name, training):
    model = get_harness(name).build_model().train(training)
    users, items = torch.randint(model.n_users, (300,)), torch.randint(model.n_items, (300, 4))
    expected = score_all(model)[users[:, None], items]
    assert expected.std() > 0
    with torch.no_grad():
        assert_close(model.predict(Interaction({"user_id": users, "item_id": items[:, 0]})), expected[:, 0])
        assert_close(model.get_scorer().score_candidates(users, items), expected)
    assert all(module.training == training for module in model.modules())


@pytest.mark.parametrize("name", MODELS)
def test_writing_to_returned_scores_does_not_change_the_model(name):
    model = get_harness(name).build_model().eval()
    expected = score_all(model).clone()
    score_all(model).fill_(-torch.inf)
    assert torch.equal(score_all(model), expected)


@pytest.mark.parametrize("name", TRAINED_MODELS)
@pytest.mark.parametrize("change", ["a step", "a step in eval mode", "a load", "an edit in train mode"])
def test_cached_scores_are_never_stale(name, change):
    harness = get_harness(name)
    batch, model = harness.batch, harness.build_model().train().eval()
    before = score_all(model)
    if change == "a load":
        model.load_state_dict(harness.build_model(seed=1).state_dict())
    elif change == "an edit in train mode":
        score_all(model.train())
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    else:
        run_steps(model.train() if change == "a step" else model, [batch])
    fresh = harness.build_model()
    fresh.load_state_dict(model.state_dict())
    assert not torch.equal(score_all(model.eval()), before)
    assert torch.equal(score_all(model), score_all(fresh.eval()))


@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_an_evaluation_encodes_the_graph_once(name, monkeypatch):
    model, calls = get_harness(name).build_model().eval(), []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda: calls.append(1) or encode())
    for _ in range(2):
        score_all(model.eval())
        model.predict(Interaction({"user_id": torch.tensor([1]), "item_id": torch.tensor([1])}))
    assert len(calls) == 1


def choose_other_value(annotation, value):
    if isinstance(value, bool):
        return not value
    if get_origin(annotation) is Literal:
        return next(choice for choice in get_args(annotation) if choice != value)
    if isinstance(value, int):
        # A large count is a cap, which must fall below the sample's size to have an effect.
        return 2 * value or 1 if value < 200 else 50
    return (value or 0) / 2 or 0.25


def compute_loss_and_scores(harness, batch):
    model = harness.build_model().train()
    # Some parameter start at 0, where their settings have no effect yet.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    set_seed()
    return compute_loss(model, batch).item(), score_all(model).double().sum().item()


@cache
def compute_reproducible_outputs(harness):
    outputs = compute_loss_and_scores(harness, harness.batch)
    assert compute_loss_and_scores(harness, harness.batch) == outputs
    return outputs


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (name, key)
        for name, model in BUILT_IN_MODELS.items()
        for key in model.Settings.model_fields
        if key not in TIME_SETTINGS
    ],
)
def test_every_setting_changes_the_loss_or_the_scores(name, setting):
    # On the sample, these two have no effect with the harness's settings.
    base_settings = {"hardest_of": {"short_history": 2.0}, "ranker_passes": {"ranker_lists": 12_000}}.get(
        setting, {}
    )
    if name == "CoHet4Rec":  # Each loss has settings of its own.
        base_settings["cosine_softmax"] = setting in CosineSoftmaxSettings.model_fields
    harness = get_harness(name, **base_settings)
    changed = copy.copy(harness)
    annotation = BUILT_IN_MODELS[name].Settings.model_fields[setting].annotation
    changed.config = copy.deepcopy(harness.config)
    changed.config[setting] = choose_other_value(annotation, harness.config[setting])
    assert compute_reproducible_outputs(harness) != compute_loss_and_scores(changed, harness.batch)


def make_degenerate_graphs():
    isolated = make_random_pairs(12, 14, 0.15)
    one_edge = np.zeros((4, 4), dtype=bool)
    one_edge[1, 2] = True
    everything = isolated.copy()
    everything[3, 1:] = True
    complete = np.pad(np.ones((3, 3), dtype=bool), (1, 0))
    return {
        "isolated": isolated,
        "one edge": one_edge,
        "a user with every item": everything,
        "complete": complete,
    }


@pytest.mark.parametrize("name", [*BUILT_IN_MODELS, "LightGCN", "NGCF", "SGL"])
@pytest.mark.parametrize("graph", make_degenerate_graphs())
def test_degenerate_graphs_give_finite_gradients_and_scores(name, graph):
    pairs = make_degenerate_graphs()[graph]
    model = (
        ModelHarness(name, make_prepared_data(pairs, side_information=graph == "isolated"))
        .build_model()
        .train()
    )
    users, items = torch.tensor(np.argwhere(pairs)).T
    run_steps(model, 2 * [Interaction({"user_id": users, "item_id": items, "neg_item_id": items % 3 + 1})])
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert score_all(model.eval()).isfinite().all()


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_a_graph_with_no_edges_can_be_scored(name):
    harness = copy.copy(get_harness(name))
    dataset = copy.copy(harness.train.dataset)
    dataset.prepared = make_prepared_data(np.zeros((dataset.user_num, dataset.item_num), dtype=bool))
    assert score_all(BUILT_IN_MODELS[name](harness.config, dataset).eval()).isfinite().all()


class MaxTensorSizeMode(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        dense = [
            leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.layout == torch.strided
        ]
        self.size = max([self.size, *(tensor.numel() for tensor in dense)])
        return result


@pytest.mark.parametrize(
    "name",
    [*(name for name in BUILT_IN_MODELS if name not in DEFAULT_REPEAT_MODELS), "LightGCN", "NGCF", "SGL"],
)
def test_no_tensor_is_as_large_as_edges_times_width(name):
    # So dense that 8 elements per edge exceed any per-node tensor.
    pairs = make_random_pairs(300, 300, 0.8)
    # The ranker's inputs grow with its candidate sets, which are bounded, and not with the edges.
    settings = {"candidates": 10, "embeddings_below": None} if name == "H2OPlus" else {}
    harness, nodes = (
        ModelHarness(name, make_prepared_data(pairs, side_information=True), **settings),
        torch.arange(1, 33),
    )
    with MaxTensorSizeMode() as largest:
        model = harness.build_model().train()
        compute_loss(
            model, Interaction({"user_id": nodes, "item_id": nodes, "neg_item_id": nodes + 1})
        ).backward()
        model.get_scorer()
    assert pairs.sum() <= largest.size < 8 * pairs.sum()


@pytest.mark.parametrize("name", MODELS)
def test_cpu_and_gpu_agree(name, gpu):
    # NGCF's dropout is drawn for fewer nodes on a CPU.
    # Training H2OPlus's ranker magnifies rounding, so test_h2oplus_sources.py compares it between devices.
    settings = {"NGCF": {"message_dropout": 0}, "H2OPlus": {"candidates": 0}}.get(name)
    harness = ModelHarness(name, **settings) if settings else copy.copy(get_harness(name))
    harness.config = copy.deepcopy(harness.config)

    def compute_outputs(device):
        batch, harness.config["device"] = harness.batch.to(device), device
        model = harness.build_model().to(device)
        values = [score_all(model.eval(), device)]
        if name in TRAINED_MODELS:
            set_seed()
            loss = compute_loss(model.train(), batch)
            values += [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
        assert {tensor.device for tensor in values} == {device}
        return [tensor.cpu() for tensor in values]

    with HostRandomMode():
        assert_close(compute_outputs(gpu), compute_outputs(torch.device("cpu")), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["H2OGNN", "CoHet4Rec"])
def test_chunking_does_not_change_the_loss_or_the_gradients(name, monkeypatch):
    harness = get_harness(name)
    model, batch = harness.build_model(), harness.batch

    def compute_step():
        set_seed()
        loss = compute_loss(model.train(), batch)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]

    expected = compute_step()
    monkeypatch.setattr(chunks, "MAX_UNCHUNKED_ELEMENTS", 0)
    monkeypatch.setattr(chunks, "get_chunk_size", lambda *_: 35)
    assert_close(compute_step(), expected, rtol=1e-3, atol=1e-5)

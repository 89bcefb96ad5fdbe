"""The step loop does not synchronise with a GPU, and gives the same results there as on a CPU."""

import threading
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from model_helpers import ModelHarness, get_fast_settings, make_prepared_data, make_random_pairs, set_seed
from recbole.data.interaction import Interaction
from simulated_gpu import DEVICE, simulated_gpu
from torch.testing import assert_close

from recbole_h2o.errors import UserError
from recbole_h2o.models.registry import GRAPH_MODELS, import_graph_model
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.training.device_batches import can_draw_on_device, iter_device_batches
from recbole_h2o.training.loaders import NegativeSampler
from recbole_h2o.training.step_loop import StepTrainer

CPU = torch.device("cpu")
GRADIENT_MODELS = [
    *(name for name in GRAPH_MODELS if import_graph_model(name).overrides_method("loss")),
    "LightGCN",
    "NGCF",
    "SGL",
    "BPR",
]
STEP_COUNT = 3


@cache
def get_short_epoch_harness(name):
    return ModelHarness(name, train_batch_size=1, max_steps_per_epoch=STEP_COUNT)


def build_trainer(device, harness):
    harness.config["device"] = device
    trainer = StepTrainer(harness.config, harness.build_model().to(device))
    trainer.tensorboard.close()
    return trainer


def train_epoch(trainer, harness):
    set_seed()
    return trainer._train_epoch(harness.train, 0)


def add_step_hook(trainer, action):
    trainer.optimizer.register_step_post_hook(lambda *_: action())


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_a_step_has_fixed_shapes_and_never_synchronises_or_copies(name, gpu, simulation, monkeypatch):
    harness, copies, operation_counts = get_short_epoch_harness(name), [], []
    trainer = build_trainer(gpu, harness)
    # Batches of one size, with different contents.
    shuffle_indices = harness.train.shuffle_indices

    def shuffle_equal_batches(device):
        batches = shuffle_indices(device)
        return [indices[: len(batches[-1])] for indices in batches]

    monkeypatch.setattr(harness.train, "shuffle_indices", shuffle_equal_batches)
    # The first step sets up the optimizer and CUDA's libraries, and the loss is read after the last.
    modes = iter([*["error"] * (STEP_COUNT - 1), "default"])
    add_step_hook(trainer, lambda: torch.cuda.set_sync_debug_mode(next(modes)))
    add_step_hook(trainer, lambda: copies.append(simulation and simulation.copies))
    add_step_hook(trainer, lambda: operation_counts.append(simulation and len(simulation.operations)))
    try:
        assert np.isfinite(train_epoch(trainer, harness))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(copies) == STEP_COUNT
    if simulation and can_draw_on_device(harness.train, trainer.model):
        second_step, third_step = (
            simulation.operations[start:end] for start, end in pairwise(operation_counts)
        )
        assert second_step == third_step != [] and copies[-1] == copies[0]
    elif simulation:  # One copy for each dtype of a `plan`.
        assert trainer.model.network.overrides_method("plan")
        assert 1 <= (copies[-1] - copies[0]) / (STEP_COUNT - 1) <= 3


@pytest.mark.parametrize(
    "operation",
    [
        lambda on_device: on_device.sum().item(),
        lambda on_device: on_device.cpu(),
        lambda on_device: on_device.unique(),
        lambda on_device: on_device[on_device > 1],
        lambda on_device: on_device[torch.tensor([0])],
        lambda on_device: Interaction({"user_id": torch.arange(3)}).to(DEVICE),
    ],
)
def test_the_simulation_records_each_type_of_synchronisation(operation):
    with simulated_gpu() as traffic:
        operation(torch.arange(4, device=DEVICE))
    assert len(traffic.waits) == 1


@pytest.mark.parametrize(
    "operation",
    [
        lambda on_device, on_host: on_device + on_host,
        lambda on_device, on_host: torch.cat([on_host, on_device]),
        lambda on_device, on_host: on_host[on_device],
        lambda on_device, on_host: on_device.index_put((on_device,), on_host),
        lambda on_device, on_host: on_device.numpy(),
    ],
)
def test_the_simulation_rejects_operations_that_mix_devices(operation):
    with simulated_gpu(), pytest.raises((AssertionError, RuntimeError), match=r"mixes devices|\.numpy"):
        operation(torch.arange(4, device=DEVICE), torch.arange(4))


@pytest.mark.parametrize("name", ["H2OGNN", "H2OPlus", "CoHet4Rec", "LightGCN", "NGCF", "SGL"])
def test_a_device_gives_the_same_losses_and_gradients_as_the_cpu(name, monkeypatch):
    monkeypatch.setattr(
        NegativeSampler, "_draw_uniforms", lambda _, count, device: torch.rand(count, device=device)
    )
    # NGCF's dropout is drawn for fewer nodes on a CPU.
    settings = {"message_dropout": 0} if name == "NGCF" else get_fast_settings(name)
    harness = ModelHarness(name, train_batch_size=1, max_steps_per_epoch=2, learner="sgd", **settings)

    def compute_loss_and_gradients(device):
        trainer = build_trainer(device, harness)
        return train_epoch(trainer, harness), [weights.grad.cpu() for weights in trainer.model.parameters()]

    expected = compute_loss_and_gradients(CPU)
    with simulated_gpu():
        assert_close(compute_loss_and_gradients(DEVICE), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["H2OGNN", "H2OPlus", "BPR"])
def test_batches_after_the_first_do_not_consume_the_global_random_state(name):
    harness = get_short_epoch_harness(name)
    batches = iter_device_batches(harness.train, build_trainer(CPU, harness).model, CPU)
    next(batches)
    set_seed()
    expected = np.random.random(), torch.rand(1)
    set_seed()
    assert len(list(batches)) == STEP_COUNT - 1
    assert (np.random.random(), torch.rand(1)) == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_batches_are_prefetched_in_a_thread_unless_negative_sampling_is_dynamic(dynamic, monkeypatch):
    sampling = {"distribution": "uniform", "sample_num": 1, "dynamic": dynamic, "candidate_num": 2}
    harness, threads = ModelHarness("BPR", train_neg_sample_args=sampling), set()
    monkeypatch.setattr(
        harness.train, "_neg_sampling", lambda rows: threads.add(threading.current_thread()) or rows
    )
    with simulated_gpu():
        list(iter_device_batches(harness.train, build_trainer(DEVICE, harness).model, DEVICE))
    assert [thread is threading.current_thread() for thread in threads] == [dynamic]


def test_a_user_with_every_item_is_rejected_on_a_device():
    pairs = make_random_pairs(6, 6)
    pairs[2, 1:] = True
    harness = ModelHarness("BPR", make_prepared_data(pairs))
    with simulated_gpu(), pytest.raises(UserError, match="has every item"):
        train_epoch(build_trainer(DEVICE, harness), harness)


@pytest.mark.parametrize("name", ["BPR", "NeuMF"])
@pytest.mark.parametrize("distribution", ["uniform", "popularity"])
def test_a_device_draws_each_interaction_once_with_negatives_that_its_user_lacks(name, distribution, gpu):
    pairs = make_random_pairs(9, 12, density=0.7)
    sampling = {"distribution": distribution, "sample_num": 2}
    loader = ModelHarness(
        name, make_prepared_data(pairs), train_batch_size=60, train_neg_sample_args=sampling
    ).train
    batches = [loader.build_batch(indices).interaction for indices in loader.shuffle_indices(gpu)]
    assert {column.device for batch in batches for column in batch.values()} == {gpu}
    columns = {field: torch.cat([batch[field] for batch in batches]).cpu().numpy() for field in batches[0]}
    users, items, counts = columns["user_id"], columns["item_id"], np.zeros(pairs.shape)
    if name == "BPR":
        np.add.at(counts, (users, items), 0.5)
        assert columns["neg_item_id"].all() and not pairs[users, columns["neg_item_id"]].any()
    else:
        np.add.at(counts, (users, items), columns["label"])
        assert (
            items.all() and (pairs[users, items] == columns["label"]).all() and len(items) == 3 * pairs.sum()
        )
    assert (counts == pairs).all()


def test_an_epoch_returns_the_sum_of_each_term_of_a_tuple_loss():
    harness = get_short_epoch_harness("BPR")
    expected, trainer = train_epoch(build_trainer(CPU, harness), harness), build_trainer(CPU, harness)
    calculate_loss = trainer.model.calculate_loss
    trainer.model.calculate_loss = lambda batch: (0.25 * (loss := calculate_loss(batch)), 0.75 * loss)
    assert train_epoch(trainer, harness) == pytest.approx((0.25 * expected, 0.75 * expected))


def test_nested_tensors_move_to_the_device_in_one_copy_for_each_dtype():
    table = torch.arange(6).view(2, 3)
    nested = {"a": [table.T, table[:0], torch.tensor(0.5)], "b": (None, 7, torch.rand(2), table, table)}
    with simulated_gpu() as traffic:
        moved = move_to_device(nested, DEVICE)
        assert (traffic.waits, traffic.copies) == ([], 2) and all(tensor.is_meta for tensor in moved["a"])
        returned = {
            "a": [tensor.cpu() for tensor in moved["a"]],
            "b": (*moved["b"][:2], *(tensor.cpu() for tensor in moved["b"][2:])),
        }
    assert_close(returned, nested)

"""Sweeps with many workers and GPUs, simulated with no Ray running."""

import random
import statistics
from collections import Counter
from pathlib import Path

import optuna
import pytest
import ray
from sweep_helpers import UNIT_SPACE, create_controller, simulate_search, simulate_trial

from recbole_h2o.tuning.driver import _Searcher
from recbole_h2o.tuning.nodes import ResourceAllocation, allocate_resources, compute_gpu_fractions
from recbole_h2o.tuning.options import Plan, Resources
from recbole_h2o.tuning.outputs import read_trial_count, write_outputs
from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.sweep import _warn_about_idle_workers


def start_trials(searcher):
    """Return the configs that Tune would start now."""
    configs = []
    while isinstance(config := searcher.suggest(""), dict):
        configs.append(config)
    return configs


def simulate_sweep(plan, worker_count, **settings):
    """End the running trials in random order. Return the state and the peak concurrency."""
    controller, rng, peak_concurrency = create_controller(plan, **settings), random.Random(0), 0
    searcher = _Searcher(controller, ResourceAllocation(worker_count, 1, 0))
    while start_trials(searcher) or controller.running_numbers:
        peak_concurrency = max(peak_concurrency, len(controller.running_numbers))
        trial = controller.state.trials[rng.choice(sorted(controller.running_numbers))]
        simulate_trial(controller, trial, [-abs(trial.params["x"] - 0.8)])
    return controller.state, peak_concurrency


def set_nodes(monkeypatch, *node_sizes):
    nodes = [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in node_sizes]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)


def allocate_best_fit(fractions, gpu_count):
    """Return each GPU's run count under Ray's rule: a request takes the fullest GPU that has capacity."""
    free_fractions, loads = [1.0] * gpu_count, [0] * gpu_count
    for fraction in fractions:
        _, index = min((free, index) for index, free in enumerate(free_fractions) if free > fraction - 1e-9)
        free_fractions[index] -= fraction
        loads[index] += 1
    return sorted(loads)


@pytest.mark.parametrize(("worker_count", "default_x"), [(4, 0.1), (16, 0.1), (24, 0.1), (128, 7.0)])
def test_tpe_suggests_two_thirds_of_a_default_sweep_from_results(worker_count, default_x, monkeypatch):
    modelled_trials, sample = set(), optuna.samplers.TPESampler._sample

    def record_sample(sampler, study, trial, *args, **options):
        modelled_trials.add(trial.number)
        return sample(sampler, study, trial, *args, **options)

    monkeypatch.setattr(optuna.samplers.TPESampler, "_sample", record_sample)
    state, peak_concurrency = simulate_sweep(Plan(), worker_count, x=default_x)
    assert Counter(trial.status for trial in state.trials) == {"completed": 30}
    assert (len(modelled_trials), peak_concurrency) == (20, min(worker_count, 10))
    # Uniform samples would have a median distance of 0.3.
    assert statistics.median(abs(trial.params["x"] - 0.8) for trial in state.trials[10:]) < 0.2


@pytest.mark.parametrize("plan", [Plan(search="random"), Plan(trials=72), Plan(time_budget=1000)])
def test_all_workers_start_if_tpe_does_not_limit_concurrency(plan, caplog):
    allocation = ResourceAllocation(24, 1, 0)
    assert len(start_trials(_Searcher(create_controller(plan), allocation))) == 24
    _warn_about_idle_workers(plan, allocation)
    assert not caplog.text


def test_a_sweep_with_idle_workers_names_the_trial_count_that_uses_them(caplog):
    _warn_about_idle_workers(Plan(), ResourceAllocation(24, 1, 0))
    assert "at most 10 of 30 trials" in caplog.text and "give 72 trials" in caplog.text


@pytest.mark.parametrize("gpu_count", [1, 2, 4, 8])
def test_gpu_loads_differ_by_at_most_one_for_every_worker_count(gpu_count, monkeypatch):
    set_nodes(monkeypatch, (64, gpu_count))
    for worker_count in range(1, 4 * gpu_count + 1):
        allocation = allocate_resources(Resources(workers=worker_count), use_gpu=True)
        loads = allocate_best_fit(compute_gpu_fractions(allocation, allocation.worker_count), gpu_count)
        assert sum(loads) == worker_count and loads[-1] - loads[0] <= 1


@pytest.mark.parametrize(
    ("cpu_count", "resources", "plan", "space", "expected_loads"),
    [
        (64, Resources(workers=4), Plan(), UNIT_SPACE, [1, 1, 1, 1]),
        (64, Resources(workers=4, gpus_per_trial=0.5), Plan(), UNIT_SPACE, [1, 1, 1, 1]),
        (4, Resources(), Plan(), UNIT_SPACE, [1, 1, 1, 1]),
        (4, Resources(workers=24), Plan(), UNIT_SPACE, [1, 1, 1, 1]),
        (64, Resources(), Plan(trials=4), UNIT_SPACE, [1, 1, 1, 1]),
        (64, Resources(), Plan(search="grid"), {"y": Dimension("int", [1, 4])}, [1, 1, 1, 1]),
        (64, Resources(), Plan(), UNIT_SPACE, [2, 2, 3, 3]),
        (64, Resources("auto", workers=4, gpus_per_trial=0.25), Plan(), UNIT_SPACE, [0, 0, 0, 4]),
    ],
)
def test_trials_spread_over_four_gpus(cpu_count, resources, plan, space, expected_loads, monkeypatch):
    set_nodes(monkeypatch, (cpu_count, 4))
    controller = create_controller(plan, space)
    searcher = _Searcher(controller, allocate_resources(resources, use_gpu=True))
    configs = start_trials(searcher)
    assert allocate_best_fit([config["resources"]["GPU"] for config in configs], 4) == expected_loads


def test_a_new_trial_reserves_the_fraction_that_the_ended_one_released(monkeypatch):
    set_nodes(monkeypatch, (64, 4))
    controller = create_controller(Plan(search="random"))
    searcher = _Searcher(controller, allocate_resources(Resources(workers=6), use_gpu=True))
    for config in start_trials(searcher):
        simulate_trial(controller, controller.state.trials[config["number"]], [1])
        assert [successor["resources"] for successor in start_trials(searcher)] == [config["resources"]]


def create_measuring_searcher(resources):
    allocation = allocate_resources(resources, use_gpu=True, reports_memory=True)
    return _Searcher(create_controller(Plan(search="random")), allocation)


@pytest.mark.parametrize(
    ("cpu_count", "peak_gib", "expected_loads"),
    [(64, 1, [8, 8]), (6, 1, [3, 3]), (64, 10, [5, 5]), (64, 20, [2, 2]), (64, 70, [1, 1])],
)
def test_measured_memory_and_cores_limit_the_trials_on_each_gpu(
    cpu_count, peak_gib, expected_loads, monkeypatch
):
    set_nodes(monkeypatch, (cpu_count, 2))
    searcher = create_measuring_searcher(Resources())
    (first_config,) = start_trials(searcher)
    searcher.gpu_sharing.record_memory((peak_gib * 2**30, 80 * 2**30))
    fractions = [config["resources"]["GPU"] for config in [first_config, *start_trials(searcher)]]
    assert allocate_best_fit(fractions, 2) == expected_loads


def test_a_larger_peak_lowers_the_concurrency_and_other_trials_memory_does_not(monkeypatch):
    set_nodes(monkeypatch, (64, 1))
    gpu_sharing, concurrencies = create_measuring_searcher(Resources()).gpu_sharing, []
    for peak_gib, available_gib in [(10, 80), (10, 20), (20, 30), (1, 80)]:
        gpu_sharing.record_memory((peak_gib * 2**30, available_gib * 2**30))
        concurrencies.append(gpu_sharing.concurrency)
    assert concurrencies == [5, 5, 2, 2]


@pytest.mark.parametrize("resources", [Resources(gpus_per_trial=0.5), Resources(workers=2)])
def test_trials_start_together_with_an_explicit_fraction_or_a_gpu_each(resources, monkeypatch):
    set_nodes(monkeypatch, (64, 2))
    assert len(start_trials(create_measuring_searcher(resources))) == (resources.workers or 4)


def test_gpu_fractions_respect_the_cores_of_each_node(monkeypatch):
    set_nodes(monkeypatch, (8, 0), (2, 4), (16, 1))
    allocation = allocate_resources(Resources("auto"), use_gpu=True)
    assert compute_gpu_fractions(allocation, allocation.worker_count) == [1, 1, 0.25, 0.25, 0.25, 0.25]


def test_best_yaml_counts_only_the_trials_that_ran():
    simulate_search(create_controller(Plan(trials=3)), lambda params: params["x"])
    controller = create_controller(Plan(trials=5))
    simulate_trial(controller, controller.start_next_trial(), [0.5], finish=False)
    controller.start_next_trial()
    write_outputs(controller.state, Path())
    header, settings = Path("best.yaml").read_text().split("\n", 1)
    assert (header, read_trial_count(Path("best.yaml"))) == ("# tuning_trials: 4", 4)
    Path("best.yaml").write_text(settings)
    assert read_trial_count(Path("best.yaml")) is None

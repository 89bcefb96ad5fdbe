"""Pruning, on synthetic learning curves."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.tune.schedulers import ASHAScheduler
from sweep_helpers import complete_two_trials, create_controller, make_linear_curve, simulate_trial

from recbole_h2o.tuning.options import Plan


@pytest.mark.parametrize(
    ("grace", "lead_epochs", "rung"), [(None, 0, 5), (None, 5, 15), (None, 20, 45), (8, 0, 8)]
)
def test_a_trial_is_pruned_at_the_first_rung_where_it_is_below_the_cutoff(grace, lead_epochs, rung):
    controller = complete_two_trials(make_linear_curve(1, ramp_epochs=60), Plan(grace_epochs=grace))
    trial = simulate_trial(controller, controller.start_next_trial(), [(lead_epochs + 1) / 60] * 60)
    assert (trial.status, trial.epochs) == ("pruned", rung)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sweep_that_is_resumed_after_every_trial_prunes_the_same_trials(sign):
    def simulate_epoch_counts(should_resume):
        Path("sweep.json").unlink(missing_ok=True)
        controller, rng = create_controller(Plan(trials=20), valid_metric_bigger=sign > 0), random.Random(0)
        while trial := controller.start_next_trial():
            simulate_trial(controller, trial, make_linear_curve(sign * rng.random(), rng.randint(5, 60)))
            controller = (
                create_controller(Plan(trials=20), valid_metric_bigger=sign > 0)
                if should_resume
                else controller
            )
        return [trial.epochs for trial in controller.state.trials]

    assert simulate_epoch_counts(should_resume=True) == (
        expected := simulate_epoch_counts(should_resume=False)
    )
    assert {5, 15, 60} <= set(expected)


def test_a_resumed_sweep_keeps_its_cutoffs_with_a_large_eval_step():
    def passes_rungs(controller, max_score):
        trial = controller.start_next_trial()
        return all(
            controller.handle_report(trial, {"scores": [(epoch, max_score * epoch)], "seconds": 0})
            for epoch in (10, 20)
        )

    controller = create_controller(Plan(), eval_step=10)
    assert passes_rungs(controller, 1) and passes_rungs(controller, 1)
    controller.handle_report(
        controller.state.trials[1], {"scores": [(10, 10), (20, 20)], "seconds": 0, "status": "completed"}
    )
    resumed = create_controller(Plan(), eval_step=10)
    resumed.start_next_trial()
    trial = resumed.start_next_trial()
    assert resumed.handle_report(trial, {"scores": [(10, 11)], "seconds": 0})
    assert not resumed.handle_report(trial, {"scores": [(20, 15)], "seconds": 0})


def test_no_trial_is_pruned_with_pruning_disabled_or_in_its_last_epoch():
    for plan, epochs in [(Plan(prune=False), 60), (Plan(), 5)]:
        Path("sweep.json").unlink(missing_ok=True)
        controller = complete_two_trials(make_linear_curve(1, epochs=epochs), plan, epochs=epochs)
        assert (
            simulate_trial(
                controller, controller.start_next_trial(), make_linear_curve(0.5, epochs=epochs)
            ).status
            == "completed"
        )


def test_trial_zero_is_never_pruned():
    controller = create_controller(Plan(grace_epochs=2))
    default_trial, other_trial = controller.start_next_trial(), controller.start_next_trial()
    simulate_trial(controller, other_trial, make_linear_curve(1))
    assert simulate_trial(controller, default_trial, make_linear_curve(0.1)).status == "completed"


def test_trial_zero_does_not_count_towards_a_cutoff():
    controller = create_controller(Plan())
    simulate_trial(controller, controller.start_next_trial(), make_linear_curve(1, ramp_epochs=2))
    assert (
        simulate_trial(controller, controller.start_next_trial(), make_linear_curve(2, ramp_epochs=60))
        is controller.state.best_trial
    )


def test_one_bad_epoch_at_a_rung_does_not_prune_a_trial():
    controller = complete_two_trials(make_linear_curve(1))
    curve = make_linear_curve(1.5)
    curve[4] = curve[14] = 0.0
    assert simulate_trial(controller, controller.start_next_trial(), curve).status == "completed"


def test_an_early_stopped_trial_can_be_the_best():
    controller = complete_two_trials(make_linear_curve(1))
    trial = simulate_trial(
        controller, controller.start_next_trial(), make_linear_curve(2, ramp_epochs=2, epochs=4)
    )
    assert controller.state.best_trial is trial


def test_a_diverged_trial_counts_neither_as_the_best_nor_towards_a_cutoff():
    controller = complete_two_trials(make_linear_curve(1))
    diverged_trial = simulate_trial(
        controller, controller.start_next_trial(), make_linear_curve(9), finish=False
    )
    controller.handle_report(
        diverged_trial, {"scores": [], "seconds": 0, "status": "diverged", "error": "NaN"}
    )
    assert (
        simulate_trial(controller, controller.start_next_trial(), make_linear_curve(1.5))
        is controller.state.best_trial
    )


@pytest.mark.parametrize(("grace_epochs", "eval_step"), [(5, 1), (1, 1), (2, 3), (5, 20)])
def test_decisions_equal_those_of_tunes_asha_scheduler(grace_epochs, eval_step):
    """Four trials run concurrently and report in random order. Rounding makes some scores tie."""
    controller = create_controller(
        Plan(trials=40, search="random", prune=True, grace_epochs=grace_epochs), eval_step=eval_step
    )
    reference = ASHAScheduler(
        "epoch",
        "score",
        "max",
        max_t=100,
        grace_period=grace_epochs,
        reduction_factor=3,
        stop_last_trials=False,
    )
    simulate_trial(controller, controller.start_next_trial(), [1])
    rng = random.Random(0)
    while True:
        while len(controller.running_numbers) < 4 and (trial := controller.start_next_trial()):
            reference.on_trial_add(None, SimpleNamespace(trial_id=trial.number))
        if not controller.running_numbers:
            break
        trial = controller.state.trials[rng.choice(sorted(controller.running_numbers))]
        epoch = trial.epochs + eval_step
        scores = [(epoch, round(trial.params["x"] + rng.random() * epoch / 50, 1))]
        continues = controller.handle_report(trial, {"scores": scores, "seconds": 0})
        result = {"epoch": epoch, "score": trial.score}
        assert continues == (
            reference.on_trial_result(None, SimpleNamespace(trial_id=trial.number), result) == "CONTINUE"
        )
        if continues and epoch >= 60:
            controller.handle_report(trial, {"scores": [], "seconds": 0, "status": "unfinished"})
    assert 20 < sum(trial.status == "pruned" for trial in controller.state.trials) < 39


def test_a_trial_that_repeats_an_epoch_after_resuming_is_not_compared_again():
    controller = complete_two_trials([1] * 6)
    trial = simulate_trial(controller, controller.start_next_trial(), [2] * 5, finish=False)
    simulate_trial(controller, controller.start_next_trial(), [9] * 6)
    assert controller.handle_report(trial, {"scores": [(5, 2)], "seconds": 0})

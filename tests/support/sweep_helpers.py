"""Sweeps on synthetic learning curves, with no Ray instance."""

from pathlib import Path

from recbole_h2o.tuning.controller import TrialController
from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.state import SweepState

SETTINGS = {"model": "M", "dataset": "<script>d", "protocol": "full", "valid_metric": "NDCG@10"}
SETTINGS |= {"valid_metric_bigger": True, "epochs": 100, "eval_step": 1, "x": 0.1, "y": 1}
UNIT_SPACE = {"x": Dimension("uniform", [0, 1])}


def create_state(plan, **settings):
    search = {
        "method": plan.search,
        "prune": plan.is_pruning_enabled,
        "grace_epochs": plan.grace_epochs,
        "seed": plan.seed,
    }
    return SweepState(
        settings=SETTINGS | settings, space={}, search=search, data_fingerprint="d", code_fingerprint="c"
    )


def create_controller(plan, space=UNIT_SPACE, **settings):
    return TrialController(
        create_state(plan, **settings).resume_from(Path()), space, plan, Path.cwd(), lambda *args: None
    )


def simulate_trial(controller, trial, curve, finish=True):
    """Report the scores of `curve` as a worker does, until `controller` stops `trial`."""
    scores = list(enumerate(curve, 1))
    if all(controller.handle_report(trial, {"scores": [score], "seconds": 0}) for score in scores) and finish:
        controller.handle_report(trial, {"scores": scores, "seconds": 0, "status": "completed"})
    return trial


def simulate_search(controller, compute_score):
    while trial := controller.start_next_trial():
        simulate_trial(controller, trial, [compute_score(trial.params)])
    return controller.state


def make_linear_curve(max_score, ramp_epochs=10, epochs=60):
    return [max_score * min(epoch / ramp_epochs, 1) for epoch in range(1, epochs + 1)]


def complete_two_trials(curve, plan=None, **settings):
    """Return a controller whose trials 0 and 1 have completed with the scores of `curve`."""
    controller = create_controller(plan or Plan(), **settings)
    for _ in range(2):
        simulate_trial(controller, controller.start_next_trial(), curve)
    return controller

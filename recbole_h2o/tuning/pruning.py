"""Asynchronous successive halving (ASHA), with the decisions of Ray Tune's `ASHAScheduler`.

That scheduler keeps its rungs in memory and has no interface for restoring them or for removing a failed
trial. Here the decision is a function of the sweep's state, so it needs neither.
"""

import math

import numpy as np

from recbole_h2o.tuning.options import DEFAULT_GRACE_EPOCHS
from recbole_h2o.tuning.state import SweepState, Trial

REDUCTION_FACTOR = 3


def should_prune(
    state: SweepState, trial: Trial, previous_epoch: int, reduction_factor: int = REDUCTION_FACTOR
) -> bool:
    """Return whether `trial` has passed a rung since `previous_epoch` with a score below the rung's cutoff.

    Scores are the best so far, so one bad epoch prunes no trial. Trial 0 is not pruned and does not count
    towards a cutoff, because poor default settings often improve fastest in the first epochs.
    """
    rung = state.search["grace_epochs"] or DEFAULT_GRACE_EPOCHS
    while rung * reduction_factor <= trial.epochs:
        rung *= reduction_factor
    if trial.number == 0 or not previous_epoch < rung <= trial.epochs < state.settings["epochs"]:
        return False
    validation_epoch = math.ceil(rung / state.settings["eval_step"]) * state.settings["eval_step"]
    scores = [
        other.get_best_score_until(validation_epoch)
        for other in state.trials[1:]
        if other is not trial and other.epochs >= rung and not other.has_failed
    ]
    objectives = [state.get_objective(score) for score in scores if score is not None]
    cutoff = np.percentile(objectives, (1 - 1 / reduction_factor) * 100) if objectives else -math.inf
    return bool(state.get_objective(trial.score) < cutoff)

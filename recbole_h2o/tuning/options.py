"""The options of a sweep. This module has no slow imports, so commands can validate arguments at once."""

import math
from dataclasses import dataclass
from pathlib import Path

from recbole_h2o.errors import UserError, make_unknown_name_error

DEFAULT_TRIALS = 30
DEFAULT_GRACE_EPOCHS = 5
TPE_STARTUP_TRIALS = 8
MIN_TPE_BATCH_COUNT = 3
SEARCH_METHODS = ("tpe", "random", "grid")


@dataclass(frozen=True)
class Resources:
    """The cluster that runs the trials, and the resources of each trial."""

    address: str | None = None  # of an existing cluster
    workers: int | None = None  # concurrent trials; by default, as many as fit
    cpus_per_trial: int = 1
    gpus_per_trial: float | None = None  # by default, from measured memory in a sweep, and otherwise 0.25

    def __post_init__(self) -> None:
        _validate_positive(workers=self.workers, cpus_per_trial=self.cpus_per_trial)
        if self.gpus_per_trial not in (None, 0) and not 0.01 <= (self.gpus_per_trial or 0) <= 1:
            raise UserError("--gpus-per-trial must be 0, or from 0.01 to 1: a trial trains on one device.")


@dataclass(frozen=True)
class Plan:
    """The search space, search method and budget of a sweep."""

    space: str | Path | None = None  # by default, the model's
    trials: int | None = None  # by default DEFAULT_TRIALS, the full grid, or as many as the time allows
    time_budget: float | None = None  # seconds
    search: str = "tpe"
    prune: bool | None = None  # by default, with TPE only
    grace_epochs: int | None = None
    seed: int = 0
    fixed: tuple[str, ...] = ()  # settings that keep their value although the space has them

    def __post_init__(self) -> None:
        if self.search not in SEARCH_METHODS:
            raise make_unknown_name_error("search", self.search, SEARCH_METHODS)
        _validate_positive(trials=self.trials, time_budget=self.time_budget, grace_epochs=self.grace_epochs)
        if self.grace_epochs and not self.is_pruning_enabled:
            raise UserError("--grace-epochs sets the epoch at which pruning starts, so it needs --prune.")

    @property
    def is_pruning_enabled(self) -> bool:
        return self.search == "tpe" if self.prune is None else self.prune

    @property
    def max_trials(self) -> float:
        return self.trials or (math.inf if self.search == "grid" or self.time_budget else DEFAULT_TRIALS)

    @property
    def max_batch_size(self) -> float:
        """The limit on trials that are suggested without each other's results, and so on concurrency.

        TPE learns from ended trials only, so a sweep that started all its trials at once would be a random
        search. With no limit on the trial count, an idle worker would save nothing for later.
        """
        if self.search != "tpe" or math.isinf(self.max_trials):
            return math.inf
        # Trial 0 is extra, since it may be outside the space.
        return max(TPE_STARTUP_TRIALS + 1, self.max_trials // MIN_TPE_BATCH_COUNT)


def _validate_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value}.")

"""Trial scheduling: which trial starts, which stops, and when the sweep's state is saved."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any

from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.outputs import write_trials_table
from recbole_h2o.tuning.pruning import should_prune
from recbole_h2o.tuning.retries import RetryableFailure, RetryCounter
from recbole_h2o.tuning.sampling import count_points, is_tpe_ready, suggest_params
from recbole_h2o.tuning.space import Space
from recbole_h2o.tuning.state import SweepState, Trial, TrialStatus, get_trial_directory

_SAVE_INTERVAL_SECONDS = 2

TrialCallback = Callable[[SweepState, Trial], None]


class TrialController:
    """The state machine of a running sweep. It updates `state` and saves it in `directory`."""

    def __init__(
        self, state: SweepState, space: Space, plan: Plan, directory: Path, on_trial_update: TrialCallback
    ) -> None:
        self.state, self._space, self._plan, self.directory = state, space, plan, directory
        self._on_trial_update = on_trial_update
        self._pending = [trial for trial in state.trials if trial.status == "unfinished"]
        self._is_space_exhausted = False
        self._last_clock_time = self._last_save_time = time.monotonic()
        # The limit applies until every trial that `handle_abort` interrupted has ended.
        self._interrupted: list[Trial] = []
        self._concurrency_limit = math.inf
        self._awaited_trials: list[Trial] = []  # those named in the last message about the time budget
        self.running_numbers: set[int] = set()
        self.retry_counters: defaultdict[int, RetryCounter] = defaultdict(RetryCounter)

    def start_clock(self) -> None:
        """Count the time from now on towards the time budget."""
        self._last_clock_time = time.monotonic()

    def check_time_budget(self) -> None:
        """Once the time budget has ended, log the trials that the sweep waits for, whenever they change."""
        self._update_clock()
        if not self._is_over_time_budget:
            return
        unfinished = [trial for trial in self.state.trials if trial.status == "unfinished"]
        running = [trial for trial in unfinished if trial.number in self.running_numbers]
        awaited = list(filter(self._is_exempt_from_time_budget, unfinished)) or running
        if awaited and any(trial not in self._awaited_trials for trial in awaited):
            self._awaited_trials = awaited
            getLogger().warning(
                f"The time budget of {self._plan.time_budget:g} s has ended. Waiting for "
                f"{'; '.join(map(self._describe_awaited_trial, awaited))}. "
                "Ctrl-C stops now, and the same command resumes."
            )

    def _describe_awaited_trial(self, trial: Trial) -> str:
        if not self._is_exempt_from_time_budget(trial):
            return f"trial {trial.number} to stop at its next validation"
        reason = "the best score so far" if trial.number else "the default settings"
        progress = f"epoch {trial.epochs} of at most {self.state.settings['epochs']}"
        return f"trial {trial.number}, which has {reason}, to complete ({progress})"

    def get_concurrency(self, worker_count: int) -> int:
        """Return how many of `worker_count` workers the remaining trials can use at once."""
        # The defaults may be outside the space.
        trial_count = min(self._plan.max_trials, count_points(self._space) + 1)
        remaining_count = len(self._pending) + max(0, trial_count - len(self.state.trials))
        return int(min(worker_count, remaining_count, self._plan.max_batch_size))

    def prepare_next_trial(self) -> bool:
        """Add a trial if none is pending and the plan allows one. Return whether a trial is pending."""
        trials = self.state.trials
        if self._is_over_time_budget:
            self._pending = [trial for trial in self._pending if self._is_exempt_from_time_budget(trial)]
        elif not self._pending and self._can_add_trial():
            params = suggest_params(self._space, self.state)
            self._is_space_exhausted = params is None
            if params is not None:
                trials.append(Trial(number=len(trials), params=params))
                self._pending.append(trials[-1])
        return bool(self._pending)

    def start_next_trial(self) -> Trial | None:
        """Mark the next pending trial as running and return it, or return None if none may start now."""
        self._interrupted = [trial for trial in self._interrupted if trial.status == "unfinished"]
        if self._interrupted and len(self.running_numbers) >= self._concurrency_limit:
            return None
        if not self.prepare_next_trial():
            return None
        trial = self._pending.pop(0)
        self.running_numbers.add(trial.number)
        self._save_state()
        return trial

    def handle_report(self, trial: Trial, report: dict[str, Any]) -> bool:
        """Record a `report` from `run_trial`, and return whether `trial` continues."""
        self._update_clock()
        if "os_error" in report:
            raise OSError(*report["os_error"])
        previous_epoch = trial.epochs
        trial.seconds += report["seconds"]
        if report.get("status") == "completed":
            trial.records, trial.epochs = [], 0  # This report has the scores of all epochs.
            trial.device = report.get("device", "")
        for epoch, score in report["scores"]:
            self.state.record_score(trial, epoch, score)
        if "status" in report:
            self._stop_trial(trial, report["status"], report.get("error", ""))
        elif self._plan.is_pruning_enabled and should_prune(self.state, trial, previous_epoch):
            self._stop_trial(trial, "pruned")
        elif self._is_over_time_budget and not self._is_exempt_from_time_budget(trial):
            self._stop_trial(trial, "unfinished")
        else:
            if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
                self._save_state()
            self._on_trial_update(self.state, trial)
        return trial.number in self.running_numbers

    def handle_failure(self, trial: Trial, failure: RetryableFailure) -> None:
        """Queue `trial` for another attempt, or record `failure` if this attempt was its last."""
        self._update_clock()
        trial.crashes += 1
        if self.retry_counters[trial.number].record_failure(failure):
            self._requeue_trial(trial)
        else:
            self._stop_trial(trial, failure.status, failure.reason)

    def handle_abort(self, failure: RetryableFailure) -> None:
        """Handle a `failure` that stopped all running trials, and whose cause may be any one of them.

        It counts against a trial only if that ran alone. Several trials are queued again at half the
        concurrency, so repeated failures isolate the trial that causes them.
        """
        trials = [self.state.trials[number] for number in sorted(self.running_numbers)]
        if len(trials) == 1:
            return self.handle_failure(trials[0], failure)
        self._update_clock()
        self._interrupted += trials
        self._concurrency_limit = len(trials) // 2
        for trial in trials:
            self._requeue_trial(trial)

    def delete_obsolete_checkpoints(self) -> None:
        """Delete the directory of every ended trial, except the best trial and those that were tested."""
        best_trial = self.state.best_trial
        for trial in self.state.trials:
            if trial.status != "unfinished" and trial is not best_trial and trial.test_result is None:
                shutil.rmtree(get_trial_directory(self.directory, trial), ignore_errors=True)

    @property
    def _is_over_time_budget(self) -> bool:
        return self._plan.time_budget is not None and self.state.seconds >= self._plan.time_budget

    def _is_exempt_from_time_budget(self, trial: Trial) -> bool:
        """Return whether `trial` is trial 0 or the best so far, which must complete to be selected."""
        objectives = [
            self.state.get_objective(other.score) for other in self.state.trials if not other.has_failed
        ]
        has_best_score = trial.score is not None and self.state.get_objective(trial.score) == max(objectives)
        return trial.number == 0 or has_best_score

    def _can_add_trial(self) -> bool:
        """Return whether a new trial is allowed. After its first batch, TPE waits for its startup trials."""
        trial_count, batch_size = len(self.state.trials), self._plan.max_batch_size
        if self._is_space_exhausted or trial_count >= self._plan.max_trials:
            return False
        return trial_count < batch_size or not self.running_numbers or is_tpe_ready(self._space, self.state)

    def _requeue_trial(self, trial: Trial) -> None:
        self._pending.append(trial)
        self._stop_trial(trial, "unfinished")

    def _stop_trial(self, trial: Trial, status: TrialStatus, error: str = "") -> None:
        self.delete_obsolete_checkpoints()  # Before `trial` counts as ended: its worker may still be writing.
        trial.status, trial.error, trial.ended_at = status, error, self.state.seconds
        self.running_numbers.discard(trial.number)
        self._save_state()
        self._on_trial_update(self.state, trial)

    def _update_clock(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self._last_clock_time
        self._last_clock_time = now

    def _save_state(self) -> None:
        self.state.save(self.directory)
        write_trials_table(self.state, self.directory)
        self._last_save_time = time.monotonic()

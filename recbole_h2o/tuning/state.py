"""sweep.json, the state of a sweep. Sampling and pruning are functions of it, so it suffices to resume.

A sweep keeps this state itself, because `Tuner.restore` repeats the trials that ended after its last
snapshot.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import merge_settings
from recbole_h2o.settings.resolving import drop_keys
from recbole_h2o.storage.files import check_format_version, write_json
from recbole_h2o.tuning.space import Dimension, Space

FORMAT_VERSION = 1
STATE_FILE = "sweep.json"

TrialStatus = Literal["unfinished", "completed", "pruned", "diverged", "out of memory", "failed"]


class Trial(BaseModel):
    number: int  # trial 0 has the default settings
    params: dict[str, Any]
    status: TrialStatus = "unfinished"
    epochs: int = 0
    records: list[tuple[int, float]] = []  # (epoch, validation score) of each new best score
    seconds: float = 0.0  # spent training and validating, without the waits for Ray
    ended_at: float = 0.0  # the value of SweepState.seconds at the trial's end
    crashes: int = 0  # attempts that ended in a RetryableFailure
    device: str = ""  # of the attempt that completed
    error: str = ""
    test_result: dict[str, float] | None = None

    @property
    def score(self) -> float | None:
        """The best validation score so far."""
        return self.records[-1][1] if self.records else None

    @property
    def has_failed(self) -> bool:
        return self.status not in ("unfinished", "completed", "pruned")

    def get_best_score_until(self, last_epoch: float) -> float | None:
        """Return the best validation score up to and including `last_epoch`, or None if there is none."""
        return next((score for epoch, score in reversed(self.records) if epoch <= last_epoch), None)


class SweepState(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # the default trial's
    space: dict[str, dict[str, list[Any]]]
    search: dict[str, Any]
    data_fingerprint: str
    code_fingerprint: str
    model_digest: str | None = None  # of a custom model's source
    given: list[str] = []  # the keys that the user set, in a file or on the command line
    placement: dict[str, Any] = {}  # `threads` and `use_gpu` of every trial
    seconds: float = 0.0  # from Ray's start to the last trial's end, summed over resumed commands
    ray_seconds: float = 0.0  # idle time of started workers, within and between trials
    trials: list[Trial] = []

    @property
    def dimensions(self) -> Space:
        return {key: Dimension(*item) for key, spec in self.space.items() for item in spec.items()}

    @property
    def metric(self) -> str:
        return self.settings["valid_metric"].lower()

    @property
    def sign(self) -> int:
        """1 if a larger validation score is better, otherwise -1."""
        return 1 if self.settings["valid_metric_bigger"] else -1

    def get_objective(self, score: float | None) -> float:
        """Return the value to maximize for the validation `score`, which is -inf for None."""
        return float("-inf") if score is None else self.sign * score

    @property
    def best_trial(self) -> Trial | None:
        """The completed trial with the best score. Of tied trials it is the earliest, such as trial 0."""
        completed = [trial for trial in self.trials if trial.status == "completed"]
        return max(completed, key=lambda trial: self.get_objective(trial.score), default=None)

    @property
    def executed_trial_count(self) -> int:
        """The number of trials that ended or reported a score. The others have only been queued."""
        return sum(trial.status != "unfinished" or trial.epochs > 0 for trial in self.trials)

    def record_score(self, trial: Trial, epoch: int, score: float) -> None:
        # A resumed trial may repeat its last epochs.
        if epoch > trial.epochs and self.get_objective(score) > self.get_objective(trial.score):
            trial.records.append((epoch, score))
        trial.epochs = max(trial.epochs, epoch)

    def get_trial_settings(self, trial: Trial, directory: Path) -> dict[str, Any]:
        """Return the complete settings of `trial`, for the sweep in `directory`."""
        output = {"checkpoint_dir": str(get_trial_directory(directory, trial))}
        return merge_settings(self.settings, self.placement, trial.params, output)

    def save(self, directory: Path) -> None:
        write_json(directory / STATE_FILE, self.model_dump())

    @classmethod
    def load(cls, directory: Path) -> "SweepState":
        path = directory / STATE_FILE
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, content.get("format_version"), FORMAT_VERSION)
            return cls.model_validate(content)
        except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError, RecursionError):
            raise UserError(f"{path} is corrupt. Choose another --out.") from None

    def resume_from(self, directory: Path, unordered_fingerprint: str | None = None) -> "SweepState":
        """Return the state stored in `directory`, which must be of the same sweep, or else `self`.

        unordered_fingerprint: that of the data without positions, which releases up to 0.5 stored.
        """
        if not (directory / STATE_FILE).exists():
            return self
        stored = self.load(directory)
        is_upgraded = stored.code_fingerprint != self.code_fingerprint
        # A dataset or a custom model may move. Its fingerprint identifies it.
        path_keys = ["data_path", *["model"] * bool(self.model_digest)]
        differences = _list_different_keys(
            drop_keys(stored.settings, path_keys), drop_keys(self.settings, path_keys), is_upgraded
        )
        differences += ["the model's code"] * (stored.model_digest != self.model_digest)
        differences += [
            field for field in ("space", "search") if getattr(stored, field) != getattr(self, field)
        ]
        if stored.data_fingerprint not in (self.data_fingerprint, is_upgraded and unordered_fingerprint):
            differences.append("data")
        # The upgrade itself may have changed a default or a space.
        if differences and is_upgraded:
            raise make_version_mismatch_error(directory, differences)
        if differences:
            raise make_sweep_mismatch_error(directory, differences)
        if not is_upgraded:
            stored.settings, stored.given = self.settings, self.given
        return stored


def _list_different_keys(old: dict[str, Any], new: dict[str, Any], shared_keys_only: bool) -> list[str]:
    """Return the keys whose values differ. `shared_keys_only` allows for keys added by an upgrade."""
    return [
        key
        for key in sorted(old.keys() & new.keys() if shared_keys_only else old.keys() | new.keys())
        if (
            _list_different_keys(old[key], new[key], shared_keys_only)
            if isinstance(old.get(key), dict) and isinstance(new.get(key), dict)
            else old.get(key) != new.get(key)
        )
    ]


def make_sweep_mismatch_error(directory: Path, differences: Sequence[str]) -> UserError:
    return UserError(
        f"{directory} contains a sweep that differs in {', '.join(differences[:5])}, so the trials would not "
        "be comparable. Choose another --out."
    )


def make_version_mismatch_error(directory: Path, differences: Sequence[str] = ()) -> UserError:
    detail = f", and differs in {', '.join(differences[:5])}" if differences else ""
    return UserError(
        f"{directory} was started with other versions of recbole-h2o or its libraries{detail}, so new trials "
        "would not be comparable. Its reports show the trials so far. Resume it with those versions, or "
        "choose another --out."
    )


def get_trial_directory(directory: Path, trial: Trial) -> Path:
    return directory / "trials" / f"{trial.number:04}"

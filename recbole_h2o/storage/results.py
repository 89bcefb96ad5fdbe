"""The records in a run directory: the result, its epochs and the test rankings.

A run directory has these files. Checkpoints and arrays have checksums. If one is damaged, delete it and
repeat the command. Earlier format versions open, and a newer one is rejected.
- result.json: a RunResult. It is written last, so it marks a finished run. A repeat of a finished or locked
  run gets a directory that ends in -2, -3 and so on.
- best.pth and last.pth: the weights, optimizer and settings at the selected and the latest epoch. They hold
  RecBole's keys, and `torch.load` opens them after `recbole_h2o.register()`. On a GPU they are written every
  15 seconds and at the end.
- data.safetensors: the ids, events, negatives and side information.
- fit.safetensors: what the model solved in closed form.
- test_rankings.safetensors: the fields of Rankings.
- selection/: under `retrain`, the training that selected the epoch.
- tensorboard/: RecBole's training curves.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from recbole_h2o.errors import UserError
from recbole_h2o.storage.arrays import load_arrays, save_arrays
from recbole_h2o.storage.files import check_format_version, write_json

FORMAT_VERSION = 1

RESULT_FILE = "result.json"
DATA_FILE = "data.safetensors"
FIT_FILE = "fit.safetensors"
RANKINGS_FILE = "test_rankings.safetensors"
BEST_CHECKPOINT = "best.pth"
LAST_CHECKPOINT = "last.pth"


class Window(BaseModel):
    phase: str
    first: str
    last: str
    rows: int
    returning_users: int  # those with a row in an earlier window
    new_users: int

    def __str__(self) -> str:
        users = f"{self.returning_users:,} returning and {self.new_users:,} new users"
        users = f"{self.new_users:,} users" if self.phase == "train" else users
        return f"{self.first} to {self.last}, {self.rows:,} rows of {users}"


class Epoch(BaseModel):
    epoch: int  # counted from 1
    loss: float
    loss_terms: list[float] | None = None  # of a loss that is a tuple; `loss` is their sum
    train_seconds: float
    valid_seconds: float = 0.0
    valid_result: dict[str, float] | None = None


class RunResult(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    dataset: str
    protocol: str
    stock: bool
    device: str
    best_epoch: int  # counted from 1
    best_valid_score: float | None  # of valid_metric
    valid_score_bigger: bool
    best_valid_result: dict[str, float] | None
    test_result: dict[str, float] | None  # by RecBole's keys, such as recall@10; None for an empty split
    parameters: int
    peak_memory_mb: float  # resident memory plus torch's GPU allocations
    # Seconds for load, build, train, valid, test and total, over both trainings if `retrained`; retrain is
    # the second one's share. After a resume, only train and valid include the earlier commands.
    timings: dict[str, float]
    data_fingerprint: str  # equal for equal ids, split, negatives and side information
    code_fingerprint: str
    versions: dict[str, str]
    run_dir: str
    settings: dict[str, Any]  # as a config file, they repeat the run
    history: list[Epoch]
    data_dir: str | None = None  # where the dataset was read from
    model_digest: str | None = None  # of a user's code; None for a built-in model
    retrained: bool = False  # the tested model also learned from the validation rows
    refit_of: str | None = None  # the directory of the run that chose this one's number of epochs
    windows: list[Window] = []  # of a split by time
    peak_memory_increase_mb: float | None = None  # above the usage at the start; None if not recorded
    undated_side_information: list[str] = []  # under a split by time, such as "links" and "categories"
    # By split: the evaluated users whose scores were replaced by popularity. None if it was not recorded.
    fallback_user_counts: dict[str, int] | None = None
    is_last_order_split: bool = False
    unused_inputs: list[str] = []  # of the data's inputs, those that the model does not declare
    # If repeats are targets: the test's accuracy metrics for "repeats" and for "first purchases".
    test_result_by_target_type: dict[str, dict[str, float]] = {}

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump())

    @classmethod
    def load(cls, run_dir: Path) -> "RunResult":
        path = run_dir / RESULT_FILE
        if not path.is_file():
            raise UserError(f"{run_dir} is not a finished run: it has no {RESULT_FILE}.")
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, content.get("format_version"), FORMAT_VERSION)
            return cls.model_validate(content | {"run_dir": str(run_dir.resolve())})
        except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError, RecursionError):
            raise UserError(f"{path} is damaged. Delete it and repeat the run.") from None


@dataclass(frozen=True)
class Rankings:
    """One top-k list for each user (full protocol) or each held-out item, in the held-out matrix's order."""

    users: np.ndarray  # (lists,)
    items: np.ndarray  # (lists, k); 0 where the candidates ran out
    hits: np.ndarray  # (lists, k)
    positives: np.ndarray  # (lists,): how many held-out items the list could have found
    # Both are None if seen items were excluded.
    repeats: np.ndarray | None = None  # (lists, k): whether the user has the item in an earlier split
    repeat_positives: np.ndarray | None = None  # (lists,): how many of `positives` are repeats

    def split_by_target_type(self) -> dict[str, "Rankings"]:
        """Return the rankings with only repeats as targets, and with only first purchases.

        Each has the lists with such a target. A type with none is left out, and both are without `repeats`.
        """
        if self.repeats is None or self.repeat_positives is None:
            return {}
        targets = {
            "repeats": (self.hits & self.repeats, self.repeat_positives),
            "first purchases": (self.hits & ~self.repeats, self.positives - self.repeat_positives),
        }
        return {
            name: Rankings(self.users[rows], self.items[rows], hits[rows], counts[rows])
            for name, (hits, counts) in targets.items()
            if (rows := counts > 0).any()
        }

    def save(self, path: Path) -> None:
        save_arrays(path, {name: array for name, array in asdict(self).items() if array is not None})

    @classmethod
    def load(cls, path: Path) -> "Rankings":
        return cls(**load_arrays(path))

"""RecBole's `Trainer.fit`, made reproducible and resumable, with the plugin's evaluation."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from recbole.utils import init_seed
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from recbole_h2o.errors import PausedError, UserError
from recbole_h2o.evaluation.evaluator import compute_rankings, compute_recbole_metrics
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.ops.scoring import UNSEEN_SCORE
from recbole_h2o.runtime.memory import get_free_bytes
from recbole_h2o.storage.files import atomic_write
from recbole_h2o.storage.results import BEST_CHECKPOINT, LAST_CHECKPOINT, Epoch, Rankings
from recbole_h2o.training.checkpoints import (
    build_checkpoint,
    copy_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from recbole_h2o.training.recording import RecordingTrainer
from recbole_h2o.training.step_loop import StepTrainer
from recbole_h2o.training.weight_averaging import WeightAverage

# On a GPU, writing a checkpoint can take longer than an epoch.
_GPU_CHECKPOINT_INTERVAL_SECONDS = 15.0
# A checkpoint has about four times the parameters' size, and its copy may take a tenth of the free memory.
_MIN_FREE_TO_PARAMETER_BYTES = 40


class ResumableTrainer(RecordingTrainer):
    """Adds seeding, checkpoints and evaluation to a step loop: StepTrainer's or a model-specific one."""

    def __init__(self, config: Any, model: Any, run_dir: Path | None = None) -> None:
        if run_dir is None:
            # RecBole names checkpoints by the second, so two runs could report each other's score.
            Path(config["checkpoint_dir"]).mkdir(parents=True, exist_ok=True)
            prefix = f"{config['model']}-{config['dataset']}-"
            run_dir = Path(tempfile.mkdtemp(prefix=prefix, dir=config["checkpoint_dir"]))
        super().__init__(config, model, run_dir)
        self.rankings: Rankings | None = None
        self.weight_average = WeightAverage(model, config["weight_averaging"])
        self.pause_after: int | None = None
        self.may_defer_checkpoints = False  # for a caller that reads no checkpoint before `fit` ends
        self._unwritten_best: tuple[Path, dict[str, Any]] | None = None
        self._last_write_time = time.monotonic()
        self._should_save = False
        self._saved_epoch_count = 0
        self._last_decay_epoch = 0

    def fit(
        self,
        train_data: Any,
        valid_data: Any = None,
        verbose: bool = True,
        saved: bool = True,
        show_progress: bool = False,
        callback_fn: Any = None,
    ) -> tuple[float, dict[str, float] | None]:
        self._should_save = saved
        if self.start_epoch < self.epochs and self.cur_step <= self.stopping_step:
            try:
                super().fit(train_data, valid_data, verbose, saved, show_progress, callback_fn)
            finally:
                self._write_best_checkpoint()
            self._save_last_checkpoint()
        return self.best_valid_score, self.best_valid_result

    def _train_epoch(self, train_data: Any, epoch_idx: int, *args: Any, **options: Any) -> Any:
        should_pause = self.pause_after and len(self.history) >= self.pause_after
        if should_pause or not self._should_defer_checkpoint():
            self._save_last_checkpoint()
        if should_pause:
            raise PausedError(self.history[-1].train_seconds + self.history[-1].valid_seconds)
        # The seed is derived from `epoch_idx`, so a resumed run needs no saved random state.
        seed = np.random.SeedSequence([self.config["seed"], epoch_idx]).generate_state(1)[0]
        init_seed(int(seed), self.config["reproducibility"])
        if epoch_idx not in (0, self._last_decay_epoch):  # A subclass may make optimizers passes per epoch.
            self._last_decay_epoch = epoch_idx
            self._scale_learning_rates(self.config["lr_decay"])
        is_deterministic = self.config["reproducibility"] and self.device.type == "cpu"
        with _use_deterministic_kernels(is_deterministic), self.weight_average.use_raw_weights(epoch_idx):
            return super()._train_epoch(train_data, epoch_idx, *args, **options)

    def _scale_learning_rates(self, factor: float) -> None:
        """Multiply each parameter group's learning rate by `factor`, which preserves their ratios."""
        for optimizer in self._get_optimizers().values():
            for group in optimizer.param_groups:
                group["lr"] *= factor

    def evaluate(
        self,
        eval_data: Any,
        load_best_model: bool = True,
        model_file: str | None = None,
        show_progress: bool = False,
    ) -> dict[str, float] | None:
        if not eval_data:
            return None
        if load_best_model:
            load_weights(self.model, read_checkpoint(Path(model_file or self.saved_model_file), self.device))
        self.rankings = compute_rankings(self.model, eval_data, self.config)
        result = compute_recbole_metrics(self.rankings, eval_data.dataset.prepared, self.config)
        self.wandblogger.log_eval_metrics(result, head="eval")
        return result

    def resume(self) -> None:
        """Restore the latest checkpoint in `run_dir`, if there is one."""
        best_path, last_path = self.run_dir / BEST_CHECKPOINT, self.run_dir / LAST_CHECKPOINT
        checkpoints = [
            read_checkpoint(path, self.device) for path in (best_path, last_path) if path.is_file()
        ]
        if not checkpoints:
            return
        latest = max(checkpoints, key=lambda checkpoint: checkpoint["epoch"])
        has_best_weights = best_path.is_file() or not any(
            epoch["valid_result"] for epoch in latest["history"]
        )
        if has_best_weights and self._can_restore_state(latest):
            self._restore_state(latest)
        else:  # The selected weights or part of the model's state are lost, so training restarts.
            last_path.unlink(missing_ok=True)

    def _can_restore_state(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether `checkpoint` restores the saved scores. The model is left unchanged."""
        if checkpoint.get("sample_scores") is None:
            return True
        initial_state = {
            "state_dict": deepcopy(self.model.state_dict()),
            "other_parameter": self.model.other_parameter(),
        }
        load_weights(self.model, checkpoint)
        is_complete = matches_saved_scores(self.model, checkpoint)
        load_weights(self.model, initial_state)
        return is_complete

    def resume_checkpoint(self, resume_file: str | Path) -> None:
        """Resume from another run's checkpoint `resume_file`, without modifying it."""
        checkpoint = read_checkpoint(Path(resume_file), self.device)
        if "history" not in checkpoint:
            raise UserError(
                f"{resume_file} is from a stock run, whose ids are in another order. Train again."
            )
        self._restore_state(checkpoint)
        self._scale_learning_rates(self.config["learning_rate"] / checkpoint["config"]["learning_rate"])
        is_best = checkpoint["epoch"] + 1 == self.get_best_epoch().epoch
        best_path = Path(resume_file) if is_best else Path(resume_file).with_name(BEST_CHECKPOINT)
        with atomic_write(Path(self.saved_model_file)) as file:
            file.write(best_path.read_bytes())

    def _restore_state(self, checkpoint: dict[str, Any]) -> None:
        load_weights(self.model, checkpoint)
        self.weight_average.raw_weights = checkpoint["unaveraged"]
        for name, count in checkpoint["counters"].items():
            setattr(self.model, name, count)
        for name, optimizer in self._get_optimizers().items():
            optimizer.load_state_dict(checkpoint[name])
        for name, scheduler in self._get_schedulers().items():
            scheduler.load_state_dict(checkpoint.get("schedulers", {}).get(name, scheduler.state_dict()))
        self.history = [Epoch(**epoch) for epoch in checkpoint["history"]]
        self.start_epoch = self._saved_epoch_count = checkpoint["epoch"] + 1
        self.cur_step, self.best_valid_score = checkpoint["cur_step"], checkpoint["best_valid_score"]
        self.best_valid_result = self.get_best_epoch().valid_result

    def _get_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimizers by attribute. RecVAE has two, and `optimizer` is an alias of either."""
        optimizers = {name: value for name, value in vars(self).items() if name.startswith("optimizer_")}
        return optimizers or {"optimizer": self.optimizer}

    def _get_schedulers(self) -> dict[str, LRScheduler]:
        return {name: value for name, value in vars(self).items() if isinstance(value, LRScheduler)}

    def _should_defer_checkpoint(self) -> bool:
        """Return whether the latest write is recent. A model's own trainer may read its checkpoints."""
        if not (self.may_defer_checkpoints and self.device.type != "cpu" and isinstance(self, StepTrainer)):
            return False
        parameter_bytes = sum(weights.nbytes for weights in self.model.parameters())
        return (
            time.monotonic() - self._last_write_time < _GPU_CHECKPOINT_INTERVAL_SECONDS
            and get_free_bytes(self.device) > _MIN_FREE_TO_PARAMETER_BYTES * parameter_bytes
        )

    def _save_checkpoint(self, epoch: int, verbose: bool = True, **options: Any) -> None:
        path = Path(options.get("saved_model_file", self.saved_model_file))
        self._unwritten_best = None  # Frees its memory before the next copy.
        checkpoint, should_defer = self._build_checkpoint(epoch), self._should_defer_checkpoint()
        self._unwritten_best = path, copy_checkpoint(checkpoint) if should_defer else checkpoint
        if not should_defer:
            self._write_best_checkpoint()

    def _write_best_checkpoint(self) -> None:
        if unwritten := self._unwritten_best:
            self._unwritten_best = None
            self._write_checkpoint(*unwritten)
            # An older last.pth would pair its history with a best.pth that it has not reached.
            (self.run_dir / LAST_CHECKPOINT).unlink(missing_ok=True)

    def _save_last_checkpoint(self) -> None:
        """Write a deferred best.pth, and then last.pth unless the latest epoch is the best."""
        self._write_best_checkpoint()
        if self._should_save and self.history and self.history[-1].epoch > self._saved_epoch_count:
            checkpoint = self._build_checkpoint(self.history[-1].epoch - 1)
            self._write_checkpoint(self.run_dir / LAST_CHECKPOINT, checkpoint)

    def _write_checkpoint(self, path: Path, checkpoint: dict[str, Any]) -> None:
        write_checkpoint(path, checkpoint)
        self._saved_epoch_count, self._last_write_time = checkpoint["epoch"] + 1, time.monotonic()

    def _build_checkpoint(self, epoch: int) -> dict[str, Any]:
        # RecBole's autoencoders anneal by a step counter that is not in their state_dict.
        counters = {name: value for name, value in vars(self.model).items() if name == "update"}
        optimizers = {name: optimizer.state_dict() for name, optimizer in self._get_optimizers().items()}
        history = [record.model_dump() for record in self.history]
        return build_checkpoint(
            self,
            epoch,
            history=history,
            counters=counters,
            schedulers={name: scheduler.state_dict() for name, scheduler in self._get_schedulers().items()},
            sample_scores=_compute_sample_scores(self.model) if self.config["MODEL_DIGEST"] else None,
            unaveraged=self.weight_average.raw_weights,
            **optimizers,
        )


def load_weights(model: Any, checkpoint: dict[str, Any]) -> None:
    model.load_state_dict(checkpoint["state_dict"])
    model.load_other_parameter(checkpoint["other_parameter"])


def matches_saved_scores(model: Any, checkpoint: dict[str, Any]) -> bool:
    """Return whether `model` reproduces the checkpoint's sample scores. A custom model may lose state."""
    if (expected := checkpoint.get("sample_scores")) is None:
        return True
    actual, expected = _compute_sample_scores(model), expected.cpu()
    is_unmasked = expected.abs() < -UNSEEN_SCORE
    return bool((actual - expected)[is_unmasked].norm() <= 0.02 * expected[is_unmasked].norm())


def _compute_sample_scores(model: Any) -> Tensor:
    """Return the (16, 16) scores of evenly spaced users and items, with a fixed seed."""
    device = next(model.parameters()).device
    users, items = (
        torch.linspace(1, count - 1, 16, device=device).long() for count in (model.n_users, model.n_items)
    )
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")), torch.no_grad():
        torch.manual_seed(0)
        return build_scorer(model).score_candidates(users, items.expand(len(users), -1)).float().cpu()


@contextmanager
def _use_deterministic_kernels(is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, fix the order in which CPU threads sum the gradient of `tensor[index]`."""
    settings: Any = torch.utils.deterministic
    mode, fills_memory = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    if is_enabled:
        torch.set_deterministic_debug_mode(mode or "warn")
        settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills_memory

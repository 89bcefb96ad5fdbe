"""Records each epoch's loss, metrics and duration, and keeps RecBole's logs in the run directory."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recbole.trainer import Trainer
from recbole.trainer import trainer as trainer_module
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from recbole_h2o.errors import DivergedError
from recbole_h2o.runtime.overrides import override_attribute
from recbole_h2o.storage.results import BEST_CHECKPOINT, Epoch


class RecordingTrainer(Trainer):
    """Appends each epoch to `history`. It changes no result, so it also serves `--stock`."""

    best_valid_result: dict[str, float] | None

    def __init__(self, config: Any, model: Any, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.history: list[Epoch] = []
        self.on_epoch: Callable[[Epoch], None] | None = None
        # RecBole would create `./log_tensorboard`, and a directory named `~` for `checkpoint_dir: ~/x`.
        with (
            override_attribute(
                trainer_module, "get_tensorboard", lambda logger: SummaryWriter(run_dir / "tensorboard")
            ),
            override_attribute(trainer_module, "ensure_dir", lambda directory: None),
        ):
            super().__init__(config, model)
        self.checkpoint_dir = str(run_dir)
        self.saved_model_file = str(run_dir / BEST_CHECKPOINT)

    def fit(self, train_data: Any, valid_data: Any = None, *args: Any, **options: Any) -> Any:
        self._valid_data = valid_data
        self._should_validate = bool(valid_data) and self.eval_step > 0
        try:
            return super().fit(train_data, valid_data, *args, **options)
        finally:
            self.tensorboard.close()

    def pretrain(self, *args: Any, **options: Any) -> Any:
        """Pre-train, then validate and save the last epoch: RaCT and S3Rec do not validate in this stage."""
        self._should_validate = False
        outcome = super().pretrain(*args, **options)
        if self._valid_data and self.history:
            self.best_valid_score, self.best_valid_result = self._validate_and_record(self._valid_data)
        self.saved_model_file = str(self.run_dir / BEST_CHECKPOINT)
        self._save_checkpoint(len(self.history) - 1, verbose=False)
        return outcome

    def get_best_epoch(self) -> Epoch:
        """Return the best epoch (the latest of a tie, as in RecBole), or the last if none has a score."""
        sign = 1 if self.valid_metric_bigger else -1
        scored_epochs = [
            (sign * record.valid_result[self.valid_metric], record.epoch, record)
            for record in self.history
            if record.valid_result
        ]
        return max(scored_epochs)[2] if scored_epochs else self.history[-1]

    def _check_nan(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise DivergedError("The training loss is NaN or infinite. Lower learning_rate.")

    def _train_epoch(self, train_data: Any, epoch_idx: int, *args: Any, **options: Any) -> Any:
        start_time = time.perf_counter()
        loss = super()._train_epoch(train_data, epoch_idx, *args, **options)
        loss_terms = list(loss) if isinstance(loss, tuple) else None
        self.history.append(
            Epoch(
                epoch=epoch_idx + 1,
                loss=sum(loss_terms) if loss_terms else loss,
                loss_terms=loss_terms,
                train_seconds=time.perf_counter() - start_time,
            )
        )
        if self.on_epoch and not (self._should_validate and (epoch_idx + 1) % self.eval_step == 0):
            self.on_epoch(self.history[-1])
        return loss

    def _valid_epoch(self, valid_data: Any, show_progress: bool = False) -> tuple[float, dict[str, float]]:
        outcome = self._validate_and_record(valid_data, show_progress)
        if self.on_epoch:
            self.on_epoch(self.history[-1])
        return outcome

    def _validate_and_record(
        self, valid_data: Any, show_progress: bool = False
    ) -> tuple[float, dict[str, float]]:
        start_time = time.perf_counter()
        score, result = super()._valid_epoch(valid_data, show_progress)
        epoch = self.history[-1]
        epoch.valid_seconds = time.perf_counter() - start_time
        epoch.valid_result = {name: float(value) for name, value in result.items()}
        return score, result

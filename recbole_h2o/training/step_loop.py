"""The step loop of every general model that has no trainer of its own in RecBole."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import torch
from recbole.data.interaction import Interaction
from recbole.trainer import Trainer
from recbole.utils import ModelType
from torch import Tensor

from recbole_h2o.errors import UserError
from recbole_h2o.ops.optimizers import Adam, AdamW
from recbole_h2o.runtime.allocator import LargeBlockReuse
from recbole_h2o.training.device_batches import AdapterInterface, can_draw_on_device, iter_device_batches

_FUSED_OPTIMIZERS = {"adam": Adam, "adamw": AdamW}

LossTerms = tuple[Tensor, ...]


class StepTrainer(Trainer):
    """RecBole's training steps, with a fused optimizer and no device synchronisation within an epoch."""

    def __init__(self, config: Any, model: Any) -> None:
        super().__init__(config, model)
        self._large_blocks = LargeBlockReuse(model)
        is_adapter = isinstance(model, AdapterInterface)
        is_closed_form = model.is_closed_form if is_adapter else config["MODEL_TYPE"] == ModelType.TRADITIONAL
        # A custom RecBole model may accumulate counts in `calculate_loss`, as RecBole's Pop does.
        self._takes_steps = not is_closed_form or (bool(config["MODEL_DIGEST"]) and not is_adapter)
        if is_closed_form:
            self.epochs, self.eval_step = 1, min(config["eval_step"], 1)

    def _build_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        if options or self.learner not in _FUSED_OPTIMIZERS:
            return super()._build_optimizer(**options)
        return _FUSED_OPTIMIZERS[self.learner](
            self.model.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )

    def _train_epoch(
        self,
        train_data: Any,
        epoch_idx: int,
        loss_func: Callable[..., Tensor] | None = None,
        show_progress: bool = False,
    ) -> float | tuple[float, ...]:
        """Return the sum of the steps' losses or, as RecBole does, that of each term of a tuple loss."""
        if not self._takes_steps:
            return 0.0
        self.model.train()
        totals: list[Any] = [torch.zeros((), device=self.device)]
        for loss_terms in self._iter_backward_passes(train_data, loss_func):
            self._update_parameters()
            totals = [total + term for total, term in zip_longest(totals, loss_terms, fillvalue=0)]
        self._check_nan(sum(totals))
        return tuple(map(float, totals)) if len(totals) > 1 else float(totals[0])

    def _iter_backward_passes(self, loader: Any, loss_func: Callable[..., Any] | None) -> Iterator[LossTerms]:
        """For each batch of an epoch, set the parameters' gradients and yield the loss terms."""
        compute_loss = loss_func or self.model.calculate_loss
        if self.device.type == "cpu" or not can_draw_on_device(loader, self.model):
            for batch in self._large_blocks.wrap_steps(iter_device_batches(loader, self.model, self.device)):
                yield self._compute_gradients(batch, compute_loss)
        else:
            for indices in loader.shuffle_indices(self.device):
                yield self._compute_gradients(loader.build_batch(indices), compute_loss)

    def _compute_gradients(self, batch: Interaction, compute_loss: Callable[..., Any]) -> LossTerms:
        """Set the parameters' gradients for `batch`, and return its detached loss terms on the device."""
        self.optimizer.zero_grad()
        losses = compute_loss(batch)
        terms: Any = losses if isinstance(losses, tuple) else (losses,)
        sum(terms[1:], terms[0]).backward()
        return tuple(term.detach().sum() if isinstance(term, Tensor) else term for term in terms)

    def _update_parameters(self) -> None:
        if self.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), **self.clip_grad_norm)
        try:
            self.optimizer.step()
        except RuntimeError as error:
            if "dense gradients" not in str(error):
                raise
            raise UserError("learner=sparse_adam needs a model with sparse embeddings. Use adam.") from None

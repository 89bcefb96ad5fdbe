"""Selects a model's trainer class."""

from functools import cache
from typing import Any

import recbole.trainer
from recbole.trainer import Trainer
from recbole.utils import get_trainer

from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.models.custom.loading import TRAINER_ATTRIBUTE
from recbole_h2o.training.recording import RecordingTrainer
from recbole_h2o.training.step_loop import StepTrainer
from recbole_h2o.training.trainer import ResumableTrainer

# Copied at import, before the hooks replace them.
_UPSTREAM_TRAINERS = dict(vars(recbole.trainer))
_GENERIC_TRAINERS = (Trainer, recbole.trainer.TraditionalTrainer)


def get_upstream_trainer_class(model: ModelSpec) -> Any:
    """Return `<Model>Trainer` from a custom model's module, else a base class's, else its model type's."""
    candidates = [
        getattr(model.source_class, TRAINER_ATTRIBUTE, None),
        *(_UPSTREAM_TRAINERS.get(f"{name}Trainer") for name in reversed(model.built_in_bases)),
    ]
    # No trainer has the second argument as its prefix, so RecBole chooses by model type.
    return next(filter(None, candidates), None) or get_trainer(model.recbole_class.type, "no model ")


def get_trainer_class(model: ModelSpec, stock: bool = False) -> Any:
    """Return the trainer class of `model`, extended to record epochs and, unless `stock`, to resume."""
    upstream_class = get_upstream_trainer_class(model)
    if not issubclass(upstream_class, Trainer):
        raise UserError(
            f"{model.label} does not train in epochs. Run it with RecBole's run_recbole function."
        )
    return _extend_trainer_class(upstream_class, stock)


@cache
def _extend_trainer_class(trainer_class: type, stock: bool) -> type:
    if issubclass(trainer_class, RecordingTrainer):
        return trainer_class
    if stock:
        return type(trainer_class.__name__, (RecordingTrainer, trainer_class), {})
    step_class = StepTrainer if trainer_class in _GENERIC_TRAINERS else trainer_class
    return type(trainer_class.__name__, (ResumableTrainer, step_class), {})

"""Batches that must be prepared on the host, and their transfer to the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_h2o.data.graphs import spawn_rng
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.training.loaders import InteractionLoader, UserLoader


class AdapterInterface:
    """What training needs from a GraphModel's adapter, in addition to RecBole's model interface."""

    network: Any

    @property
    def is_closed_form(self) -> bool:
        """Whether the model takes no gradient steps."""
        raise NotImplementedError

    def plan(self, interaction: Interaction, rng: np.random.Generator) -> Any:
        """Return `GraphModel.plan` of a batch on the host."""
        raise NotImplementedError


class PlannedInteraction(Interaction):
    """A batch together with the result of `GraphModel.plan` for it, or a batch of `iter_batches`."""

    def __init__(self, fields: dict[str, Tensor], plan: Any) -> None:
        super().__init__(fields)
        self.plan = plan


def can_draw_on_device(loader: Any, model: Any) -> bool:
    """Return whether neither a `plan`, dynamic sampling nor custom batches need the batches on the host."""
    has_plan = isinstance(model, AdapterInterface) and any(
        map(model.network.overrides_method, ("plan", "iter_batches"))
    )
    return type(loader) in (InteractionLoader, UserLoader) and loader.can_prefetch and not has_plan


def iter_device_batches(loader: Any, model: Any, device: torch.device) -> Iterator[Interaction]:
    """Yield the batches of `loader` on `device`.

    For a GPU, a thread prepares the next batch during the step. On a CPU the step needs all cores.
    """
    rng, has_plans = spawn_rng(), isinstance(model, AdapterInterface)
    host_batches = ((batch.interaction, model.plan(batch, rng) if has_plans else None) for batch in loader)
    if has_plans and model.network.overrides_method("iter_batches"):
        batches = model.network.iter_batches(loader.config["train_batch_size"], rng)
        host_batches = (({}, batch) for batch in batches)
    should_prefetch = device.type != "cpu" and getattr(loader, "can_prefetch", False)
    for host_batch in _prefetch_batches(host_batches) if should_prefetch else host_batches:
        fields, plan = move_to_device(host_batch, device)
        yield Interaction(fields) if plan is None else PlannedInteraction(fields, plan)


def _prefetch_batches(batches: Iterator[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, batches, None)
            yield batch

"""RecBole's training loaders and negative sampler, vectorised and restricted to the training split."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.data.dataloader import TrainDataLoader, UserDataLoader
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_h2o.data.graphs import get_column_degrees, get_row_degrees, spawn_rng
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.ops.negatives import AbsentColumns

_CPU = torch.device("cpu")


class NegativeSampler:
    """Samples items that a user lacks in training. RecBole's sampler also reads the held-out splits."""

    def __init__(self, data: PreparedData, arguments: dict[str, Any]) -> None:
        self.users, interactions = data.users, data.splits["train"]
        alpha = arguments["alpha"] if arguments["distribution"] == "popularity" else None

        def build_absent_items() -> AbsentColumns:
            counts = get_column_degrees(interactions).astype(float)
            weights = None if alpha is None else np.where(counts > 0, counts**alpha, 0)
            return AbsentColumns(interactions, weights)

        self._absent_items = {_CPU: data.graphs.get_or_compute(("absent_items", alpha), build_absent_items)}
        self._full_users = np.flatnonzero(get_row_degrees(interactions) == interactions.shape[1] - 1)
        self.rng = spawn_rng()

    def sample_by_user_ids(self, user_ids: Any, item_ids: Any, num: int) -> Tensor:
        """Return `num` negatives for each of `user_ids`, on their device, one round after another."""
        users = torch.as_tensor(user_ids).repeat(num)
        if len(self._full_users) and len(full_users := np.intersect1d(users.cpu(), self._full_users)):
            raise UserError(
                f"User {self.users[full_users[0]]!r} has every item, so no negative can be sampled. "
                "Leave such users out with user_inter_num_interval."
            )
        if users.device not in self._absent_items:
            self._absent_items[users.device] = deepcopy(self._absent_items[_CPU]).to(users.device)
        return self._absent_items[users.device].select(users, self._draw_uniforms(len(users), users.device))

    def _draw_uniforms(self, count: int, device: torch.device) -> Tensor:
        if device == _CPU:  # This may run in the prefetching thread, which must not use a global generator.
            return torch.from_numpy(self.rng.random(count))
        return torch.rand(count, dtype=torch.float64, device=device)


class DeviceLoader:
    """A loader whose batches can be drawn on any device. Iterating over it draws them on the CPU."""

    # Whether the batches after the first use neither the model nor the CPU's global random state.
    can_prefetch = True

    def shuffle_indices(self, device: torch.device) -> Sequence[Tensor]:
        """Start an epoch, and return each step's argument of `build_batch`, on `device`."""
        raise NotImplementedError

    def build_batch(self, indices: Tensor) -> Interaction:
        """Return a batch on the device of `indices`, with fixed shapes and no synchronisation."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Interaction]:
        for indices in self.shuffle_indices(_CPU):
            yield self.build_batch(indices)


def _get_effective_batch_size(batch_size: int, example_count: int, config: Config) -> int:
    """Raise `batch_size` to satisfy `max_steps_per_epoch`, since each step propagates the whole graph."""
    return max(batch_size, math.ceil(example_count / (config["max_steps_per_epoch"] or example_count)))


class InteractionLoader(DeviceLoader, TrainDataLoader):
    """Shuffled batches of training interactions with their negatives."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._device_columns: dict[torch.device, dict[str, Tensor]] = {}

    @property
    def can_prefetch(self) -> bool:  # type: ignore[override]
        return not self.neg_sample_args.get("dynamic") and self.config["transform"] is None

    def _init_batch_size_and_step(self) -> None:
        super()._init_batch_size_and_step()
        self.step: int = _get_effective_batch_size(self.step, self.sample_size, self.config)

    def __len__(self) -> int:
        return math.ceil(self.sample_size / self.step)

    def shuffle_indices(self, device: torch.device) -> Sequence[Tensor]:
        self._sampler.rng = spawn_rng()
        order = torch.randperm(self.sample_size, device=device)
        if not order.is_cpu:
            # A script may edit the dataset between epochs.
            copies = self._device_columns.setdefault(order.device, {})
            for field, column in self._dataset.inter_feat.interaction.items():
                if field not in copies:
                    copies[field] = order.new_empty(column.shape, dtype=column.dtype)
                copies[field].copy_(column, non_blocking=True)
        return order.split(self.step)

    def build_batch(self, indices: Tensor) -> Interaction:
        columns = self._device_columns.get(indices.device, self._dataset.inter_feat.interaction)
        batch = Interaction({field: column[indices] for field, column in columns.items()})
        return self._neg_sampling(self.transform(self._dataset, batch))

    def _neg_sampling(self, batch: Interaction) -> Interaction:
        """Keep the ids on their device, where RecBole converts them to numpy."""
        arguments = self.neg_sample_args
        if arguments.get("dynamic") or "none" in (arguments["distribution"], arguments["sample_num"]):
            return super()._neg_sampling(batch)
        users, items = batch[self.uid_field], batch[self.iid_field]
        return self.sampling_func(batch, self._sampler.sample_by_user_ids(users, items, self.neg_sample_num))

    def _neg_sample_by_point_wise_sampling(self, batch: Interaction, negatives: Tensor) -> Interaction:
        """Create the labels on the batch's device, where RecBole creates them on the CPU."""
        positives, batch = batch[self.iid_field], batch.repeat(self.times)
        batch[self.iid_field] = torch.cat([positives, negatives])
        batch = self._dataset.join(batch)
        batch[self.label_field] = (torch.arange(len(batch), device=positives.device) < len(positives)).float()
        return batch


class UserLoader(DeviceLoader, UserDataLoader):
    """Equally sized batches of the users who have training interactions."""

    def _init_batch_size_and_step(self) -> None:
        self.users = torch.from_numpy(np.flatnonzero(get_row_degrees(self._dataset.prepared.splits["train"])))
        self.step = _get_effective_batch_size(self.config["train_batch_size"], len(self.users), self.config)

    def __len__(self) -> int:
        return math.ceil(len(self.users) / self.step)

    def shuffle_indices(self, device: torch.device) -> Sequence[Tensor]:
        users = self.users.to(device, non_blocking=True)
        return users[torch.randperm(len(users), device=device)].tensor_split(len(self))

    def build_batch(self, indices: Tensor) -> Interaction:
        return Interaction({self.uid_field: indices})

"""The model contract: settings, a loss or a closed-form fit, and `encode`. The other hooks are optional."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, get_column_degrees, row_means, spawn_rng
from recbole_h2o.ops.scoring import Profile, Scorer
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.settings.schema import Schema

# The settings that a user can lower -> the 4-byte elements allocated for them at the peak of a step.
MemoryEstimate = dict[str, float]
DATA_SIZE_LABEL = "the number of rows (user_inter_num_interval, item_inter_num_interval)"


class Batch(NamedTuple):
    """Training interactions, each with a sampled negative item. With `batches_users`, only `users` is set."""

    users: Tensor
    positives: Tensor
    negatives: Tensor


class PlannedBatch(Batch):
    """A Batch with the precomputed result of `GraphModel.plan`."""

    plan: Any


class Sizes(NamedTuple):
    """The dataset's counts, from which `GraphModel.memory` estimates."""

    users: int
    items: int
    rows: int  # training interactions
    links: int
    batch_rows: float  # interactions per step
    events: int = 0  # training events, repeats included; 0 without timestamps
    has_orders: bool = False
    has_positions: bool = False  # whether the split follows each user's own sequence

    @property
    def nodes(self) -> int:
        return self.users + self.items

    def estimate_batch_memory(self, embedding_dim: int) -> MemoryEstimate:
        """Estimate a step's user, positive and negative embeddings, each of `embedding_dim`."""
        return {"train_batch_size (or raise max_steps_per_epoch)": 9 * self.batch_rows * embedding_dim}


class Part(NamedTuple):
    """An attribution: one source's contributions to some items' scores, per history item or friend."""

    source: str
    side: Literal["item", "user"]
    via: np.ndarray  # (n,) indices on that side; the padding index if the source has no such breakdown
    contributions: Tensor  # (items, n)


class GraphModel(nn.Module):
    """The base class of models. User 0 and item 0 are padding, with no interactions."""

    Settings: ClassVar[type[Schema]] = Schema
    defaults: ClassVar[dict[str, Any]]  # for general settings, such as learning_rate
    space: ClassVar[dict[str, Any]]  # for tuning, as in a space's YAML file
    batches_users: ClassVar[bool] = False
    is_deterministic: ClassVar[bool] = False  # independent of the seed, so a leaderboard runs it once
    batches_newcomers: ClassVar[bool] = False  # a Profile then has one row per user, and no `identity`
    training_only: ClassVar[tuple[str, ...]] = ()  # submodules that a bundle omits

    # The inputs that the model reads besides interactions. None is undeclared, and counts as False,
    # except that `uses_friends` becomes True if the constructor reads the links.
    uses_friends: bool | None = None  # links; `Fallback` decides from it whose scores are replaced
    uses_categories: bool | None = None
    uses_item_features: bool = False  # `Graphs.item_features`, or an item field of `Graphs.features`
    uses_user_features: bool = False
    uses_timestamps: bool = False
    uses_sequences: bool = False  # ordered histories: `Graphs.sequences`, and those of a Query or a Profile
    uses_orders: bool = False
    uses_weights: bool = False
    uses_event_types: bool = False

    is_unseen: Tensor  # (items,): true for items with no training interaction

    def __init__(self, settings: Any, graphs: Graphs) -> None:
        """Create parameters and operators. It must be fast, because it also runs when a bundle is loaded."""
        super().__init__()
        self.settings, self.graphs = settings, graphs
        self.user_count, self.item_count = graphs.interactions.shape
        self.fitted: dict[str, Tensor] = {}
        counts = get_column_degrees(graphs.interactions)
        self.register_buffer("is_unseen", torch.from_numpy(counts == 0), persistent=False)

    def fit(self) -> dict[str, Tensor]:
        """Return the closed-form solution, which is stored with the run and passed to `set_fitted`."""
        return {}

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        """Use `fitted`, the result of `fit`, whether it was just computed or loaded."""
        self.fitted = fitted

    def iter_batches(self, batch_size: int, rng: np.random.Generator) -> Iterator[Any]:
        """Yield one epoch of custom batches, as nested CPU tensors. `loss` gets each on the model's device.

        `batch_size` is train_batch_size. As `plan`, it must read no parameters and use only `rng`.
        """
        raise NotImplementedError

    def plan(self, batch: Batch, random: np.random.Generator) -> Any:
        """Prepare a step on the host from a CPU `batch`. Return nested CPU tensors and `Edges`.

        For a GPU it runs in a thread, one step early, so it must read no parameters and use only `random`.
        """
        return None

    def plan_of(self, batch: Batch) -> Any:
        """Return the result of `plan` for `batch`, on the model's device."""
        if isinstance(batch, PlannedBatch):
            return batch.plan
        return move_to_device(
            self.plan(Batch(*(column.cpu() for column in batch)), spawn_rng()), batch.users.device
        )

    def loss(self, batch: Any) -> Tensor | tuple[Tensor, ...]:
        """Return the scalar loss of `batch`, or a tuple of its terms. A model without it is closed-form.

        batch: a `Batch`, or what `iter_batches` yields.
        """
        raise NotImplementedError

    def encode(self) -> Scorer:
        """Return the scorer. It is called once per evaluation, in eval mode and without gradients."""
        raise NotImplementedError(f"{type(self).__name__} must define encode().")

    def newcomer_scores(self, encoded: Any, profile: Profile) -> Tensor:
        """Return the scores (1, items) of a fold-in user. `encoded` is the result of `encode`."""
        if profile.friends.nnz:
            profile = replace(profile, identity=(profile.identity + row_means(profile.friends)) / 2)
        return encoded.newcomer_scores(profile)

    def explain(self, encoded: Any, profile: Profile, items: Tensor) -> list[Part]:
        """Return attributions that sum to the scores of `items` for `profile`."""
        raise NotImplementedError

    @property
    def incoming_neighbours(self) -> sp.csr_array:
        """(users, users): row u holds the users from whom u receives messages through links."""
        return self.graphs.friends

    @staticmethod
    def settled(settings: Mapping[str, Any], graphs: Graphs) -> dict[str, Any]:
        """Return settings that freeze the choices made from `graphs`, for retraining on more data."""
        return {}

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        """Estimate parameters, gradients, optimiser state and temporaries. This default is a lower bound."""
        embedding_dim = settings.get("embedding_size")
        return {"embedding_size": 4 * sizes.nodes * embedding_dim} if isinstance(embedding_dim, int) else {}

    @classmethod
    def overrides_method(cls, method: str) -> bool:
        """Return whether this class overrides GraphModel's method or property named `method`."""
        return getattr(cls, method) is not getattr(GraphModel, method)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.fitted = {name: function(tensor) for name, tensor in self.fitted.items()}
        return super()._apply(function, recurse)

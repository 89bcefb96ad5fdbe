"""User-batched training: mask some interactions of each batch user, and predict them from the others.

Off the CPU every shape depends only on the number of batch users, so a step never synchronises. Tensors of
targets are then padded to the largest possible count, with repeats of real targets that have weight 0.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import build_binary_matrix, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices
from recbole_h2o.ops.sparse import to_index_tensor

_CPU = torch.device("cpu")


class SoftmaxChunk(NamedTuple):
    """The batch users whose scores are in memory at one time, and their targets."""

    users: slice
    target_edges: Tensor  # (targets,): indices of training edges
    targets: Tensor  # (targets,): item indices
    target_users: Tensor  # (targets,): user indices within the chunk
    target_weights: Tensor  # (targets,): 0 for padding; they sum to 1 over the batch
    excluded_indices: Tensor  # flat indices into the (users, negatives) scores
    exclusion_weights: Tensor  # 1 for each of `excluded_indices`, or 0 if its item is not a negative


class MaskedBatch(NamedTuple):
    """The targets and the softmax negatives of one batch of users."""

    users: Tensor
    masked_edges: Tensor  # indices of the training edges that are removed from the graph, with repeats
    negatives: Tensor  # the items in the softmax denominator besides the targets
    negative_log_q: Tensor | None  # log inclusion probability of each negative; None without sampling
    chunks: list[SoftmaxChunk]

    def sample_target_edges(self, count: int) -> Tensor:
        """Return the edge indices of `count` targets, drawn uniformly with replacement."""
        edges = torch.cat([chunk.target_edges for chunk in self.chunks])
        ranks = torch.cat([chunk.target_weights for chunk in self.chunks]).gt(0).cumsum(0)
        sampled_ranks = sample_below(ranks[-1:].expand(count))
        return edges[torch.searchsorted(ranks, sampled_ranks, right=True)]


def sample_below(limits: Tensor) -> Tensor:
    """Return a uniform integer in [0, limit) for each of the positive `limits`."""
    return torch.randint(2**62, limits.shape, device=limits.device) % limits


class _Slots(NamedTuple):
    """One slot for each edge of some users, in their order, followed by padding."""

    rows: Tensor  # the index into those users
    offsets: Tensor  # the index among that user's edges
    is_padding: Tensor
    starts: Tensor  # (users,): each user's first slot


class _EdgeCounts:
    """A number of edges for each user, on `device`."""

    def __init__(self, counts: np.ndarray, device: torch.device) -> None:
        self.counts = to_index_tensor(counts, device)
        self._largest_sums = np.cumsum(np.sort(counts)[::-1], dtype=np.int64)

    def get_max_total(self, user_count: int) -> int:
        """Return the largest sum of the counts of `user_count` distinct users."""
        return int(self._largest_sums[:user_count][-1])

    def build_slots(self, users: Tensor) -> _Slots:
        counts = self.counts[users]
        ends = counts.cumsum(0)
        # Only a CPU can read the total without synchronising, and there the padding would cost time.
        indices = torch.arange(
            int(ends[-1]) if users.is_cpu else self.get_max_total(len(users)), device=users.device
        )
        wrapped, starts = indices % ends[-1:], ends - counts
        rows = torch.searchsorted(ends, wrapped, right=True)
        return _Slots(rows, wrapped - starts.index_select(0, rows), indices >= ends[-1:], starts)


class InteractionMasker:
    """Samples MaskedBatches on `device`.

    mask_ratio: the fraction of a user's interactions to mask and predict; 0 predicts all and masks none.
    exclude_visible: whether a user's unmasked items are excluded from their negatives.
    negative_count: the number of sampled negatives; 0 uses every item.
    weight_power: a target's weight is its user's target count ** -weight_power.
    """

    def __init__(
        self,
        interactions: sp.csr_array,
        mask_ratio: float,
        exclude_visible: bool,
        negative_count: int,
        weight_power: float = 0.0,
        device: torch.device = _CPU,
    ) -> None:
        self.mask_ratio, self.exclude_visible = mask_ratio, exclude_visible
        self.item_count = interactions.shape[1]
        self.negative_count = min(negative_count or self.item_count, self.item_count - 1)
        degrees = target_counts = get_row_degrees(interactions)
        if mask_ratio:
            target_counts = np.rint(mask_ratio * degrees).clip(min=np.minimum(degrees, 1))
        self.degrees, self.target_counts = _EdgeCounts(degrees, device), _EdgeCounts(target_counts, device)
        self.row_starts = to_index_tensor(interactions.indptr, device)
        self.edge_items = to_index_tensor(interactions.indices, device)
        # Popular items are sampled more often, because they hold most of the softmax's mass.
        self.user_weights, self.item_weights = (
            torch.from_numpy(weights.astype(np.float32)).to(device, non_blocking=True)
            for weights in (
                target_counts.clip(min=1) ** -float(weight_power),
                (get_column_degrees(interactions)[1:] + 1.0) ** 0.75,
            )
        )

    def sample_batch(
        self,
        users: Tensor,
        queries_per_user: int = 1,
        generator: torch.Generator | None = None,
        score_device: torch.device | None = None,
    ) -> MaskedBatch:
        """Sample targets for each of the distinct `users`, and one set of negatives that they share.

        Chunks are sized for `queries_per_user` scores per negative on `score_device`, by default the users'.
        """
        histories = self.degrees.build_slots(users)
        edges = self._shuffle_edges(users, histories, generator)
        negatives, log_q = self._sample_negatives(generator)
        negative_columns = negatives.new_full((self.item_count,), -1)
        negative_columns.scatter_(0, negatives, torch.arange(len(negatives), device=users.device))
        weights = self.user_weights[users]
        weights = weights / (weights * self.target_counts.counts[users]).sum()

        def select_edges(chunk: slice, slots: _Slots) -> tuple[Tensor, Tensor]:
            """Return the edge and the item of each slot. A user's targets are their first shuffled edges."""
            positions = histories.starts[chunk].index_select(0, slots.rows) + slots.offsets
            # Repeated users could exceed the padded size.
            selected_edges = edges.index_select(0, positions.clamp_(max=len(edges) - 1))
            return selected_edges, self.edge_items.index_select(0, selected_edges)

        def build_chunk(chunk: slice) -> SoftmaxChunk:
            targets = excluded = self.target_counts.build_slots(users[chunk])
            if self.exclude_visible:
                excluded = histories if len(users) <= chunk_size else self.degrees.build_slots(users[chunk])
            columns = negative_columns.index_select(0, select_edges(chunk, excluded)[1])
            return SoftmaxChunk(
                chunk,
                *select_edges(chunk, targets),
                targets.rows,
                weights[chunk].index_select(0, targets.rows).masked_fill_(targets.is_padding, 0),
                columns.clamp(min=0).add_(excluded.rows, alpha=len(negatives)),
                (columns >= 0).float(),
            )

        chunk_size = get_chunk_size(score_device or users.device, len(negatives) * queries_per_user, 64)
        chunks = [build_chunk(chunk) for chunk in iter_slices(len(users), chunk_size)]
        masked_edges = torch.cat([chunk.target_edges for chunk in chunks]) if self.mask_ratio else edges[:0]
        return MaskedBatch(users, masked_edges, negatives, log_q, chunks)

    def _shuffle_edges(self, users: Tensor, slots: _Slots, generator: torch.Generator | None) -> Tensor:
        """Return the edge indices of `slots`, in random order within each user."""
        edges = self.row_starts[users].index_select(0, slots.rows) + slots.offsets
        if not self.mask_ratio:
            return edges
        # A CPU draws the padded count too, so that every device consumes the same random numbers.
        key_count = max(len(edges), self.degrees.get_max_total(len(users)))
        keys = torch.randint(2**24, (key_count,), generator=generator, device=users.device)[: len(edges)]
        keys.add_(slots.rows.masked_fill(slots.is_padding, len(users)), alpha=2**24)
        return edges.index_select(0, keys.argsort(stable=True))

    def _sample_negatives(self, generator: torch.Generator | None) -> tuple[Tensor, Tensor | None]:
        """Return distinct items and their log inclusion probabilities, or all items and None.

        Priority sampling (Duffield, Lund and Thorup, 2007) has a fixed size and estimates sums without bias.
        """
        weights = self.item_weights
        if self.negative_count == len(weights):
            return torch.arange(1, self.item_count, device=weights.device), None
        keys = torch.rand(len(weights), generator=generator, device=weights.device).div_(weights)
        keys, indices = keys.topk(self.negative_count + 1, largest=False)
        return indices[:-1] + 1, (weights[indices[:-1]] * keys[-1:]).clamp_(1e-12, 1).log_()


def spawn_generator(rng: np.random.Generator) -> torch.Generator:
    """Return a CPU generator seeded from `rng`, for sampling outside the main thread."""
    return torch.Generator().manual_seed(int(rng.integers(2**63)))


def build_target_matrix(chunk: SoftmaxChunk, shape: tuple[int, int]) -> sp.csr_array:
    """Return the targets of a CPU `chunk` as a matrix of `shape` (chunk users, items)."""
    return build_binary_matrix(chunk.target_users.numpy(), chunk.targets.numpy(), shape)


def sample_targets(
    interactions: sp.csr_array, users: np.ndarray, mask_ratio: float, rng: np.random.Generator
) -> tuple[sp.csr_array, np.ndarray]:
    """Mask a positive `mask_ratio` of each user's edges. Return the (users, items) targets and the edges."""
    masker = InteractionMasker(interactions, mask_ratio, False, 1)
    edges = masker.sample_batch(to_index_tensor(users), generator=spawn_generator(rng)).masked_edges.numpy()
    rows, columns = get_row_indices(interactions)[edges], interactions.indices[edges]
    return build_binary_matrix(rows, columns, interactions.shape)[users], edges

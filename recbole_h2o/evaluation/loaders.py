"""Evaluation data: requests for the inference pipeline, and the batches that RecBole's own code expects."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from logging import getLogger
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp
import torch
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader, FullSortEvalDataLoader, NegSampleEvalDataLoader
from recbole.data.interaction import Interaction
from recbole.utils import InputType
from torch import Tensor

from recbole_h2o.data.graphs import build_binary_matrix, get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.inference.request import Request, build_held_out_query
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.runtime.memory import get_free_bytes
from recbole_h2o.settings.rules import parse_rules

# RecBole's usual eval_batch_size of 4096 scores would rank one user at a time.
_MIN_BATCH_SIZE = 128
GPU_FLOATS_PER_SCORE = 4  # The scores, and a scorer's temporaries.
_GPU_MEMORY_FRACTION = 1 / 16  # of the free memory, since a sweep's trials share a GPU
_MAX_GPU_SCORE_COUNT = 2**27


class PreparedDataset(Protocol):
    """A RecBole Dataset that wraps PreparedData."""

    prepared: PreparedData
    uid_field: str
    iid_field: str
    item_num: int


def get_eval_batch_size(config: Config, item_count: int) -> int:
    """Return the number of users to score in one batch."""
    return max(_MIN_BATCH_SIZE, config["eval_batch_size"] // item_count)


def get_ranking_batch_size(config: Config, item_count: int) -> int:
    """Return the number of users to rank in one batch. On a GPU it grows with the free memory."""
    batch_size, device = get_eval_batch_size(config, item_count), config["device"]
    if device.type == "cpu":
        return batch_size
    score_count = _GPU_MEMORY_FRACTION * get_free_bytes(device) / (4 * GPU_FLOATS_PER_SCORE)
    # A power of two rarely changes between runs. Another shape may round the scores differently.
    score_count = 2 ** int(math.log2(max(1, min(score_count, _MAX_GPU_SCORE_COUNT))))
    return max(batch_size, score_count // item_count)


class _HeldOutLoader:
    """`users` has one entry for each ranked list. RecBole's per-user tables are built on demand."""

    users: np.ndarray
    targets: sp.csr_array  # lists x items, with sorted indices
    config: Config
    collate_fn: Any
    _dataset: PreparedDataset

    def __init__(self, config: Config, dataset: PreparedDataset, phase: str, shuffle: bool = False) -> None:
        self.phase, self.logger = phase, getLogger()
        self.uid_field, self.iid_field = dataset.uid_field, dataset.iid_field
        self.held_out: sp.csr_array = dataset.prepared.get_targets(phase)
        self.seen_items: sp.csr_array = dataset.prepared.get_excluded_pairs(phase)
        self.query = build_held_out_query(dataset.prepared, phase)
        self.uid2items_num = get_row_degrees(self.held_out).astype(np.int64)
        self.users = self._get_list_users()
        self.sample_size = len(self.users)
        self._target_keys: dict[torch.device, Tensor] = {}
        self._batches: dict[int, list[Request]] = {}
        # The skipped parent constructors loop over every interaction.
        AbstractDataLoader.__init__(self, config, dataset, SimpleNamespace(phase=phase))

    def _get_list_users(self) -> np.ndarray:
        raise NotImplementedError

    def build_request(self, rows: slice | np.ndarray) -> Request:
        """Return the request for the lists at `rows`."""
        raise NotImplementedError

    def get_batches(self, batch_size: int) -> list[Request]:
        """Return the requests of all lists. They are cached, so their masks stay on the device."""
        if batch_size not in self._batches:
            batches = list(map(self.build_request, iter_slices(len(self.users), batch_size)))
            self._batches = {batch_size: batches}
        return self._batches[batch_size]

    def find_repeats(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the (lists, k) `items` the user has had before, and how many of the targets."""
        history = self._dataset.prepared.get_history_before(self.phase)
        is_repeat = history[self.users.repeat(items.shape[1]), items.ravel()].reshape(items.shape) > 0
        rows = get_row_indices(self.targets)
        is_repeat_target = history[self.users[rows], self.targets.indices] > 0
        return is_repeat, np.bincount(rows[is_repeat_target], minlength=len(items))

    def find_hits(self, items: Tensor) -> Tensor:
        """Return whether each of the (lists, k) `items` is a target of its list."""
        device, item_count = items.device, self.held_out.shape[1]
        if device not in self._target_keys:
            target_keys = get_row_indices(self.targets) * item_count + self.targets.indices
            self._target_keys[device] = to_index_tensor(target_keys, device)
        target_keys = self._target_keys[device]
        keys = torch.arange(len(items), device=device)[:, None] * item_count + items
        return target_keys[torch.searchsorted(target_keys, keys).clamp_(max=len(target_keys) - 1)] == keys

    def _init_batch_size_and_step(self) -> None:
        self.step = get_eval_batch_size(self.config, self._dataset.item_num)

    def __len__(self) -> int:
        return math.ceil(len(self.users) / self.step)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return map(self.collate_fn, iter_slices(len(self.users), self.step))

    @cached_property
    def uid2history_item(self) -> np.ndarray:
        return _split_items_by_user(self.seen_items)


def _get_entry_indices(matrix: sp.csr_array) -> tuple[Tensor, Tensor]:
    return to_index_tensor(get_row_indices(matrix)), to_index_tensor(matrix.indices)


def _split_items_by_user(matrix: sp.csr_array) -> np.ndarray:
    return np.fromiter(to_index_tensor(matrix.indices).split(get_row_degrees(matrix).tolist()), dtype=object)


class FullRankingLoader(_HeldOutLoader, FullSortEvalDataLoader):
    """One list for each user with held-out items, over all items."""

    def __init__(self, config: Config, dataset: PreparedDataset, phase: str, shuffle: bool = False) -> None:
        super().__init__(config, dataset, phase)
        self.targets = self.held_out[self.users]
        rules = parse_rules(dataset.prepared.rules)
        self._reranker = Reranker(rules, dataset.prepared) if rules else None
        self.uid_list = to_index_tensor(self.users)
        self.user_df = Interaction({self.uid_field: self.uid_list})

    def _get_list_users(self) -> np.ndarray:
        return np.flatnonzero(self.uid2items_num)

    def build_request(self, rows: slice | np.ndarray) -> Request:
        users, impute = self.users[rows], self._dataset.prepared.ranks_new_items
        return Request(
            users,
            seen_items=self.seen_items[users],
            impute_cold_items=impute,
            query=self.query,
            reranker=self._reranker,
        )

    @cached_property
    def uid2positive_item(self) -> np.ndarray:
        return np.where(self.uid2items_num, _split_items_by_user(self.held_out), np.array(None))

    def collate_fn(self, rows: slice | list[int]) -> tuple[Any, ...]:
        users = self.users[rows]
        interaction = Interaction({self.uid_field: to_index_tensor(users)})
        return (
            interaction,
            _get_entry_indices(self.seen_items[users]),
            *_get_entry_indices(self.held_out[users]),
        )


class SampledRankingLoader(_HeldOutLoader, NegSampleEvalDataLoader):
    """One list for each held-out item: the item, in column 0, and its user's fixed negatives."""

    def __init__(self, config: Config, dataset: PreparedDataset, phase: str, shuffle: bool = False) -> None:
        if phase not in dataset.prepared.negatives:
            raise UserError(
                "This dataset was made for full ranking. Create it again with the sampled Config."
            )
        super().__init__(config, dataset, phase)
        self._set_neg_sample_args(config, dataset, InputType.POINTWISE, config[f"{phase}_neg_sample_args"])
        self.uid_list = np.flatnonzero(self.uid2items_num)
        self.negatives = dataset.prepared.negatives[phase]
        shape = (len(self.users), self.held_out.shape[1])
        self.targets = build_binary_matrix(np.arange(len(self.users)), self.held_out.indices, shape)

    def _get_list_users(self) -> np.ndarray:
        return get_row_indices(self.held_out)

    def build_request(self, rows: slice | np.ndarray) -> Request:
        impute = self._dataset.prepared.ranks_new_items
        return Request(
            self.users[rows],
            candidates=self._build_candidates(rows),
            impute_cold_items=impute,
            query=self.query,
        )

    @cached_property
    def uid2index(self) -> np.ndarray:
        spans = pairwise(self.held_out.indptr.tolist())
        return np.array([slice(start, end) if start < end else None for start, end in spans])

    def _build_candidates(self, rows: slice | list[int] | np.ndarray) -> np.ndarray:
        return np.column_stack([self.held_out.indices[rows], self.negatives[self.users[rows]]])

    def collate_fn(self, rows: slice | list[int]) -> tuple[Any, ...]:
        users, candidates = to_index_tensor(self.users[rows]), to_index_tensor(self._build_candidates(rows))
        list_indices, columns = candidates.nonzero(as_tuple=True)
        pairs = {
            self.uid_field: users[list_indices],
            self.iid_field: candidates[list_indices, columns],
            self.label_field: (columns == 0).float(),
        }
        return Interaction(pairs), list_indices, torch.arange(len(users)), candidates[:, 0]

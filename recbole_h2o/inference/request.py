"""The input of the inference pipeline, in indices. Evaluation and serving build the same type."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.scoring import Query, SeenMode
from recbole_h2o.ops.sparse import to_index_tensor

_PER_USER_FIELDS = (
    "users",
    "seen_items",
    "baskets",
    "basket_sequences",
    "friends",
    "candidates",
    "excluded_items",
)


def build_query(data: PreparedData, seen: SeenMode | None = None, timestamp: float | None = None) -> Query:
    """Return the query of all users. By default `seen` is as in training, and `timestamp` just after it."""
    graphs, seen = data.graphs, seen or ("exclude" if data.exclude_seen else "include")
    if not graphs.events:
        return Query(None, seen, partial(data.get_sequences, TEST) if graphs.has_sequences else None)
    get_sequences = partial(data.get_sequences, TEST, np.inf if timestamp is None else timestamp)
    timestamp = graphs.default_query_timestamp if timestamp is None else timestamp
    return Query(np.broadcast_to(np.float64(timestamp), len(data.users)), seen, get_sequences)


def build_held_out_query(data: PreparedData, split_name: str) -> Query:
    """Return the query at each user's held-out order, or else at the start of a window of `split_name`."""
    query = build_query(data)
    if query.get_sequences:
        query = query._replace(get_sequences=partial(data.get_sequences, SPLIT_NAMES.index(split_name) - 1))
    if not data.events or query.timestamps is None:
        return query
    if (timestamps := data.get_query_timestamps(split_name)) is not None:
        return query._replace(timestamps=np.where(np.isnan(timestamps), query.timestamps, timestamps))
    start = data.events[split_name].times.min(initial=np.inf)
    if query.timestamps[0] < start < np.inf:
        return query._replace(timestamps=np.broadcast_to(start, len(data.users)))
    return query


class RequestTensors(NamedTuple):
    users: Tensor
    candidates: Tensor | None
    seen_indices: tuple[Tensor, ...]  # the rows and columns of `seen_items`, or () if they mask nothing


@dataclass(frozen=True)
class Request:
    """A batch of n users, one top-k list each. A user's history is their training interactions and basket.

    users: (n,) user indices; 0 for a user who is not in the dataset.
    seen_items: n x items, each user's own items, which `query.seen` masks. Baskets are always excluded.
    baskets: n x served items, added to the users' histories.
    basket_sequences: the items of `baskets` in the caller's order, oldest first, with any repeats.
    friends: n x users, added to the users' links.
    candidates: (n, c) item indices, padded with 0. If given, only these are ranked, with no other mask.
    allowed_items: (served items,) the item filter. None allows every item of `data.items`.
    impute_cold_items: whether cold items are scored from their content.
    query: the timestamps and the treatment of `seen_items`, for the scorer too.
    excluded_items: n x served items, which are masked whatever `query.seen` is.
    reranker: the business rules. It does not apply to `candidates`, or to `rank_async`.
    """

    users: np.ndarray
    seen_items: sp.csr_array | None = None
    baskets: sp.csr_array | None = None
    friends: sp.csr_array | None = None
    candidates: np.ndarray | None = None
    allowed_items: np.ndarray | None = None
    impute_cold_items: bool = False
    query: Query = Query(None, "exclude")  # noqa: RUF009 (immutable)
    basket_sequences: Sequences | None = None
    excluded_items: sp.csr_array | None = None
    reranker: Reranker | None = None
    _tensors: dict[torch.device, RequestTensors] = field(default_factory=dict, init=False, repr=False)

    def get_tensors(self, device: torch.device) -> RequestTensors:
        """Return the indices on `device`. They are copied once, however often the request is ranked."""
        if device not in self._tensors:
            seen = None if self.query.seen == "include" else self.seen_items
            if seen is not None and self.query.seen == "exclude" and not seen.nnz:
                seen = None
            seen_indices = () if seen is None else (get_row_indices(seen), seen.indices)
            self._tensors[device] = RequestTensors(
                to_index_tensor(self.users, device),
                None if self.candidates is None else to_index_tensor(self.candidates, device),
                tuple(to_index_tensor(indices, device) for indices in seen_indices),
            )
        return self._tensors[device]

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: slice | np.ndarray) -> "Request":
        """Return the request of the users at `rows`."""
        if isinstance(rows, slice):
            is_complete = rows.indices(len(self)) == (0, len(self), 1)
        else:
            is_complete = rows.dtype != bool and len(self) == 1 and rows.tolist() == [0]
        if is_complete:
            return self  # Slicing sparse matrices would dominate the latency of a small request.
        fields = {name: getattr(self, name) for name in _PER_USER_FIELDS}
        return replace(self, **{name: value[rows] for name, value in fields.items() if value is not None})

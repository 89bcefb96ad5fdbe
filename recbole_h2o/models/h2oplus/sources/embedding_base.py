"""The features that all sources with trained embeddings share."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, Source, UserBatch
from recbole_h2o.ops.neighbours import MAX_ITEMS_PER_USER
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.ops.sparse import to_index_tensor

_SOFT_MAXIMUM_TEMPERATURE = 0.1


class EmbeddingSource(Source):
    """A logit is a query times a key. A key starts with the item's unit vector, and may have more columns."""

    keys: Tensor  # (items, embedding_dim or more)
    embedding_dim: int

    def build_queries(self, users: UserBatch) -> Tensor:
        """Return one row per user, with the columns of `keys`."""
        raise NotImplementedError

    def _get_queries(self, users: UserBatch) -> Tensor:
        if self.name not in users.cache:
            users.cache[self.name] = self.build_queries(users)
        return users.cache[self.name]

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        queries, histories = self._get_queries(users), users.histories
        lengths = get_row_degrees(histories).clip(max=MAX_ITEMS_PER_USER)
        features = np.zeros((4, *candidates.items.shape), dtype=np.float32)
        # Histories are padded to a common length, so users are grouped by its logarithm.
        groups = np.log2(lengths.clip(min=8)).astype(int) * queries.is_cpu
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            history_items = _pad_histories(histories[rows], lengths[rows])
            indices = [
                to_index_tensor(array, queries.device)
                for array in (rows, candidates.items[rows], history_items)
            ]
            features[:, rows] = self._compare_candidates(queries[indices[0]], *indices[1:]).cpu().numpy()
        logits, cosines, maxima, soft_maxima = features
        return Features(
            pair={
                "probability": np.exp(logits / 2),
                "cosine": cosines,
                "max": maxima,
                "soft max": soft_maxima,
            }
        )

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Divide `contributions` among the history's items, by a softmax of their cosines."""
        if not len(history := profile.history.indices):
            return super().explain(contributions, profile, items)
        vectors = self.keys[:, : self.embedding_dim]
        fractions = (vectors[items] @ vectors[history].T / _SOFT_MAXIMUM_TEMPERATURE).softmax(dim=1)
        return Part(self.name, "item", history, contributions * fractions)

    def _compare_candidates(self, queries: Tensor, items: Tensor, history_items: Tensor) -> Tensor:
        """Return (4, batch, candidates): the logit, the query's cosine, and two maxima of history cosines."""
        keys, history_keys = (torch.embedding(self.keys, indices) for indices in (items, history_items))
        query_vectors = torch.nn.functional.normalize(queries[:, : self.embedding_dim])
        history_keys[:, :, self.embedding_dim :] = 0
        unit_queries = torch.nn.functional.pad(query_vectors, (0, queries.shape[1] - self.embedding_dim))
        products = torch.cat([queries[:, None], unit_queries[:, None], history_keys], dim=1) @ keys.mT
        cosines = products[:, 2:].mul_(history_items[:, :, None] > 0).relu_()
        soft_maxima = (cosines / _SOFT_MAXIMUM_TEMPERATURE).exp_().sub_(1).sum(dim=1).log1p_()
        return torch.stack([products[:, 0], products[:, 1], cosines.amax(dim=1), soft_maxima])


def _pad_histories(histories: sp.csr_array, lengths: np.ndarray) -> np.ndarray:
    """Return `lengths` evenly spaced items of each row of `histories`, padded with 0 to a common length."""
    offsets = np.arange(lengths.max(initial=1))
    positions = (
        histories.indptr[:-1, None]
        + offsets * get_row_degrees(histories)[:, None] // lengths.clip(min=1)[:, None]
    )
    is_item = offsets < lengths[:, None]
    items = np.zeros(is_item.shape, dtype=np.int64)
    items[is_item] = histories.indices[positions[is_item]]
    return items

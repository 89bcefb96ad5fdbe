"""The scores of H2OPlus's embeddings, which read categories and friends."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees, row_means
from recbole_h2o.models.h2oplus.embeddings import build_item_keys
from recbole_h2o.models.h2oplus.fitted_embeddings import FittedEmbeddings, train_embeddings
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.embedding_base import EmbeddingSource
from recbole_h2o.ops.chunks import get_chunk_size, iter_slices
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.selection import select_largest
from recbole_h2o.ops.sparse import Edges, to_index_tensor, to_tensor_like
from recbole_h2o.ops.transfer import move_to_device


class MaskedEmbeddings(EmbeddingSource):
    name = "embeddings"

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        """`H2OPlus` has resolved `embeddings_below` to None or 0, so that all folds agree."""
        return settings.embeddings_below is None and settings.embedding_passes > 0 and settings.candidates > 0

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        return train_embeddings(graphs, settings, device)

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._model = FittedEmbeddings(settings, statistics.graphs, score_weight=1).eval()
        self._model.set_fitted(fitted)
        self._propagated = self._model.to(self._model.gate.device)()
        self.keys = build_item_keys(self._propagated.items, self._propagated.item_counts)
        self.embedding_dim = settings.embedding_size

    def build_vote_matrix(self) -> sp.csr_array:
        return sp.eye_array(len(self.keys), dtype=np.float32, format="csr")

    def compute_voter_weights(
        self, users: UserBatch, vote_totals: np.ndarray, has_votes: np.ndarray
    ) -> sp.csr_array:
        """Return the softmax over each user's largest logits, among the items outside their history."""
        queries, item_count = self._get_queries(users), len(self.keys)
        k = min(self.settings.candidates, item_count)
        unseen_items = to_index_tensor(
            np.flatnonzero(get_row_degrees(self.statistics.item_users) == 0), queries.device
        )
        top_logits, top_items = [], []
        for chunk in iter_slices(len(queries), get_chunk_size(queries.device, item_count, min_size=128)):
            logits = compute_inner_products(queries[chunk], self.keys).index_fill_(
                1, unseen_items, -torch.inf
            )
            rows, columns = users.histories[chunk].nonzero()
            logits.view(-1).index_fill_(
                0, to_index_tensor(rows * np.int64(item_count) + columns, logits.device), -torch.inf
            )
            values, indices = select_largest(logits, k)
            top_logits.append(values)
            top_items.append(indices)
        weights = torch.cat(top_logits).softmax(dim=1).nan_to_num_().cpu().numpy() * has_votes[:, None]
        items = torch.cat(top_items).int().cpu().numpy()
        row_starts = np.arange(0, items.size + 1, k, dtype=np.int32)
        return sp.csr_array((weights.ravel(), items.ravel(), row_starts), users.histories.shape)

    def build_queries(self, users: UserBatch) -> Tensor:
        model, propagated = self._model, self._propagated
        histories, friends = move_to_device(
            [Edges(row_means(users.histories)), Edges(users.friends)], self.keys.device
        )
        gates = model.compute_gates(to_tensor_like(get_row_degrees(users.histories), self.keys), friends)
        vectors = model.add_friends(histories @ propagated.inputs, gates, friends, propagated.history_means)
        return model.build_queries(vectors, gates)[:, 0]

"""Content: how close a candidate's feature vectors, such as title embeddings, are to those of the history."""

import torch
from torch import Tensor

from recbole_h2o.data.features import compute_content_vectors, normalize_rows, select_side
from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import GraphStatistics, UserBatch
from recbole_h2o.models.h2oplus.sources.embedding_base import EmbeddingSource

_VECTORS_KEY = "content.vectors"
_TEMPERATURE = 0.1


class Content(EmbeddingSource):
    name = "similar content"
    supports_last_order_folds = True

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return bool(select_side(graphs.features, "item"))

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return each item's unit vector, or 0 if it has no features."""
        is_trained = get_column_degrees(graphs.interactions) > 0
        vectors = compute_content_vectors(select_side(graphs.features, "item"), is_trained)
        return {_VECTORS_KEY: torch.from_numpy(normalize_rows(vectors)).to(device)}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self.keys = fitted[_VECTORS_KEY]
        self.embedding_dim = self.keys.shape[1]
        self._vectors = self.keys.cpu().numpy()

    def build_queries(self, users: UserBatch) -> Tensor:
        """Return the direction of each history's recency-weighted sum."""
        return torch.from_numpy(normalize_rows(users.recency @ self._vectors) / _TEMPERATURE).to(self.keys)

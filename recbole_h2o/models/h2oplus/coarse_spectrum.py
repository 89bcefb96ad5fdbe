"""H2OPlus's base scorer where no embeddings are trained."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, compute_popularity, get_column_degrees
from recbole_h2o.models.base import GraphModel, Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.spectrum import BASIS_KEY, DEGREE_POWER, project_histories
from recbole_h2o.ops.dense import compute_inner_products, l2_normalize
from recbole_h2o.ops.scoring import UNSEEN_SCORE, Encoded, Profile
from recbole_h2o.ops.sparse import to_index_tensor, to_tensor_like

_RANK = 64
# Small, so that they order the items with no residual, and hardly change the order of the others.
_COSINE_WEIGHT, _POPULARITY_WEIGHT = 0.05, 0.005


class CoarseSpectrum(GraphModel):
    """Scores an item by its cosine to the history in the first `_RANK` eigenvectors, and by popularity."""

    def __init__(self, settings: H2OPlusSettings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        if graphs.event_table is not None and graphs.event_table.event_types is not None:
            self.is_unseen[to_index_tensor(graphs.event_table.items)] = False  # A view is evidence too.

    def set_fitted(self, fitted: dict[str, Tensor]) -> None:
        self.fitted = {"basis": fitted[BASIS_KEY][:, :_RANK].contiguous()}
        self.item_degrees = get_column_degrees(self.graphs.interactions).clip(min=1).astype(np.float32)
        max_log_popularity = float(np.log1p(compute_popularity(self.graphs).max()))
        self.max_score = 1.001 * (_COSINE_WEIGHT + _POPULARITY_WEIGHT * max_log_popularity)  # with rounding

    def _build_queries(self, histories: sp.csr_array) -> Tensor:
        basis = self.fitted["basis"]
        projections = project_histories(histories, self.item_degrees, basis.cpu().numpy())
        queries = np.full((len(projections), basis.shape[1] + 1), _POPULARITY_WEIGHT, np.float32)
        norms = np.linalg.norm(projections, axis=1, keepdims=True)
        queries[:, :-1] = _COSINE_WEIGHT * projections / np.maximum(norms, 1e-12)
        return to_tensor_like(queries, basis)

    def encode(self) -> Encoded:
        basis = self.fitted["basis"]
        log_popularity = to_tensor_like(np.log1p(compute_popularity(self.graphs).astype(np.float32)), basis)
        keys = torch.cat([l2_normalize(basis), log_popularity[:, None]], dim=1)
        return Encoded(self._build_queries(self.graphs.interactions), keys, is_unseen=self.is_unseen)

    def newcomer_scores(self, encoded: Encoded, profile: Profile) -> Tensor:
        scores = compute_inner_products(self._build_queries(profile.history), encoded.items)
        return scores.masked_fill_(self.is_unseen, UNSEEN_SCORE)

    def explain(self, encoded: Encoded, profile: Profile, items: Tensor) -> list[Part]:
        history, keys = profile.history.indices, encoded.items[items]
        weights = torch.from_numpy(self.item_degrees[history, None] ** -DEGREE_POWER)
        terms = self.fitted["basis"][history] * weights
        terms *= _COSINE_WEIGHT / terms.sum(dim=0).norm().clamp(min=1e-12)
        return [
            Part("history spectrum", "item", history, keys[:, :-1] @ terms.T),
            Part("popularity", "item", np.zeros(1, dtype=int), _POPULARITY_WEIGHT * keys[:, -1:]),
        ]

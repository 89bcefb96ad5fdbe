"""The scores of the item-to-item regression."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import keep_top_k
from recbole_h2o.ops.regression import ItemRegression, build_design_matrix

_RECENCY_POWERS = {"recent": 0.5, "latest": 1.5}


class Regression(Source):
    name = "regression"
    supports_next_item = False

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        max_items = settings.regression_items
        # Being regressed is a feature, so item ids must not break a tie at the limit.
        if settings.candidates:
            max_items = keep_top_k(sp.csr_array(get_column_degrees(graphs.interactions)[None]), max_items).nnz
        return ItemRegression.fit(
            build_design_matrix(graphs), max_items, settings.regression_penalty, device
        ).to_tensors()

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._regression = ItemRegression.from_tensors(fitted, len(statistics.item_degrees)).cpu()

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        powers = {"score": 0.0, **(_RECENCY_POWERS if self.statistics.has_history_recency else {})}
        weights = np.stack([np.minimum(users.recency.data, 2) ** power for power in powers.values()])
        score, *recency_scores = self._regression.score_items(users.recency, weights, candidates.items)
        is_regressed = self._regression.item_columns.numpy()[candidates.items] < len(self._regression.items)
        return Features(
            {"score": score}, dict(zip(_RECENCY_POWERS, recency_scores, strict=False)), item=[is_regressed]
        )

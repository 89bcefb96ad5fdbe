"""The scores of iALS, with each user's factors solved from their history."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.models.ials import compute_whitening
from recbole_h2o.ops.binary_als import refine_factors
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.row_products import compute_norms, score_rows
from recbole_h2o.ops.sparse import to_tensor_like

_PENALTY, _ALPHA = 60.0, 19.0  # `IALS`'s reg_weight and alpha
_SWEEPS, _SOLVER_STEPS = 5, 2
_FOLD_IN_STEPS = 4
_ITEM_FACTORS_KEY = "als.items"


def _compute_whitening(factors: Tensor) -> tuple[Tensor, Tensor]:
    gram = compute_inner_products(factors.T, factors.T)
    gram.diagonal().add_(_PENALTY)
    return compute_whitening(gram)


def _update_factors(matrix: sp.csr_array, factors: Tensor, fixed: Tensor) -> Tensor:
    """Return `factors` after a step of `IALS`. The rows of `matrix` are solved on the CPU."""
    root, inverse = _compute_whitening(fixed)
    initial, whitened = compute_inner_products(factors, root.T), compute_inner_products(fixed, inverse)
    solved = refine_factors(matrix, initial.cpu().numpy(), whitened.cpu().numpy(), _ALPHA, _SOLVER_STEPS)
    return compute_inner_products(to_tensor_like(solved, factors), inverse.T)


class Factors(Source):
    name = "factors"
    supports_next_item = False

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return settings.als_factors > 0

    @staticmethod
    def fit(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
        """Return the item factors in the whitened basis, in which a fold-in converges in few steps."""
        user_items, item_users = graphs.interactions, graphs.interactions.T.tocsr()
        users = torch.empty(user_items.shape[0], settings.als_factors, device=device).normal_(std=0.01)
        items = users.new_zeros(user_items.shape[1], settings.als_factors)
        for _ in range(_SWEEPS):
            items = _update_factors(item_users, items, users)
            users = _update_factors(user_items, users, items)
        return {_ITEM_FACTORS_KEY: compute_inner_products(items, _compute_whitening(items)[1])}

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._item_factors = fitted[_ITEM_FACTORS_KEY].cpu().numpy()
        self._norms = compute_norms(self._item_factors)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        item_factors = self._item_factors
        user_factors = np.zeros((len(candidates.items), item_factors.shape[1]), np.float32)
        refine_factors(users.histories, user_factors, item_factors, _ALPHA, _FOLD_IN_STEPS)
        (scores,) = score_rows(user_factors[:, None], item_factors, candidates.items)
        return Features(pair={"score": scores, "cosine": scores / self._norms[candidates.items]})

"""The popularity fallback for cold-start users."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.graphs import POPULARITY_KEY, compute_popularity, get_row_degrees
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.ops.sparse import to_index_tensor


class ColdUserFallback:
    """Which users are cold-start users for `model`, and the popularity scores that they get.

    A user with no training interaction is cold, unless `model.uses_friends` is true and the user has a link
    in `model.incoming_neighbours` (default: any link), or `model.uses_event_types` is true and the user has
    a non-target event. This holds for every model class.
    """

    def __init__(self, data: PreparedData, model: Any) -> None:
        network = getattr(model, "network", model)
        fitted = getattr(network, "fitted", {})
        popularity = fitted.get(POPULARITY_KEY) if isinstance(fitted, dict) else None
        if popularity is None:
            graphs = data.graphs
            popularity = torch.from_numpy(
                graphs.get_or_compute("fallback", lambda: compute_popularity(graphs))
            )
        self.popularity = popularity.float()  # (items,)
        self.is_cold = get_row_degrees(data.splits["train"]) == 0  # (users,)
        if getattr(model, "uses_friends", False):
            self.is_cold &= get_row_degrees(getattr(model, "incoming_neighbours", data.graphs.friends)) == 0
        if getattr(network, "uses_event_types", False) and (events := data.graphs.event_table):
            self.is_cold[events.users] = False
        self.is_cold[0] = False

    def get_fallback_mask(self, users: np.ndarray) -> np.ndarray:
        """Return which of `users` are cold or unknown, and so get popularity unless they are folded in."""
        return self.is_cold[users] | (users == 0)

    def overwrite_scores(self, scores: Tensor, users: np.ndarray, candidates: Tensor | None = None) -> Tensor:
        """Write popularity into the cold users' rows of `scores`: (users, items), or as `candidates`."""
        if self.is_cold[users].any():
            rows = to_index_tensor(np.flatnonzero(self.is_cold[users]), scores.device)
            popularity = self.popularity.to(scores, non_blocking=not scores.is_cpu)
            scores[rows] = popularity if candidates is None else popularity[candidates[rows]]
        return scores

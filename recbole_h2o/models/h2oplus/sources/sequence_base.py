"""What the sources for the next item share: histories whose weights encode their order."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Source
from recbole_h2o.ops.scoring import Profile

# An item's weight is a decay to the power of the number of later items. With 0, only the last item counts.
SHORT_DECAY, LONG_DECAY = 0.6, 0.93
DECAYS = (0.0, SHORT_DECAY, LONG_DECAY)
_MAX_AGE = 100  # Older items keep this age's weight, because a weight of 0 would make them candidates.
_MIN_WEIGHT = 1e-12  # Products of smaller weights would be subnormal, which is slow.


def is_next_item_task(graphs: Graphs, use_transitions: bool) -> bool:
    """Return whether to predict from sequences: the split follows each user's own order of single items."""
    table = graphs.event_table
    return use_transitions and table is not None and table.positions is not None and not graphs.has_orders


def build_ordered_histories(sequences: Sequences, item_count: int) -> sp.csr_array:
    """Return (sequences, items) with `LONG_DECAY` to the power of the age of each item's last occurrence."""
    keys, indices = np.unique((sequences.rows * item_count + sequences.items)[::-1], return_index=True)
    weights = LONG_DECAY ** np.minimum(sequences.ages[::-1][indices], _MAX_AGE)
    row_starts = np.searchsorted(keys, item_count * np.arange(len(sequences) + 1)).astype(np.int32)
    arrays = weights.astype(np.float32), (keys % item_count).astype(np.int32), row_starts
    return sp.csr_array(arrays, (len(sequences), item_count))


def compute_decay_weights(histories: sp.csr_array, decay: float) -> np.ndarray:
    """Return the stored entries of `build_ordered_histories`, as they would be under `decay`."""
    weights = decay ** np.rint(np.log(histories.data) / np.log(LONG_DECAY))
    return np.where(weights > _MIN_WEIGHT, weights, 0).astype(np.float32)


class SequenceSource(Source):
    """A source for the next item. Its `UserBatch.recency` is the result of `build_ordered_histories`."""

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return is_next_item_task(graphs, settings.use_transitions)

    def compute_similarities(self, history: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the non-negative (history, items) evidence by which `explain` divides a score."""
        raise NotImplementedError

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Divide `contributions` among the history's items, by their similarities and their recency."""
        if not (history := profile.weighted_history).nnz:
            return super().explain(contributions, profile, items)
        similarities = self.compute_similarities(history.indices, items.numpy()).T + 1e-9
        weights = torch.from_numpy(similarities * compute_decay_weights(history, SHORT_DECAY)).float()
        return Part(
            self.name, "item", history.indices, contributions * weights / weights.sum(1, keepdim=True)
        )

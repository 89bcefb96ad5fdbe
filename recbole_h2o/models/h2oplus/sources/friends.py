"""Links: the items of a user's friends."""

import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.models.base import Part
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.ops.neighbours import replace_values
from recbole_h2o.ops.scoring import Profile


def compute_friend_weights(users: UserBatch, statistics: GraphStatistics) -> sp.csr_array:
    """Return `users.friends` with the weight 1 / sqrt(degree) for each friend."""
    return replace_values(users.friends, statistics.user_degrees[users.friends.indices] ** -0.5)


class Friends(Source):
    """Friends' votes for candidates are cast by `SimilarUsers`."""

    name = "friends"
    supports_last_order_folds = True

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return settings.use_links and graphs.links.nnz > 0

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        weights = compute_friend_weights(users, self.statistics)
        paths = candidates.targets.find_paths(weights, self.statistics.user_items)
        return Features(pair={"count": paths.sum(), "sum": paths.sum(factors=weights.data)})

    def explain(self, contributions: Tensor, profile: Profile, items: Tensor) -> Part:
        """Divide `contributions` among the friends who have each item, in proportion to its recency."""
        friends = profile.friends.indices
        recency = torch.from_numpy(self.statistics.user_items[friends][:, items.numpy()].toarray().T)
        return Part(self.name, "user", friends, contributions * normalize(recency, p=1))

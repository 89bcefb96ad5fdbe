"""Item similarities from seed items outside the history: the top candidates, or the friends' top items."""

from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, GraphStatistics, Source, UserBatch
from recbole_h2o.models.h2oplus.sources.friends import Friends, compute_friend_weights
from recbole_h2o.models.h2oplus.sources.similar_items import load_item_similarities
from recbole_h2o.ops.neighbours import select_entries
from recbole_h2o.ops.paths import multiply_top_k


class SecondHop(Source):
    name = "second hop"
    supports_next_item = False

    def __init__(
        self, statistics: GraphStatistics, settings: H2OPlusSettings, fitted: dict[str, Tensor]
    ) -> None:
        super().__init__(statistics, settings, fitted)
        self._similarities = load_item_similarities(fitted)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        # This is `keep_top_k`, with each row's threshold read from the sorted votes.
        votes, k = candidates.unfiltered_votes, self.settings.second_hop_items
        thresholds = candidates.votes[:, k : k + 1].sum(axis=1).repeat(get_row_degrees(votes))
        seeds = select_entries(votes, (votes.data > thresholds).nonzero()[0])
        paths = candidates.targets.find_paths(seeds, self._similarities)
        cosines, degree_roots = paths.second_weights, self.statistics.item_degrees[seeds.indices] ** 0.5
        return Features(
            {
                "sum": paths.sum(cosines, seeds.data),
                "from rare items": paths.sum(cosines, seeds.data / degree_roots),
            }
        )


class FriendsSecondHop(SecondHop):
    supports_next_item = True

    @staticmethod
    def is_supported(graphs: Graphs, settings: H2OPlusSettings) -> bool:
        return Friends.is_supported(graphs, settings)

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        weights = compute_friend_weights(users, self.statistics)
        seeds = multiply_top_k(weights, self.statistics.user_items, self.settings.second_hop_items)
        paths = candidates.targets.find_paths(seeds, self._similarities)
        return Features(pair={"from friends": paths.sum(paths.second_weights, seeds.data)})

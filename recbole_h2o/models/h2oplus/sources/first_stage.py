"""The sum of all sources' votes, as a feature."""

from recbole_h2o.models.h2oplus.sources.base import Candidates, Features, Source, UserBatch


class FirstStage(Source):
    name = "first stage"
    supports_last_order_folds = True

    def compute_features(self, users: UserBatch, candidates: Candidates) -> Features:
        return Features(pair={"votes": candidates.votes})

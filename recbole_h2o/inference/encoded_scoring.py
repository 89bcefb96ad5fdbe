"""RecBole's scoring interface, implemented with one cached Scorer for each evaluation."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from recbole_h2o.ops.scoring import Scorer


class EncodedScoring(nn.Module):
    USER_ID: str
    ITEM_ID: str
    _cached_scorer: Scorer | None = None

    def encode(self) -> Scorer:
        raise NotImplementedError

    def get_scorer(self) -> Scorer:
        """Return `encode()`, computed in eval mode. It is not cached in training mode."""
        if self._cached_scorer is not None:
            return self._cached_scorer
        was_training = self.training
        with torch.no_grad():
            nn.Module.train(self, False)
            scorer = self.encode()
            nn.Module.train(self, was_training)
        self._cached_scorer = None if was_training else scorer
        return scorer

    def predict(self, interaction: Any) -> Tensor:
        users, items = interaction[self.USER_ID], interaction[self.ITEM_ID]
        return self.get_scorer().score_candidates(users, items[:, None])[:, 0]

    def full_sort_predict(self, interaction: Any) -> Tensor:
        return self.get_scorer().scores(interaction[self.USER_ID]).view(-1)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._cached_scorer = None
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cached_scorer = None
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._cached_scorer = None
        return super()._apply(*args, **kwargs)

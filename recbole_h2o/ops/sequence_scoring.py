"""A scorer for models whose scores are a function of an ordered history."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.scoring import UNSEEN_SCORE, Profile, Query, Scorer
from recbole_h2o.ops.sparse import to_index_tensor

_MAX_ROWS = 512  # A small catalogue gives large batches, whose hidden states far exceed their scores.


@dataclass(frozen=True)
class SequenceScorer(Scorer):
    """Scores with `score_sequences`, which maps n `Sequences` to a new (n, items) tensor.

    Items with no training interaction get UNSEEN_SCORE, as in `Encoded`.
    """

    graphs: Graphs
    score_sequences: Callable[[Sequences], Tensor]
    query_sequences: Sequences | None = None  # by user index; None means the training sequences

    @property
    def shape(self) -> tuple[int, int]:
        return self.graphs.interactions.shape

    def for_query(self, query: Query) -> Self:
        return replace(self, query_sequences=query.sequences)

    def scores(self, users: Tensor) -> Tensor:
        sequences = self.graphs.sequences if self.query_sequences is None else self.query_sequences
        return self._score_and_mask(sequences[users.cpu().numpy()]).to(users.device)

    def newcomer_scores(self, profile: Profile) -> Tensor:
        assert profile.sequences is not None, "A model with a SequenceScorer must set uses_sequences."
        scores = self._score_and_mask(profile.sequences)
        # The pipeline replaces equal scores with popularity.
        return scores.index_fill_(
            0, to_index_tensor((profile.sequences.lengths == 0).nonzero()[0], scores.device), 0
        )

    @torch.no_grad()
    def _score_and_mask(self, sequences: Sequences) -> Tensor:
        chunks = [self.score_sequences(sequences[rows]) for rows in iter_slices(len(sequences), _MAX_ROWS)]
        scores, graphs = chunks[0] if len(chunks) == 1 else torch.cat(chunks), self.graphs
        unseen_items = graphs.get_or_compute(
            "unseen items", lambda: (get_column_degrees(graphs.interactions) == 0).nonzero()[0]
        )
        return scores.index_fill_(1, to_index_tensor(unseen_items, scores.device), UNSEEN_SCORE)

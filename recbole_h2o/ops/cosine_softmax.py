"""A sampled softmax loss on cosine scores with a popularity term, and the scorer that matches it.

score(u, i) = cos(u, i) / temperature + popularity_weight * log(1 + the interaction count of i)
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.ops.dense import l2_normalize
from recbole_h2o.ops.losses import compute_weighted_logsumexp
from recbole_h2o.ops.scoring import Encoded
from recbole_h2o.settings.schema import Count, Positive, Schema, Switch, Weight, validate_schema

_REFERENCE_INTERACTION_COUNT = 100_000  # at which `scale_temperature` has no effect
_MIN_SCALE, _MAX_SCALE = 0.5, 1.5


class CosineSoftmaxSettings(Schema):
    cosine_softmax: Switch = False
    """Whether a sampled softmax over cosine scores replaces BPR over inner products."""
    softmax_temperature: Positive = 0.2
    """The temperature that divides the cosines."""
    scale_temperature: Switch = False
    """Whether to multiply the temperature by sqrt(100,000 / training interactions), kept between 0.5 and
    1.5."""
    popularity_weight: Weight = 0.5
    """The weight of log(1 + the item's training interactions) in a score."""
    softmax_negatives: Count = 1024
    """The number of sampled items that a batch shares."""


def compute_temperature(settings: CosineSoftmaxSettings, interaction_count: int) -> float:
    """Return `softmax_temperature`. `scale_temperature` halves it for four times as many interactions.

    The temperature bounds the range of the scores, so a high one keeps a small dataset from overfitting.
    """
    if not settings.scale_temperature:
        return settings.softmax_temperature
    scale = (_REFERENCE_INTERACTION_COUNT / max(interaction_count, 1)) ** 0.5
    return settings.softmax_temperature * min(max(scale, _MIN_SCALE), _MAX_SCALE)


def freeze_temperature(settings: Mapping[str, Any], graphs: Graphs) -> dict[str, Any]:
    """Implement a model's `settled`: a retraining keeps the temperature with which the epoch was selected."""
    softmax_settings = validate_schema(CosineSoftmaxSettings, settings)
    if not softmax_settings.cosine_softmax:
        return {}
    temperature = compute_temperature(softmax_settings, graphs.interactions.nnz)
    return {"softmax_temperature": temperature, "scale_temperature": False}


class CosineSoftmax(nn.Module):
    """It has no parameters. Node indices are those of the users, followed by those of the items."""

    is_unseen: Tensor  # (items,)
    popularity_logits: Tensor  # (items,)
    cumulative_probabilities: Tensor  # (items,): of the distribution of negatives

    def __init__(self, settings: CosineSoftmaxSettings, interactions: sp.csr_array) -> None:
        super().__init__()
        self.user_count = interactions.shape[0]
        self.temperature = compute_temperature(settings, interactions.nnz)
        self.negative_count = settings.softmax_negatives
        counts = get_column_degrees(interactions)
        logits = settings.popularity_weight * np.log1p(counts)
        cumulative_mass = np.cumsum(np.exp(logits - logits.max()) * (counts > 0))
        total_mass = max(cumulative_mass[-1], 1)  # The most popular item has mass 1, unless there is none.
        buffers = {
            "is_unseen": torch.from_numpy(counts == 0),
            "popularity_logits": torch.from_numpy(logits).float(),
            "cumulative_probabilities": torch.from_numpy(cumulative_mass / total_mass).float(),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def sample_negatives(self) -> Tensor:
        """Return (negative_count,) training items, with probabilities softmax(`popularity_logits`)."""
        uniforms = torch.rand(self.negative_count, device=self.cumulative_probabilities.device)
        return torch.searchsorted(self.cumulative_probabilities, uniforms, right=True)

    def forward(self, embed_nodes: Callable[[Tensor], Tensor], users: Tensor, positives: Tensor) -> Tensor:
        """Estimate the mean of -log softmax(score(user, .))[positive] over the batch, up to a constant.

        The log-Q correction of `sample_negatives` cancels the popularity term, so only cosines remain.
        embed_nodes: node indices (n,) -> their embeddings (n, d).
        """
        user_nodes, user_inverse = _deduplicate_on_cpu(users)
        items, item_inverse = _deduplicate_on_cpu(torch.cat([positives, self.sample_negatives()]))
        embeddings = l2_normalize(embed_nodes(torch.cat([user_nodes, self.user_count + items])))
        queries, keys = embeddings.split([len(user_nodes), len(items)])
        queries = queries / self.temperature
        positive_keys, negative_keys = keys.index_select(0, item_inverse).split(
            [len(positives), self.negative_count]
        )
        user_counts = queries.new_zeros(len(queries)).index_add_(
            0, user_inverse, queries.new_ones(len(users))
        )
        log_partitions = compute_weighted_logsumexp(user_counts, queries, negative_keys)
        return (log_partitions - (queries.index_select(0, user_inverse) * positive_keys).sum()) / len(users)

    def build_queries(self, users: Tensor) -> Tensor:
        """Return the queries (n, d + 1) of the embeddings `users` (n, d)."""
        return pad(l2_normalize(users), (0, 1), value=1.0) / self.temperature

    def encode(self, users: Tensor, items: Tensor) -> Encoded:
        """Return the scorer of all `users` and `items`. Its last dimension is the popularity term."""
        keys = torch.cat([l2_normalize(items), self.temperature * self.popularity_logits[:, None]], dim=1)
        return Encoded(self.build_queries(users), keys, is_unseen=self.is_unseen)


def _deduplicate_on_cpu(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` and `inverse`, with `values[inverse] == indices`. On a GPU, `unique` synchronises."""
    if indices.is_cpu:
        return indices.unique(return_inverse=True)
    return indices, torch.arange(len(indices), device=indices.device)

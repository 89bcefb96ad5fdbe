"""The ranker's MLP, and its training on folds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, get_row_degrees
from recbole_h2o.data.timeline import build_user_queries
from recbole_h2o.models.h2oplus.folds import Fold, iter_folds, iter_next_item_folds
from recbole_h2o.models.h2oplus.pipeline import FeaturePipeline, fit_sources
from recbole_h2o.models.h2oplus.settings import H2OPlusSettings
from recbole_h2o.models.h2oplus.sources.sequence_base import is_next_item_task
from recbole_h2o.ops.chunks import map_in_threads
from recbole_h2o.ops.optimizers import Adam

_HIDDEN_SIZES = (64, 32)
_BATCH_SIZE = 32  # in queries
_MIN_STEPS, _WARM_UP_STEPS = 50, 20
_LEARNING_RATE = 0.01
_MIN_SAMPLE_SIZE, _TARGET_PRIORITY, _RANK_OFFSET = 50, 4.0, 10.0  # of the candidates in a training step
# With timestamps, the weight decay is this over the query count, so few queries keep RecentPop's order.
_TOTAL_WEIGHT_DECAY = 30.0
_KEY_PREFIX = "ranker."


class RankerNetwork(nn.Module):
    """With timestamps, the last feature is the log of recent popularity, and the MLP learns a residual."""

    centres: Tensor  # the features' means
    spreads: Tensor  # their standard deviations

    def __init__(self, feature_count: int, has_timestamps: bool) -> None:
        super().__init__()
        self.has_timestamps = has_timestamps
        self.register_buffer("centres", torch.zeros(feature_count))
        self.register_buffer("spreads", torch.ones(feature_count))
        self.layers: Any = nn.ModuleList(map(nn.Linear, (feature_count, *_HIDDEN_SIZES), _HIDDEN_SIZES))
        self.output = nn.Parameter((0.0 if has_timestamps else 0.1) * torch.randn(_HIDDEN_SIZES[-1]))

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, candidates, features) to (batch, candidates) logits."""
        return self.build_logit_function()(features)

    def build_logit_function(self) -> Callable[[Tensor], Tensor]:
        """Return `forward` for the current parameters, which a frozen network can reuse."""
        (first, second), output = self.layers, self.output
        weights = first.weight / self.spreads  # Standardising the weights saves two passes over the features.
        layers = (first.bias - weights @ self.centres, weights.T), (second.bias, second.weight.T)

        def compute_logits(features: Tensor) -> Tensor:
            hidden = features.flatten(0, 1)
            for bias, matrix in layers:
                hidden = torch.addmm(bias, hidden, matrix).relu_()
            logits = (hidden @ output).view(features.shape[:2])
            return logits + features.select(2, -1) if self.has_timestamps else logits

        return compute_logits


class TrainingQueries(NamedTuple):
    """Candidate sets that each contain a target."""

    features: Tensor  # (queries, candidates, features)
    candidate_mask: Tensor  # (queries, candidates): false for padding
    target_weights: Tensor  # (queries, candidates): 0 for a candidate that is not a target


def fit_network(graphs: Graphs, settings: H2OPlusSettings, device: torch.device) -> dict[str, Tensor]:
    """Train a `RankerNetwork` on folds of `graphs`, and return its weights for `load_network`."""
    if is_next_item_task(graphs, settings.use_transitions):
        folds = iter_next_item_folds(graphs, settings.ranker_lists)
    else:
        folds = iter_folds(graphs, settings.ranker_lists, bool(settings.last_order_folds))
    blocks = [block for fold in folds for block in build_training_queries(fold, settings, device)]
    queries = TrainingQueries(*(torch.cat(tensors).to(device) for tensors in zip(*blocks, strict=True)))
    query_count, _, feature_count = queries.features.shape
    network = RankerNetwork(feature_count, has_timestamps=graphs.events is not None).to(device)
    # Time windows often hold far fewer queries than `ranker_lists`, so each query is used more often.
    repeats = min(max(settings.ranker_lists / max(query_count, 1), 1), 4) if network.has_timestamps else 1
    train_network(network, queries, settings.ranker_passes * repeats)
    return {_KEY_PREFIX + name: tensor for name, tensor in network.state_dict().items()}


def load_network(fitted: dict[str, Tensor], has_timestamps: bool) -> RankerNetwork:
    """Return a frozen network with the weights that `fit_network` put in `fitted`."""
    weights = {key.removeprefix(_KEY_PREFIX): fitted[key] for key in fitted if key.startswith(_KEY_PREFIX)}
    with torch.random.fork_rng(devices=[]):  # The initial weights are discarded, so they must not advance it.
        network = RankerNetwork(len(weights["centres"]), has_timestamps)
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False)


def build_training_queries(
    fold: Fold, settings: H2OPlusSettings, device: torch.device
) -> list[TrainingQueries]:
    """Return the queries of `fold.users` in blocks, with features computed from `fold.graphs` only."""
    graphs, users, targets, timestamps, histories = fold
    queries = build_user_queries(graphs, users, timestamps)
    pipeline = FeaturePipeline(
        graphs, settings, fit_sources(graphs, settings, device, with_base_sources=False)
    )
    histories, friends = graphs.recency[users] if histories is None else histories, graphs.friends[users]
    target_counts = get_row_degrees(targets).clip(min=1)
    user_weights = torch.from_numpy(target_counts ** (-0.25 if graphs.events else -0.5)).float()

    def build_block(block: slice) -> TrainingQueries:
        rows = np.arange(len(users))[block]
        user_batch = pipeline.build_user_batch(histories[block], friends[block], queries[block])
        candidates = pipeline.select_candidates(user_batch)
        weights = targets[rows.repeat(candidates.items.shape[1]), candidates.items.ravel()]
        weights = weights.reshape(candidates.items.shape)
        # Where most queries have no target among their candidates, selecting again costs less than features.
        if 0 < (has_target := weights.any(axis=1)).mean() < 0.5:
            rows, weights = rows[has_target], weights[has_target]
            user_batch = pipeline.build_user_batch(histories[rows], friends[rows], queries[rows])
            candidates = pipeline.select_candidates(user_batch)
        items, features, *_ = pipeline.compute_features(user_batch, candidates)
        target_weights = torch.from_numpy(weights).float() * user_weights[rows, None]
        has_target = torch.from_numpy(weights.any(axis=1))
        return TrainingQueries(features[has_target], items[has_target] > 0, target_weights[has_target])

    return map_in_threads(build_block, pipeline.split_users(histories, friends))


def sample_columns(priorities: Tensor, sample_size: int) -> tuple[Tensor, Tensor]:
    """Return (rows, sample_size) columns, and multipliers that make a sum over them unbiased.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A column of priority 0 has the multiplier 0.
    """
    keys = nn.functional.pad(priorities / (1 - torch.rand_like(priorities)), (0, 1), value=-1)
    keys, columns = keys.topk(sample_size + 1)
    selected = priorities.gather(1, columns[:, :-1])
    return columns[:, :-1], torch.where(selected > 0, (keys[:, -1:] / selected).clamp_(min=1), 0)


@torch.enable_grad()
def train_network(network: RankerNetwork, queries: TrainingQueries, epochs: float) -> None:
    """Set the feature standardisation, and minimise the softmax cross-entropy over each candidate set.

    A step estimates it from a sample of each set, which favours the targets and the first candidates.
    """
    features, candidate_mask, target_weights = queries
    if not (query_count := len(features)):
        nn.init.zeros_(network.output)
        return
    sample = slice(None, None, 1 + query_count // 1000)
    deviations, network.centres = torch.std_mean(
        features[sample][candidate_mask[sample]], dim=0, correction=0
    )
    network.spreads = deviations.masked_fill(deviations < 1e-3, 1)
    weight_decay = network.has_timestamps * _TOTAL_WEIGHT_DECAY / query_count
    optimizer = Adam(network.parameters(), weight_decay=weight_decay, fused=True)
    step_count = max(math.ceil(epochs * query_count / _BATCH_SIZE), _MIN_STEPS)
    candidate_count = features.shape[1]
    sample_size = min(candidate_count, max(_MIN_SAMPLE_SIZE, candidate_count // 4))
    rank_priorities = (torch.arange(candidate_count, device=features.device) + _RANK_OFFSET) ** -0.5
    priorities = torch.where(target_weights > 0, _TARGET_PRIORITY, rank_priorities) * candidate_mask
    for step in range(step_count):
        schedule = min((step + 1) / _WARM_UP_STEPS, 1 - step / step_count)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * schedule
        batch = torch.randint(query_count, (_BATCH_SIZE,), device=features.device)
        columns, multipliers = sample_columns(priorities.index_select(0, batch), sample_size)
        indices = batch[:, None] * candidate_count + columns
        logits = network(torch.embedding(features.flatten(0, 1), indices)) + multipliers.log().clamp_(
            min=-1e9
        )
        optimizer.zero_grad()
        (
            -(logits.log_softmax(dim=1) * target_weights.take(indices) * multipliers).sum() / _BATCH_SIZE
        ).backward()
        optimizer.step()

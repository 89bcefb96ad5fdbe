"""Metrics of individual top-k rankings. Accuracy comes from RecBole's metric classes."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from recbole.evaluator import metrics_dict
from recbole.evaluator.base_metric import TopkMetric

from recbole_h2o.data.graphs import get_column_degrees
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.storage.results import Rankings

ACCURACY_METRICS: dict[str, Any] = {
    name: metric for name, metric in metrics_dict.items() if issubclass(metric, TopkMetric)
}


def compute_ranking_metrics(rankings: Rankings, metrics: Iterable[str]) -> dict[str, np.ndarray]:
    """Return one value per ranking for each accuracy metric in `metrics`, such as ndcg@10.

    RecBole reports the mean of these values. Metrics without a per-ranking value are omitted.
    """
    cutoffs_by_name = defaultdict(list)
    for metric in metrics:
        name, _, cutoff = metric.partition("@")
        if name in ACCURACY_METRICS:
            cutoffs_by_name[name].append(int(cutoff))
    values: dict[str, np.ndarray] = {}
    for name, cutoffs in cutoffs_by_name.items():
        metric_info = ACCURACY_METRICS[name]({"topk": cutoffs, "metric_decimal_place": None}).metric_info
        # Only some metrics take the number of held-out items.
        arguments = (rankings.hits, rankings.positives)[: len(inspect.signature(metric_info).parameters)]
        by_cutoff = metric_info(*arguments)
        values |= {f"{name}@{k}": by_cutoff[:, k - 1].astype(float) for k in cutoffs}
    return values


def aggregate_by_user(values: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Sum the per-ranking `values` by user, scaled to keep their mean. A user's rankings are correlated."""
    sums = np.bincount(np.unique(users, return_inverse=True)[1], values)
    return sums * (len(sums) / len(values))


def compute_coverage(rankings: Rankings, data: PreparedData, k: int) -> float:
    """Return the fraction of items in some top-`k`. RecBole's ItemCoverage also counts the padding item."""
    return np.count_nonzero(np.unique(rankings.items[:, :k])) / (len(data.items) - 1)


def compute_mean_popularity(rankings: Rankings, data: PreparedData, k: int) -> float:
    """Return the mean number of training interactions of the top-`k` items."""
    items = rankings.items[:, :k]
    return float(get_column_degrees(data.splits["train"])[items[items > 0]].mean())

"""A model's top-k lists for a held-out split, and RecBole's metrics on them."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from recbole.config import Config
from recbole.evaluator import Evaluator, Register, metrics
from recbole.evaluator.collector import DataStruct
from torch import Tensor

from recbole_h2o.data.graphs import get_column_degrees, get_row_degrees
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.evaluation.full_scores import collect_full_scores
from recbole_h2o.evaluation.loaders import FullRankingLoader, SampledRankingLoader, get_ranking_batch_size
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.storage.results import Rankings

_SAMPLED_BATCH_SIZE = 4096
_BATCHES_PER_REQUEST = 16  # Bounds the memory of a request's candidates.
# A list's value of these depends only on its hits and its number of targets.
_PER_LIST_METRICS = (metrics.Hit, metrics.MRR, metrics.MAP, metrics.Recall, metrics.NDCG, metrics.Precision)

_Loader = FullRankingLoader | SampledRankingLoader


class _RankingsWithScores(Rankings):
    """`full_scores` is not a dataclass field, so it is not stored."""

    full_scores: dict[str, Tensor]


@torch.no_grad()
def compute_rankings(model: Any, loader: _Loader, config: Config) -> Rankings:
    """Return the top-k lists of `model` for the split of `loader`, and which of their items are targets."""
    device, k, scorer = config["device"], max(config["topk"]), build_scorer(model)
    pipeline = InferencePipeline(loader.dataset.prepared, model, lambda: scorer, device, loader.step)
    if device.type == "cpu" or loader.dataset.prepared.rules:  # Reranking runs on the host.
        items = _rank_lists(pipeline, loader, np.arange(len(loader.users)), k).cpu()
        hits = loader.find_hits(items)
    else:
        items, hits = _rank_on_gpu(pipeline, loader, config)
    target_counts = get_row_degrees(loader.targets).astype(np.int64)
    top_items = items.int().contiguous().numpy()
    repeats = () if loader.dataset.prepared.exclude_seen else loader.find_repeats(top_items)
    rankings = _RankingsWithScores(loader.users, top_items, hits.numpy(), target_counts, *repeats)
    rankings.full_scores = collect_full_scores(pipeline, loader, config)
    return rankings


def _rank_lists(pipeline: InferencePipeline, loader: _Loader, rows: np.ndarray, k: int) -> Tensor:
    """Return the (rows, k) items of the lists at `rows`. Each batch synchronises with the device."""
    batch_size = loader.step if isinstance(loader, FullRankingLoader) else _SAMPLED_BATCH_SIZE
    batches = [
        top_k.items
        for chunk in iter_slices(len(rows), _BATCHES_PER_REQUEST * batch_size)
        for top_k in pipeline.iter_top_k(loader.build_request(rows[chunk]), k, batch_size)
    ]
    return torch.cat(batches)


def _rank_on_gpu(pipeline: InferencePipeline, loader: _Loader, config: Config) -> tuple[Tensor, Tensor]:
    """Return all lists' items and hits on the host. Only NaN or a long tie synchronises more than once."""
    k, batch_size = max(config["topk"]), _SAMPLED_BATCH_SIZE
    if isinstance(loader, FullRankingLoader):
        batch_size = get_ranking_batch_size(config, loader.dataset.item_num)
    items, is_unresolved = pipeline.rank_async(loader.get_batches(batch_size), k)
    results = torch.cat([items.int(), loader.find_hits(items).int(), is_unresolved[:, None].int()], dim=1)
    items, hits, is_unresolved = results.cpu().split([k, k, 1], dim=1)
    if len(rows := np.flatnonzero(is_unresolved.numpy())):
        items[rows] = _rank_lists(pipeline, loader, rows, k).int().cpu()
        hits = loader.find_hits(items)
    return items, hits.bool()


def compute_recbole_metrics(rankings: Rankings, data: PreparedData, config: Config) -> dict[str, float]:
    """Return the metrics of `config`. This replaces RecBole's collector and its users x items temporaries."""
    collected = DataStruct()
    collected.set("rec.topk", torch.from_numpy(np.column_stack([rankings.hits, rankings.positives])))
    collected.set("rec.items", to_index_tensor(rankings.items))
    collected.set("data.num_items", len(data.items))
    collected.set("data.num_users", len(data.users))
    train, register = data.splits["train"], Register(config)
    if register.need("data.count_items"):
        collected.set("data.count_items", _build_counter(get_column_degrees(train)))
    if register.need("data.count_users"):
        collected.set("data.count_users", _build_counter(get_row_degrees(train)))
    for name, scores in getattr(rankings, "full_scores", {}).items():
        collected.set(name, scores)
    # RecBole's metrics loop over lists in Python, so they get each distinct list once.
    representatives, inverse = _find_distinct_lists(rankings)
    results: dict[str, float] = {}
    distinct = DataStruct()
    distinct.set("rec.topk", collected.get("rec.topk")[representatives])
    for metric in Evaluator(config).metric_class.values():
        if is_per_list := type(metric) in _PER_LIST_METRICS:
            metric.topk_result = partial(_average_over_lists, metric.topk_result, inverse)
        results |= metric.calculate_metric(distinct if is_per_list else collected)
    return {name: float(value) for name, value in results.items()}


def _find_distinct_lists(rankings: Rankings) -> tuple[np.ndarray, np.ndarray]:
    """Return one list's index for each distinct (hits, target count), and each list's index among them."""
    inverse = rankings.positives.astype(np.int64)
    for hit_bits in np.packbits(rankings.hits, axis=1).T:
        inverse, keys = pd.factorize(inverse << 8 | hit_bits)
    representatives = np.empty(len(keys), dtype=np.int64)
    representatives[inverse] = np.arange(len(inverse))
    return representatives, inverse


def _average_over_lists(topk_result: Any, inverse: np.ndarray, name: str, values: np.ndarray) -> Any:
    return topk_result(name, values.take(inverse, axis=0))


def _build_counter(counts: np.ndarray) -> Counter[int]:
    return Counter({index: count for index, count in enumerate(counts.tolist()) if count})

"""RecBole's collector output for the few metrics that read all scores, not only the top k."""

import torch
from recbole.config import Config
from recbole.evaluator import Collector
from torch import Tensor

from recbole_h2o.errors import UserError
from recbole_h2o.evaluation.loaders import FullRankingLoader, SampledRankingLoader
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.ops.chunks import iter_slices
from recbole_h2o.ops.sparse import to_index_tensor


def collect_full_scores(
    pipeline: InferencePipeline, loader: FullRankingLoader | SampledRankingLoader, config: Config
) -> dict[str, Tensor]:
    """Score the users of `loader` again if a metric of `config` needs it. Return the collector's tensors."""
    collector = Collector(config)
    keys = [key for key in ("rec.score", "rec.meanrank", "data.label") if collector.register.need(key)]
    if not keys:
        return {}
    if loader.dataset.prepared.rules:
        raise UserError("A metric reads all scores, which rules do not change. Remove it, or the rules.")
    if "data.label" in keys and isinstance(loader, FullRankingLoader):
        raise UserError("A metric needs data.label, which full ranking does not have. Use protocol: sampled.")
    # These come from the pipeline, with its tie rule.
    vars(collector.register).update({"rec.topk": False, "rec.items": False})
    for rows in iter_slices(len(loader.users), loader.step):
        interaction, _, *positives = loader.collate_fn(rows)
        scores = pipeline.compute_scores(request := loader.build_request(rows))
        if request.candidates is not None:
            candidates = to_index_tensor(request.candidates, scores.device)
            shape = (len(request), loader.dataset.item_num)
            scores = scores.new_full(shape, -torch.inf).scatter_(1, candidates, scores)
        collector.eval_batch_collect(scores, interaction, *positives)
    return {key: collector.data_struct[key] for key in keys}

"""A model with no epochs against `implicit`'s ALS: each fits, and ranks every user with validation rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from harness import make_comparison_row, measure_median_seconds
from threadpoolctl import threadpool_limits

from recbole_h2o import experiment
from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.data.loading import load_data
from recbole_h2o.evaluation.evaluator import compute_recbole_metrics
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.inference.request import Request
from recbole_h2o.models.ials import IALS
from recbole_h2o.serving.tables import get_serving_batch_size
from recbole_h2o.settings.layers import read_model_defaults
from recbole_h2o.settings.schema import validate_schema
from recbole_h2o.storage.results import Rankings

K = 20


def compare_with_implicit(
    name: str, dataset: str, data_path: Path | None, files: Sequence[str] = (), target: float = 1
) -> dict[str, Any]:
    from implicit.cpu.als import AlternatingLeastSquares

    config = experiment.configure(name, dataset, files, {"data_path": data_path, "use_gpu": False})
    data, network = load_data(config.final_config_dict), config.model_class.network_class
    settings = validate_schema(IALS.Settings, read_model_defaults("IALS"))
    train, valid = data.splits["train"], data.splits["valid"]
    users, top_items = np.flatnonzero(get_row_degrees(valid)), {}

    @torch.no_grad()
    def run_ours() -> None:
        torch.manual_seed(config["seed"])
        model = network(validate_schema(network.Settings, config.final_config_dict), data.graphs)
        model.set_fitted(model.fit())
        pipeline = InferencePipeline(data, model, model.encode)
        batches = pipeline.iter_top_k(
            Request(users, train[users]), K, get_serving_batch_size(len(data.items))
        )
        chunks = [top_k.items for top_k in batches]
        top_items["ours"] = torch.cat(chunks).numpy()

    def run_implicit() -> None:
        rows = sp.csr_matrix((train.data, train.indices.astype("i4"), train.indptr.astype("i4")), train.shape)
        # `implicit` asks for one BLAS thread beside its own threads. Its alpha is the whole confidence.
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(
                settings.embedding_size,
                settings.reg_weight,
                1 + settings.alpha,
                iterations=settings.sweeps,
                num_threads=torch.get_num_threads(),
                random_state=config["seed"],
            )
            model.fit(rows, show_progress=False)
            top_items["implicit"] = model.recommend(users, rows[users], K)[0]

    times = measure_median_seconds({"ours": run_ours, "implicit": run_implicit}, repeats=1, warm_ups=0)
    scores = {}
    for side, items in top_items.items():
        hits = valid[np.repeat(users, K), items.ravel()].reshape(items.shape) > 0
        metrics = compute_recbole_metrics(
            Rankings(users, items, hits, get_row_degrees(valid)[users]), data, config
        )
        scores[side] = {key: metrics[key] for key in ("recall@20", "ndcg@20")}
    print("Validation:", scores)
    return (
        make_comparison_row(f"{name}, {dataset}, against implicit", times["implicit"], times["ours"], target)
        | scores
    )

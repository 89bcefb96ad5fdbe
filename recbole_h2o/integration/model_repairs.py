"""Repairs of RecBole's general models, for settings that crash them."""

from typing import Any

from recbole.model.general_recommender import dgcf, diffrec

from recbole_h2o.errors import UserError
from recbole_h2o.settings.validation import STOCK_OPTION_HINT

_upstream_sample = dgcf.sample_cor_samples
_upstream_build_histories = diffrec.DiffRec.build_histroy_items


def apply_repairs() -> None:
    dgcf.sample_cor_samples = _sample_with_cap
    diffrec.DiffRec.build_histroy_items = _build_histories


def _sample_with_cap(n_users: int, n_items: int, cor_batch_size: int) -> Any:
    """Cap `cor_batch_size`: with few batches per epoch, DGCF requests more users or items than exist."""
    return _upstream_sample(n_users, n_items, min(cor_batch_size, n_users, n_items))


def _build_histories(model: Any, dataset: Any) -> None:
    if model.time_aware and dataset.time_field not in dataset.inter_feat:
        raise UserError(
            f"time-aware reads each interaction's timestamp, so it needs {STOCK_OPTION_HINT}, "
            f"and {dataset.time_field} among the inter fields of load_col."
        )
    _upstream_build_histories(model, dataset)

"""The part of settings resolution that needs RecBole's metrics or a model's class."""

from collections.abc import Sequence

from recbole.evaluator import metric_types, metrics_dict, smaller_metrics
from recbole.utils import EvaluatorType, InputType, ModelType

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.layers import Layer, ResolvedSettings
from recbole_h2o.settings.resolving import resolve_settings
from recbole_h2o.settings.schema import validate_schema
from recbole_h2o.settings.validation import STOCK_OPTION_HINT


def resolve_model_settings(
    model: ModelSpec, dataset: str, layers: Sequence[Layer], stock: bool, base: Settings | None = None
) -> ResolvedSettings:
    """Merge `layers` over the defaults of `model` and `dataset`, and validate the result."""
    resolved = resolve_settings(model.keys(stock), dataset, layers, stock, base)
    settings = add_valid_metric(resolved.values, stock)
    if not stock:
        settings |= validate_schema(model.schema, settings).model_dump(mode="json")
        settings["train_neg_sample_args"] = _resolve_negative_sampling(model, settings)
    resolved.values = settings
    return resolved


def _resolve_negative_sampling(model: ModelSpec, settings: Settings) -> Settings | None:
    """Return the effective `train_neg_sample_args`: None for a model that samples no negatives."""
    arguments = settings["train_neg_sample_args"]
    is_pairwise = getattr(model.recbole_class, "input_type", None) == InputType.PAIRWISE
    has_full_softmax = model.is_sequential and settings.get("loss_type") == "CE" and not is_pairwise
    if has_full_softmax or model.batches_users or model.recbole_class.type == ModelType.TRADITIONAL:
        return None
    if arguments is None or arguments.get("sample_num") == "none":
        if model.keys().has_undeclared_keys and not is_pairwise:
            return None  # For example, it takes a softmax over all items.
        raise UserError(f"{model.label} learns from negatives, so train_neg_sample_args cannot be empty.")
    if arguments.get("dynamic") and not arguments.get("candidate_num"):
        raise UserError("train_neg_sample_args.dynamic needs a train_neg_sample_args.candidate_num above 0.")
    return arguments


def add_valid_metric(settings: Settings, stock: bool) -> Settings:
    """Return `settings` with `valid_metric` added to `metrics` and `topk`. RecBole crashes without it."""
    name, _, cutoff = settings["valid_metric"].partition("@")
    metrics = list(settings["metrics"])
    if name.lower() not in map(str.lower, metrics):
        metrics.append(name)
    for metric in metrics:
        if metric.lower() not in metrics_dict:
            raise make_unknown_name_error(
                "metric", metric, [metric_class.__name__ for metric_class in metrics_dict.values()]
            )
        if not stock and metric_types[metric.lower()] != EvaluatorType.RANKING:
            raise UserError(
                f"The metric {metric} needs {STOCK_OPTION_HINT}: only rankings are measured otherwise."
            )
    if not stock and not _is_top_k_metric(name):
        raise UserError(
            f"{name} as valid_metric needs {STOCK_OPTION_HINT}: otherwise a top-k metric selects."
        )
    settings = settings | {"metrics": metrics, "valid_metric_bigger": name.lower() not in smaller_metrics}
    if not _is_top_k_metric(name):
        return settings
    if not cutoff.isdecimal() or cutoff.startswith("0"):
        raise UserError(
            f"The setting valid_metric cannot be {settings['valid_metric']!r}: write it like NDCG@10."
        )
    return settings | {"topk": sorted({*settings["topk"], int(cutoff)})}


def _is_top_k_metric(metric: str) -> bool:
    is_ranking = metric_types[metric.lower()] == EvaluatorType.RANKING
    return is_ranking and "rec.meanrank" not in metrics_dict[metric.lower()].metric_need

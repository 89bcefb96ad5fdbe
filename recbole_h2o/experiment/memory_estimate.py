"""The memory that a run will need, estimated from sizes and settings before anything is allocated."""

from recbole.config import Config

from recbole_h2o.data.graphs import Graphs
from recbole_h2o.evaluation.loaders import GPU_FLOATS_PER_SCORE, get_eval_batch_size, get_ranking_batch_size
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.integration.model_lookup import get_model_spec
from recbole_h2o.models.base import GraphModel, MemoryEstimate, Sizes
from recbole_h2o.runtime.memory import require_memory


def check_memory_estimate(config: Config, graphs: Graphs) -> None:
    """Raise TooLargeError, naming the setting to lower, if the estimate exceeds the device's free memory."""
    bytes_by_cause = estimate_memory(config, graphs)
    largest_cause = max(bytes_by_cause, key=bytes_by_cause.__getitem__)
    advice = f"Lower {largest_cause}, or set check_memory=false to try anyway."
    require_memory(get_model_spec(config).label, sum(bytes_by_cause.values()), config["device"], advice)


def estimate_memory(config: Config, graphs: Graphs) -> MemoryEstimate:
    """Return the bytes that a run needs beyond the loaded data and the libraries, by their cause."""
    interaction_count = graphs.interactions.nnz
    min_batch_size = interaction_count / (config["max_steps_per_epoch"] or interaction_count)
    batch_size = min(interaction_count, max(config["train_batch_size"], min_batch_size))
    user_count, item_count = graphs.interactions.shape
    event_count = len(graphs.events or ())
    sizes = Sizes(
        user_count,
        item_count,
        interaction_count,
        graphs.links.nnz,
        batch_size,
        event_count,
        graphs.has_orders,
        graphs.event_table is not None and graphs.event_table.positions is not None,
    )
    estimate_training = getattr(get_model_spec(config).recbole_class, "memory", None)
    estimate_training = estimate_training if callable(estimate_training) else GraphModel.memory
    float_counts = estimate_training(get_user_settings(config), sizes) | _estimate_evaluation(config, sizes)
    return {cause: 4 * float_count for cause, float_count in float_counts.items()}


def _estimate_evaluation(config: Config, sizes: Sizes) -> MemoryEstimate:
    """Return the number of 4-byte values that an evaluation holds, by their cause."""
    is_full_ranking = config["protocol"] == "full"
    score_count = min(get_ranking_batch_size(config, sizes.items), sizes.users) * sizes.items
    min_score_count = min(get_eval_batch_size(config, sizes.items), sizes.users) * sizes.items
    is_at_min_batch_size = min_score_count > config["eval_batch_size"]
    cause = "the number of items (or use protocol=sampled)" if is_at_min_batch_size else "eval_batch_size"
    estimate = {"topk": 12 * sizes.users * max(config["topk"]), cause: is_full_ranking * 2 * score_count}
    if config["device"].type != "cpu":
        estimate[cause] = is_full_ranking * GPU_FLOATS_PER_SCORE * score_count
        # Both splits' masks stay on the device: two int64 for each seen item.
        estimate["the number of interactions"] = is_full_ranking * 8 * sizes.rows
    return estimate

"""When a sequential model of RecBole's kind gets the shared split, and when it runs as stock RecBole."""

from recbole.config import Config

from recbole_h2o.errors import UserError
from recbole_h2o.settings.datasets import find_split_files
from recbole_h2o.settings.files import merge_settings
from recbole_h2o.settings.layers import Layer, prepend_dataset_layer

ORDERED_SPLIT_HINT = (
    "For a split by time, set eval_args.order=TO, or convert the data with --sequential or --time-column."
)
# Model name -> why it runs only as stock RecBole.
UNSUPPORTED_MODELS = {
    **dict.fromkeys(("DIN", "DIEN"), "predicts click labels from user and item fields"),
    **dict.fromkeys(("GRU4RecKG", "KSR"), "needs a knowledge graph and its pre-trained embeddings"),
    "S3Rec": "needs a separate pre-training run",
}


def explain_stock_mode(config: Config) -> str:
    """Return the sentence that says why `config` does not use the shared split."""
    if config.external_config_dict.get("stock"):
        return "--stock is set."
    if reason := config.model_spec.stock_only_reason:
        return f"it {reason}."
    return f"the shared split is random by default. {ORDERED_SPLIT_HINT}"


def uses_shared_split(config: Config, is_script: bool) -> bool:
    """Return whether the sequential model of `config`, which is under construction, gets the shared split.

    It does if the dataset stores a split, or the settings ask for one by time. The default one is random.
    is_script: whether `config` is RecBole's own Config. It keeps RecBole's split wherever that is possible.
    """
    spec, layers = config.model_spec, [*config.layers, Layer("the caller", config.external_config_dict)]
    can_share = not (config.external_config_dict.get("stock") or spec.stock_only_reason)
    if any(layer.layer_type == "resolved" for layer in layers):  # A worker may have no dataset on disk.
        return can_share
    directory, layers = prepend_dataset_layer(config.dataset, layers)
    settings = merge_settings(*(layer.values for layer in layers))
    train_path = find_split_files(directory, settings.get("benchmark_filename")).get("train")
    if not (train_path and train_path.is_file()):
        eval_args = settings.get("eval_args")
        is_by_time = isinstance(eval_args, dict) and eval_args.get("order") == "TO"
        return can_share and not is_script and (is_by_time or settings.get("use_times") is True)
    with train_path.open("rb") as file:
        if f"{settings.get('LIST_SUFFIX', '_list')}:token_seq".encode() in file.readline(2**16):
            return False  # The files hold prefixes, which only RecBole's loader reads.
    if not can_share:
        reason = spec.stock_only_reason
        raise UserError(
            f"{spec.label} is a sequential model, for which stock RecBole needs one unsplit .inter file with "
            f"timestamps, and {directory} stores a split. "
            + (f"It runs only as stock, because it {reason}." if reason else "Leave out --stock.")
        )
    return True

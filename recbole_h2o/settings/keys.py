"""Which keys each model accepts, and the validation of all other keys."""

import re
from difflib import get_close_matches
from functools import cache

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import (
    PROPERTIES_DIRECTORY,
    Settings,
    find_recbole_directory,
    merge_settings,
    read_yaml,
)
from recbole_h2o.settings.layers import ModelKeys, ResolvedSettings, get_general_keys
from recbole_h2o.settings.legacy_keys import LEGACY_KEYS, validate_legacy_key
from recbole_h2o.settings.recbole_files import find_recbole_model_files

# Model-specific keys that mean the same in every model. The best value of any other depends on the model.
SHAREABLE_KEYS = ("embedding_size", "n_layers", "use_links", "use_categories")
# The only general settings that do not affect the data, the split, the metric or early stopping.
OPTIMIZER_KEYS = {
    "learner",
    "learning_rate",
    "lr_decay",
    "weight_averaging",
    "max_steps_per_epoch",
    "train_batch_size",
    "weight_decay",
}
_MIN_TYPO_SIMILARITY = 0.9
# The papers' symbols and the usual abbreviations, which spelling alone would match to unrelated keys.
_KEY_BY_ABBREVIATION = {
    "k": "n_interests",
    "d": "embedding_size",
    "l": "n_layers",
    "h": "n_heads",
    "lr": "learning_rate",
    "batch_size": "train_batch_size",
}


def make_unknown_key_error(description: str, key: str, known_keys: set[str]) -> UserError:
    """Return the error for `key`. It suggests the key that `key` abbreviates, or else the nearest one."""
    return make_unknown_name_error(
        description, key, known_keys & {_KEY_BY_ABBREVIATION.get(str(key).lower(), "")} or known_keys
    )


def read_recbole_model_defaults(model: str) -> Settings:
    path = find_recbole_directory() / "properties" / "model" / f"{model}.yaml"
    return read_yaml(path) if path.is_file() else {}


@cache
def find_recbole_model_keys(model: str) -> frozenset[str]:
    """Return the keys that the source of RecBole's `model` reads. Its YAML file omits some."""
    source = (
        find_recbole_model_files()[model].read_text(encoding="utf-8")
        if model in find_recbole_model_files()
        else ""
    )
    return frozenset(re.findall(r"config\[\"([\w-]+)\"\]", source)) - LEGACY_KEYS


@cache
def _find_keys_of_all_models() -> frozenset[str]:
    files = [
        *(find_recbole_directory() / "properties" / "model").glob("*.yaml"),
        *PROPERTIES_DIRECTORY.glob("models/*.yaml"),
    ]
    return frozenset().union(
        *map(read_yaml, files), *map(find_recbole_model_keys, find_recbole_model_files())
    )


def validate_keys(model: ModelKeys, resolved: ResolvedSettings, base: Settings) -> list[str]:
    """Raise for an unknown key in the user's layers, and return the valid keys that `model` does not use."""
    specific_keys = model.specific_keys
    known_keys, unused_keys = {*specific_keys, *get_general_keys(), *base}, []
    for layer in resolved.user_layers:
        values = merge_settings(layer.values)
        _validate_layer_model(model, specific_keys, values, layer.origin)
        for key in values:
            if key in known_keys:
                continue
            if key in LEGACY_KEYS:
                validate_legacy_key(key, values, resolved.values, layer.origin)
            elif model.has_undeclared_keys and layer.layer_type == "file" and not _is_typo(key, known_keys):
                # The model's code may compute the key's name, or pass the config to a library.
                resolved.notes.append(f"{layer.origin} gives {key}, which {model.name}'s code never names.")
                known_keys.add(key)
                continue
            elif layer.layer_type == "override" or key not in _find_keys_of_all_models():
                error = make_unknown_key_error(f"setting for {model.name or 'these models'}", key, known_keys)
                raise UserError(f"{layer.origin}: {error}") if layer.layer_type == "file" else error
            unused_keys.append(key)
    return list(dict.fromkeys(unused_keys))


def _is_typo(key: str, known_keys: set[str]) -> bool:
    close_matches = get_close_matches(key, known_keys, cutoff=_MIN_TYPO_SIMILARITY)
    return bool(close_matches) and key not in _find_keys_of_all_models()


def _validate_layer_model(model: ModelKeys, specific_keys: set[str], values: Settings, origin: str) -> None:
    """Raise if `values` names another model and sets one of the `specific_keys` of `model`."""
    layer_model = values.get("model")
    if not isinstance(layer_model, str) or layer_model.rpartition(":")[2] in model.class_names:
        return
    for key in sorted(values.keys() & specific_keys - set(SHAREABLE_KEYS)):
        raise UserError(
            f"{origin} is for {layer_model}, and its {key} would also change {model.name}, where it may mean "
            f"something else. Remove {key}, or the line that names the model."
        )

"""Distribute settings among the models of a leaderboard or a study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.keys import SHAREABLE_KEYS, make_unknown_key_error
from recbole_h2o.settings.layers import Layer, ModelKeys, get_general_keys
from recbole_h2o.settings.legacy_keys import LEGACY_KEYS


def split_settings_by_label(
    settings: Settings, models: Mapping[str, ModelKeys]
) -> tuple[Settings, dict[str, Settings]]:
    """Return the settings for all `models`, and by label those that are given as `LABEL.KEY`."""
    known_keys = get_general_keys().union(*(model.specific_keys for model in models.values()))
    declared_keys = get_general_keys().union(
        *(model.specific_keys - model.string_constants for model in models.values())
    )
    for label in models:
        if label.partition(".")[0] in declared_keys:
            raise UserError(f"The label {label!r} is also a setting's name. Choose another label.")
    shared: Settings = {}
    settings_by_label: dict[str, Settings] = {label: {} for label in models}
    for key, value in settings.items():
        prefix, _, subkey = key.partition(".")
        if labels := [label for label in models if key.startswith(f"{label}.")]:
            label = max(labels, key=len)
            settings_by_label[label][key.removeprefix(f"{label}.")] = value
        elif prefix in known_keys or prefix in LEGACY_KEYS:
            shared[key] = value
        elif subkey:
            raise make_unknown_name_error("entry or setting", prefix, {*models, *known_keys})
        else:
            raise make_unknown_key_error("setting for these models", key, known_keys)
    return shared, settings_by_label


def validate_shared_keys(
    shared_layers: Sequence[Layer], labels_by_key: Mapping[str, Mapping[object, str]]
) -> None:
    """Raise if one of `shared_layers` sets a model-specific key of two model classes.

    `labels_by_key` maps each model-specific key to {model class: label}.
    """
    for layer in shared_layers:
        for key in merge_settings(layer.values):
            if key not in SHAREABLE_KEYS and len(labels := list(labels_by_key.get(key, {}).values())) > 1:
                raise UserError(
                    f"{key}, from {layer.origin}, is a setting of both {labels[0]} and {labels[1]}, and "
                    f"a value that suits one may not suit the other. Remove it from {layer.origin}, "
                    f"and give it to one entry: in its own file, or as --set {labels[0]}.{key}=VALUE."
                )


def filter_layer_for_model(layer: Layer, model: ModelKeys, all_model_keys: set[str]) -> Layer:
    """Return `layer` without those of `all_model_keys` that `model` does not have."""
    other_model_keys = all_model_keys - model.specific_keys
    return replace(
        layer,
        values={
            key: value
            for key, value in layer.values.items()
            if str(key).split(".")[0] not in other_model_keys
        },
    )

"""Resolve layers to validated settings."""

from collections.abc import Sequence

from recbole_h2o.settings.files import Settings, merge_settings
from recbole_h2o.settings.keys import validate_keys
from recbole_h2o.settings.layers import (
    Layer,
    ModelKeys,
    ResolvedSettings,
    combine_layers,
    read_recbole_defaults,
)
from recbole_h2o.settings.legacy_keys import LEGACY_KEYS
from recbole_h2o.settings.stored_split import apply_stored_split
from recbole_h2o.settings.validation import (
    find_ineffective_keys,
    normalize_settings,
    validate_types_against_defaults,
)


def resolve_settings(
    model: ModelKeys, dataset: str, layers: Sequence[Layer], stock: bool = False, base: Settings | None = None
) -> ResolvedSettings:
    """Merge and validate the settings of `model` on `dataset`, and record the keys that have no effect.

    `layers` are the user's, lowest priority first. `base` holds RecBole's defaults for a non-general model.
    """
    base = base or read_recbole_defaults(dataset)
    resolved = combine_layers(model, dataset, layers, base, stock)
    resolved.unused_keys = validate_keys(model, resolved, base)
    resolved.values = normalize_settings(
        drop_keys(resolved.values, [*LEGACY_KEYS.intersection(resolved.unused_keys)]),
        stock,
        model.is_sequential,
    )
    validate_types_against_defaults(resolved.values, merge_settings(model.recbole_defaults, base))
    user_settings = merge_settings(*(layer.values for layer in resolved.user_layers))
    resolved.unused_keys += [
        key
        for key in find_ineffective_keys(user_settings, base, stock)
        if key not in model.keys_without_default
    ]
    if unused_keys := resolved.unused_keys:
        resolved.notes.append(f"{model.name} does not use these settings: {', '.join(unused_keys)}.")
    apply_stored_split(resolved, stock)
    return resolved


def drop_keys(settings: Settings, dotted_keys: Sequence[str]) -> Settings:
    """Return a copy of `settings` without `dotted_keys`, such as `eval_args.split`."""
    remaining = {}
    for key, value in settings.items():
        if key not in dotted_keys:
            nested_keys = [dotted.partition(".")[2] for dotted in dotted_keys if dotted.startswith(f"{key}.")]
            remaining[key] = drop_keys(value, nested_keys) if nested_keys else value
    return remaining

"""Validation that spans several settings. It runs before any data is read."""

import re

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.layers import read_plugin_defaults
from recbole_h2o.settings.rules import parse_rules
from recbole_h2o.settings.schema import PluginSettings, RecBoleSettings, validate_schema

STOCK_OPTION_HINT = "--stock, or `stock: true` among the settings"
# RecBole's settings that would change its results, with the only value that this plugin implements.
_STOCK_ONLY_SETTINGS = {
    "repeatable": (False, "repeated pairs are merged here, so none is held out"),
    "shuffle": (True, "training interactions are sorted by id here"),
    "transform": (None, "training batches are not transformed here"),
    "enable_amp": (False, "training is in float32 here"),
    "enable_scaler": (False, "training is in float32 here"),
}
_SEQUENTIAL_KEYS = ("repeatable", "transform")  # RecBole's sequential models need other values.
# These concern features, labels, caches and loader processes. No general model's ranking depends on them.
_INEFFECTIVE_KEYS = (
    *("threshold", "seq_len", "unload_col", "unused_col", "preload_weight", "normalize_field"),
    *("discretization", "numerical_features", "save_dataset", "worker"),
)


def find_ineffective_keys(user_settings: Settings, defaults: Settings, stock: bool) -> list[str]:
    """Return the keys of `user_settings` that differ from their defaults and that this run never reads."""
    if stock:
        ineffective = {
            key: value for key, value in read_plugin_defaults().items() if key not in (*defaults, "protocol")
        }
    else:
        ineffective = {key: defaults.get(key) for key in _INEFFECTIVE_KEYS}
    return [key for key, default in ineffective.items() if user_settings.get(key, default) != default]


def normalize_settings(settings: Settings, stock: bool, is_sequential: bool = False) -> Settings:
    """Validate the general keys of `settings`, and return a copy with their values in canonical form."""
    settings = settings | validate_schema(RecBoleSettings, settings).model_dump(exclude_unset=True)
    mode = settings["eval_args"]["mode"]
    if isinstance(mode, dict):
        default_mode = mode.get("valid", mode.get("test", "full"))
        settings["eval_args"]["mode"] = {"valid": default_mode, "test": default_mode} | mode
    else:
        settings["eval_args"]["mode"] = {"valid": mode, "test": mode}
    settings["protocol"] = "full" if settings["eval_args"]["mode"]["test"] == "full" else "sampled"
    if rules := parse_rules(settings.get("rules")):
        if stock:
            raise UserError("rules needs a general model that does not run as stock RecBole.")
        if get_negative_counts(settings):
            raise UserError("rules needs protocol: full, since a sampled list is not one that is served.")
    if "rules" in settings:
        settings["rules"] = rules.model_dump(exclude_defaults=True) if rules else None
    if stock:
        if settings.get("exclude_seen") is False:
            raise UserError("exclude_seen=false needs a general model that does not run as stock RecBole.")
        return settings
    get_negative_counts(settings)
    for key, (supported_value, reason) in _STOCK_ONLY_SETTINGS.items():
        if settings[key] != supported_value and not (is_sequential and key in _SEQUENTIAL_KEYS):
            raise UserError(f"{key}={settings[key]} needs {STOCK_OPTION_HINT}: {reason}.")
    return settings | validate_schema(PluginSettings, settings).model_dump()


def get_negative_counts(settings: Settings) -> dict[str, int]:
    """Return the number of negatives per held-out item, for each split whose `eval_args.mode` is uniN."""
    counts = {}
    for split, mode in settings["eval_args"]["mode"].items():
        if match := re.fullmatch(r"uni([1-9]\d*)", mode):
            counts[split] = int(match[1])
        elif mode != "full":
            error = make_unknown_name_error("eval_args.mode", mode, ["full", "uni100"])
            raise UserError(f"{error} Others need {STOCK_OPTION_HINT}.")
    return counts


def validate_types_against_defaults(settings: Settings, defaults: Settings) -> None:
    """Require a number or a boolean wherever `defaults` has one. RecBole's models have no schema."""
    for key, default in defaults.items():
        value = settings[key]
        if type(default) is bool and value not in (True, False, None):
            raise UserError(f"The setting {key} cannot be {value!r}: it must be true or false.")
        if type(default) in (int, float) and (type(value) not in (int, float) or value < 0 <= default):
            raise UserError(f"The setting {key} cannot be {value!r}: it must be a number like {default}.")

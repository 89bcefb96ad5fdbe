"""Keys of earlier RecBole releases, and keys that RecBole derives. Published config files have many."""

import json
from collections.abc import Callable
from typing import Any

from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings, merge_settings

_IGNORED_KEYS = {
    *("device", "world_size", "ip", "port", "offset", "group_offset", "single_spec", "verbose"),
    *("MODEL_TYPE", "MODEL_INPUT_TYPE", "eval_type", "config_files", "real_time_process", "draw_loss_pic"),
    *("eval_neg_sample_args", "valid_neg_sample_args", "test_neg_sample_args", "leave_one_num"),
}
_REPLACEMENT_KEYS = {
    **dict.fromkeys(("lowest_val", "highest_val", "equal_val", "not_equal_val"), "val_interval"),
    "fields_in_same_space": "alias_of_user_id and alias_of_item_id",
}


def _translate_negative_sampling(distribution: Any, count: Any) -> Settings:
    return {"train_neg_sample_args": {"distribution": distribution, "sample_num": count} if count else None}


def _translate_eval_setting(text: str, _: Settings) -> Settings:
    """Translate a value of `eval_setting`, such as `RO_RS,full`, to `eval_args`."""
    order_and_split, _comma, mode = text.replace(" ", "").partition(",")
    order, split = order_and_split.split("_")
    arguments = {"order": order, "mode": mode or "labeled"}
    return {
        "eval_args": arguments | {"split": {split: "valid_and_test" if split == "LS" else [0.8, 0.1, 0.1]}}
    }


def _make_interval_translator(entity: str) -> Callable[[Any, Settings], Settings]:
    def translate(_: Any, values: Settings) -> Settings:
        low, high = (values.get(f"{bound}_{entity}_inter_num") for bound in ("min", "max"))
        return {f"{entity}_inter_num_interval": f"[{low or 0},{f'{high}]' if high else 'inf)'}"}

    return translate


# Each maps (the legacy key's value, all values of its file) to the equivalent current setting.
_TRANSLATORS: dict[str, Callable[[Any, Settings], Settings]] = {
    "neg_sampling": lambda value, _: _translate_negative_sampling(*next(iter(value.items()))),
    "training_neg_sample_num": lambda count, values: _translate_negative_sampling(
        values.get("training_neg_sample_distribution", "uniform"), count
    ),
    "training_neg_sample_distribution": lambda name, _: {"train_neg_sample_args": {"distribution": name}},
    "eval_setting": _translate_eval_setting,
    "split_ratio": lambda ratios, _: {"eval_args": {"split": {"RS": ratios}}},
    "group_by_user": lambda is_grouped, _: {"eval_args": {"group_by": "user" if is_grouped else "none"}},
    **{
        f"{bound}_{entity}_inter_num": _make_interval_translator(entity)
        for bound in ("min", "max")
        for entity in ("user", "item")
    },
}
LEGACY_KEYS = frozenset({*_IGNORED_KEYS, *_REPLACEMENT_KEYS, *_TRANSLATORS, "nproc"})


def validate_legacy_key(key: str, values: Settings, resolved_values: Settings, origin: str) -> None:
    """Raise unless the legacy `key` agrees with `resolved_values`, or `values` also has its replacement."""
    value = values[key]
    if key == "nproc" and value not in (None, 1):
        raise UserError(f"{origin}: a run trains on one device, so nproc cannot be {value!r}. Remove it.")
    if value is None or key not in (*_TRANSLATORS, *_REPLACEMENT_KEYS):
        return
    if key in _REPLACEMENT_KEYS:
        raise UserError(f"{origin}: RecBole no longer reads {key}. Use {_REPLACEMENT_KEYS[key]} instead.")
    try:
        ((name, translated),) = _TRANSLATORS[key](value, values).items()
    except (ValueError, TypeError, AttributeError, StopIteration):
        raise UserError(
            f"{origin}: RecBole no longer reads {key}, and {value!r} is not a valid value for it."
        ) from None
    if key == "eval_setting" and "RS" in translated["split"]:
        translated["split"]["RS"] = values.get("split_ratio") or translated["split"]["RS"]
    effective = resolved_values.get(name) or ("[0,inf)" if name.endswith("interval") else None)
    if (
        effective is not None
        and name not in values
        and merge_settings({name: effective}, {name: translated}) != {name: effective}
    ):
        replacement = json.dumps(translated, default=str)
        raise UserError(f"{origin}: RecBole no longer reads {key}. Write `{name}: {replacement}` instead.")

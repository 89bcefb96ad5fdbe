"""Reading and validating search spaces."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recbole_h2o import experiment
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.settings.files import SEARCH_SPACE_DIRECTORY, Settings, merge_settings, read_yaml
from recbole_h2o.settings.keys import OPTIMIZER_KEYS, make_unknown_key_error
from recbole_h2o.settings.layers import get_general_keys

NEGATIVE_COUNT_KEY = "train_neg_sample_args.sample_num"
_CATEGORICAL = ("choice", "grid")
_INTEGER = ("int", "logint")
_CONTINUOUS = ("uniform", "loguniform")
_DISTRIBUTIONS = (*_CATEGORICAL, *_INTEGER, *_CONTINUOUS)


@dataclass(frozen=True)
class Dimension:
    """The values that a sweep may give one setting."""

    distribution: str  # one of _DISTRIBUTIONS
    values: list[Any]  # the choices, or the lower and upper bound

    @property
    def is_categorical(self) -> bool:
        return self.distribution in _CATEGORICAL

    @property
    def is_continuous(self) -> bool:
        return self.distribution in _CONTINUOUS

    @property
    def is_log(self) -> bool:
        return self.distribution.startswith("log")

    def contains(self, value: Any) -> bool:
        if self.is_categorical:
            return value in self.values
        return isinstance(value, int | float) and self.values[0] <= value <= self.values[1]


Space = dict[str, Dimension]


def list_builtin_spaces() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SEARCH_SPACE_DIRECTORY.glob("*.yaml"))}


def load_space(model: ModelSpec, settings: Settings, name: str | Path | None = None) -> Space:
    """Return the space that `find_space` finds for `name`, validated against `model` and its `settings`."""
    if not (source := find_space(model, name)):
        raise UserError(f"{model.label} has no search space. Write one, and name it with --space.")
    origin, specs = source
    try:
        space = {str(key): _parse_dimension(str(key), spec) for key, spec in specs.items()}
        if not space:
            raise UserError("It is empty. Write lines like `tau: {loguniform: [0.05, 1]}`.")
        for key, dimension in space.items():
            _validate_dimension(key, dimension, model, settings)
    except UserError as error:
        raise UserError(f"In the space {origin}: {error}") from None
    return space


def find_space(model: ModelSpec, name: str | Path | None) -> tuple[str, Settings] | None:
    """Return the origin and content of the file or built-in space `name`, or else of `model`'s space."""
    if name is None:
        return model.space
    builtin_paths, stem = list_builtin_spaces(), str(name).removeprefix("tune/").removesuffix(".yaml")
    if not Path(name).is_file() and stem not in builtin_paths:
        raise UserError(
            f"There is no space file {str(name)!r}. The built-in spaces are {', '.join(builtin_paths)}."
        )
    return str(name), read_yaml(Path(name) if Path(name).is_file() else builtin_paths[stem])


def _parse_dimension(key: str, spec: Any) -> Dimension:
    if not isinstance(spec, dict) or len(spec) != 1:
        raise UserError(f"Write {key} as {{DISTRIBUTION: [...]}}, with one of {', '.join(_DISTRIBUTIONS)}.")
    [(distribution, values)] = spec.items()
    if distribution not in _DISTRIBUTIONS:
        raise make_unknown_name_error(f"distribution for {key}", distribution, _DISTRIBUTIONS)
    values = list(values) if isinstance(values, tuple) else values
    if not isinstance(values, list) or not values:
        raise UserError(f"{key} needs a list after {distribution}, as in {{{distribution}: [1, 3]}}.")
    dimension = Dimension(distribution, values)
    if dimension.is_categorical:
        if any(value in values[:index] for index, value in enumerate(values)):
            raise UserError(f"{key} lists a value twice.")
        return dimension
    types = (int, float) if dimension.is_continuous else (int,)
    are_numbers = all(type(bound) in types and math.isfinite(bound) for bound in values)
    if len(values) != 2 or not are_numbers or values[0] >= values[1]:
        numbers = "numbers" if dimension.is_continuous else "integers"
        raise UserError(f"{distribution} for {key} needs two {numbers}, the lower first, and not {values}.")
    if dimension.is_log and values[0] <= 0:
        raise UserError(f"{distribution} for {key} must start above 0.")
    return dimension


def validate_tunable_key(key: str, model: ModelSpec, settings: Settings) -> None:
    """Raise UserError unless a sweep of `model` may vary the setting `key`."""
    if key == NEGATIVE_COUNT_KEY:
        if not settings.get("train_neg_sample_args"):
            raise UserError(f"{model.label} samples no negatives, so {key} cannot be tuned.")
        return
    if key.startswith("train_neg_sample_args"):
        raise UserError(f"{key} cannot be tuned. The number of negatives can, as {NEGATIVE_COUNT_KEY}.")
    general, keys = get_general_keys(), model.keys()
    tunable = keys.specific_keys | (settings.keys() - general) | OPTIMIZER_KEYS
    if key.split(".")[0] in general - tunable:
        raise UserError(
            f"{key} cannot be tuned: trials must share their data, split, seed, metric and stopping rule."
        )
    if key not in tunable:
        raise make_unknown_key_error(f"setting for {model.label}", key, tunable)


def _validate_dimension(key: str, dimension: Dimension, model: ModelSpec, settings: Settings) -> None:
    validate_tunable_key(key, model, settings)
    if key not in settings and key != NEGATIVE_COUNT_KEY:
        raise UserError(f"{key} has no value for the first trial. Give {model.label} a default for it.")
    test_values = list(dimension.values)
    if dimension.is_continuous:
        # A non-integer value, which an integer setting rejects.
        test_values.append(test_values[0] + (test_values[1] - test_values[0]) / math.pi)
    for value in test_values:
        experiment.configure_from_settings(model, merge_settings(settings, {key: value}))

"""Find and read config files, and merge nested settings."""

import importlib.util
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from recbole_h2o.errors import UserError
from recbole_h2o.settings.parsing import MAX_FILE_BYTES, parse_yaml

Settings = dict[str, Any]

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel holds these directories inside the package; a checkout holds them beside it.
RESOURCE_DIRECTORY = (
    PACKAGE_DIRECTORY / "_shipped" if (PACKAGE_DIRECTORY / "_shipped").is_dir() else PACKAGE_DIRECTORY.parent
)
PROPERTIES_DIRECTORY = RESOURCE_DIRECTORY / "properties"
SEARCH_SPACE_DIRECTORY = RESOURCE_DIRECTORY / "tune"


def find_recbole_directory() -> Path:
    """Return the directory of the installed RecBole package, without importing it."""
    spec = importlib.util.find_spec("recbole")
    if spec is None or spec.origin is None:
        raise UserError("RecBole is not installed. Install recbole-h2o with its dependencies.")
    return Path(spec.origin).parent


# A sweep or a leaderboard resolves its settings dozens of times.
_parse_yaml_cached = lru_cache(parse_yaml)


def read_yaml(path: Path) -> Settings:
    """Return the mapping in the YAML file `path`. Raise a UserError if it is invalid or too large."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is too large: a config file may have at most {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        content = deepcopy(_parse_yaml_cached(path.read_bytes()))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not valid YAML text. Save it as UTF-8.") from None
    if content is not None and not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return content or {}


def find_built_in_studies() -> dict[str, Path]:
    """Return the files in properties/studies/ by study name."""
    return {path.stem: path for path in sorted(PROPERTIES_DIRECTORY.glob("studies/*.yaml"))}


def find_config_file(name: str | Path) -> Path:
    """Return the file `name`, or else the preset of that name, such as `papers/h2ognn-steam.yaml`."""
    path = Path(name)
    relative_path = path.relative_to("properties") if path.parts[:1] == ("properties",) else path
    for candidate in (path, PROPERTIES_DIRECTORY / relative_path):
        if candidate.is_file():
            return candidate
    raise UserError(f"The config file {str(name)!r} does not exist.")


def validate_config_files(names: Sequence[str] | None) -> list[str]:
    """Return `names` as a list, or raise if a file is missing. Commands call it before importing torch."""
    for name in names or []:
        find_config_file(name)
    return list(names or [])


def list_dotted_keys(settings: Mapping[str, Any]) -> list[str]:
    """Return the top-level keys of `settings`, and each nested key as `outer.inner`."""
    merged = merge_settings(settings)
    nested = {key: value for key, value in merged.items() if isinstance(value, Mapping)}
    return [*merged, *(f"{key}.{inner}" for key, value in nested.items() for inner in value)]


def get_nested_value(settings: Mapping[str, Any], dotted_key: str) -> Any:
    return reduce(getitem, dotted_key.split("."), settings)


def merge_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers` recursively and expand dotted keys. Later layers override earlier ones by key."""
    merged: Settings = {}
    for layer in layers:
        for dotted_key, value in layer.items():
            key, _, inner_key = str(dotted_key).partition(".")
            if inner_key:
                value = {inner_key: value}
            if isinstance(value, Mapping):
                # A split is one choice, {RS: ...} or {LS: ...}, so it is replaced and not merged.
                previous = merged.get(key) if key != "split" else None
                value = merge_settings(previous if isinstance(previous, dict) else {}, value)
            merged[key] = value
    return merged

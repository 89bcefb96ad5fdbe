"""Parse YAML within size limits, and command-line literals. Nothing is evaluated."""

import ast
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

MAX_FILE_BYTES = 2**20
_MAX_VALUE_COUNT = 200_000  # with every alias expanded
_MAX_DEPTH = 20

_STRING_KEY_PATTERN = re.compile(r"(.*\.)?(model|dataset|encoding|.*_(FIELD|separator|path|dir|PREFIX))")
_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None, "~": None}


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _make_yaml_error(f"{key.value} is given twice. Join the two into one", key)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:
            raise _make_yaml_error(
                f"{node.value!r} cannot be read ({error}). Correct it, or quote it", node
            ) from None


# YAML 1.1 reads 1e-5 as a string, and RecBole's users write it as a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _make_yaml_error(problem: str, node: Any) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)


def parse_yaml(content: bytes | str) -> Any:
    _validate_size(content)
    return yaml.load(content, _Loader)


def _validate_size(content: bytes | str) -> None:
    """Enforce the size limits on the parser's events: a few lines of aliases can expand to 1e9 values."""
    total_count = 0
    open_collections: list[list[Any]] = []  # [anchor, value count at its start, depth so far]
    anchor_sizes: dict[str | None, tuple[int, int]] = {}  # anchor -> (value count, depth)
    for event in yaml.parse(content, _Loader):
        value_count, depth = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchor_sizes.pop(event.anchor, None)
            open_collections.append([event.anchor, total_count, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count, child_depth = open_collections.pop()
            value_count, depth = 0, child_depth + 1
            anchor_sizes[anchor] = total_count - start_count, depth
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, *_ in open_collections):
                raise _make_yaml_error(
                    f"*{event.anchor} refers to the value that holds it. Write it out", event
                )
            value_count, depth = anchor_sizes.get(event.anchor, (1, 0))
        total_count += value_count
        if open_collections:
            open_collections[-1][2] = max(open_collections[-1][2], depth)
        if total_count > _MAX_VALUE_COUNT or len(open_collections) + depth > _MAX_DEPTH:
            limits = f"{_MAX_VALUE_COUNT:,} values, aliases included, nested {_MAX_DEPTH} deep"
            raise _make_yaml_error(f"settings may have at most {limits}. Shorten them", event)


def parse_value(key: str, value: Any) -> Any:
    """Parse a command-line string as a Python or YAML literal, unless the setting `key` takes a string."""
    if not isinstance(value, str):
        return str(value) if isinstance(value, Path) else value
    if _STRING_KEY_PATTERN.fullmatch(key):
        return "\t" if value == r"\t" else value
    if value.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[value.lower()]
    if "interval" in key and value.startswith("("):
        return value  # As a literal, (3,5) would no longer be an open interval.
    try:
        literal = ast.literal_eval(value)
        return list(literal) if isinstance(literal, tuple) else literal
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    try:
        return parse_yaml(value) if value.startswith(("[", "{")) else value
    except yaml.YAMLError:
        return value  # An interval, such as [5,inf).

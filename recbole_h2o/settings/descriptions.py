"""The settings' descriptions, as the comments of a config file."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from itertools import pairwise

import yaml
from pydantic import BaseModel

from recbole_h2o.settings.files import Settings

_LINE_WIDTH = 100


def read_descriptions(*schemas: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field of `schemas` that has one, by key.

    Pydantic's `use_attribute_docstrings` would parse the source at every import, and so slow every command.
    """
    descriptions = {}
    for cls in (cls for schema in schemas for cls in reversed(schema.__mro__)):
        if issubclass(cls, BaseModel) and cls.model_fields:
            tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
            for statements in pairwise(ast.iter_child_nodes(tree.body[0])):
                match statements:
                    case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                        descriptions[key] = " ".join(text.split())
    return descriptions


def format_config_file(values: Settings, comments: Mapping[str, str]) -> str:
    """Return `values` as YAML, with each key's entry of `comments` above it."""
    entries = []
    for key, value in values.items():
        lines = textwrap.wrap(comments.get(key, ""), _LINE_WIDTH, initial_indent="# ", subsequent_indent="# ")
        style = None if isinstance(value, list | dict) else False
        entries.append("\n".join([*lines, yaml.safe_dump({key: value}, default_flow_style=style)]))
    return "\n".join(entries)

"""Conversion of settings to JSON types."""

from enum import Enum
from typing import Any

import numpy as np


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types. An Enum becomes its name, and an unknown type its `str`."""
    if isinstance(value, dict):
        return {str(key): to_json_value(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(element) for element in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else str(value)

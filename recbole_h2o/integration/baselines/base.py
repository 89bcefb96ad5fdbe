"""Dispatch from a baseline's name to its upstream class, its repaired class or its fast class."""

from typing import Any

from recbole_h2o.inference.encoded_scoring import EncodedScoring
from recbole_h2o.integration.config import Mode


class RepairedMixin:
    """Marks an upstream class with bug fixes. Calling it instantiates `fast_class`, as Path does PosixPath.

    A custom subclass runs RecBole's code, because the fast class skips methods that it may have overridden.
    """

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "fast_class" not in vars(cls):
            return object.__new__(cls)
        if config is not None and config["PLUGIN_MODE"] is Mode.STOCK:
            return cls.__bases__[-1](config, *args, **kwargs)
        return object.__new__(vars(cls)["fast_class"])


class FastMixin(EncodedScoring):
    """As the first base of a class, registers that class as the `fast_class` of its last base."""

    def __init_subclass__(cls) -> None:
        if RepairedMixin in cls.__bases__[-1].__bases__:
            cls.__bases__[-1].fast_class = cls  # type: ignore[attr-defined]

"""Convert downloads, exports and DataFrames to atomic files. pandas is imported on first use."""

from typing import TYPE_CHECKING, Any

from recbole_h2o.convert.options import Options, Reading

if TYPE_CHECKING:
    from recbole_h2o.convert.conversion import convert_files, convert_frames

__all__ = ["Options", "Reading", "convert_files", "convert_frames"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from recbole_h2o.convert import conversion

    return getattr(conversion, name)

"""Errors that users can act on. Commands print them as one line, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

# What a plain RuntimeError says, from torch's CPU allocators, C++, CUDA, and cuBLAS and its siblings.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "out of memory",
    "_ALLOC_FAILED",
)


class UserError(ValueError):
    """Bad input: a name, a setting or a file. The message names the cause and the fix."""


class DivergedError(UserError):
    """A model's loss or scores are not numbers."""


class TooLargeError(UserError):
    """The work would not fit in memory, and was rejected before it started."""


class PausedError(Exception):
    """A run has stopped where it was asked to, and can be resumed with no loss."""

    def __init__(self, epoch_seconds: float) -> None:
        self.epoch_seconds = epoch_seconds


def is_out_of_memory_error(error: BaseException) -> bool:
    # By name, to leave torch and Ray unimported.
    has_error_type = type(error).__name__ == "OutOfMemoryError"
    has_error_message = isinstance(error, RuntimeError) and any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )
    return isinstance(error, MemoryError) or has_error_type or has_error_message


def make_unknown_name_error(description: str, name: object, known_names: Iterable[str]) -> UserError:
    """Return the error for a `name` outside `known_names`, with the nearest match."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known_names)}
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0)
    hint = f" The nearest match is {by_lower_case[nearest[0]]!r}." if nearest else ""
    return UserError(f"Unknown {description} {name!r}.{hint}")

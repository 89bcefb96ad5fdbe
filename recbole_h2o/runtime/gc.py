"""Python's garbage collector, in a process that is ours alone."""

import atexit
import gc


def avoid_full_collections() -> None:
    """Walking the libraries' objects, during imports and again at exit, takes a third of a short command."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)

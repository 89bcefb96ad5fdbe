"""Snapshots of the global random number generators: Python's, numpy's and torch's CPU generator."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class RandomState(NamedTuple):
    """Holds only built-in types, so two states compare with `==`."""

    python_state: Any
    numpy_state: Any
    torch_state: bytes


def get_random_state() -> RandomState:
    algorithm, key, *counters = np.random.get_state()
    numpy_state = (algorithm, np.asarray(key).tolist(), *counters)
    return RandomState(random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes())


def set_random_state(state: RandomState) -> None:
    random.setstate(state.python_state)
    np.random.set_state(state.numpy_state)
    torch.set_rng_state(torch.frombuffer(bytearray(state.torch_state), dtype=torch.uint8))


@contextmanager
def start_from_random_state(state: RandomState) -> Iterator[None]:
    """Run the block from `state`. If the generators had advanced past it, restore them afterwards."""
    current_state = get_random_state()
    set_random_state(state)
    try:
        yield
    finally:
        if current_state != state:
            set_random_state(current_state)

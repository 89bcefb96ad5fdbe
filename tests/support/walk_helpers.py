"""A small dataset in which only the order of a history predicts the next item."""

import numpy as np
import pandas as pd

from recbole_h2o.convert import Options, convert_frames

ITEM_COUNT = 30


def make_walks(user_count=60):
    """Each user visits consecutive items of a ring, whose ids are shuffled. `time` is the step."""
    rng = np.random.default_rng(0)
    ring = rng.permutation(ITEM_COUNT)
    rows = [
        (f"u{user}", f"i{ring[(start + step) % ITEM_COUNT]}", step + 1)
        for user, start in enumerate(rng.integers(ITEM_COUNT, size=user_count))
        for step in range(rng.integers(4, 13))
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def convert_walks(walks, name, directory="dataset", **options):
    categories = pd.DataFrame({"item": [f"i{item}" for item in range(ITEM_COUNT)]})
    categories["category"] = [f"c{item % 3}" for item in range(ITEM_COUNT)]
    options = Options(**options or {"split": "leave-one-out"})
    convert_frames(walks, name, directory, categories=categories, options=options)

"""Notes on what users would not expect of a split: random choices, and training on later interactions."""

import numpy as np
import pandas as pd

from recbole_h2o.convert.options import Options
from recbole_h2o.convert.pipeline import ConvertedDataset, encode_table_pairs
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, TRAIN, VALID, encode_pairs
from recbole_h2o.data.windows import LAST_ORDER_NOTE, format_timestamp


def describe_random_holdout(dataset: ConvertedDataset, options: Options) -> str | None:
    """Return a note on which held-out interactions `options.seed` chose, or None if it chose none."""
    at_random = f"at random, by --seed {options.seed}"
    if dataset.has_sampled_validation:
        return f"The validation interactions are chosen {at_random}."
    if options.split in (None, "global-time", "last-order") or (dataset.splits == TRAIN).all():
        return None
    if options.split == "ratio" or "time" not in dataset.interactions.column_names:
        return f"The held-out interactions are chosen {at_random}."
    frame = dataset.interactions.select(["user", "time"]).to_pandas().assign(split=dataset.splits)
    frame = frame.drop_duplicates()
    user_count = len(pd.unique(frame["user"][frame.duplicated(["user", "time"])]))
    if not user_count:
        return None
    return f"For {user_count:,} user(s), equal timestamps are divided between the splits {at_random}."


def compute_repeat_fraction(dataset: ConvertedDataset) -> float:
    """Return the fraction of the held-out splits' target pairs that an earlier split has too."""
    if not (events := dataset.events or dataset.repeats):
        return 0.0
    keys, target_count = encode_table_pairs(dataset.interactions), 0
    for split in (VALID, TEST):
        targets = events.select_split(split).select_targets()
        target_count += len(
            np.union1d(encode_pairs(targets.users, targets.items), keys[dataset.splits == split])
        )
    return 1 - int((dataset.splits != TRAIN).sum()) / target_count if target_count else 0.0


def describe_future_training(dataset: ConvertedDataset, options: Options) -> list[str]:
    """For a predefined split, return a note on each held-out split that begins before an earlier one ends."""
    if dataset.is_last_order_split:
        return [LAST_ORDER_NOTE]
    if options.split or options.sequential or "time" not in dataset.interactions.column_names:
        return []
    timestamps, splits = (dataset.interactions[name].to_numpy() for name in ("time", "part"))
    notes = []
    for earlier, later in ((TRAIN, TEST), (TRAIN, VALID), (VALID, TEST)):
        start = timestamps[splits == later].min(initial=np.inf)
        if count := np.count_nonzero(timestamps[splits == earlier] > start):
            notes.append(
                f"The given split is not in time order: {count:,} {SPLIT_NAMES[earlier]} interaction(s) are "
                f"later than the first {SPLIT_NAMES[later]} interaction ({format_timestamp(start)}), so "
                f"models {'train' if earlier == TRAIN else 'are selected'} on its future."
            )
    return notes

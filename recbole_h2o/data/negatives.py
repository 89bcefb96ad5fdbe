"""The fixed negatives of the sampled protocol: stored with the dataset, or drawn from the split seed."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from recbole_h2o.data.atomic_files import read_atomic_file
from recbole_h2o.data.graphs import AbsentColumnSampler, get_row_degrees
from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings


def read_negatives(path: Path, settings: Settings, item_ids: pd.Index) -> pd.DataFrame:
    """Return one row for each negative in `path`, with `user` and `item`, indexed by line."""
    file = read_atomic_file(path, settings)
    users = file.get_ids("user", settings)
    other_fields = [field for field in file.cells if field and field != users.name]
    fields = [field for field in other_fields if file.types[field] == "token_seq"] or other_fields
    if len(fields) != 1:
        raise UserError(f"{path}, line 1: exactly one field of type token_seq must hold the negatives.")
    items = file.parse_tokens(fields[0], "its header", is_sequence=True)
    # With a wrong separator each list would be read as one new item, and every model would score perfectly.
    if len(items) and not items.isin(item_ids).any():
        raise UserError(
            f"{path}, line {items.index[0]}: {items.iloc[0][:40]!r} is not an item of the dataset, nor is "
            f"any other negative. Check seq_separator, which is {file.seq_separator!r}."
        )
    return pd.DataFrame({"user": users.loc[items.index], "item": items})


def index_stored_negatives(
    path: Path, stored: pd.DataFrame, user_ids: pd.Index, item_ids: pd.Index, held_out: sp.csr_array
) -> np.ndarray:
    """Return the negatives `stored` in `path` as a users x negatives array, duplicates included."""
    stored = stored[stored["user"].isin(user_ids)]
    users, items = user_ids.get_indexer(stored["user"]) + 1, item_ids.get_indexer(stored["item"]) + 1
    counts = np.bincount(users, minlength=len(user_ids) + 1)
    if (missing_users := np.flatnonzero((get_row_degrees(held_out) > 0) & (counts == 0))).size:
        raise UserError(
            f"{path} has no negatives for user {user_ids[missing_users[0] - 1]!r}, who is evaluated."
        )
    if len(users) and (positives := np.flatnonzero(held_out[users, items])).size:
        line, item = stored.index[positives[0]], stored["item"].iloc[positives[0]]
        raise UserError(f"{path}, line {line}: the negative {item!r} is this user's held-out item.")
    negatives = np.zeros((len(counts), counts.max()), dtype=np.int32)
    negatives[users, pd.Series(users).groupby(users).cumcount()] = items
    return negatives


def sample_negatives(
    history: sp.csr_array, held_out: sp.csr_array, count: int, seed: list[int]
) -> np.ndarray:
    """Return users x `count` distinct items outside `history` and `held_out`, padded if there are fewer."""
    sampler = AbsentColumnSampler(history + held_out)
    users = np.flatnonzero(get_row_degrees(held_out))
    absent_counts = sampler.absent_counts[users]
    count = min(count, history.shape[1])
    rng = np.random.RandomState(seed)
    ranks = np.empty((count, len(users)), dtype=np.int32)
    # Floyd's sampling without replacement, for all users at once.
    for step in range(count):
        max_ranks = np.maximum(absent_counts - count, 0) + step
        drawn = (rng.random_sample(len(users)) * (max_ranks + 1)).astype(np.int32)
        ranks[step] = np.where((ranks[:step] == drawn).any(axis=0), max_ranks, drawn)
    negatives = np.zeros((history.shape[0], count), dtype=np.int32)
    items = sampler.select_by_rank(users[:, None], ranks.T)
    negatives[users] = np.where(absent_counts[:, None] > ranks.T, items, 0)
    return negatives

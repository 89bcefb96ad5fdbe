"""Subsets of the test interactions, defined by training interactions, links and categories only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.graphs import build_binary_matrix, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.data.homophily import compute_user_homophily
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.summary import COLD_THRESHOLDS
from recbole_h2o.storage.results import Rankings

RETURNING_USERS_GROUP = "Returning and new users"
REPEATS_GROUP = "Repeats and first purchases"


@dataclass(frozen=True)
class Slice:
    group: str
    name: str
    positives: np.ndarray  # (rankings,): the number of each ranking's held-out items in the slice
    targets: sp.csr_array | None = (
        None  # rankings x items: the held-out items that count as hits; None for all
    )

    @classmethod
    def from_targets(cls, group: str, name: str, targets: sp.csr_array, mask: np.ndarray) -> "Slice":
        """Return the slice of the entries of `targets` that `mask` selects."""
        selected = build_binary_matrix(get_row_indices(targets)[mask], targets.indices[mask], targets.shape)
        return cls(group, name, get_row_degrees(selected), selected)

    @property
    def ranking_mask(self) -> np.ndarray:
        return self.positives > 0

    def select_rankings(self, rankings: Rankings) -> Rankings:
        """Return the slice's `rankings`. Items outside `targets` keep their ranks, but are not hits."""
        mask = self.ranking_mask
        items, hits = rankings.items[mask], rankings.hits[mask]
        if self.targets is not None and mask.any():
            hits = hits & (self.targets[np.flatnonzero(mask)[:, None], items].toarray() > 0)
        return Rankings(rankings.users[mask], items, hits, self.positives[mask])


def build_repeat_slices(data: PreparedData, rankings: Rankings) -> list[Slice]:
    """Return the test targets that their user has in an earlier split and the rest, unless `exclude_seen`."""
    if data.exclude_seen:
        return []
    targets = _get_targets(data, rankings)
    users = rankings.users[get_row_indices(targets)]
    is_repeat = data.get_history_before("test")[users, targets.indices] > 0
    return [
        Slice.from_targets(REPEATS_GROUP, "repeats", targets, is_repeat),
        Slice.from_targets(REPEATS_GROUP, "first purchases", targets, ~is_repeat),
    ]


def build_returning_user_slices(data: PreparedData, rankings: Rankings) -> list[Slice]:
    """Return the users with and without an interaction before the test window, for a split by time."""
    if not data.windows:
        return []
    is_returning = get_row_degrees(data.get_history_before("test"))[rankings.users] > 0
    return [
        Slice(RETURNING_USERS_GROUP, "returning users", rankings.positives * is_returning),
        Slice(RETURNING_USERS_GROUP, "new users", rankings.positives * ~is_returning),
    ]


def build_slices(
    data: PreparedData, rankings: Rankings, user_bins: Sequence[int] = (), item_bins: Sequence[int] = ()
) -> list[Slice]:
    """Return the cold-start slices, and the slices by item popularity and by the users' properties.

    Only `users` and `positives` of the test `rankings` are read, which are equal in all runs on `data`.
    user_bins, item_bins: the training interaction counts at which a new slice starts; empty for quartiles.
    """
    train, categories, targets = data.splits["train"], data.graphs.categories, _get_targets(data, rankings)
    slices = _build_cold_start_slices(train, targets, rankings)
    popularity = get_column_degrees(train)[targets.indices]
    slices += [
        Slice.from_targets("Items by popularity", name, targets, mask)
        for name, mask in _iter_bin_masks(popularity, item_bins or _compute_balanced_bins(popularity))
    ]
    group, activity = "Users by interactions", get_row_degrees(train)
    if user_bins:
        masks = _iter_bin_masks(activity[rankings.users], user_bins)
        slices += [Slice(group, name, rankings.positives * mask) for name, mask in masks]
    else:
        slices += _build_quartiles(group, activity, rankings, ",.0f")
    if data.links.nnz:
        slices += _build_quartiles("Users by links", get_row_degrees(data.links), rankings, ",.0f")
    if categories.nnz:
        slices += _build_quartiles(
            "Users by homophily", compute_user_homophily(train, categories), rankings, ".3f"
        )
    return slices


def _get_targets(data: PreparedData, rankings: Rankings) -> sp.csr_array:
    """Return the rankings x items matrix of the held-out items of each of the test `rankings`."""
    test = data.get_targets("test")
    if "test" in data.negatives:
        return build_binary_matrix(np.arange(test.nnz), test.indices, (test.nnz, test.shape[1]))
    return test[rankings.users]


def _compute_balanced_bins(counts: np.ndarray, bin_count: int = 4) -> list[int]:
    """Return the starts of all but the first of up to `bin_count` bins with about equally many `counts`.

    Each bin takes its fraction of the remaining `counts`. Plain quartiles coincide if one count is frequent.
    """
    starts: list[int] = []
    for remaining_bin_count in range(bin_count, 1, -1):
        start = int(np.quantile(counts, 1 / remaining_bin_count, method="inverted_cdf")) + 1
        counts = counts[counts >= start]
        if not len(counts):
            break
        starts.append(start)
    return starts


def _iter_bin_masks(counts: np.ndarray, starts: Sequence[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the mask over `counts` of the bin from 0, and of the bin from each of `starts`."""
    for low, high in pairwise([0, *starts]):
        yield " to ".join(dict.fromkeys([f"{low:,}", f"{high - 1:,}"])), (low <= counts) & (counts < high)
    last_start = max(starts, default=0)
    yield f"{last_start:,} or more", counts >= last_start


def _build_cold_start_slices(train: sp.csr_array, targets: sp.csr_array, rankings: Rankings) -> list[Slice]:
    group, user_threshold, item_threshold = "Cold start", COLD_THRESHOLDS["users"], COLD_THRESHOLDS["items"]
    is_cold_target = get_column_degrees(train)[targets.indices] < item_threshold
    degrees = get_row_degrees(train)[rankings.users]
    slices = [
        Slice(group, "users with no training row", rankings.positives * (degrees == 0)),
        Slice(
            group, f"users with under {user_threshold} rows", rankings.positives * (degrees < user_threshold)
        ),
        Slice.from_targets(group, f"items with under {item_threshold} rows", targets, is_cold_target),
    ]
    return slices[1:] if degrees.all() else slices


def _build_quartiles(
    group: str, user_values: np.ndarray, rankings: Rankings, format_spec: str
) -> Iterator[Slice]:
    """Yield the non-empty quartiles of `user_values`. Equal values share a quartile, and NaN is in none."""
    test_user_values = user_values[np.unique(rankings.users)]
    if np.isnan(test_user_values).all():
        return
    edges = np.nanquantile(test_user_values, [0.25, 0.5, 0.75], method="inverted_cdf")
    values = user_values[rankings.users]
    for quartile in range(4):
        mask = (np.searchsorted(edges, values) == quartile) & ~np.isnan(values)
        if mask.any():
            bounds = (format(value, format_spec) for value in (values[mask].min(), values[mask].max()))
            yield Slice(group, " to ".join(dict.fromkeys(bounds)), rankings.positives * mask)

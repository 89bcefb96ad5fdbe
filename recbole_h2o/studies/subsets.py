"""Subsets of users that differ in homophily, and are matched in size and history length."""

from dataclasses import replace

import numpy as np

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.data.homophily import compute_user_homophily
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.planning import ComparisonGroup

# A larger value would separate the subsets' homophily further, and match their history lengths less well.
USERS_PER_STRATUM_AND_SUBSET = 5


def partition_users_by_homophily(
    homophily: np.ndarray, history_lengths: np.ndarray, subset_count: int, seed: int
) -> list[np.ndarray]:
    """Return `subset_count` sorted, equally sized arrays of users, from low `homophily` to high.

    Users are stratified by `history_lengths`, and each stratum is divided evenly. NaN excludes a user.
    """
    # Shuffle, so that ties are not broken by id.
    users = np.random.default_rng(seed).permutation(np.flatnonzero(~np.isnan(homophily)))
    users = users[np.argsort(history_lengths[users], kind="stable")][: len(users) - len(users) % subset_count]
    stratum_size = subset_count * USERS_PER_STRATUM_AND_SUBSET
    strata = np.split(users, range(stratum_size, len(users), stratum_size))
    chunks = [
        stratum[np.argsort(homophily[stratum], kind="stable")].reshape(subset_count, -1) for stratum in strata
    ]
    return list(np.sort(np.hstack(chunks)))


def build_subset_groups(group: ComparisonGroup, subset_count: int) -> list[ComparisonGroup]:
    """Return a copy of `group` for each subset of users. Only the training split determines the subsets."""
    data = group.data
    assert data is not None
    if not data.graphs.categories.nnz:
        raise UserError(f"Homophily needs item categories, and {group.dataset} has none. See CATEGORY_FIELD.")
    train, seed = data.splits["train"], group.shared_settings["split_seed"]
    homophily = compute_user_homophily(train, data.graphs.categories)
    subsets = partition_users_by_homophily(homophily, get_row_degrees(train), subset_count, seed)
    groups = []
    for number, users in enumerate(subsets, start=1):
        subset_data = data.select_users(users)
        if not all(subset_data.get_targets(split).nnz for split in ["valid", *["test"] * group.test]):
            raise UserError(
                f"{group.dataset} has too few users with held-out interactions for {subset_count} subsets."
            )
        entries = []
        for resolved in group.entries:
            entry_data = resolved.jobs[0].data  # An entry may select other links or attributes.
            job_data = (
                subset_data if entry_data is data or entry_data is None else entry_data.select_users(users)
            )
            jobs = [
                replace(job, label=f"{job.label}, subset {number},", data=job_data) for job in resolved.jobs
            ]
            entries.append(replace(resolved, jobs=jobs))
        name = f"{group.dataset}, subset {number} (homophily {homophily[users].mean():.3f})"
        groups.append(replace(group, dataset=name, data=subset_data, entries=entries))
    return groups


def compute_subset_statistics(data: PreparedData) -> dict[str, float]:
    """Return the mean homophily, user count, mean history length and item count of the training split."""
    train = data.splits["train"]
    return {
        "homophily": float(np.nanmean(compute_user_homophily(train, data.graphs.categories))),
        "users": len(data.users) - 1,
        "mean_history": train.nnz / (len(data.users) - 1),
        "items_seen": len(np.unique(train.indices)),
    }

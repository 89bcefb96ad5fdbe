"""A dataset's statistics. All but the fractions of cold and unseen users and items cover all three splits."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.data.homophily import compute_homophily
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import SPLIT_NAMES, VALID

# With fewer training interactions, a user or an item is cold, as in H2O GNN's section 6.7.
COLD_THRESHOLDS = {"users": 5, "items": 10}
_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p99": 0.99, "max": 1}


def summarize_dataset(data: PreparedData, user_attribute: str | None = None) -> dict[str, Any]:
    """Return what `inspect --json` prints. `user.{user_attribute}` must be in `data.relations`."""
    fingerprint, data = data.fingerprint, data.with_side_information_of()
    train, test, categories, links = (
        data.splits["train"],
        data.splits["test"],
        data.graphs.categories,
        data.links,
    )
    by_user = data.get_all_interactions()
    by_item = by_user.T.tocsr()
    user_count, item_count = len(data.users) - 1, len(data.items) - 1
    user_degrees, item_degrees = get_row_degrees(train), get_row_degrees(train.T.tocsr())
    unseen_test_count = int((item_degrees[test.indices] == 0).sum())
    return {
        "name": data.name,
        "users": user_count,
        "items": item_count,
        "interactions": by_user.nnz,
        "density": by_user.nnz / (user_count * item_count),
        "splits": {name: matrix.nnz for name, matrix in data.splits.items()},
        "windows": [window.model_dump() for window in data.windows],
        "new_items": len(data.cold_items.ids) if data.cold_items else 0,
        "repeats_across_splits": data.repeats_across_splits,
        "repeat_fraction": _compute_repeat_fraction(data),
        "inputs": data.available_inputs,
        "event_weights": data.event_weights,
        "user_degrees": _summarize_degrees(get_row_degrees(by_user)[1:]),
        "item_degrees": _summarize_degrees(get_row_degrees(by_item)[1:]),
        "cold_users": _compute_fraction(user_degrees < COLD_THRESHOLDS["users"]),
        "cold_items": _compute_fraction(item_degrees < COLD_THRESHOLDS["items"]),
        "unseen_users": _compute_fraction(user_degrees == 0),
        "unseen_items": _compute_fraction(item_degrees == 0),
        "test_rows_with_unseen_item": unseen_test_count / test.nnz if test.nnz else None,
        "links": links.nnz,
        "link_coverage": _compute_fraction(get_row_degrees(links + links.T) > 0),
        "link_reciprocity": links.multiply(links.T).nnz / links.nnz if links.nnz else None,
        "categories": categories.shape[1],
        "category_coverage": _compute_fraction(get_row_degrees(categories) > 0),
        **_summarize_homophily(by_user, categories),
        "user_hypergraph": _summarize_user_hypergraph(data, by_item, user_attribute)
        if user_attribute
        else None,
        "undated_side_information": data.undated_side_information,
        "fingerprint": fingerprint,
        "notes": data.notes,
    }


def _compute_repeat_fraction(data: PreparedData) -> float:
    """Return the fraction of repeats among the held-out targets that `exclude_seen: false` would give."""
    with_repeats, names = replace(data, exclude_seen=False), SPLIT_NAMES[VALID:]
    # Without timestamps, the event table lacks the repeats of the .inter files.
    count = sum(with_repeats.get_repeat_targets(name).nnz for name in names) or data.repeats_across_splits
    return count and count / (count + sum(data.splits[name].nnz for name in names))


def _compute_fraction(mask: np.ndarray) -> float:
    return float(mask[1:].mean())  # Index 0 is the padding.


def _summarize_degrees(degrees: np.ndarray) -> dict[str, float]:
    quantiles = np.quantile(degrees, list(_QUANTILES.values()), method="inverted_cdf")
    centred_ranks = 2 * np.arange(len(degrees)) - (len(degrees) - 1)
    return {
        **dict(zip(_QUANTILES, map(int, quantiles), strict=True)),
        "mean": float(degrees.mean()),
        "gini": float(centred_ranks @ np.sort(degrees) / (len(degrees) * float(degrees.sum()))),
    }


def _summarize_homophily(hyperedges: sp.csr_array, labels: sp.csr_array) -> dict[str, float | None]:
    # With no labels the measures are undefined, not zero.
    measures = vars(compute_homophily(hyperedges, labels))
    return {f"{name}_homophily": value if labels.nnz else None for name, value in measures.items()}


def _summarize_user_hypergraph(data: PreparedData, by_item: sp.csr_array, attribute: str) -> dict[str, Any]:
    labels = data.relations[f"user.{attribute}"].members
    coverage = _compute_fraction(get_row_degrees(labels) > 0)
    return {"attribute": attribute, "coverage": coverage, **_summarize_homophily(by_item, labels)}

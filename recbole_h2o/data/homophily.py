"""H2O GNN's homophily measures (Eq. 1-3) of a hypergraph whose nodes have labels.

Two nodes agree if they share any label, so a node with none agrees with no other. For the item hypergraph,
`hyperedges` is users x items and `labels` is items x categories. Both are 0/1 matrices.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices

PAIRS_PER_BLOCK = 1 << 20


@dataclass(frozen=True)
class Homophily:
    """Each measure is None if no hyperedge has two nodes.

    Eq. 1 and 2 need a pairwise graph: two nodes have one edge for each hyperedge that holds both.
    """

    edge: float | None  # Eq. 1
    node: float | None  # Eq. 2
    hypergraph: float | None  # Eq. 3


def compute_homophily(hyperedges: sp.csr_array, labels: sp.csr_array) -> Homophily:
    rows = get_row_indices(hyperedges)
    neighbour_counts = (get_row_degrees(hyperedges) - 1)[rows]
    if not neighbour_counts.any():
        return Homophily(None, None, None)
    counts = (_count_agreeing_neighbours(hyperedges, labels), neighbour_counts)
    return Homophily(
        edge=float(counts[0].sum() / neighbour_counts.sum()),
        node=float(np.nanmean(_divide_by_group(hyperedges.indices, *counts, hyperedges.shape[1]))),
        hypergraph=float(np.nanmean(_divide_by_group(rows, *counts, hyperedges.shape[0]))),
    )


def compute_user_homophily(interactions: sp.csr_array, categories: sp.csr_array) -> np.ndarray:
    """Return each user's fraction of item pairs that share a category, or NaN with fewer than two items."""
    users = get_row_indices(interactions)
    agreeing_counts = _count_agreeing_neighbours(interactions, categories)
    neighbour_counts = (get_row_degrees(interactions) - 1)[users]
    return _divide_by_group(users, agreeing_counts, neighbour_counts, interactions.shape[0])


def _divide_by_group(
    groups: np.ndarray, numerators: np.ndarray, denominators: np.ndarray, group_count: int
) -> np.ndarray:
    """Return each group's sum of `numerators` over its sum of `denominators`, or NaN where that is 0."""
    sums, totals = (np.bincount(groups, values, group_count) for values in (numerators, denominators))
    return np.divide(sums, totals, out=np.full(group_count, np.nan), where=totals > 0)


def _count_agreeing_neighbours(hyperedges: sp.csr_array, labels: sp.csr_array) -> np.ndarray:
    """Return, for each stored entry, how many other nodes of its hyperedge agree with its node."""
    if not hyperedges.nnz or not labels.nnz:
        return np.zeros(hyperedges.nnz)
    # A hyperedge's nodes with equal label sets form one group, so single labels take linear time.
    representatives = _find_representatives(labels)
    node_count = hyperedges.shape[1]
    keys = get_row_indices(hyperedges) * node_count + representatives[hyperedges.indices]
    groups, group_of_entry, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    group_labels = labels[groups % node_count]

    # With a column for each (hyperedge, label), only the groups of one hyperedge overlap.
    keys = (groups // node_count)[get_row_indices(group_labels)] * labels.shape[1] + group_labels.indices
    column_keys, columns = np.unique(keys, return_inverse=True)
    shape = (len(groups), len(column_keys))
    incidence = sp.csr_array((np.ones(len(keys), bool), columns, group_labels.indptr), shape)
    transposed = incidence.T.tocsr()

    # A sparse product's setup is linear in its column count, so a block is never smaller than that.
    cumulative_pairs = np.cumsum(incidence @ get_row_degrees(transposed).astype(np.int64))
    block_starts = np.flatnonzero(np.diff(cumulative_pairs // max(PAIRS_PER_BLOCK, len(groups)))) + 1
    blocks = pairwise([0, *block_starts, len(groups)])
    counts = np.concatenate([(incidence[start:end] @ transposed) @ group_sizes for start, end in blocks])
    return (counts - (get_row_degrees(incidence) > 0))[group_of_entry]


def _find_representatives(labels: sp.csr_array) -> np.ndarray:
    """Return, for each node, the first node that has the same label set."""
    first_nodes: dict[bytes, int] = {}
    label_sets = (labels.indices[start:end].tobytes() for start, end in pairwise(labels.indptr))
    return np.array([first_nodes.setdefault(label_set, node) for node, label_set in enumerate(label_sets)])

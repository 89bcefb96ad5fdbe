"""Similarities of items by their content: title words, categories and feature vectors."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.features import compute_content_vectors, normalize_rows, select_side
from recbole_h2o.data.graphs import build_binary_matrix, get_column_degrees, get_row_degrees, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.ops.neighbours import rank_top_k, replace_values, sample_row_entries, split_row_blocks
from recbole_h2o.ops.row_products import score_rows

_MAX_ITEMS_PER_TERM = 500
_MAX_DENSE_NEIGHBOURS = 2000
_MAX_COMPARED_ITEMS = 10_000  # for each item. With more candidates, feature neighbours are approximate.
_SAMPLES_PER_CLUSTER, _K_MEANS_ITERATIONS = 32, 5
_RIDGE_PENALTY = 0.2


def _compute_tf_idf(data: PreparedData) -> sp.csr_array:
    """Return the TF-IDF matrix of served items x terms. The terms are title words and categories.

    It equals scikit-learn's, whose import would take a fifth of a short command.
    """
    terms = [
        [*re.findall(r"\w+", title.lower()), *(f"category {name}" for name in categories)]
        for title, categories in zip(data.served_titles, data.served_categories, strict=True)
    ]
    terms[0] = ["the padding"]  # The vocabulary must not be empty.
    vocabulary: dict[str, int] = {}
    columns = [vocabulary.setdefault(term, len(vocabulary)) for row in terms for term in row]
    counts = sp.csr_array((np.ones(len(columns), np.float32), columns, np.cumsum([0, *map(len, terms)])))
    counts.sum_duplicates()
    document_counts = get_column_degrees(counts).astype(np.float32)
    values = counts.data * (np.log((len(terms) + 1) / (document_counts + 1)) + 1)[counts.indices]
    rows = get_row_indices(counts)
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    # The sample of a frequent term's items depends on the columns' order, which is alphabetical.
    sorted_columns = np.argsort([vocabulary[term] for term in sorted(vocabulary)])
    structure = sorted_columns[counts.indices].astype(np.int32), counts.indptr.astype(np.int32)
    return sp.csr_array((values, *structure), counts.shape)


def _compute_unit_vectors(data: PreparedData) -> tuple[sp.csr_array, np.ndarray]:
    """Return the sparse columns (terms) and the dense columns (features) of each served item's vector."""
    terms = _compute_tf_idf(data)
    is_trained = np.pad(get_column_degrees(data.splits["train"]) > 0, (0, terms.shape[0] - len(data.items)))
    features = compute_content_vectors(select_side(data.features, "item"), is_trained)
    if not features.size:
        return terms, features
    norms = np.sqrt(terms.power(2).sum(axis=1) + np.vecdot(features, features)).clip(min=1e-12)
    return replace_values(terms, terms.data / norms[get_row_indices(terms)]), features / norms[:, None]


class _Clusters(NamedTuple):
    centroids: np.ndarray  # (clusters, columns), with unit rows
    members: list[np.ndarray]  # each cluster's row indices, shuffled so that a prefix favours no id


def _cluster_vectors(vectors: np.ndarray) -> _Clusters:
    """Divide the n non-zero `vectors` into sqrt(n) clusters, by spherical k-means on a fixed sample."""
    rows = np.random.RandomState(0).permutation(np.flatnonzero(vectors.any(axis=1)))
    cluster_count = math.isqrt(len(rows)) + 1
    sample = vectors[rows[: _SAMPLES_PER_CLUSTER * cluster_count]]
    centroids = normalize_rows(sample[:cluster_count])
    for _ in range(_K_MEANS_ITERATIONS):
        labels = (sample @ centroids.T).argmax(axis=1)
        membership = build_binary_matrix(labels, np.arange(len(sample)), (len(centroids), len(sample)))
        centroids = normalize_rows(membership @ sample)
    chunks = np.array_split(rows, cluster_count)
    labels = np.concatenate([(vectors[chunk] @ centroids.T).argmax(axis=1) for chunk in chunks])
    return _Clusters(centroids, [rows[labels == label] for label in range(len(centroids))])


class ContentSimilarity:
    """Cosines from any served item to those in the (served items,) mask `is_candidate`."""

    def __init__(self, data: PreparedData, is_candidate: np.ndarray) -> None:
        self._terms, self._features = data.graphs.get_or_compute(
            "content", lambda: _compute_unit_vectors(data)
        )
        inverted_index = sp.csr_array(self._terms * is_candidate[:, None]).T.tocsr()
        inverted_index.eliminate_zeros()
        self._inverted_index = sample_row_entries(inverted_index, _MAX_ITEMS_PER_TERM)
        self._candidates = np.flatnonzero(is_candidate)
        self._clusters: _Clusters | None = None
        if self._features.size and len(self._candidates) > _MAX_COMPARED_ITEMS:
            self._clusters = data.graphs.get_or_compute("clusters", lambda: _cluster_vectors(self._features))
            self._members = [members[is_candidate[members]] for members in self._clusters.members]
            self._member_counts = np.array([len(members) for members in self._members])

    def iter_blocks(
        self, items: np.ndarray, min_count: int = _MAX_DENSE_NEIGHBOURS
    ) -> Iterator[sp.csr_array]:
        """Yield the cosines of `items` x served items in blocks of rows. An item's cosine to itself is 0.

        With features, few cosines are 0, so a row keeps only its `min_count` largest and their ties.
        """
        terms = self._terms[items]
        entry_counts = terms.sign() @ get_row_degrees(self._inverted_index)
        for block in split_row_blocks(entry_counts + _MAX_COMPARED_ITEMS * bool(self._features.size)):
            cosines = terms[block] @ self._inverted_index
            if self._features.size:
                cosines = self._add_feature_products(cosines, items[block], min_count + 1)  # with the item
            cosines.data[cosines.indices == items[block][get_row_indices(cosines)]] = 0
            yield cosines

    def _add_feature_products(self, term_cosines: sp.csr_array, items: np.ndarray, k: int) -> sp.csr_array:
        """Return the `k` largest cosines of each of `items`, among its term matches and nearby candidates."""
        row_columns, row_values = [], []
        for item, (start, end) in zip(items, pairwise(term_cosines.indptr), strict=True):
            vector, term_matches = self._features[item], term_cosines.indices[start:end]
            columns = np.sort(np.r_[term_matches, self._find_nearby_candidates(vector)])
            columns = columns[np.diff(columns, prepend=-1) > 0]
            values = score_rows(vector[None, None], self._features, columns[None]).ravel()
            values[np.searchsorted(columns, term_matches)] += term_cosines.data[start:end]
            threshold = np.partition(values, -k)[-k] if len(values) > k else 0
            is_selected = (values >= threshold) & (values > 0)
            row_columns.append(columns[is_selected])
            row_values.append(values[is_selected])
        row_starts = np.cumsum([0, *map(len, row_columns)])
        return sp.csr_array((np.hstack(row_values), np.hstack(row_columns), row_starts), term_cosines.shape)

    def _find_nearby_candidates(self, vector: np.ndarray) -> np.ndarray:
        """Return at most `_MAX_COMPARED_ITEMS` candidates, from the clusters that are nearest to `vector`."""
        if self._clusters is None:
            return self._candidates
        order = np.argsort(-self._clusters.centroids @ vector, kind="stable")
        cluster_count = 1 + np.searchsorted(self._member_counts[order].cumsum(), _MAX_COMPARED_ITEMS)
        return np.concatenate([self._members[index] for index in order[:cluster_count]])[:_MAX_COMPARED_ITEMS]

    def find_neighbours(self, items: np.ndarray, k: int) -> sp.csr_array:
        """Return `items` x served items, with each row's `k` largest positive cosines."""
        return sp.vstack([rank_top_k(cosines, k) for cosines in self.iter_blocks(items, k)], format="csr")

    def regress_on_neighbours(self, items: np.ndarray, k: int) -> sp.csr_array:
        """Return `items` x served items: the weights of a kernel ridge regression on the `k` neighbours.

        Unlike a weighted mean, it does not count a group of near-duplicate neighbours many times.
        """
        weights = self.find_neighbours(items, k)
        for item, start, end in zip(items, weights.indptr, weights.indptr[1:], strict=False):
            rows = np.r_[item, weights.indices[start:end]]
            terms, features = self._terms[rows], self._features[rows]
            cosines = terms @ terms.T + features @ features.T
            kernel = (cosines + cosines**2) / 2
            system = kernel[1:, 1:] + _RIDGE_PENALTY * np.eye(end - start)
            weights.data[start:end] = np.linalg.solve(system, kernel[0, 1:])
        return weights

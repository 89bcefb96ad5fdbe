"""Numeric features of users or items, and their scale-free forms."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_MAX_Z_SCORE = 4
_MAX_QUANTILE_COLUMNS = 32  # A wider field is an embedding, whose columns have no heavy tails.
_MAX_COMPONENTS = 128
_FULL_WEIGHT_COLUMNS = 64  # A narrower field, such as a price, says less about similarity.


class Feature(NamedTuple):
    """One `float` or `float_seq` field, with one row for each user or item index."""

    values: np.ndarray  # (rows, columns) float32, as given; 0 in a row that is missing
    is_present: np.ndarray  # (rows,)

    def select_rows(self, rows: np.ndarray | slice) -> "Feature":
        return Feature(self.values[rows], self.is_present[rows])

    def standardize(self, is_trained: np.ndarray) -> np.ndarray:
        """Return z-scores with the statistics of the `is_trained` rows, and 0 in a row that is missing."""
        reference = self.values[is_trained & self.is_present]
        if not len(reference):
            return np.zeros_like(self.values)
        means, deviations = reference.mean(axis=0, dtype=float), reference.std(axis=0, dtype=float)
        scales = np.divide(1, deviations, out=np.zeros_like(means), where=np.ptp(reference, axis=0) > 0)
        return ((self.values - means) * scales * self.is_present[:, None]).astype(np.float32)


def select_side(features: dict[str, Feature], side: str) -> list[Feature]:
    """Return the features of `side`, "user" or "item". Their names are `SIDE.FIELD`."""
    return [feature for name, feature in features.items() if name.startswith(f"{side}.")]


def compute_content_vectors(features: Iterable[Feature], is_trained: np.ndarray) -> np.ndarray:
    """Return one vector for each row, whose cosines do not depend on any column's unit or origin.

    Each field gives a block whose squared norm is its weight, at most 1. A missing row's block is 0.
    Statistics come from the `is_trained` rows only, so that a held-out item changes no other vector.
    """
    blocks = [np.zeros((len(is_trained), 0), dtype=np.float32)]
    for feature in features:
        is_reference, column_count = is_trained & feature.is_present, feature.values.shape[1]
        if not is_reference.any():
            continue
        if column_count <= _MAX_QUANTILE_COLUMNS:
            columns = _encode_quantiles(feature.values, is_reference)
        else:
            columns = feature.standardize(is_trained).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        vectors = normalize_rows(_whiten_partly(columns, is_reference)) * feature.is_present[:, None]
        blocks.append(vectors * min(column_count / _FULL_WEIGHT_COLUMNS, 1) ** 0.25)
    return np.hstack(blocks)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with unit rows, along the last axis. A zero row stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _encode_quantiles(values: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Map each column's quantiles to a half circle: a cosine of z-scores in one column is only a sign."""
    reference = np.sort(values[is_reference], axis=0)
    ranks = [
        np.searchsorted(sorted_column, column) + np.searchsorted(sorted_column, column, side="right")
        for sorted_column, column in zip(reference.T, values.T, strict=True)
    ]
    angles = np.pi * np.stack(ranks, axis=1) / (2 * len(reference))
    return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)


def _whiten_partly(columns: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Return the leading principal components, each divided by the square root of its deviation."""
    centered = columns - columns[is_reference].mean(axis=0, dtype=float).astype(np.float32)
    reference = centered[is_reference]
    variances, components = np.linalg.eigh((reference.T @ reference).astype(float))
    selected = np.flatnonzero(variances > 1e-5 * variances[-1])[-_MAX_COMPONENTS:]
    return centered @ (components[:, selected] * variances[selected] ** -0.25).astype(np.float32)

"""Robustness settings: seeded noise in the training interactions and in the links.

With one seed, the pairs that a smaller fraction adds or drops are among those of a larger fraction.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import AbsentColumnSampler, build_binary_matrix, get_row_indices
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import TRAIN, decode_pairs, encode_pairs
from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings

PERTURBATION_KEYS = ("drop_interactions", "add_interactions", "drop_links", "add_links")


def perturb_data(data: PreparedData, settings: Settings) -> PreparedData:
    """Apply the PERTURBATION_KEYS of `settings`. Targets and negatives do not change."""
    # RandomState's stream is frozen, and each key has its own, so that it does not depend on the others.
    rngs = {
        key: np.random.RandomState([settings["perturbation_seed"] or 0, index])
        for index, key in enumerate(PERTURBATION_KEYS)
    }
    if settings["drop_interactions"] or settings["add_interactions"]:
        data = _perturb_interactions(data, settings, rngs)
    if settings["drop_links"] or settings["add_links"]:
        data = _perturb_links(data, settings, rngs)
    return data


def _perturb_interactions(
    data: PreparedData, settings: Settings, rngs: dict[str, np.random.RandomState]
) -> PreparedData:
    if data.ratings is not None:
        raise UserError("add_interactions and drop_interactions cannot go with inter_matrix_type=rating.")
    train, table = data.splits["train"], data.event_table
    dropped_keys = _sample_keys(_encode_entries(train), settings, "drop_interactions", rngs)
    if len(dropped_keys) == train.nnz:
        raise UserError(f"drop_interactions={settings['drop_interactions']} leaves nothing to train on.")
    is_dropped = np.isin(encode_pairs(table.users, table.items), dropped_keys)
    # A held-out repeat stays if it is a target. Otherwise it would become its pair's first event.
    is_dropped &= (table.columns["splits"] == TRAIN) | data.exclude_seen

    # An added event copies the user, timestamp, order and weight of a training interaction.
    templates = table.select_interactions()
    templates = templates[templates.columns["splits"] == TRAIN]
    indices, added_keys = _sample_absent_keys(
        templates.users, data.get_all_interactions(), settings, "add_interactions", rngs
    )
    added = replace(templates[indices], items=decode_pairs(added_keys)[1])
    return replace(
        data.with_event_table(EventTable.concatenate([table[~is_dropped], added])),
        dropped_pairs=_build_matrix(dropped_keys, train.shape),
        added_pairs=_build_matrix(added_keys, train.shape),
        notes=[*data.notes, _describe_change(len(dropped_keys), len(added_keys), "training interactions")],
    )


def _perturb_links(
    data: PreparedData, settings: Settings, rngs: dict[str, np.random.RandomState]
) -> PreparedData:
    """Symmetric links stay symmetric: the two directions of a link are added or dropped together."""
    if not data.links.nnz:
        raise UserError(f"add_links and drop_links need links, and {data.name} has none in training.")
    shape, is_symmetric = data.links.shape, not (data.links != data.links.T).nnz
    keys = _encode_entries(sp.triu(data.links, format="csr") if is_symmetric else data.links)
    # A link that is dated in a held-out window is never added, and nor is a self-link.
    excluded = data.with_side_information_of().links + sp.diags_array(np.sign(np.arange(shape[0]) * 1.0))
    sources = get_row_indices(data.links)
    dropped_keys = _sample_keys(keys, settings, "drop_links", rngs)
    _, added_keys = _sample_absent_keys(sources, excluded, settings, "add_links", rngs, is_symmetric)
    dropped, added = _build_matrix(dropped_keys, shape), _build_matrix(added_keys, shape)
    if is_symmetric:
        dropped, added = dropped.maximum(dropped.T), added.maximum(added.T)

    def perturb_matrix(links: sp.csr_array) -> sp.csr_array:
        return sp.csr_array(links - dropped + added).sorted_indices()

    return replace(
        data,
        links=perturb_matrix(data.links),
        later_side_information={
            name: version._replace(links=perturb_matrix(version.links))
            for name, version in data.later_side_information.items()
        },
        notes=[*data.notes, _describe_change(dropped.nnz, added.nnz, "links")],
        _cache={},
    )


def _sample_keys(
    keys: np.ndarray, settings: Settings, setting: str, rngs: dict[str, np.random.RandomState]
) -> np.ndarray:
    return rngs[setting].permutation(keys)[: round((settings[setting] or 0) * len(keys))]


def _sample_absent_keys(
    rows: np.ndarray,
    excluded: sp.csr_array,
    settings: Settings,
    setting: str,
    rngs: dict[str, np.random.RandomState],
    is_symmetric: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `rows`, and for each a distinct pair of its row and a column outside `excluded`.

    The count is the fraction `setting` of `rows`. With `is_symmetric`, a pair and its reverse are one.
    """
    sampler, rng = AbsentColumnSampler(excluded.sorted_indices()), rngs[setting]
    count = round((settings[setting] or 0) * len(rows) / (1 + is_symmetric))
    if count * (1 + is_symmetric) > sampler.absent_counts[np.unique(rows)].sum():
        raise UserError(f"{setting}={settings[setting]} needs {count:,} new pairs, and there are fewer.")
    indices = keys = np.empty(0, np.int64)
    while len(keys) < count:
        drawn, fractions = rng.randint(len(rows), size=len(rows)), rng.random_sample(len(rows))
        ranks = (fractions * sampler.absent_counts[rows[drawn]]).astype(np.int64)
        pairs = np.stack([rows[drawn], sampler.select_by_rank(rows[drawn], ranks)])
        has_column = sampler.absent_counts[rows[drawn]] > 0
        indices = np.r_[indices, drawn[has_column]]
        keys = np.r_[keys, encode_pairs(*(np.sort(pairs, axis=0) if is_symmetric else pairs))[has_column]]
        first_positions = np.sort(np.unique(keys, return_index=True)[1])
        indices, keys = indices[first_positions], keys[first_positions]
    return indices[:count], keys[:count]


def _encode_entries(matrix: sp.csr_array) -> np.ndarray:
    return encode_pairs(get_row_indices(matrix), matrix.indices)


def _build_matrix(keys: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    return build_binary_matrix(*decode_pairs(keys), shape)


def _describe_change(dropped_count: int, added_count: int, name: str) -> str:
    return f"The robustness settings dropped {dropped_count:,} {name} and added {added_count:,} random ones."

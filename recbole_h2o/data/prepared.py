"""A dataset in memory with its split and negatives fixed, and its stored form."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from recbole_h2o.data.events import COLUMN_DTYPES, EventTable
from recbole_h2o.data.features import Feature, select_side
from recbole_h2o.data.graphs import CATEGORIES, Graphs, Relation, build_binary_matrix, get_row_indices
from recbole_h2o.data.orders import compute_minimums, is_last_order_split
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST, VALID
from recbole_h2o.data.windows import compute_windows, describe_task
from recbole_h2o.storage.arrays import load_arrays, make_corrupt_file_error, save_arrays
from recbole_h2o.storage.files import check_format_version
from recbole_h2o.storage.migrations.run_data import FORMAT_VERSION, migrate_run_data
from recbole_h2o.storage.results import Window

PADDING = "[PAD]"
_JSON_FIELDS = (
    *("name", "users", "items", "ranks_new_items", "recipe", "undated_side_information"),
    *("exclude_seen", "event_weights"),
)
_OPTIONAL_JSON_FIELDS = ("product_columns", "rules")
_PERTURBATION_FIELDS = ("dropped_pairs", "added_pairs")
_OPTIONAL_MATRIX_FIELDS = ("seen", *_PERTURBATION_FIELDS)


class ColdItems(NamedTuple):
    """Items that have metadata and no interaction. No model is trained or evaluated with them."""

    ids: list[str]
    titles: list[str]
    categories: list[list[str]]


class SideInformation(NamedTuple):
    """The fields of PreparedData that can change over time, as they were at one timestamp."""

    links: sp.csr_array
    relations: dict[str, Relation]
    titles: list[str] | None
    cold_items: ColdItems | None
    features: dict[str, Feature]

    def select_users(self, users: np.ndarray) -> "SideInformation":
        """Return the side information of `users`: sorted indices, the padding included."""
        relations = {
            name: replace(relation, members=relation.members[users]) if relation.side == "user" else relation
            for name, relation in self.relations.items()
        }
        links = sp.csr_array(self.links[users][:, users]).sorted_indices()
        features = _select_feature_rows(self.features, "user", users)
        return self._replace(links=links, relations=relations, features=features)

    def to_json(self) -> dict[str, Any]:
        relations = {name: [relation.side, relation.labels] for name, relation in self.relations.items()}
        features = {"features": list(self.features)} if self.features else {}  # The fingerprint reads this.
        return {"relations": relations, "titles": self.titles, "listed": self.cold_items} | features

    def to_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        matrices = {f"relation.{name}": relation.members for name, relation in self.relations.items()}
        matrices["links"] = self.links
        return {prefix + name: _to_coordinates(matrix) for name, matrix in matrices.items()} | {
            f"{prefix}feature.{name}.{part}": array
            for name, feature in self.features.items()
            for part, array in feature._asdict().items()
        }

    @classmethod
    def from_stored(
        cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray], counts: dict[str, int], prefix: str = ""
    ) -> "SideInformation":
        """Invert `to_json` and `to_arrays`. `counts` has the number of indices for "user" and "item"."""
        relations = {}
        for name, (side, labels) in metadata["relations"].items():
            members = _from_coordinates(arrays[f"{prefix}relation.{name}"], (counts[side], len(labels)))
            relations[name] = Relation(side, members, labels)
        links = _from_coordinates(arrays[f"{prefix}links"], (counts["user"], counts["user"]))
        cold_items = metadata["listed"] and ColdItems(*metadata["listed"])
        features = {
            name: Feature(*(arrays[f"{prefix}feature.{name}.{part}"] for part in Feature._fields))
            for name in metadata.get("features", ())
        }
        return cls(links, relations, metadata["titles"], cold_items, features)


@dataclass
class PreparedData:
    """All the data that a run needs. `splits`, `events` and `graphs` are cached views of `event_table`.

    Index 0 of `users` and `items` is RecBole's padding, and the other ids are sorted. Under a temporal split,
    `links`, `relations`, `titles` and `cold_items` hold what is undated or precedes the held-out windows.
    """

    name: str
    users: list[str]
    items: list[str]
    event_table: EventTable  # It has timestamps only if models may use them.
    links: sp.csr_array
    relations: dict[str, Relation]
    negatives: dict[str, np.ndarray]  # sampled split name -> users x negatives, padded with 0
    ratings: np.ndarray | None = None  # in the order of the training matrix's entries
    titles: list[str] | None = None
    seen: sp.csr_array | None = None  # users x items that filters dropped; only serving reads it
    notes: list[str] = field(default_factory=list)  # what loading dropped or chose, for the user
    repeats_across_splits: int = 0  # stored valid and test pairs that an earlier split also has
    cold_items: ColdItems | None = None  # only serving reads it
    ranks_new_items: bool = False  # whether items with no training interaction are scored from their metadata
    recipe: dict[str, Any] | None = None  # the arguments of `convert`; only a refresh reads them
    undated_side_information: list[str] = field(default_factory=list)  # empty unless the split is temporal
    # held-out split name -> the side information at the end of its window, if it changed in that window
    later_side_information: dict[str, SideInformation] = field(default_factory=dict)
    exclude_seen: bool = True  # if false, a user's earlier items are candidates and targets too
    event_weights: dict[str, float] = field(default_factory=dict)  # by event type name, the target first
    # users x items: what the robustness settings changed in the training split. Both or neither are set.
    dropped_pairs: sp.csr_array | None = None
    added_pairs: sp.csr_array | None = None
    product_columns: dict[str, list] = field(default_factory=dict)  # name -> a cell for each served item
    rules: dict[str, Any] | None = None  # the setting: evaluation applies it, and so does serving by default
    features: dict[str, Feature] = field(default_factory=dict)  # An item's rows follow `served_items`.
    _cache: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def splits(self) -> dict[str, sp.csr_array]:
        """The users x items matrix of each split name. A pair is only in that of its earliest split."""
        return self.event_table.get_split_matrices((len(self.users), len(self.items)))

    @property
    def events(self) -> dict[str, EventTable] | None:
        """The target events of each split name, repeats included, or None if they have no timestamps."""
        return None if self.event_table.timestamps is None else self.event_table.targets_by_split

    @property
    def graphs(self) -> Graphs:
        events = self.events["train"] if self.events else None
        return Graphs(
            self.splits["train"],
            self.links,
            self.relations,
            self._cache,
            events,
            self.event_table.training_split,
            self.event_weights,
            self.exclude_seen,
            self.is_last_order_split,
            features=_select_feature_rows(self.features, "item", slice(len(self.items))),
            user_ids=self.users,
            item_ids=self.items,
        )

    @property
    def available_inputs(self) -> list[str]:
        """The names of the inputs that the data has besides interactions."""
        columns = self.event_table.columns
        return [
            *["links"] * bool(self.links.nnz),
            *["categories"] * bool(self.graphs.categories.nnz),
            *(f"{side}_features" for side in ("item", "user") if select_side(self.features, side)),
            *(name for name in ("timestamps", "orders", "weights", "event_types") if name in columns),
            *["sequences"] * ("positions" in columns),
        ]

    @cached_property
    def is_last_order_split(self) -> bool:
        """Whether each user's targets in a held-out split are one order, which follows the earlier ones."""
        if self.event_table.timestamps is None or self.event_table.orders is None:
            return False
        events = self.event_table.select_targets()
        return is_last_order_split(events.users, events.times, events.order_indices, events.columns["splits"])

    def describe_task(self) -> list[str]:
        return describe_task(self.exclude_seen, self.is_last_order_split)

    @property
    def side_information(self) -> SideInformation:
        return SideInformation(self.links, self.relations, self.titles, self.cold_items, self.features)

    @cached_property
    def windows(self) -> list[Window]:
        """The time window of each split. Empty unless the split is temporal."""
        if not self.events:
            return []
        interactions = self.event_table.select_interactions()
        return compute_windows(interactions.users, interactions.times, interactions.columns["splits"])

    @property
    def served_items(self) -> list[str]:
        """`items`, followed by the ids of `cold_items`."""
        return [*self.items, *self.cold_items.ids] if self.cold_items else self.items

    @property
    def served_titles(self) -> list[str]:
        """The title of each of `served_items`."""
        return [
            *(self.titles or [""] * len(self.items)),
            *(self.cold_items.titles if self.cold_items else ()),
        ]

    @property
    def served_categories(self) -> list[list[str]]:
        """The categories of each of `served_items`."""
        relation = self.relations.get(CATEGORIES)
        categories = relation.list_labels() if relation else [[] for _ in self.items]
        return [*categories, *(self.cold_items.categories if self.cold_items else ())]

    def get_history_before(self, split_name: str) -> sp.csr_array:
        """Return the interactions of the splits before `split_name`, as without the robustness settings."""
        history = self.splits["train"]
        if split_name == "test":
            history = history + self.splits["valid"]
        if self.dropped_pairs is None:
            return history
        return (history - self.added_pairs + self.dropped_pairs).sign()

    def get_sequences(self, last_split: int, end_timestamp: float = np.inf) -> Sequences:
        """Return each user's items in the splits up to `last_split` that precede `end_timestamp`."""

        def build_sequences() -> Sequences:
            events = self.event_table[self.event_table.columns["splits"] <= last_split]
            return Sequences.from_events(
                events[events.times < end_timestamp] if is_cut else events, len(self.users)
            )

        is_cut = end_timestamp < np.inf and end_timestamp <= self.graphs.get_or_compute(
            "last timestamp", self.event_table.times.max
        )
        if is_cut:  # Not cached, since each request can have another timestamp.
            return build_sequences()
        return self.graphs.get_or_compute(("sequences", last_split), build_sequences)

    def get_targets(self, split_name: str) -> sp.csr_array:
        """Return the pairs to predict for `split_name`. Unless `exclude_seen`, they include repeats."""
        if self.exclude_seen:
            return self.splits[split_name]
        events = self.event_table.targets_by_split[split_name]
        return build_binary_matrix(events.users, events.items, (len(self.users), len(self.items)))

    def get_repeat_targets(self, split_name: str) -> sp.csr_array:
        """Return the targets of the held-out `split_name` that their user has in an earlier split."""
        return self.get_targets(split_name).multiply(self.get_history_before(split_name))

    def get_excluded_pairs(self, split_name: str) -> sp.csr_array:
        """Return the pairs that are masked when ranking for `split_name`."""
        if not self.exclude_seen:
            return sp.csr_array((len(self.users), len(self.items)), dtype=np.float32)
        history = self.get_history_before(split_name)
        # Unmasked, `added_pairs` would fill the lists of any model that scores its training pairs highly.
        return history if self.added_pairs is None else (history + self.added_pairs).sign()

    def get_query_timestamps(self, split_name: str) -> np.ndarray | None:
        """Return the timestamp of each user's order in the held-out `split_name`, or NaN if there is none.

        Unless `is_last_order_split`, return None: all queries then follow the last training event.
        """
        if not self.is_last_order_split:
            return None
        events = self.event_table.targets_by_split[split_name]
        timestamps = compute_minimums(events.users, events.times, len(self.users))
        return np.where(np.isinf(timestamps), np.nan, timestamps)

    def get_all_interactions(self) -> sp.csr_array:
        return (self.get_history_before("test") + self.splits["test"]).sign()

    def get_seen_pairs(self) -> sp.csr_array:
        """Return the pairs that are never recommended: all interactions, and `seen`."""
        return self.get_all_interactions() if self.seen is None else self.get_all_interactions() + self.seen

    def with_event_table(self, event_table: EventTable) -> "PreparedData":
        return replace(self, event_table=event_table, _cache={})

    def without_timestamps(self) -> "PreparedData":
        """Return the data with one event for each pair, and no timestamps."""
        return self.with_event_table(replace(self.event_table.select_interactions(), timestamps=None))

    def without_positions(self) -> "PreparedData":
        """Return the data without the order that `event_table.positions` holds."""
        if self.event_table.positions is None:
            return self
        return self.with_event_table(
            EventTable.from_columns(**replace(self.event_table, positions=None).columns)
        )

    def with_side_information_of(self, split_names: tuple[str, ...] = SPLIT_NAMES) -> "PreparedData":
        """Return the data with the side information that is dated in the windows of `split_names`."""
        later = dict(self.later_side_information)
        versions = [later.pop(name) for name in split_names if name in later]
        if not versions:
            return self
        return replace(self, **versions[-1]._asdict(), later_side_information=later, _cache={})

    def with_validation_in_training(self) -> "PreparedData":
        return self._merge_into_training(VALID)

    def with_all_splits_in_training(self) -> "PreparedData":
        return self._merge_into_training(TEST)

    def _merge_into_training(self, last_split: int) -> "PreparedData":
        data = self.with_side_information_of(SPLIT_NAMES[: last_split + 1])
        return data.with_event_table(self.event_table.merge_into_training(last_split))

    def select_users(self, users: np.ndarray) -> "PreparedData":
        """Return the data of `users`, which are sorted indices without the padding. All items are kept."""
        indices = np.r_[0, users]
        is_selected_interaction = np.isin(get_row_indices(self.splits["train"]), users)
        return replace(
            self.with_event_table(self.event_table.select_users(indices)),
            users=[self.users[user] for user in indices],
            **self.side_information.select_users(indices)._asdict(),
            later_side_information={
                name: version.select_users(indices) for name, version in self.later_side_information.items()
            },
            negatives={name: items[indices] for name, items in self.negatives.items()},
            ratings=None if self.ratings is None else self.ratings[is_selected_interaction],
            **{name: matrix[indices] for name, matrix in self._get_matrices(_OPTIONAL_MATRIX_FIELDS).items()},
            notes=[],
        )

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of everything that a model or the evaluator sees.

        Stored runs are matched by it, so the names and layouts of the hashed arrays must not change.
        """
        labels = {name: relation.labels for name, relation in self.relations.items()}
        metadata: list[Any] = [self.users, self.items, labels, *[self.titles] * self.ranks_new_items]
        metadata += [version.to_json() for version in self.later_side_information.values()]
        has_event_columns = bool(
            self.event_table.columns.keys() & {"orders", "event_types", "weights", "positions"}
        )
        if has_event_columns or not self.exclude_seen:
            metadata += [self.exclude_seen, self.event_weights]
        if self.rules:
            metadata += [self.rules, self.product_columns]
        matrices = self.splits | self._get_matrices(_PERTURBATION_FIELDS)
        arrays = {name: _to_coordinates(matrix) for name, matrix in matrices.items()}
        for name, events in (self.events or {}).items():
            arrays |= {
                f"events.{name}": np.stack([events.users, events.items]),
                f"times.{name}": events.times,
            }
        if has_event_columns or not self.exclude_seen:
            arrays |= self._get_event_arrays()
        digest = hashlib.sha256(json.dumps(metadata).encode())
        for name, array in sorted((arrays | self._get_auxiliary_arrays()).items()):
            digest.update(f"{name}{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        """Write the data to the safetensors file `path`, without `notes` and `repeats_across_splits`."""
        metadata = {name: getattr(self, name) for name in _JSON_FIELDS} | self.side_information.to_json()
        metadata |= {name: value for name in _OPTIONAL_JSON_FIELDS if (value := getattr(self, name))}
        metadata["later"] = {name: version.to_json() for name, version in self.later_side_information.items()}
        metadata["format_version"] = FORMAT_VERSION
        arrays = self._get_event_arrays() | self._get_auxiliary_arrays()
        # The JSON is a tensor, because safetensors limits its header to 100 MB.
        arrays["text"] = np.frombuffer(json.dumps(metadata).encode(), dtype=np.uint8)
        for name, matrix in self._get_matrices(_OPTIONAL_MATRIX_FIELDS).items():
            arrays[name] = _to_coordinates(matrix)
        save_arrays(path, arrays)

    @classmethod
    def load(cls, path: Path) -> "PreparedData":
        """Read what `save` of this or an earlier release wrote to `path`."""
        arrays = load_arrays(path)
        try:
            metadata = json.loads(arrays["text"].tobytes())
        except (KeyError, ValueError):
            raise make_corrupt_file_error(path) from None
        check_format_version(path, metadata.get("format_version"), FORMAT_VERSION)
        try:
            return cls._from_stored(*migrate_run_data(metadata, arrays))
        except (KeyError, ValueError):
            raise make_corrupt_file_error(path) from None

    @classmethod
    def _from_stored(cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> "PreparedData":
        counts = {"user": len(metadata["users"]), "item": len(metadata["items"])}
        for side, count in counts.items():
            indices = arrays[f"events.{side}s"]  # scipy does not check those of a CSR matrix.
            if indices.min(initial=0) < 0 or indices.max(initial=0) >= count:
                raise ValueError(f"A {side} index of the event table is out of range.")
        shape = (counts["user"], counts["item"])
        return cls(
            **{name: metadata[name] for name in _JSON_FIELDS},
            **{name: metadata[name] for name in _OPTIONAL_JSON_FIELDS if name in metadata},
            event_table=EventTable(**_select_prefixed(arrays, "events", tuple(COLUMN_DTYPES))),
            **SideInformation.from_stored(metadata, arrays, counts)._asdict(),
            later_side_information={
                name: SideInformation.from_stored(version, arrays, counts, f"later.{name}.")
                for name, version in metadata["later"].items()
            },
            negatives=_select_prefixed(arrays, "negatives", SPLIT_NAMES),
            ratings=arrays.get("ratings"),
            **{
                name: _from_coordinates(arrays[name], shape)
                for name in _OPTIONAL_MATRIX_FIELDS
                if name in arrays
            },
        )

    def _get_matrices(self, names: tuple[str, ...]) -> dict[str, sp.csr_array]:
        return {name: matrix for name in names if (matrix := getattr(self, name)) is not None}

    def _get_event_arrays(self) -> dict[str, np.ndarray]:
        return {f"events.{name}": column for name, column in self.event_table.columns.items()}

    def _get_auxiliary_arrays(self) -> dict[str, np.ndarray]:
        """Return the side information, the negatives and the ratings, under their stored names."""
        arrays = self.side_information.to_arrays()
        for name, version in self.later_side_information.items():
            arrays |= version.to_arrays(f"later.{name}.")
        arrays |= {f"negatives.{name}": items.astype("<i4") for name, items in self.negatives.items()}
        return arrays | ({} if self.ratings is None else {"ratings": self.ratings.astype("<f4")})


def _select_feature_rows(
    features: dict[str, Feature], side: str, rows: np.ndarray | slice
) -> dict[str, Feature]:
    return {
        name: feature.select_rows(rows) if name.startswith(f"{side}.") else feature
        for name, feature in features.items()
    }


def _select_prefixed(
    arrays: dict[str, np.ndarray], prefix: str, names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    return {name: arrays[f"{prefix}.{name}"] for name in names if f"{prefix}.{name}" in arrays}


def _to_coordinates(matrix: sp.csr_array) -> np.ndarray:
    return np.stack([get_row_indices(matrix), matrix.indices]).astype("<i4")


def _from_coordinates(coordinates: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    rows, columns = coordinates
    return build_binary_matrix(rows, columns, shape)

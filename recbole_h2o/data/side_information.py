"""Loads links, categories, other attributes, titles and features, as they were at the end of each split."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from recbole_h2o.data.atomic_files import AtomicFile, read_atomic_file
from recbole_h2o.data.feature_fields import load_feature
from recbole_h2o.data.filters import match_val_interval
from recbole_h2o.data.graphs import CATEGORIES, Relation, build_binary_matrix
from recbole_h2o.data.prepared import ColdItems, SideInformation
from recbole_h2o.data.splitting import SPLIT_NAMES, TEST
from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import Settings

Side = Literal["user", "item"]
SIDES: tuple[Side, ...] = ("item", "user")
_DEFAULT_FIELDS = {
    "CATEGORY_FIELD": ("categories", "category", "class", "genre", "genres"),
    "TITLE_FIELD": ("title", "movie_title", "item_name", "name"),
}


@dataclass(frozen=True)
class SideFiles:
    """The files of side information, and the ids that their entries are indexed by."""

    settings: Settings
    attribute_files: dict[str, AtomicFile]  # by side
    link_file: AtomicFile | None
    item_versions: dict[str, AtomicFile]  # by split name: replacements for the .item file's dated fields
    user_ids: pd.Index
    item_ids: pd.Index
    cold_item_ids: pd.Index

    def load_versions(self, window_starts: list[float], notes: list[str]) -> dict[str, SideInformation]:
        """Return the side information at the end of each split's window, omitting unchanged versions."""
        complete = self._load_version(self.attribute_files, self.link_file, None, notes)
        if not window_starts:
            return {"train": complete}
        versions = {}
        for split_name, end in zip(SPLIT_NAMES, window_starts, strict=False):
            files = {
                side: _select_before(file, self.settings, end) for side, file in self.attribute_files.items()
            }
            link_file = self.link_file and _select_before(self.link_file, self.settings, end)
            item_version = self.item_versions.get(split_name, self.item_versions.get("train"))
            has_all_attributes = all(files[side] is self.attribute_files[side] for side in files)
            if has_all_attributes and link_file is self.link_file and item_version is None:
                versions[split_name] = complete
                continue
            version = self._load_version(files, link_file, item_version, [])
            # A relation whose labels are all dated later must not affect a model's shape.
            relations = {name: relation for name, relation in version.relations.items() if relation.labels}
            features = {
                name: feature for name, feature in version.features.items() if feature.is_present.any()
            }
            versions[split_name] = version._replace(relations=relations, features=features)
        versions["test"] = complete
        if later_count := complete.links.nnz - versions["train"].links.nnz:
            notes.append(f"{later_count:,} links are dated after the training window, and count from then.")
        for previous, split_name in reversed(list(pairwise(SPLIT_NAMES))):
            if _are_equal(versions[previous], versions[split_name]):
                del versions[split_name]
        return versions

    def find_undated(self, training_version: SideInformation) -> list[str]:
        """Return the names of the side information in `training_version` that has undated entries."""
        settings, files = self.settings, self.attribute_files
        fields = {
            name: ("item", _find_item_field(files, settings, key))
            for name, key in ((CATEGORIES, "CATEGORY_FIELD"), ("titles", "TITLE_FIELD"))
        } | {name: _resolve_relation(name, files) for name in settings["extra_relations"]}
        fields |= self._resolve_features()
        names = []
        link_file = self.link_file
        if link_file and training_version.links.nnz and _parse_timestamps(link_file, settings).isna().any():
            names.append("links")
        for name, (side, field) in fields.items():
            if field is None or (side == "item" and field in self.item_versions.get("train", ())):
                continue
            is_undated = _parse_timestamps(files[side], settings).isna()
            if (is_undated & (files[side].get_text(field, name) != "")).any():
                names.append(name)
        return names

    def _resolve_features(self) -> dict[str, tuple[Side, str]]:
        """Return the side and field of each of `feature_fields`, by its full name, such as item.price."""
        names = self.settings["feature_fields"] or ()  # Earlier releases' runs lack the key.
        resolved = [_resolve_relation(name, self.attribute_files) for name in names]
        return {f"{side}.{field}": (side, field) for side, field in resolved}

    def _load_version(
        self,
        attribute_files: dict[str, AtomicFile],
        link_file: AtomicFile | None,
        item_version: AtomicFile | None,
        notes: list[str],
    ) -> SideInformation:
        settings = self.settings
        category_field = _find_item_field(attribute_files, settings, "CATEGORY_FIELD")
        title_field = _find_item_field(attribute_files, settings, "TITLE_FIELD")

        def get_file(side: str, field: str) -> AtomicFile:
            if side == "item" and item_version and field in item_version:
                return item_version
            return attribute_files[side]

        def load_descriptions(ids: pd.Index) -> tuple[Relation | None, list[str] | None]:
            categories = titles = None
            if category_field:
                file = get_file("item", category_field)
                categories = _load_relation(file, category_field, "item", settings, ids)
            if title_field:
                titles = _load_titles(get_file("item", title_field), title_field, settings, ids)
            return categories, titles

        categories, titles = load_descriptions(self.item_ids)
        relations = {CATEGORIES: categories} if categories else {}
        for name in settings["extra_relations"]:
            side, field = _resolve_relation(name, attribute_files)
            # A field that is named `categories` must not replace the dataset's categories.
            key = f"{side}.{field}" if name == CATEGORIES else name
            ids = self.item_ids if side == "item" else self.user_ids
            relations[key] = _load_relation(get_file(side, field), field, side, settings, ids)
        cold_items = None
        if cold_count := len(self.cold_item_ids):
            cold_categories, cold_titles = load_descriptions(self.cold_item_ids)
            cold_items = ColdItems(
                ids=self.cold_item_ids.tolist(),
                titles=cold_titles[1:] if cold_titles else [""] * cold_count,
                categories=cold_categories.list_labels()[1:] if cold_categories else [[]] * cold_count,
            )
        links = _load_links(link_file, settings, self.user_ids, notes)
        feature_ids = {"user": self.user_ids, "item": self.item_ids.append(self.cold_item_ids)}
        features = {
            name: load_feature(get_file(side, field), field, side, settings, feature_ids[side])
            for name, (side, field) in self._resolve_features().items()
        }
        return SideInformation(links, relations, titles, cold_items, features)


def read_item_versions(directory: Path, settings: Settings) -> dict[str, AtomicFile]:
    """Return, by split name, the dated fields of NAME.item as they were at the end of that split's window."""
    paths = {name: directory / f"{directory.name}.{name}.item" for name in SPLIT_NAMES[:TEST]}
    return {name: read_atomic_file(path, settings) for name, path in paths.items() if path.is_file()}


def find_cold_item_ids(
    attribute_files: dict[str, AtomicFile], settings: Settings, item_ids: pd.Index
) -> pd.Index:
    """Return the sorted ids of the .item file that pass `val_interval` and are not in `item_ids`."""
    if "item" not in attribute_files:
        return item_ids[:0]
    file = attribute_files["item"]
    ids = file.get_ids("item", settings)
    return pd.Index(ids[match_val_interval(file, settings["val_interval"]) & (ids != "")]).difference(
        item_ids
    )


def _parse_timestamps(file: AtomicFile, settings: Settings) -> pd.Series:
    """Return each line's timestamp, or NaN. A TIME_FIELD that is not a float is an ordinary attribute."""
    field = settings["TIME_FIELD"]
    if field in file and file.types[field.lower()] in ("float", ""):
        return file.parse_numbers(field, "TIME_FIELD")
    return pd.Series(np.nan, file.cells.index)


def _select_before(file: AtomicFile, settings: Settings, timestamp: float) -> AtomicFile:
    """Return the lines that are undated or precede `timestamp`: `file` itself if all do."""
    is_later = _parse_timestamps(file, settings) >= timestamp
    return replace(file, cells=file.cells[~is_later]) if is_later.any() else file


def _are_equal(first: SideInformation, second: SideInformation) -> bool:
    return first is second or (
        first.to_json() == second.to_json()
        and all(map(np.array_equal, first.to_arrays().values(), second.to_arrays().values()))
    )


def _load_links(
    file: AtomicFile | None, settings: Settings, user_ids: pd.Index, notes: list[str]
) -> sp.csr_array:
    shape = (len(user_ids) + 1, len(user_ids) + 1)
    if file is None:
        return sp.csr_array(shape, dtype=np.float32)
    sources, targets = (
        user_ids.get_indexer(file.get_ids(side, settings)) + 1 for side in ("net_source", "net_target")
    )
    is_valid = (sources > 0) & (targets > 0) & (sources != targets)
    if not is_valid.all():
        notes.append(f"Dropped {(~is_valid).sum():,} links to oneself or to a user with no interactions.")
    links = build_binary_matrix(sources[is_valid], targets[is_valid], shape)
    return sp.csr_array(links.maximum(links.T)) if settings["undirected_net"] else links


def _resolve_relation(name: str, attribute_files: dict[str, AtomicFile]) -> tuple[Side, str]:
    """Return the side and field of `name`, an entry of `extra_relations` such as `city` or `user.city`."""
    sides = [side for side in SIDES if side in attribute_files]
    fields = {side: name.removeprefix(f"{side}.") for side in sides}
    matches = [(side, field) for side, field in fields.items() if field in attribute_files[side]]
    if len(matches) > 1:
        raise UserError(f"Both the .item and the .user file have {name!r}. Write item.{name} or user.{name}.")
    if not matches:
        prefixes = [side for side in SIDES if name.startswith(f"{side}.")]
        searched_sides = [side for side in sides if side in (prefixes or sides)]
        raise make_unknown_name_error(
            f"field of the {' or '.join(f'.{side}' for side in prefixes or SIDES)} file",
            name.partition(".")[2] if prefixes else name,
            [field for side in searched_sides for field in attribute_files[side].cells],
        )
    return matches[0]


def _load_titles(file: AtomicFile, field: str, settings: Settings, item_ids: pd.Index) -> list[str]:
    titles = file.get_text(field, "TITLE_FIELD").groupby(file.get_ids("item", settings))
    return ["", *titles.first().reindex(item_ids, fill_value="").tolist()]


def _find_item_field(attribute_files: dict[str, AtomicFile], settings: Settings, key: str) -> str | None:
    """Return the field that the setting `key` names or, by default, a conventional one of the .item file."""
    if "item" not in attribute_files:
        if settings[key]:
            raise UserError(f"{key} is {settings[key]!r}, but the dataset has no .item file.")
        return None
    file = attribute_files["item"]
    # This raises for a wrong separator, which would otherwise look like a file with no categories.
    file.get_ids("item", settings)
    return settings[key] or next((field for field in _DEFAULT_FIELDS[key] if field in file), None)


def _load_relation(file: AtomicFile, field: str, side: Side, settings: Settings, ids: pd.Index) -> Relation:
    if (field_type := file.types.get(field.lower(), "")).startswith("float"):
        raise UserError(
            f"{file.path}: {field} has the type {field_type}, and categories and relations need tokens. "
            "Name it in feature_fields instead or, if its values are labels, "
            f"write {field}:{field_type.replace('float', 'token')} in the header."
        )
    tokens = file.parse_tokens(field, "CATEGORY_FIELD")
    indices = ids.get_indexer(file.get_ids(side, settings).loc[tokens.index]) + 1
    codes, labels = pd.factorize(tokens[indices > 0], sort=True)
    members = build_binary_matrix(indices[indices > 0], codes, (len(ids) + 1, len(labels)))
    return Relation(side, members, list(labels))

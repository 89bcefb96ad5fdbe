"""Assign columns to roles: by option, by name, or by position in a file without a header."""

import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from recbole_h2o.convert.options import NONE, Condition
from recbole_h2o.errors import UserError


def _add_id_suffixes(nouns: str) -> list[str]:
    return [noun + suffix for noun in nouns.split() for suffix in ("id", "", "idx")]


_USER_NAMES = [
    *_add_id_suffixes("user customer member reviewer visitor account client"),
    "uid",
    "steamid",
    "username",
]
_ITEM_NOUNS = "item product movie business artist app game book track song article video service"
_ITEM_NAMES = [*_add_id_suffixes(_ITEM_NOUNS), "iid", "asin", "isbn", "sku"]
_SOURCE_NAMES = [
    *_add_id_suffixes("source from src follower truster trustor user1 usera"),
    "userid1",
    "steamida",
]
_TARGET_NAMES = _add_id_suffixes("target to dst friend followee followed trustee user2 userb")
# The first name of a role takes precedence. Any other two in one header are ambiguous.
COLUMN_NAMES = {
    "user": _USER_NAMES,
    "item": _ITEM_NAMES,
    "rating": ["rating", "ratings", "stars", "score", "overall", "weight"],
    "time": ["timestamp", "time", "date", "datetime", "ts", "createdat", "unixtime", "unixreviewtime"],
    "source": [*_SOURCE_NAMES, *_USER_NAMES],
    "target": [*_TARGET_NAMES, "userid2", "steamidb", "friends"],
    "link-weight": ["trust", "weight", "sign", "value", "trustvalue", "rating", "score", "strength"],
    "category-item": [*_ITEM_NAMES, "id"],
    "category": ["categories", *_add_id_suffixes("category genre tag"), "genres", "tags", "class"],
    "users-id": [*_USER_NAMES, "id"],
    "item-features-id": [*_ITEM_NAMES, "id"],
    "user-features-id": [*_USER_NAMES, "id"],
    "title": ["title", "name", "movietitle", "itemname", "productname"],
}
# Used only if the header has none of the role's COLUMN_NAMES.
_FALLBACK_COLUMN_NAMES = {
    **dict.fromkeys(
        ("item", "category-item", "item-features-id"), ("stockcode", "productcode", "itemcode", "productsku")
    ),
    "title": ("producttitle", "itemtitle", "description", "productdescription"),
    "category": ("productcategory", "itemcategory", "categoryname", "categorycode"),
}
CONDITION_ROLE_PREFIX = "where "  # of the columns that conditions read
FEATURE_ROLE_PREFIX = "feature "  # of the columns that may hold numbers or vectors
_INDEX_NAME = re.compile(r"|unnamed\d+|index(level\d+)?")  # normalised: a DataFrame's saved row numbers
_ATOMIC_TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")


@dataclass(frozen=True)
class Layout:
    """The column roles and parsing defaults of one type of file."""

    table: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # The roles in order, for a file with no header. By default: required, then optional.
    positions: tuple[str, ...] | None = None
    extra_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    override_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # instead of COLUMN_NAMES
    substitute_roles: dict[str, str] = field(default_factory=dict)  # required role -> optional role
    ignored_column_options: tuple[str, ...] = ()  # roles whose options name a column of another file
    conditions: tuple[str, ...] = ()  # row filters
    known_ids: Container[str] = ()  # a row that contains one is data, so the header is not at or below it
    keeps_other_columns: bool = False
    holds_features: bool = False  # Each other column then has a role that starts with FEATURE_ROLE_PREFIX.
    split: str | None = None  # valid or test, for a file of held-out interactions
    # Properties of a published format. The user's options override them.
    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    quotes: bool = True

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional

    def get_column_names(self, role: str) -> list[str]:
        default_names = self.override_names.get(role) or COLUMN_NAMES.get(role, [role])
        return [*default_names, *map(normalize_column_name, self.extra_names.get(role, ()))]


def normalize_column_name(name: str) -> str:
    """Return a canonical name, which is equal for `User ID`, `user_id`, `userId` and `user_id:token`."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return re.sub(r"[\W_]", "", _ATOMIC_TYPE_SUFFIX.sub("", name))


def find_named_roles(row: Sequence[str], layout: Layout, column_options: dict[str, str]) -> set[str]:
    """Return the roles that have a column name in `row`, which indicates a header."""
    names = set(map(normalize_column_name, row))
    by_option = {
        role
        for role, name in column_options.items()
        if not name.isdecimal() and normalize_column_name(name) in names
    }
    by_name = {
        role
        for role in layout.roles
        if names & {*layout.get_column_names(role), *_FALLBACK_COLUMN_NAMES.get(role, ())}
    }
    named = by_name | by_option.intersection(layout.roles)
    return named | {role for role, substitute in layout.substitute_roles.items() if substitute in named}


def select_columns(
    file: str, labels: list[Any], layout: Layout, column_options: dict[str, str]
) -> dict[str, int]:
    """Return each role's column index. `labels` are names, or 1-based numbers if there is no header."""
    names = [normalize_column_name(label) if isinstance(label, str) else label for label in labels]
    positions = {role: number for number, role in enumerate(layout.positions or layout.roles, 1)}
    columns: dict[str, int] = {}
    column_options = {
        role: name
        for role, name in column_options.items()
        if role not in layout.ignored_column_options or name == NONE
    }
    if layout.table == "ids" and len(labels) == 1:
        column_options = {layout.required[0]: "1"}
    for role in sorted(layout.roles, key=lambda role: role not in column_options):
        unassigned = [index for index in range(len(names)) if index not in columns.values()]
        if (choice := column_options.get(role)) is None:
            accepted_names = [*layout.get_column_names(role), positions.get(role)]
            candidates = [index for index in unassigned if names[index] == accepted_names[0]] or [
                index for index in unassigned if names[index] in accepted_names
            ]
            candidates = (
                candidates
                or [index for index in unassigned if names[index] in _FALLBACK_COLUMN_NAMES.get(role, ())][:1]
            )
            candidates = candidates[:1] if role in layout.override_names else candidates
        else:
            requested = int(choice) if choice.isdecimal() else normalize_column_name(choice)
            candidates = [
                index for index in unassigned if choice != NONE and requested in (index + 1, names[index])
            ]
        if len(candidates) > 1:
            numbers = " and ".join(f"{index + 1} ({labels[index]!r})" for index in candidates)
            raise UserError(f"{file}: columns {numbers} could be the {role}. Choose with --{role}-column.")
        if candidates:
            columns[role] = candidates[0]
        elif choice not in (None, NONE):
            raise _make_missing_column_error(file, labels, role, choice)
    for role in layout.required:
        if role not in columns and layout.substitute_roles.get(role) not in columns:
            raise _make_missing_column_error(file, labels, role, column_options.get(role))
    for column in (Condition.parse(text).column for text in layout.conditions):
        requested = int(column) if column.isdecimal() else normalize_column_name(column)
        candidates = [index for index, name in enumerate(names) if requested in (index + 1, name)]
        if len(candidates) != 1:
            raise UserError(f"A condition needs one column {column!r}, and {file} has the columns {labels}.")
        columns[CONDITION_ROLE_PREFIX + column] = candidates[0]
    for index in sorted(set(range(len(names))) - set(columns.values())) if layout.keeps_other_columns else ():
        attribute = re.sub(r"\W+", "_", _ATOMIC_TYPE_SUFFIX.sub("", labels[index].strip().lower())).strip("_")
        if attribute in columns or attribute in ("user", "user_id"):
            raise UserError(f"{file} has a second column that would be named {attribute!r}. Rename it.")
        if attribute:
            columns[attribute] = index
    for index in sorted(set(range(len(names))) - set(columns.values())) if layout.holds_features else ():
        if not _INDEX_NAME.fullmatch(str(names[index])):
            columns[f"{FEATURE_ROLE_PREFIX}{index}"] = index
    return columns


def _make_missing_column_error(file: str, labels: list[Any], role: str, choice: str | None) -> UserError:
    return UserError(
        f"{file} has no {role} column{f' {choice!r}' if choice else ''} among {labels}. "
        f"Give its name or number with --{role}-column."
    )

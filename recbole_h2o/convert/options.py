"""Conversion options, with defaults and validation. pandas is not imported, so that `--help` is fast."""

import io
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import date
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from recbole_h2o.errors import UserError, make_unknown_name_error

FORMATS = ("movielens", "trust-study", "yelp", "lastfm", "steam", "adjacency", "table")
# The options that name additional files, for the formats that accept any.
FILE_OPTIONS_BY_FORMAT = {
    "adjacency": ("valid", "test", "links", "categories"),
    "table": ("valid", "test", "links", "categories", "users"),
}
SPLIT_METHODS = ("ratio", "leave-one-out", "time", "global-time", "last-order")
EVENT_ROLES = ("order", "weight", "event")  # read only if an option names their column
COLUMN_ROLES = (
    *("user", "item", "rating", "time", "part", *EVENT_ROLES),
    *("source", "target", "link-weight", "link-time"),
    *("category-item", "category", "title", "category-time"),
    *("users-id", "item-features-id", "user-features-id"),
)
# The field of `Reading` that holds each table's encoding. Other tables of items count as categories.
ENCODING_OPTIONS = {
    **dict.fromkeys(("interactions", "ids", "baskets"), "encoding"),
    "links": "links_encoding",
    "categories": "categories_encoding",
    **dict.fromkeys(("users", "user-features"), "users_encoding"),
}
NONE = "none"
MIN_WEIGHT, MAX_WEIGHT = 1e-12, 1e12  # Sums of products of two weights then fit in float32.
DEFAULT_OUTPUT_DIRECTORY = Path("atomic_data")


def validate_request(source_format: str, name: str, file_options: Collection[str] = ()) -> None:
    """Validate `source_format`, the dataset `name`, and the `file_options` given, such as `links`."""
    if source_format not in FORMATS:
        raise make_unknown_name_error("format", source_format, FORMATS)
    if not re.fullmatch(r"\w[\w.+@=-]*", name):
        raise UserError(f"{name!r} is not a valid dataset name. Use letters, digits, '-', '_' and '.'.")
    for option in file_options:
        if option not in FILE_OPTIONS_BY_FORMAT.get(source_format, ()):
            formats = " or ".join(
                format_name for format_name, options in FILE_OPTIONS_BY_FORMAT.items() if option in options
            )
            raise UserError(f"--{option} is for the format {formats}, not {source_format}.")
    if "test" not in file_options and "valid" in file_options:
        raise UserError("--valid needs --test. Name the file of test interactions with --test.")


def validate_predefined_split(
    file_options: Collection[str], reading: "Reading", has_split_options: bool
) -> None:
    """Raise if --test, --part-column and the split options specify more than one split."""
    if reading.has_split_column and "test" in file_options:
        raise UserError("--part-column and --test both give a split. Keep one of them.")
    if has_split_options and (reading.has_split_column or "test" in file_options):
        raise UserError(
            "--split and --ratios cannot change a split that is given, and neither can --valid-from and "
            "--test-from. Leave them out."
        )


class Condition(NamedTuple):
    """A row filter, such as `Quantity>0`."""

    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = re.fullmatch(r"\s*([^<>=!]*[^<>=!\s])\s*(==?|!=|<=?|>=?)\s*(?![<>=\s])(.*?)\s*", text)
        if not match:
            raise UserError(
                f"{text!r} is not a condition. Quote it, as in 'event_type=purchase' or 'Quantity>0'."
            )
        column, operator, value = match.groups()
        if operator[0] in "<>" and not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", value):
            raise UserError(
                f"In {text!r}, {operator} needs a number. "
                "Give each condition its own --where. For dates, use --since and --until."
            )
        return cls(column, operator.replace("==", "="), re.sub(r"""^(["'])(.*)\1$""", r"\2", value))


@dataclass(frozen=True)
class Options:
    """Which interactions are kept, and how they are split."""

    min_rating: float | None = None
    min_user_count: int = 0
    min_item_count: int = 0
    since: date | None = None
    until: date | None = None
    split: str | None = None  # by default global-time for a table with timestamps, and else ratio
    ratios: tuple[float, ...] = (80, 10, 10)
    seed: int = 2020
    directed_links: bool = False
    top_tags: int = 100
    valid_from: date | None = None
    test_from: date | None = None
    where: tuple[str, ...] = ()
    sequential: bool = False  # each user's interactions are listed in time order
    target_event: str | None = None  # the event type to predict
    event_weights: dict[str, float] = field(default_factory=dict)  # by event type name
    product_columns: tuple[str, ...] = ()  # further columns of the product files, for rules and outputs
    embed_titles: str | None = None  # a sentence-transformers model's name or directory

    def __post_init__(self) -> None:
        if self.embed_titles is not None and not str(self.embed_titles).strip():
            raise UserError("--embed-titles needs a model's name or directory.")
        if self.split not in (None, *SPLIT_METHODS):
            raise make_unknown_name_error("split", self.split, SPLIT_METHODS)
        ratios_are_valid = all(math.isfinite(ratio) and ratio >= 0 for ratio in self.ratios)
        if len(self.ratios) != 3 or not ratios_are_valid or self.ratios[0] == 0:
            raise UserError("--ratios takes the proportions of train, valid and test, such as 80/10/10.")
        if self.split in ("leave-one-out", "last-order") and tuple(self.ratios) != Options.ratios:
            raise UserError(f"--ratios has no meaning with --split {self.split}. Give one of them.")
        if not isinstance(self.event_weights, dict) or not all(
            isinstance(weight, Real) and MIN_WEIGHT <= float(weight) <= MAX_WEIGHT
            for weight in self.event_weights.values()
        ):
            raise UserError(
                f"--event-weights needs a number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g} for each event type "
                f"that it names, not {self.event_weights!r}. To drop a type, use --where."
            )
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to {2**32 - 1}.")
        if min(self.min_user_count, self.min_item_count, self.top_tags) < 0:
            raise UserError("--min-user-count, --min-item-count and --top-tags cannot be negative.")
        if self.min_rating is not None and not math.isfinite(self.min_rating):
            raise UserError("--min-rating must be a finite number.")
        if self.since and self.until and self.since > self.until:
            raise UserError(f"--since {self.since} is after --until {self.until}.")
        if self.has_split_dates and self.split not in (None, "global-time"):
            raise UserError(f"--valid-from and --test-from cannot go with --split {self.split}.")
        if self.sequential and (
            self.has_split_dates or self.since or self.until or self.split == "global-time"
        ):
            raise UserError(
                "--sequential orders each user's interactions and gives no dates, so it cannot go with "
                "--split global-time, --valid-from, --test-from, --since or --until."
            )
        if self.valid_from and self.test_from:
            if self.valid_from >= self.test_from:
                raise UserError(
                    f"--valid-from {self.valid_from} must be before --test-from {self.test_from}."
                )
            if tuple(self.ratios) != Options.ratios:
                raise UserError("--ratios has no meaning with both --valid-from and --test-from.")
        elif self.has_split_dates and not self.ratios[1]:
            raise UserError("--valid-from and --test-from need a non-zero valid proportion in --ratios.")
        if isinstance(self.where, str):
            raise UserError(f"`where` takes several conditions, such as ({self.where!r},).")
        if isinstance(self.product_columns, str):
            raise UserError(f"`product_columns` takes several names, such as ({self.product_columns!r},).")
        for text in self.where:
            Condition.parse(text)

    @property
    def has_split_dates(self) -> bool:
        return bool(self.valid_from or self.test_from)

    @property
    def has_split_options(self) -> bool:
        return self.has_split_dates or (self.split, tuple(self.ratios)) != (Options.split, Options.ratios)


@dataclass(frozen=True)
class Reading:
    """How files are parsed. None means: infer from the file, and raise if the file is ambiguous."""

    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    separator: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    decimal: str | None = None
    time_format: str | None = None
    category_separator: str | None = None
    drop_incomplete: bool = False
    missing: tuple[str, ...] = ()
    whole_ids: bool = False
    backslash_escapes: bool = False
    links_encoding: str | None = None
    categories_encoding: str | None = None
    users_encoding: str | None = None

    @property
    def has_split_column(self) -> bool:
        return self.columns.get("part", NONE) != NONE

    @property
    def has_nested_columns(self) -> bool:
        """Whether a column option such as `item.id` selects a nested field, which needs flattening."""
        return any("." in name for name in self.columns.values())

    def with_weight_of_links(self) -> "Reading":
        """Return the options with --weight-column as --link-weight-column, unless that is given."""
        if "link-weight" in self.columns:
            return self
        columns = {"link-weight" if role == "weight" else role: name for role, name in self.columns.items()}
        return replace(self, columns=columns)

    def __post_init__(self) -> None:
        for role in self.columns.keys() - COLUMN_ROLES:
            raise make_unknown_name_error("column role", role, COLUMN_ROLES)
        if self.decimal not in (None, ".", ","):
            raise UserError("--decimal takes '.' or ','.")
        if "" in (self.separator, self.category_separator):
            raise UserError("A separator cannot be empty.")
        if isinstance(self.missing, str):
            raise UserError(f"`missing` takes several values, such as ({self.missing!r},).")
        for option in ENCODING_OPTIONS.values():
            try:
                io.TextIOWrapper(io.BytesIO(), getattr(self, option) or "utf-8")
            except LookupError:
                raise UserError(
                    f"Unknown --{option.replace('_', '-')} {getattr(self, option)!r}. "
                    "Usual ones are utf-8, utf-16, cp1252 and latin-1."
                ) from None

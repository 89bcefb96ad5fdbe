"""`recbole-h2o recommend`."""

import csv
from collections.abc import Container
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from recbole_h2o.cli import rule_options
from recbole_h2o.cli.console import err
from recbole_h2o.convert.options import Reading
from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import validate_output_path

_SUFFIXES = (".csv", ".parquet", ".jsonl")

CustomModelOption = Annotated[
    str | None, typer.Option(metavar="FILE.py:Class", help="The class of a custom model.")
]


class Split(StrEnum):
    valid = "valid"
    test = "test"


class Seen(StrEnum):
    exclude = "exclude"
    include = "include"
    only = "only"


def _make_ids_option(help: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, metavar="ID,ID")


def _make_file_option(help: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=help, metavar="FILE")


def _make_column_option(entity_name: str) -> typer.models.OptionInfo:
    return typer.Option(
        help=f"The name or number of the {entity_name}' column in the input files.", metavar="COLUMN"
    )


def recommend(
    source: Annotated[
        Path, typer.Argument(help="A finished run's directory, or a bundle.", metavar="RUN_DIR")
    ],
    model: CustomModelOption = None,
    user: Annotated[list[str] | None, _make_ids_option("These users.")] = None,
    users_file: Annotated[list[Path] | None, _make_file_option("A file of users.")] = None,
    all_users: Annotated[bool, typer.Option("--all", help="Every known user.")] = False,
    history: Annotated[
        list[str] | None,
        _make_ids_option("A new user's items or, with --user, today's basket, oldest first."),
    ] = None,
    friends: Annotated[
        list[str] | None, _make_ids_option("A new user's friends, among the known users.")
    ] = None,
    new: Annotated[
        bool, typer.Option("--new", help="A new user with no history, who gets popular items.")
    ] = False,
    baskets: Annotated[
        list[Path] | None,
        _make_file_option("Rows of a user and an item, oldest first, for many new or known users."),
    ] = None,
    similar_to: Annotated[
        list[str] | None, _make_ids_option("List the items related to each of these.")
    ] = None,
    similar_to_all: Annotated[
        bool, typer.Option("--similar-to-all", help="List the related items of every item.")
    ] = False,
    pairs: Annotated[
        list[Path] | None,
        _make_file_option(
            "Score each row of a user and an item, as in that user's unfiltered list with --seen "
            "include. An unknown item's score is null."
        ),
    ] = None,
    users_for: Annotated[
        list[str] | None,
        _make_ids_option(
            "List the best users for each of these items. Users' scores are not comparable, so the "
            "score here is the user's number of training items (with timestamps, of recent events) "
            "divided by 50 plus the number of items above this one in their list. Every user is "
            "scored, so give all items in one call. Cold-start users are left out."
        ),
    ] = None,
    similar_users: Annotated[
        list[str] | None,
        _make_ids_option("List the users who are similar to each of these, by the cosine of their items."),
    ] = None,
    seen: Annotated[
        Seen | None,
        typer.Option(
            help="Exclude or include each user's own items, or list only those. Own items include held-out "
            "ones, but not those with only non-target events such as views. Default: exclude, or "
            "include for a model trained with exclude_seen=false."
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            help="The query's ISO time, in UTC unless it has an offset, or 'now'. Default: the end of "
            "training.",
            metavar="TIME",
        ),
    ] = None,
    k: Annotated[
        int, typer.Option("--k", min=1, help="The length of each list. It is shorter if the items run out.")
    ] = 10,
    category: Annotated[
        list[str] | None, typer.Option(help="Only items in this category. Repeatable.", metavar="NAME")
    ] = None,
    items: Annotated[list[str] | None, _make_ids_option("Only these items.")] = None,
    items_file: Annotated[
        list[Path] | None, _make_file_option("Only the items of this file, such as a stock list.")
    ] = None,
    items_where: Annotated[
        list[str] | None,
        typer.Option(
            help="Keep only the rows of --items-file that meet a condition, such as 'stock>0'. Repeatable.",
            metavar="CONDITION",
        ),
    ] = None,
    exclude_items: Annotated[list[str] | None, _make_ids_option("None of these items.")] = None,
    exclude_items_file: Annotated[
        list[Path] | None, _make_file_option("None of the items of this file.")
    ] = None,
    exclusions: Annotated[
        list[Path] | None, _make_file_option("Rows of a user and an item not to recommend to that user.")
    ] = None,
    max_per: rule_options.MaxPerOption = None,
    boost: rule_options.BoostOption = None,
    diversity: rule_options.DiversityOption = None,
    diversity_by: rule_options.DiversityByOption = None,
    no_rules: rule_options.NoRulesOption = False,
    output_columns: Annotated[
        list[str] | None,
        typer.Option("--columns", help="Add these product columns to the output.", metavar="NAME,NAME"),
    ] = None,
    user_column: Annotated[str | None, _make_column_option("users")] = None,
    item_column: Annotated[str | None, _make_column_option("items")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of the input files, if it is not UTF-8.", metavar="NAME")
    ] = None,
    separator: Annotated[str | None, typer.Option(help="The field separator of the input files.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, for --items-where.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Reject an unknown id, and filters that no item passes.")
    ] = False,
    as_evaluated: Annotated[
        Split | None,
        typer.Option(
            help="Give the lists that the evaluator ranked for this split, with its mask and query times. "
            "Scores that differ only by rounding can swap ranks."
        ),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Attribute each score to its sources.")] = False,
    destination: Annotated[
        Path | None,
        _make_file_option(
            "Write a .csv, .parquet or .jsonl file, which is replaced only once the new one is "
            "complete. In CSV, an id that a spreadsheet would run as a formula gets a leading "
            "apostrophe, and titles are left out.",
            "--out",
        ),
    ] = None,
) -> None:
    """Recommend items to known users or to new ones, list related items or users, or score pairs.

    Options that give ids, or files of ids, can be repeated and add up. ID,ID is one line of CSV, so an id
    with a comma goes in double quotes. A file of ids is read as `convert` reads a table. It has one column,
    with or without a header, or several, of which one has a usual name such as sku.
    """
    has_user_ids, is_similarity_query = bool(user or users_file), bool(similar_to or similar_to_all)
    is_anonymous = bool(new or friends or (history and not has_user_ids))
    subjects = (has_user_ids, all_users, is_anonymous, baskets, similar_to, similar_to_all)
    if sum(map(bool, (*subjects, pairs, users_for, similar_users))) != 1:
        raise UserError(
            "Give exactly one of: --user or --users-file; --all; --history, --friends or --new; "
            "--baskets; --similar-to; --similar-to-all; --pairs; --users-for; --similar-users."
        )
    if new and (history or friends):
        raise UserError("--new is for a new user with neither --history nor --friends. Leave it out.")
    if is_similarity_query and (explain or as_evaluated):
        raise UserError("--explain and --as-evaluated do not apply to related items.")
    if seen and (is_similarity_query or similar_users or pairs):
        raise UserError("--seen does not apply to related items, similar users or --pairs.")
    if at is not None and (is_similarity_query or similar_users):
        raise UserError("--at does not apply to related items or similar users.")
    has_item_filter = category or items or items_file or exclude_items or exclude_items_file
    if (pairs or users_for or similar_users) and (has_item_filter or explain or as_evaluated):
        raise UserError(
            "--pairs, --users-for and --similar-users take no item filter, --explain or --as-evaluated."
        )
    rules = rule_options.build_rules(max_per, boost, diversity, diversity_by, no_rules)
    if (pairs or users_for or similar_users) and (rules or output_columns):
        raise UserError("--pairs, --users-for and --similar-users take no rules or --columns.")
    if exclusions and not (has_user_ids or all_users or baskets):
        raise UserError("--exclusions needs --user, --users-file, --all or --baskets.")
    if items_where and not items_file:
        raise UserError("--items-where needs --items-file.")
    validate_table_path("--out", destination)
    if destination:
        id_files = [
            path
            for paths in (users_file, items_file, exclude_items_file, baskets, pairs, exclusions)
            for path in paths or ()
        ]
        validate_output_path(destination, id_files)
    history_ids, friend_ids, included_ids, excluded_ids = map(
        _parse_ids, (history, friends, items, exclude_items)
    )
    columns = {role: name for role, name in {"user": user_column, "item": item_column}.items() if name}
    reading = Reading(columns=columns, encoding=encoding, separator=separator, decimal=decimal)

    from recbole_h2o import load
    from recbole_h2o.cli.recommend_display import print_pair_scores, print_recommendations
    from recbole_h2o.reporting.text import escape_unprintable
    from recbole_h2o.serving.id_files import read_baskets, read_ids, read_pairs
    from recbole_h2o.serving.writers import write_tables

    recommender = load(source, model)
    known_ids = {"user": set(recommender.users), "item": set(recommender.items)}

    def read_id_files(paths: list[Path] | None, role: str, where: list[str] | None = None) -> list[str]:
        return [
            name
            for path in paths or ()
            for name in read_ids(path, role, reading, where or (), known_ids[role])
        ]

    options: dict[str, Any] = {
        "k": k,
        "categories": category or None,
        "items": included_ids + read_id_files(items_file, "item", items_where)
        if items or items_file
        else None,
        "exclude_items": excluded_ids + read_id_files(exclude_items_file, "item"),
        "rules": rules,
        "columns": _parse_ids(output_columns),
        "strict": strict,
    }
    seen_mode: Any = seen and seen.value
    if pairs:
        id_pairs = read_pairs(pairs, reading, set().union(*known_ids.values()))
        tables = recommender.stream_scores(id_pairs, at=at, strict=strict)
    elif users_for:
        item_ids = _parse_ids(users_for, known_ids["item"])
        tables = recommender.stream_users(item_ids, k=k, seen=seen_mode, at=at, strict=strict)
    elif similar_users:
        tables = recommender.stream_similar_users(
            _parse_ids(similar_users, known_ids["user"]), k=k, strict=strict
        )
    elif is_similarity_query:
        tables = recommender.stream_similar(None if similar_to_all else _parse_ids(similar_to), **options)
    else:
        user_ids = [*_parse_ids(user, known_ids["user"]), *read_id_files(users_file, "user")]
        options |= {
            "users": user_ids if has_user_ids else None,
            "all_users": all_users,
            "history": history_ids if is_anonymous or history else None,
            "friends": friend_ids if is_anonymous else None,
            "baskets": read_baskets(baskets, reading, set().union(*known_ids.values())) if baskets else None,
            "exclusions": exclusions and read_pairs(exclusions, reading, set().union(*known_ids.values())),
            "as_evaluated": as_evaluated.value if as_evaluated else None,
            "explain": explain,
        }
        tables = recommender.stream(seen=seen_mode, at=at, **options)
    for note in tables.notes:
        err.print(escape_unprintable(note))
    if destination:
        write_tables(tables, destination.expanduser())
        err.print(f"Wrote {destination}")
    elif pairs:
        print_pair_scores(tables)
    else:
        print_recommendations(tables, options["columns"])


def validate_table_path(option: str, path: Path | None) -> None:
    if path and (path.suffix.lower() not in _SUFFIXES or path.is_dir()):
        raise UserError(f"{option} must name a file that ends in one of {', '.join(_SUFFIXES)}: {path}")


def _parse_ids(values: list[str] | None, known_ids: Container[str] = ()) -> list[str]:
    """Return the ids in `values`, each of which is one of `known_ids` or one line of CSV."""
    try:
        return [
            name
            for value in values or []
            for name in ([value] if value in known_ids else next(csv.reader([value], strict=True)))
        ]
    except csv.Error as error:
        raise UserError(f'Cannot read the ids {values!r}: {error}. Write them like a,b,"c,d".') from None

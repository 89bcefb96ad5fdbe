"""`recbole-h2o convert`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from recbole_h2o.cli.convert_display import print_conversion_record
from recbole_h2o.convert.options import (
    COLUMN_ROLES,
    DEFAULT_OUTPUT_DIRECTORY,
    FORMATS,
    SPLIT_METHODS,
    Options,
    Reading,
    validate_predefined_split,
    validate_request,
)
from recbole_h2o.errors import UserError

DEFAULT_RATIOS = "/".join(map(str, Options.ratios))
SINGLE_FILE_OPTIONS = ("--users", "--item-features", "--user-features")
FILE_OPTIONS = ("--valid", "--test", "--links", "--categories", "--products", *SINGLE_FILE_OPTIONS)


def _make_option(help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, **settings)


def _make_column_option(content: str) -> Any:
    return _make_option(f"The name or number of the column that holds {content}.", metavar="COLUMN")


def _make_encoding_option(files: str) -> Any:
    return _make_option(f"The encoding of {files}, such as cp1252, if it is not UTF-8.", metavar="NAME")


def _make_date_bound_option(bound: str) -> Any:
    help_text = f"The {bound} day, in UTC, whose interactions are kept."
    return _make_option(help_text, formats=["%Y-%m-%d"], metavar="YYYY-MM-DD")


def _make_split_date_option(split: str) -> Any:
    help_text = f"Split by time, with the {split} window starting on this day, in UTC."
    return _make_option(help_text, formats=["%Y-%m-%d"], metavar="YYYY-MM-DD")


ProductsOption = Annotated[
    list[Path] | None,
    _make_option(
        "For adjacency and table: a file of items with their categories, their titles or both. Items "
        "that nobody has ordered are kept. Repeatable.",
        "--categories",
        "--products",
    ),
]
ItemFeaturesOption = Annotated[
    Path | None,
    _make_option(
        "A file with an item id and numeric columns or vector columns, such as prices or embeddings. "
        "Columns of text are not used. Without --products, its other items count as new products."
    ),
]
UserFeaturesOption = Annotated[
    Path | None, _make_option("A file with a user id and numeric columns or vector columns.")
]


def convert(
    context: typer.Context,
    source_format: Annotated[str, typer.Argument(metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.")],
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="SOURCE...",
            help="A directory, a .zip or an interactions file. A table may be several files.",
        ),
    ],
    name: Annotated[str, _make_option("The dataset's name.")],
    out: Annotated[Path, _make_option("The directory in which NAME/ is written.")] = DEFAULT_OUTPUT_DIRECTORY,
    overwrite: Annotated[
        bool,
        _make_option(
            "Replace an earlier conversion of that name. A failure leaves the old one intact, and a "
            "directory with a file that convert did not write is never replaced.",
            "--overwrite",
        ),
    ] = False,
    valid: Annotated[
        list[Path] | None,
        _make_option("With --test: the validation split, by default held out from SOURCE. Repeatable."),
    ] = None,
    test: Annotated[
        list[Path] | None,
        _make_option(
            "For adjacency and table: the test split. SOURCE is then the training split. Repeatable."
        ),
    ] = None,
    links: Annotated[
        list[Path] | None, _make_option("For adjacency and table: a file of links between users. Repeatable.")
    ] = None,
    categories: ProductsOption = None,
    product_columns: Annotated[
        list[str] | None,
        _make_option(
            "Further columns of the product files to keep for rules and outputs, as in brand,margin. A "
            "column is numeric if all its non-empty cells are numbers, with any currency or percent sign. "
            "In a text column, | separates several values.",
            metavar="NAME,NAME",
        ),
    ] = None,
    users: Annotated[
        Path | None, _make_option("For the format table: a file of users' attributes, with a header.")
    ] = None,
    item_features: ItemFeaturesOption = None,
    user_features: UserFeaturesOption = None,
    embed_titles: Annotated[
        str | None,
        _make_option(
            "Embed the titles with this sentence-transformers model: a directory, or a name to download from "
            "the Hugging Face Hub. It needs the extra `embeddings`. Vectors are cached in "
            "$XDG_CACHE_HOME/recbole-h2o, by default under ~/.cache.",
            metavar="MODEL",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        _make_option(
            "For the format table: keep matching rows, as in 'Quantity>0' or 'event=buy|cart'. = and "
            "!= ignore letter case. <, <=, > and >= need numbers, read (3) and 3- as negative, and "
            "fail an empty cell. Repeatable.",
            metavar="CONDITION",
        ),
    ] = None,
    min_rating: Annotated[float | None, _make_option("Keep interactions with this rating or more.")] = None,
    min_user_count: Annotated[
        int,
        _make_option(
            "Keep users with this many items or more. The two minimum counts apply repeatedly, until "
            "both hold."
        ),
    ] = Options.min_user_count,
    min_item_count: Annotated[
        int,
        _make_option(
            "Keep items with this many users or more. Under a split by time or a predefined one, only "
            "training interactions count."
        ),
    ] = Options.min_item_count,
    since: Annotated[datetime | None, _make_date_bound_option("first")] = None,
    until: Annotated[datetime | None, _make_date_bound_option("last")] = None,
    directed_links: Annotated[
        bool, _make_option("Do not add each link's reverse.", "--directed-links")
    ] = False,
    top_tags: Annotated[
        int, _make_option("For the format lastfm: how many tags become categories; 0 for all.")
    ] = Options.top_tags,
    split: Annotated[
        str | None,
        _make_option(
            f"The split method: {', '.join(SPLIT_METHODS)}.",
            show_default="global-time for a table with timestamps, time with --sequential, or else ratio",
        ),
    ] = None,
    sequential: Annotated[
        bool,
        _make_option(
            "For adjacency and table: each user's items are listed in time order. Their positions "
            "become the timestamps, so global-time and dates are rejected.",
            "--sequential",
        ),
    ] = False,
    valid_from: Annotated[datetime | None, _make_split_date_option("validation")] = None,
    test_from: Annotated[datetime | None, _make_split_date_option("test")] = None,
    ratios: Annotated[
        str | None,
        _make_option(
            "The proportions of train, valid and test, for global-time, ratio and time.",
            show_default=DEFAULT_RATIOS,
        ),
    ] = None,
    seed: Annotated[int, _make_option("The split's seed.")] = Options.seed,
    user_column: Annotated[str | None, _make_column_option("the interactions' users")] = None,
    item_column: Annotated[str | None, _make_column_option("the interactions' items")] = None,
    rating_column: Annotated[str | None, _make_column_option("the interactions' ratings, or none")] = None,
    time_column: Annotated[str | None, _make_column_option("the interactions' timestamps, or none")] = None,
    part_column: Annotated[
        str | None,
        _make_column_option(
            "train, valid or test, for a predefined split, or none. training, validation, validate, "
            "val, dev and testing work too"
        ),
    ] = None,
    order_column: Annotated[
        str | None,
        _make_column_option(
            "order ids. Without it, a user's events with one timestamp are an order. A user, time, "
            "split or --where cell that only an order's first line has is copied to its others"
        ),
    ] = None,
    weight_column: Annotated[
        str | None,
        _make_column_option(
            "positive weights, such as quantities. If the links file has it, or it is given by "
            "number, it is a link's weight, unless you also give --link-weight-column"
        ),
    ] = None,
    event_column: Annotated[str | None, _make_column_option("event types, such as view and purchase")] = None,
    target_event: Annotated[
        str | None,
        _make_option(
            "With --event-column: the event type to predict. Only these events count towards the "
            "minimum counts and make an item seen.",
            metavar="TYPE",
        ),
    ] = None,
    event_weights: Annotated[
        str | None,
        _make_option(
            "With --event-column: the types' weights, as in view=1,cart=3.",
            show_default="1, and the largest weight for the target",
            metavar="TYPE=WEIGHT,...",
        ),
    ] = None,
    source_column: Annotated[str | None, _make_column_option("a link's source user")] = None,
    target_column: Annotated[str | None, _make_column_option("a link's target user")] = None,
    link_weight_column: Annotated[
        str | None, _make_column_option("a link's weight, or none. Links of weight 0 or less are dropped")
    ] = None,
    link_time_column: Annotated[str | None, _make_column_option("a link's timestamp, or none")] = None,
    category_item_column: Annotated[
        str | None, _make_column_option("the items in the categories file")
    ] = None,
    category_column: Annotated[
        str | None,
        _make_column_option("the categories, in the categories file or else in the interactions file"),
    ] = None,
    title_column: Annotated[
        str | None, _make_column_option("the titles, in the categories file or else in the interactions file")
    ] = None,
    category_time_column: Annotated[
        str | None, _make_column_option("the timestamp of a row of the categories file, or none")
    ] = None,
    users_id_column: Annotated[str | None, _make_column_option("the users in the users file")] = None,
    item_features_id_column: Annotated[str | None, _make_column_option("the ids in --item-features")] = None,
    user_features_id_column: Annotated[str | None, _make_column_option("the ids in --user-features")] = None,
    encoding: Annotated[str | None, _make_encoding_option("the interactions file")] = None,
    links_encoding: Annotated[str | None, _make_encoding_option("the links file")] = None,
    categories_encoding: Annotated[
        str | None, _make_encoding_option("the files of categories, titles and item features")
    ] = None,
    users_encoding: Annotated[
        str | None, _make_encoding_option("the files of users and user features")
    ] = None,
    separator: Annotated[
        str | None,
        _make_option("The cell separator of each file that contains it: characters, tab or blank."),
    ] = None,
    header: Annotated[
        bool | None,
        _make_option(
            "Whether the interactions have a header. Other files follow, unless they name their columns."
        ),
    ] = None,
    quotes: Annotated[
        bool | None,
        _make_option(
            "Whether double quotes enclose cells, as in CSV. By default they do, "
            "but a quoted cell whose lines look like rows is an error."
        ),
    ] = None,
    backslash_escapes: Annotated[
        bool, _make_option('Read \\" in a quoted cell as a quote.', "--backslash-escapes")
    ] = False,
    decimal: Annotated[
        str | None, _make_option("The decimal mark of ratings and timestamps: '.' or ','.")
    ] = None,
    time_format: Annotated[
        str | None, _make_option("The timestamp format: a pattern such as %d/%m/%Y, spreadsheet, or unix.")
    ] = None,
    category_separator: Annotated[
        str | None, _make_option("The separator of the categories in one cell, or none.")
    ] = None,
    drop_incomplete: Annotated[
        bool,
        _make_option(
            "Drop interactions and links that have an empty required cell. Ids and named columns are "
            "required, ratings for --min-rating, and timestamps for dates and every split but ratio.",
            "--drop-incomplete",
        ),
    ] = False,
    missing: Annotated[
        list[str] | None,
        _make_option(
            "Drop interactions, links and categories that hold this value, such as NULL. Repeatable."
        ),
    ] = None,
    whole_ids: Annotated[
        bool,
        _make_option("Read a cell such as a,b as one id, even where a and b are ids too.", "--whole-ids"),
    ] = False,
) -> None:
    """Convert a download or your own tables to a split dataset with links and categories.

    A table is delimited text (commas, semicolons, tabs, |, :: or spaces), Parquet or a directory of its
    parts, a workbook (.xlsx, .xlsm, .xlsb, .xls, .ods), or one JSON or Python object on each line (.jsonl,
    .ndjson, .json). A path may lead into an archive, as in export.zip/orders.csv. Of a workbook, the sheet
    whose header has the needed columns is read. Rows that occur in two SOURCE files count once.

    Columns are found by their usual names, such as customer_id, StockCode, stars, order_date, follower and
    followee, in any letter case and punctuation, and item.id selects a nested field. Without a header,
    interactions are user, item, rating and time; links are source, target and weight; and products are item
    and category. A cell may hold several categories, joined by | or as a list in JSON, Python or NumPy
    syntax. Titles and categories may also be columns of the interactions: an item then gets its most frequent
    title and all of its categories.

    ISO dates, 20210314, month names, Unix timestamps in any unit and unambiguous dates such as 14/03/2021
    need no option. A time with no offset is UTC. If a file is ambiguous, or its ids do not match those of the
    interactions, the command stops and names the option to add.

    The other formats read a publisher's download, as a directory, a .zip or the interactions file with its
    side files beside it. Any file may be gzipped.

    movielens: u.data, ratings.dat or ratings.csv, with any u.item, movies.dat or movies.csv, and u.user or
    users.dat.

    trust-study: rating or rating_with_timestamp (.mat or .txt) of Ciao or Epinions, with any trust,
    trustnetwork or epinion_trust_with_timestamp. The timestamps of the eTrust release are 11 periods, not
    seconds.

    yelp: *review.json, with any *business.json and *user.json. Unpack the .tar first.

    lastfm: user_artists.dat, with any user_friends.dat, user_taggedartists.dat, tags.dat and artists.dat.
    Play counts become ratings, and tags become categories, except a user's tags on their held-out artists.

    steam: games, Games_1 and Games_2, with any Games_Genres, Friends and App_ID_Info (.csv, .tsv or .txt).
    Play times are not used.

    adjacency: LightGCN's train.txt, in which each line is a user and then their items, all integers. Its
    --links file has one pair on each line.
    """
    paths = {"valid": valid, "test": test, "links": links, "categories": categories, "users": users}
    files: dict[str, Any] = {option: path for option, path in paths.items() if path}
    validate_request(source_format, name, files)
    _validate_source_positions(context.meta["arguments"], sources)
    options = Options(
        min_rating=min_rating,
        min_user_count=min_user_count,
        min_item_count=min_item_count,
        since=since.date() if since else None,
        until=until.date() if until else None,
        split=split,
        valid_from=valid_from.date() if valid_from else None,
        test_from=test_from.date() if test_from else None,
        where=tuple(where or ()),
        product_columns=tuple(name.strip() for names in product_columns or () for name in names.split(",")),
        ratios=Options.ratios if ratios is None else _parse_ratios(ratios),
        seed=seed,
        directed_links=directed_links,
        top_tags=top_tags,
        sequential=sequential,
        target_event=target_event,
        embed_titles=embed_titles,
        event_weights={} if event_weights is None else _parse_event_weights(event_weights),
    )
    columns = {role: context.params[f"{role.replace('-', '_')}_column"] for role in COLUMN_ROLES}
    reading = Reading(
        columns={role: column for role, column in columns.items() if column is not None},
        encoding=encoding,
        separator=separator,
        header=header,
        quotes=quotes,
        decimal=decimal,
        time_format=time_format,
        category_separator=category_separator,
        drop_incomplete=drop_incomplete,
        missing=tuple(missing or ()),
        whole_ids=whole_ids,
        backslash_escapes=backslash_escapes,
        links_encoding=links_encoding,
        categories_encoding=categories_encoding,
        users_encoding=users_encoding,
    )
    validate_predefined_split(files, reading, has_split_options=bool(ratios) or options.has_split_options)

    from recbole_h2o.convert.conversion import convert_files

    files |= {"item_features": item_features, "user_features": user_features}
    record = convert_files(
        source_format, sources, name, out, options=options, reading=reading, overwrite=overwrite, **files
    )
    print_conversion_record(record, out)


def _validate_source_positions(arguments: Sequence[str], sources: Sequence[Path]) -> None:
    """Raise if a SOURCE follows a file option's value, as when a shell expands `--test *.csv`."""
    tokens = [
        token
        for argument in arguments
        for token in (argument.split("=", 1) if argument[:2] == "--" else [argument])
    ]
    for index, (option, value, next_token) in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
        # Options may also precede all sources, as in `--test test.csv train.csv`.
        precedes_sources = list(map(Path, tokens[index + 2 :][: len(sources)])) == list(sources)
        if option in FILE_OPTIONS and Path(next_token) in sources and not precedes_sources:
            advice = (
                "Give one file"
                if option in SINGLE_FILE_OPTIONS
                else f"Write {option} before each of its files"
            )
            raise UserError(
                f"{next_token} follows {option} {value}, and would be read as a training SOURCE. "
                f"{advice}, and keep the SOURCE files together."
            )


def _parse_event_weights(text: str) -> dict[str, float]:
    entries = [entry.rpartition("=") for entry in text.split(",")]
    with suppress(ValueError):
        weights = {name.strip(): float(weight) for name, _, weight in entries}
        if "" not in weights and len(weights) == len(entries):
            return weights
    raise UserError(f"--event-weights takes each type once with a number, as in view=1,cart=3, not {text!r}.")


def _parse_ratios(text: str) -> tuple[float, ...]:
    try:
        ratios = [float(ratio) for ratio in re.split(r"[/,:]", text)]
    except ValueError:
        raise UserError(f"--ratios takes three numbers, such as 80/10/10, not {text!r}.") from None
    return tuple(int(ratio) if ratio.is_integer() else ratio for ratio in ratios)

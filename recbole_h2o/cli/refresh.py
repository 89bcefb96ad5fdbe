"""`recbole-h2o refresh`."""

from pathlib import Path
from typing import Annotated

import typer

from recbole_h2o.cli.console import out
from recbole_h2o.cli.convert import ItemFeaturesOption, ProductsOption, UserFeaturesOption
from recbole_h2o.cli.recommend import CustomModelOption


def refresh(
    bundle: Annotated[Path, typer.Argument(help="The bundle to replace.")],
    orders: Annotated[
        list[Path] | None,
        typer.Argument(help="All files of orders, old and new, as given to `convert table`."),
    ] = None,
    categories: ProductsOption = None,
    links: Annotated[list[Path] | None, typer.Option(help="A file of links between users.")] = None,
    users: Annotated[Path | None, typer.Option(help="A file of users' attributes.")] = None,
    item_features: ItemFeaturesOption = None,
    user_features: UserFeaturesOption = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Instead of files: a dataset that you have converted.")
    ] = None,
    data_path: Annotated[
        Path | None, typer.Option("--data_path", "--data-path", help="The directory that holds NAME/.")
    ] = None,
    model: CustomModelOption = None,
    allow_less_data: Annotated[
        bool,
        typer.Option(
            "--allow-less-data",
            help="Accept data that ends earlier than the bundle's, lacks a day or more, lacks over 5% of "
            "its interactions (as a rolling window does), or has over 10% fewer titles, categories, "
            "links, features or user attributes.",
        ),
    ] = False,
    allow_new_ids: Annotated[
        bool,
        typer.Option(
            "--allow-new-ids",
            help="Accept data that shares under half of its user or item ids with the bundle, or has ids "
            "that differ from known ones only in format, such as 17.0 for 17.",
        ),
    ] = False,
    allow_time_gaps: Annotated[
        bool,
        typer.Option(
            "--allow-time-gaps",
            help="Accept timestamps that an unusually long gap of over 30 days separates from the rest, as "
            "a mistyped year is.",
        ),
    ] = False,
    rollback: Annotated[
        bool,
        typer.Option(
            "--rollback",
            help="Restore the version that the last refresh replaced. A second --rollback undoes that.",
        ),
    ] = False,
) -> None:
    """Train a bundle's model on newer data, with the same settings and epochs, and replace it atomically.

    The files are read with the options of the first `convert table`, except for --until and the split. If
    they need other options, convert them yourself and give --dataset. The new model must give finite scores
    to a sample of users, and a failure leaves the old one. Files keep their permissions. The work is done in
    .refreshing/ inside the bundle, and a concurrent refresh is rejected.
    """
    from recbole_h2o.reporting.text import escape_unprintable
    from recbole_h2o.serving import refreshing

    refreshing.refresh(
        bundle,
        orders or (),
        links=links,
        categories=categories,
        users=users,
        item_features=item_features,
        user_features=user_features,
        dataset=dataset,
        data_path=data_path,
        model=model,
        allow_less_data=allow_less_data,
        allow_new_ids=allow_new_ids,
        allow_time_gaps=allow_time_gaps,
        rollback=rollback,
        log=lambda line: out.print(escape_unprintable(line)),
    )

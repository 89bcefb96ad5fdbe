"""`recbole-h2o export`."""

from pathlib import Path
from typing import Annotated

import typer

from recbole_h2o.cli.console import out
from recbole_h2o.cli.recommend import CustomModelOption, validate_table_path
from recbole_h2o.errors import UserError


def _make_vectors_option(entity_name: str) -> typer.models.OptionInfo:
    return typer.Option(
        help=f"Write the {entity_name}' vectors to this .csv, .parquet or .jsonl file.", metavar="FILE"
    )


def export(
    run: Annotated[Path, typer.Argument(help="A finished run's directory, or a bundle.", metavar="RUN_DIR")],
    destination: Annotated[
        Path | None, typer.Option("--out", help="A new directory for the bundle.", metavar="DIR")
    ] = None,
    user_vectors: Annotated[Path | None, _make_vectors_option("users")] = None,
    item_vectors: Annotated[Path | None, _make_vectors_option("items")] = None,
    product_table: Annotated[
        Path | None,
        typer.Option(
            help="Write each item's product columns to this .csv, .parquet or .jsonl file.", metavar="FILE"
        ),
    ] = None,
    stored_lists: Annotated[
        bool,
        typer.Option(
            help="Store each user's top 100 in the bundle, so that a request for one known user needs no "
            "scoring. It takes 800 bytes a user, and as long as `recommend --all`. "
            "A refresh keeps this choice."
        ),
    ] = True,
    model: CustomModelOption = None,
) -> None:
    """Write a bundle that recommends without the dataset, RecBole or Ray; or write the model's vectors.

    This package's models and custom GraphModel classes can be exported. Of RecBole's models, only LightGCN,
    NGCF, SGL, BPR, EASE, ItemKNN, Pop and SASRec can. Exporting a bundle copies only its current version.

    A file of vectors has an id and the columns v0, v1 and so on, for each user or item that the model has
    learned. For factor models such as LightGCN and IALS, a score is the inner product of two vectors.
    H2OPlus's vectors give only its base score, H2OGNN has a row for each of a user's interests, and models
    such as EASE and ChebyCF have no vectors.
    """
    table_paths = {
        "--user-vectors": user_vectors,
        "--item-vectors": item_vectors,
        "--product-table": product_table,
    }
    if not (destination or any(table_paths.values())):
        raise UserError("Say what to write, with --out, --user-vectors, --item-vectors or --product-table.")
    output_paths = [path.expanduser().resolve() for path in (destination, *table_paths.values()) if path]
    if len(set(output_paths)) < len(output_paths):
        raise UserError("--out, --user-vectors, --item-vectors and --product-table need a path each.")
    for option, path in table_paths.items():
        validate_table_path(option, path)

    from recbole_h2o import load
    from recbole_h2o.reporting.text import escape_unprintable
    from recbole_h2o.serving.bundle import validate_bundle_destination
    from recbole_h2o.serving.writers import write_frame
    from recbole_h2o.storage.files import validate_output_path

    if destination:
        validate_bundle_destination(destination.expanduser())
    for path in table_paths.values():
        validate_output_path(
            path, [*run.expanduser().glob("*.json"), *run.expanduser().glob("*.safetensors")]
        )
    recommender = load(run, model)
    # Computed first, so that a model with no vectors writes nothing. Written last, as they may be in --out.
    requests = ((user_vectors, recommender.user_vectors), (item_vectors, recommender.item_vectors))
    frames = {path: get_vectors() for path, get_vectors in requests if path}
    frames |= {product_table: recommender.products} if product_table else {}
    if destination:
        recommender.export(destination, store_lists=stored_lists)
        description, user_count = recommender.description, len(recommender.users)
        out.print(
            escape_unprintable(f"Exported {description.model} on {description.dataset} to {destination}")
        )
        out.print(f"It holds the histories and links of {user_count:,} users: share it as you would those.")
    for path, frame in frames.items():
        write_frame(frame, path.expanduser())
        out.print(escape_unprintable(f"Wrote {path}"))

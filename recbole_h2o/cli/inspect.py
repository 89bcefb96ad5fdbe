"""`recbole-h2o inspect`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from recbole_h2o.cli.console import out


def inspect(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    data_path: Annotated[
        Path | None, typer.Option("--data_path", "--data-path", help="The directory that holds NAME/.")
    ] = None,
    user_attribute: Annotated[
        str | None,
        typer.Option(help="A field of NAME.user, such as age, for the user hypergraph's homophily."),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print one JSON object, with the keys users, items, interactions, density, splits, "
            "windows, new_items, {user,item}_degrees, {cold,unseen}_{users,items}, "
            "test_rows_with_unseen_item, repeats_across_splits, links, link_{coverage,reciprocity}, "
            "categories, category_coverage, {hypergraph,edge,node}_homophily and user_hypergraph, "
            "among others.",
        ),
    ] = False,
) -> None:
    """Show a dataset's sizes, degrees, coverage, split overlap and homophily.

    Sizes and degrees cover all three splits. A user is cold with under 5 training interactions and an item
    with under 10, and either is unseen with none. The split overlap (repeats_across_splits) counts held-out
    pairs that are also in an earlier split, which loading drops.

    Homophily follows H2O GNN's Eq. 1 to 3. Two items agree if they share a category, so read the measures
    beside the category coverage. Hypergraph homophily is the fraction of a user's item pairs that agree,
    averaged over users with two or more items. Edge homophily is that fraction over all users' pairs, and
    node homophily is its mean over items.
    """
    from recbole_h2o.data.loading import open_dataset
    from recbole_h2o.data.summary import summarize_dataset

    settings = {"extra_relations": [f"user.{user_attribute}"]} if user_attribute else {}
    summary = summarize_dataset(open_dataset(name, data_path, **settings), user_attribute)
    if as_json:
        out.print(json.dumps(summary, indent=2, ensure_ascii=False))
        return
    out.print(summary["name"])
    for label, text in _format_summary(summary):
        out.print(f"  {label:<16}{text}")


def _format_summary(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each output line."""
    from recbole_h2o.data.summary import COLD_THRESHOLDS
    from recbole_h2o.data.windows import describe_repeat_fraction
    from recbole_h2o.storage.results import Window

    yield "size", "{users:,} users, {items:,} items, {interactions:,} interactions".format_map(summary)
    yield "density", f"{summary['density']:.4%}"
    yield "split", ", ".join(f"{count:,} {name}" for name, count in summary["splits"].items())
    for window in map(Window.model_validate, summary["windows"]):
        yield f"{window.phase} window", str(window)
    # The overlap counts only rows of the .inter files, and 0 would contradict the line on repeats.
    if summary["repeats_across_splits"] or not summary["repeat_fraction"]:
        yield "split overlap", f"{summary['repeats_across_splits']:,} held-out pairs also in an earlier split"
    if summary["repeat_fraction"]:
        yield "repeats", describe_repeat_fraction(summary["repeat_fraction"])
    yield "inputs", ", ".join(["interactions", *summary["inputs"]]).replace("_", " ")
    if summary["event_weights"]:
        weights = ", ".join(f"{name}={weight:g}" for name, weight in summary["event_weights"].items())
        yield "event weights", f"{weights}; the first is the target"
    for side in ("user", "item"):
        statistics = summary[f"{side}_degrees"]
        yield f"{side} degrees", ", ".join(f"{key} {round(value, 2):,}" for key, value in statistics.items())
    for side, threshold in COLD_THRESHOLDS.items():
        cold, unseen = summary[f"cold_{side}"], summary[f"unseen_{side}"]
        yield (
            f"cold {side}",
            f"{cold:.1%} have under {threshold} training interactions, {unseen:.1%} have none",
        )
    if (unseen := summary["test_rows_with_unseen_item"]) is not None:
        yield "unseen items", f"{unseen:.1%} of test interactions have an item that is not in training"
    if summary["new_items"]:
        yield "new items", f"{summary['new_items']:,} are listed and have no interaction yet"
    links = "{links:,}, covering {link_coverage:.1%} of users; {link_reciprocity:.1%} are reciprocal"
    yield "links", links.format_map(summary) if summary["links"] else "none"
    categories = "{categories:,}, covering {category_coverage:.1%} of items"
    yield "categories", categories.format_map(summary) if summary["categories"] else "none"
    yield "item homophily", _format_homophily(summary)
    if user_hypergraph := summary["user_hypergraph"]:
        yield "user homophily", f"{_format_homophily(user_hypergraph)}, by {user_hypergraph['attribute']}"
    for note in summary["notes"]:
        yield "note", note


def _format_homophily(measures: dict[str, Any]) -> str:
    if measures["hypergraph_homophily"] is None:
        return "unknown: it needs labels, and a hyperedge with two nodes"
    text = "hypergraph {hypergraph_homophily:.4f}, edge {edge_homophily:.4f}, node {node_homophily:.4f}"
    return text.format_map(measures)

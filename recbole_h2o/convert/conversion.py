"""Runs a conversion: read the sources, preprocess them, and write the atomic files and conversion.json."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from recbole_h2o.convert.atomic_files import write_dataset
from recbole_h2o.convert.destination import reject_sources_inside, stage_directory
from recbole_h2o.convert.features import read_features
from recbole_h2o.convert.formats import adjacency, lastfm, movielens, steam, table, trust_study, yelp
from recbole_h2o.convert.joins import count_join_matches
from recbole_h2o.convert.options import (
    DEFAULT_OUTPUT_DIRECTORY,
    NONE,
    Options,
    Reading,
    validate_predefined_split,
    validate_request,
)
from recbole_h2o.convert.pipeline import ConvertedDataset, has_split_column, preprocess_interactions
from recbole_h2o.convert.raw import ConversionStats, RawData
from recbole_h2o.convert.reading.files import Release, compute_checksum, find_table_source
from recbole_h2o.convert.reading.frames import is_frame
from recbole_h2o.convert.reading.reader import Reader
from recbole_h2o.convert.side_tables import add_side_tables, describe_suspicious_names
from recbole_h2o.convert.split_report import (
    compute_repeat_fraction,
    describe_future_training,
    describe_random_holdout,
)
from recbole_h2o.data.conversion_record import RECORD_FILE
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import write_json
from recbole_h2o.storage.migrations.conversion_record import FORMAT_VERSION

Sources: TypeAlias = Path | str | pd.DataFrame | Sequence[Path | str | pd.DataFrame]
_RELEASE_READERS = {
    "movielens": movielens.read_movielens,
    "trust-study": trust_study.read_trust_study,
    "yelp": yelp.read_yelp,
    "lastfm": lastfm.read_lastfm,
    "steam": steam.read_steam,
}


def convert_files(
    source_format: str,
    source: Sources,
    name: str,
    out: Path | str = DEFAULT_OUTPUT_DIRECTORY,
    *,
    valid: Sources | None = None,
    test: Sources | None = None,
    links: Sources | None = None,
    categories: Sources | None = None,
    users: Path | str | pd.DataFrame | None = None,
    item_features: Path | str | pd.DataFrame | None = None,
    user_features: Path | str | pd.DataFrame | None = None,
    options: Options = Options(),  # noqa: B008 (frozen)
    reading: Reading = Reading(),  # noqa: B008
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the dataset `out/name` from files, and return the contents of its conversion.json.

    source: for the format `table`, it can be several files of interactions.
    valid, test, links, categories: one file, or several whose rows are concatenated.
    item_features, user_features: for any format, a file or DataFrame of an id and numeric or vector columns.
    For the format `table`, a DataFrame can replace any file.
    """
    sources = _list_sources(source_format, source)
    if len(sources) != 1 and not (sources and source_format == "table"):
        raise UserError(f"The format {source_format} cannot read {len(sources)} sources. Name one.")
    extra_sources = _drop_missing(valid=valid, test=test, links=links, categories=categories, users=users)
    _validate_arguments(source_format, name, options, reading, extra_sources)
    if source_format in _RELEASE_READERS:
        release = Release(sources[0])

        def read_sources(reader: Reader) -> RawData:
            return _RELEASE_READERS[source_format](reader, release, options)
    else:
        main_files = _open_sources(sources)
        extra_files = {
            option: _open_sources(_list_sources(source_format, paths))
            for option, paths in extra_sources.items()
        }

        def read_sources(reader: Reader) -> RawData:
            if source_format == "table":
                return table.read_tables(reader, options, main_files, **extra_files)
            return adjacency.read_adjacency(reader, options, main_files[0], **extra_files)

    features = _drop_missing(item=item_features, user=user_features)
    return _run_conversion(
        source_format, read_sources, features, Path(out) / name, options, reading, overwrite
    )


def convert_frames(
    interactions: pd.DataFrame,
    name: str,
    out: Path | str = DEFAULT_OUTPUT_DIRECTORY,
    *,
    valid: pd.DataFrame | None = None,
    test: pd.DataFrame | None = None,
    links: pd.DataFrame | None = None,
    categories: pd.DataFrame | None = None,
    users: pd.DataFrame | None = None,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    options: Options = Options(),  # noqa: B008
    reading: Reading = Reading(),  # noqa: B008
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the dataset `out/name` from DataFrames, as `convert_files` does for the format `table`."""
    frames = _drop_missing(valid=valid, test=test, links=links, categories=categories, users=users)
    _validate_arguments("table", name, options, reading, frames)

    def read_sources(reader: Reader) -> RawData:
        extra_frames = {option: [frame] for option, frame in frames.items()}
        return table.read_tables(reader, options, [interactions], **extra_frames)

    features = _drop_missing(item=item_features, user=user_features)
    return _run_conversion("table", read_sources, features, Path(out) / name, options, reading, overwrite)


def _drop_missing(**sources: Any) -> dict[str, Any]:
    return {option: source for option, source in sources.items() if source is not None}


def _list_sources(source_format: str, sources: Any) -> list[Any]:
    """Return one or several `sources` as a list of Paths and DataFrames."""
    sources = [sources] if isinstance(sources, Path | str) or is_frame(sources) else list(sources)
    if source_format != "table" and any(map(is_frame, sources)):
        raise UserError(f"The format {source_format} reads files. For a DataFrame, use the format table.")
    return [source if is_frame(source) else Path(source) for source in sources]


def _open_sources(sources: list[Any]) -> list[Any]:
    return [find_table_source(source) if isinstance(source, Path) else source for source in sources]


def _validate_arguments(
    source_format: str, name: str, options: Options, reading: Reading, extra_sources: dict[str, Any]
) -> None:
    validate_request(source_format, name, extra_sources)
    validate_predefined_split(extra_sources, reading, options.has_split_options)
    if options.where and source_format != "table":
        raise UserError(f"--where is for the format table, not {source_format}.")
    if options.product_columns and "categories" not in extra_sources:
        raise UserError("--product-columns needs a product file. Give it as --products.")
    if options.sequential and source_format in _RELEASE_READERS:
        raise UserError(f"--sequential is for the format adjacency or table, not {source_format}.")


def _run_conversion(
    source_format: str,
    read_sources: Callable[[Reader], RawData],
    feature_sources: dict[str, Any],
    directory: Path,
    options: Options,
    reading: Reading,
    overwrite: bool,
) -> dict[str, Any]:
    if options.embed_titles and (model_path := Path(options.embed_titles).expanduser()).is_dir():
        options = replace(options, embed_titles=str(model_path.resolve()))  # A refresh may run elsewhere.
    feature_sources = {
        side: find_table_source(Path(source)) if isinstance(source, Path | str) else source
        for side, source in feature_sources.items()
    }
    with stage_directory(directory, overwrite) as new_directory:
        reader = Reader(
            reading if source_format == "table" else reading.with_weight_of_links(),
            ConversionStats(target_event=options.target_event),
        )
        raw, stats = read_sources(reader), reader.stats
        for side, source in feature_sources.items():
            read_features(raw, reader, side, source)
        _reject_unused_options(source_format, options, reader)
        is_predefined = has_split_column(raw.interactions)
        if not (is_predefined or options.split):
            options = replace(options, split=_choose_default_split(source_format, raw, options))
        dataset = preprocess_interactions(raw, options, stats)
        add_side_tables(dataset, raw, options, stats)
        stats.notes += describe_suspicious_names(dataset, raw)
        joins = count_join_matches(raw)
        stats.notes += describe_future_training(dataset, options)
        del raw  # Its strings take most of the memory.
        reject_sources_inside(directory, reader.files)
        write_dataset(dataset, new_directory, directory.name)
        ignores_ratios = (
            is_predefined or dataset.is_last_order_split or (options.valid_from and options.test_from)
        )
        effective_options = asdict(options) | ({"ratios": None} if ignores_ratios else {})
        record = {
            "format_version": FORMAT_VERSION,
            "name": directory.name,
            "format": source_format,
            "options": json.loads(json.dumps(effective_options, default=str)),
            **({"split_was_given": True} if is_predefined else {}),
            "reading": json.loads(json.dumps(asdict(reading))),
            "sources": stats.sources,
            "steps": stats.list_steps(),
            "joins": joins,
            "random_holdout": describe_random_holdout(dataset, options),
            "notes": stats.notes,
            "counts": _count_contents(dataset),
            **({"windows": [window.model_dump() for window in dataset.windows]} if dataset.windows else {}),
            "window_starts": [start for start in dataset.window_starts if np.isfinite(start)],
            "undated_side_information": dataset.undated_side_information,
            "repeat_fraction": compute_repeat_fraction(dataset),
            "event_weights": dataset.event_weights,
            "event_counts": {
                f"{name}.events": len(dataset.events.select_split(split))
                for split, name in enumerate(SPLIT_NAMES)
                if dataset.events
            },
            "files": {path.name: compute_checksum(path) for path in sorted(new_directory.iterdir())},
        }
        write_json(new_directory / RECORD_FILE, record)
    return record


def _choose_default_split(source_format: str, raw: RawData, options: Options) -> str:
    """Prefer a temporal split. Published datasets get a random one, because the papers use that."""
    if options.sequential:
        return "time"
    events = raw.interactions
    has_timestamps = "time" in events.column_names and pc.min(events["time"]) != pc.max(events["time"])
    is_temporal = options.has_split_dates or (source_format == "table" and has_timestamps)
    return "global-time" if is_temporal else "ratio"


def _reject_unused_options(source_format: str, options: Options, reader: Reader) -> None:
    if options.top_tags != Options.top_tags and source_format != "lastfm":
        raise UserError(f"--top-tags is for the format lastfm, not {source_format}.")
    used_roles = {role for source in reader.stats.sources for role in source["columns"]}
    for role, column in reader.reading.columns.items():
        if role not in used_roles and column != NONE:
            raise UserError(
                f"--{role}-column applies to none of the files read. Add its file, or leave it out."
            )


def _count_contents(dataset: ConvertedDataset) -> dict[str, int]:
    categories = dataset.categories
    split_sizes = np.bincount(dataset.splits, minlength=len(SPLIT_NAMES)).tolist()
    return {
        "users": len(dataset.user_ids),
        "items": len(dataset.item_ids),
        "interactions": len(dataset.interactions),
        **dict(zip(SPLIT_NAMES, split_sizes, strict=True)),
        "links": 0 if dataset.links is None else len(dataset.links),
        "categories": 0 if categories is None else pc.count_distinct(categories["category"]).as_py(),
        **({"new_items": len(dataset.cold_item_ids)} if len(dataset.cold_item_ids) else {}),
        **({"repeats": len(dataset.repeats)} if dataset.repeats else {}),
        **({"events": len(dataset.events)} if dataset.events else {}),
    }

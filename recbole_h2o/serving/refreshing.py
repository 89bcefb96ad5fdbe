"""Retraining a bundle's model on newer data, with the same settings, and replacing the bundle."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from datetime import date
from pathlib import Path
from typing import Any

from recbole_h2o import experiment
from recbole_h2o.convert import Options, Reading, convert_files
from recbole_h2o.convert.formats.side_timestamps import LINK_TIME_ROLE, PRODUCT_TIME_ROLE
from recbole_h2o.convert.options import Condition
from recbole_h2o.convert.reading.conditions import UnmatchedConditionError
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.loading import LOADING_KEYS, load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.windows import LAST_ORDER_NOTE, describe_undated, format_timestamp
from recbole_h2o.errors import UserError
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.models.custom.loading import validate_model_matches
from recbole_h2o.serving import refresh_checks
from recbole_h2o.serving.bundle import (
    MANIFEST_FILE,
    read_bundle,
    replace_bundle,
    restore_previous_version,
)
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.serving.recommender import Recommender
from recbole_h2o.serving.snapshot import STORED_LIST_KEYS, ModelDescription, Snapshot, Weights
from recbole_h2o.settings.datasets import find_dataset_directory, read_dataset_settings, require_dataset
from recbole_h2o.storage.files import lock_directory

File = str | Path
Log = Callable[[str], None]
_CONVERSION_HINT = "Convert the newer data yourself, and give it as --dataset."
_SPLIT_OPTIONS = ("until", "split", "ratios", "seed", "valid_from", "test_from")


def refresh(
    bundle: File,
    orders: Any = (),
    *,
    links: Any = None,
    categories: Any = None,
    users: Any = None,
    item_features: Any = None,
    user_features: Any = None,
    dataset: str | None = None,
    data_path: File | None = None,
    model: str | type | None = None,
    allow_less_data: bool = False,
    allow_new_ids: bool = False,
    allow_time_gaps: bool = False,
    rollback: bool = False,
    log: Log = lambda line: None,
) -> None:
    """Train on all interactions, old and new, and replace `bundle` atomically. A failure changes nothing.

    orders, links, categories, users: files, or pandas, Polars or Arrow tables, that are converted as the
        bundle's own data was. All but `users` can be lists.
    item_features, user_features: one such file or table each.
    dataset, data_path: instead of those, a dataset that you have converted.
    model: for a custom model, its class or `FILE.py:Class`.
    allow_less_data, allow_new_ids, allow_time_gaps: accept that difference from the bundle's data.
    rollback: train nothing, and exchange the current version with the previous one.
    log: called with each line of the report.
    """
    directory = Path(bundle).expanduser().resolve()
    side_tables = {"links": links, "categories": categories, "users": users}
    side_tables |= {"item_features": item_features, "user_features": user_features}
    has_orders, has_tables = _is_provided(orders), any(map(_is_provided, side_tables.values()))
    overrides = {
        refresh_checks.ALLOW_LESS_DATA: allow_less_data,
        refresh_checks.ALLOW_NEW_IDS: allow_new_ids,
        refresh_checks.ALLOW_TIME_GAPS: allow_time_gaps,
    }
    override_options = [option for option, is_set in overrides.items() if is_set]
    if rollback:
        if has_orders or has_tables or dataset or data_path or override_options:
            raise UserError("--rollback trains nothing, so it takes no data and no --allow option.")
    elif has_orders == bool(dataset) or (has_tables if dataset else data_path):
        raise UserError("Give either the files of orders, with any others, or --dataset and any --data_path.")
    if not (directory / MANIFEST_FILE).is_file():
        raise UserError(f"{bundle} is not a bundle: it has no {MANIFEST_FILE}. Make one with `export`.")
    if rollback:
        with lock_directory(directory):
            restored = restore_previous_version(directory)
        log(f"Restored the previous version of {bundle}. It has {_describe_data(restored)}.")
        log("A second --rollback undoes this.")
        return
    with lock_directory(directory), _create_scratch_directory(directory) as scratch_directory:
        description, old_data, old_weights, _ = read_bundle(directory)
        if description.training is None:
            raise UserError(
                f"{bundle} is from before release 0.4, and lacks the settings of its training. "
                "Export it again from its run, and refresh that with --dataset."
            )
        model_spec = find_model(model or description.model) if model or not description.model_digest else None
        if model or description.model_digest:
            validate_model_matches(
                directory,
                description.model,
                description.model_digest,
                model_spec.source_class if model_spec else None,
            )
        source = (
            find_dataset_directory(dataset, data_path)
            if dataset
            else _convert_orders(old_data, orders, side_tables, scratch_directory, log)
        )
        run_directory = _train_model(
            description, old_data, model_spec, source, scratch_directory, override_options, log
        )
        new_snapshot = _load_validated_snapshot(run_directory, model_spec, scratch_directory, old_weights)
        new_snapshot.description.dataset = description.dataset
        replace_bundle(new_snapshot, directory)
    log(f"Refreshed {description.model} in {bundle}, up to epoch {description.epoch}.")
    log(f"It had {_describe_data(old_data)}. It has {_describe_data(new_snapshot.data)}.")
    log("--rollback restores the previous version.")


def _is_provided(source: Any) -> bool:
    """Return whether `source` has a value. `bool` would raise for a table."""
    return len(source) > 0 if isinstance(source, list | tuple | str) else source is not None


@contextmanager
def _create_scratch_directory(bundle_directory: Path) -> Iterator[Path]:
    """Yield a private directory, for users' histories, inside the bundle, whose parent may be read-only."""
    scratch_directory = bundle_directory / ".refreshing"
    shutil.rmtree(scratch_directory, ignore_errors=True)
    scratch_directory.mkdir(mode=0o700)
    try:
        yield scratch_directory
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)


def _convert_orders(
    old_data: PreparedData, orders: Any, side_tables: dict[str, Any], output_directory: Path, log: Log
) -> Path:
    side_tables = {table: source if _is_provided(source) else None for table, source in side_tables.items()}
    if not old_data.recipe or old_data.recipe["format"] != "table":
        raise UserError(
            f"This bundle does not record that its data came from `convert table`. {_CONVERSION_HINT}"
        )
    for table in old_data.recipe["tables"]:
        if side_tables.get(table.replace("-", "_"), ()) is None:
            raise UserError(f"This bundle's data had a file of {table}. Give today's with --{table}.")
    recorded_options, reading = old_data.recipe["options"], old_data.recipe["reading"]
    stored_options = {
        field.name: recorded_options[field.name]
        for field in fields(Options)
        if field.name in recorded_options
    }
    split = "global-time" if old_data.events and not recorded_options.get("sequential") else "ratio"
    if old_data.event_table.positions is not None:
        split = "time"  # Loading derives positions only from a split that follows each user's order.
    options = Options(
        **{key: value for key, value in stored_options.items() if key not in (*_SPLIT_OPTIONS, "since")},
        since=recorded_options["since"] and date.fromisoformat(recorded_options["since"]),
        # Without an order column, only this split derives orders from the timestamps.
        split="last-order" if recorded_options.get("split") == "last-order" else split,
    )
    # A refresh holds nothing out, so it needs no timestamps of side information, and none of it can leak.
    time_roles = {"links": LINK_TIME_ROLE, "categories": PRODUCT_TIME_ROLE}
    ignored_columns = {role: "none" for table, role in time_roles.items() if side_tables[table] is not None}
    reading = Reading(**reading | {"columns": ignored_columns | reading["columns"] | {"part": "none"}})
    try:
        record = _convert_with_stored_options(orders, side_tables, output_directory, options, reading, log)
    except UserError as error:
        raise UserError(
            f"{error} If the files need other options than before, convert them yourself, and give --dataset."
        ) from None
    for note in record["notes"]:
        if note not in (LAST_ORDER_NOTE, *describe_undated(record["undated_side_information"])):
            log(f"Note: {note}")
    return output_directory / "newer"


def _convert_with_stored_options(
    orders: Any,
    side_tables: dict[str, Any],
    output_directory: Path,
    options: Options,
    reading: Reading,
    log: Log,
) -> dict[str, Any]:
    """Convert `orders`, dropping a stored != condition that matches no row: there may be no cancellation."""
    while True:
        try:
            return convert_files(
                "table", orders, "newer", output_directory, options=options, reading=reading, **side_tables
            )
        except UnmatchedConditionError as error:
            if Condition.parse(error.condition).operator != "!=":
                raise
            log(f"Note: The bundle's condition {error.condition!r} drops no row of these files.")
            options = replace(options, where=tuple(text for text in options.where if text != error.condition))


def _train_model(
    description: ModelDescription,
    old_data: PreparedData,
    model_spec: Any,
    source: Path,
    scratch_directory: Path,
    override_options: Collection[str],
    log: Log,
) -> Path:
    require_dataset(source)
    loading_settings = {
        key: value for key, value in read_dataset_settings(source).items() if key in LOADING_KEYS
    }
    # A setting that is newer than the bundle takes its schema's default, which is the earlier behaviour.
    settings = {
        key: field.get_default(call_default_factory=True)
        for key, field in model_spec.schema.model_fields.items()
        if not field.is_required()
    }
    settings |= (description.training or {}) | {"benchmark_filename": None} | loading_settings
    use_times = old_data.events is not None if old_data.event_table.positions is None else None
    settings |= {"use_times": use_times, "rank_new_items": old_data.ranks_new_items}
    settings["exclude_seen"] = old_data.exclude_seen
    settings["product_columns"] = [*old_data.product_columns, *loading_settings.get("product_columns", ())]
    path_settings = {
        "dataset": source.name,
        "data_path": str(source.parent),
        "checkpoint_dir": str(scratch_directory),
    }
    config = experiment.configure_from_settings(model_spec, settings | path_settings)
    experiment.validate_refit(config)
    data = load_data(config.final_config_dict)
    for message, option in refresh_checks.find_discrepancies(old_data, data):
        if option not in override_options:
            raise UserError(f"The new data {message}. If that is meant, add {option}.")
        log(f"Note: The new data {message}.")
    data = replace(
        data,
        name=old_data.name,
        recipe=old_data.recipe if source.parent == scratch_directory else data.recipe,
    )
    return Path(experiment.refit_on_data(data, config, description.epoch, old_data, "a bundle").run_dir)


def _load_validated_snapshot(
    run_directory: Path, model_spec: Any, scratch_directory: Path, old_weights: Weights
) -> Snapshot:
    """Export the run, load it as a server would, and validate its recommendations."""
    model = model_spec.source_class if model_spec.digest else None
    try:
        Recommender(load_snapshot(run_directory, model)).export(
            scratch_directory / "candidate", store_lists=STORED_LIST_KEYS[0] in old_weights
        )
        snapshot = load_snapshot(scratch_directory / "candidate", model)
        refresh_checks.validate_serving(snapshot, old_weights)
    except UserError as error:
        raise UserError(f"The new model cannot be served, so the bundle is unchanged. {error}") from None
    return snapshot


def _get_time_range(data: PreparedData) -> tuple[float, float]:
    events = EventTable.concatenate((data.events or {}).values())
    return float(events.times.min()), events.latest_timestamp


def _describe_data(data: PreparedData) -> str:
    text = f"{data.get_all_interactions().nnz:,} interactions of {len(data.users) - 1:,} users"
    text += " from {} to {}".format(*map(format_timestamp, _get_time_range(data))) if data.events else ""
    text += f", with {len(data.items) - 1:,} items"
    return text + (f" and {len(data.cold_items.ids):,} with no order yet" if data.cold_items else "")

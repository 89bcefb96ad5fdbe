"""`recbole_h2o.compare`: from DataFrames and a list of models to a leaderboard."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from recbole_h2o.convert import Options, Reading, convert_frames
from recbole_h2o.convert.reading.frames import is_frame
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import Entry, Setup, mark_baselines, parse_entries
from recbole_h2o.leaderboard.fork_server import get_process_context
from recbole_h2o.settings.files import Settings
from recbole_h2o.tuning.options import Resources

if TYPE_CHECKING:
    from recbole_h2o.integration.model_spec import ModelLike
    from recbole_h2o.leaderboard.report import Leaderboard


def compare(
    interactions: pd.DataFrame,
    models: "Sequence[ModelLike | Entry] | Mapping[str, ModelLike] | None" = None,
    *,
    valid_rows: pd.DataFrame | None = None,
    test_rows: pd.DataFrame | None = None,
    links: pd.DataFrame | None = None,
    categories: pd.DataFrame | None = None,
    users: pd.DataFrame | None = None,
    options: Options = Options(),  # noqa: B008
    reading: Reading = Reading(),  # noqa: B008
    settings: Settings | None = None,
    seeds: int = 3,
    test: bool = True,
    tune: int | None = None,
    baselines: str | Sequence[str] = (),
    user_bins: Sequence[int] = (),
    item_bins: Sequence[int] = (),
    name: str = "data",
    out: str | Path = "saved/comparison",
) -> "Leaderboard":
    """Convert the tables, train each model on one split, and compare the models.

    interactions, and the other tables: pandas or Polars DataFrames, or Arrow tables.
    models: names, references, classes or Entry objects; or a dict from labels to models.
    valid_rows, test_rows: a predefined split, of which `interactions` is then the training split.
    options, reading: as for `convert_frames`.
    settings: as for `--set`, so `{"LABEL.KEY": value}` is for one entry.
    seeds: the number of runs of each model.
    test: whether to evaluate on the test split.
    tune: the number of tuning trials of each entry, on the validation split.
    baselines: labels of the entries that a star is measured against; by default, every other entry.
    user_bins, item_bins: the training interaction counts at which a new slice starts; by default, quartiles.
    name: the dataset's name.
    out: the directory of the dataset, the runs and the reports. A later call reuses the runs.
    """
    if seeds < 1:
        raise UserError(f"seeds must be at least 1, not {seeds}.")
    if is_frame(test):
        raise UserError("`test` says whether models are tested. Give the test DataFrame as `test_rows`.")
    entries, output_directory = _build_entries(models), Path(out).expanduser()
    get_process_context()  # The fork server's imports overlap with those below.

    from recbole_h2o.leaderboard import progress
    from recbole_h2o.leaderboard.planning import build_default_entries, plan
    from recbole_h2o.leaderboard.process_executor import run_in_subprocesses
    from recbole_h2o.leaderboard.running import run_leaderboard

    log, data_path = partial(print, file=sys.stderr), output_directory / "data"
    record = convert_frames(
        interactions,
        name,
        data_path,
        valid=valid_rows,
        test=test_rows,
        links=links,
        categories=categories,
        users=users,
        options=options,
        reading=reading,
        overwrite=True,
    )
    for note in record["notes"]:
        log(note)
    settings = {**(settings or {}), "data_path": data_path}
    setup = Setup(
        output_directory / "runs",
        seeds,
        settings=settings,
        test=test,
        user_bins=user_bins,
        item_bins=item_bins,
    )
    baselines = [baselines] if isinstance(baselines, str) else baselines
    groups = plan(name, mark_baselines(entries or build_default_entries(name, setup), baselines), setup)
    progress.log_dataset_notes(groups, log)
    if tune:
        from recbole_h2o.leaderboard.tuning import tune_groups

        groups = tune_groups(groups, setup, tune, Resources(), output_directory, log)
    executor = partial(run_in_subprocesses, log=log)
    return run_leaderboard(groups, output_directory, executor, progress.make_outcome_logger(groups, log))


def _build_entries(models: "Sequence[ModelLike | Entry] | Mapping[str, ModelLike] | None") -> list[Entry]:
    if isinstance(models, Mapping):
        return [Entry(label, model) for label, model in models.items()]
    entries: list[Entry] = []
    for model in [models] if isinstance(models, str | type) else models or ():
        if isinstance(model, str):
            entries += parse_entries([model])
        elif isinstance(model, Entry | type):
            entries.append(model if isinstance(model, Entry) else Entry(model.__name__, model))
        else:
            raise UserError(f"A model is a name or a class, and not {type(model).__name__} object.")
    return entries

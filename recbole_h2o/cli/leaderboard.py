"""`recbole-h2o leaderboard`."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import recbole_h2o
from recbole_h2o.cli.console import err
from recbole_h2o.cli.tune import (
    Address,
    CpusPerTrial,
    DataPath,
    GpusPerTrial,
    parse_overrides,
    show_sweep_progress,
)
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import (
    Setup,
    assign_search_spaces,
    mark_baselines,
    parse_entries,
    validate_unique_names,
)
from recbole_h2o.leaderboard.fork_server import start_fork_server
from recbole_h2o.models.registry import (
    DEFAULT_LEADERBOARD_MODELS,
    DEFAULT_REPEAT_MODELS,
    DEFAULT_SEQUENTIAL_MODELS,
    DEFAULT_SOCIAL_MODELS,
    DEFAULT_TIME_AWARE_MODELS,
    FAST_MODELS,
)
from recbole_h2o.settings.files import Settings, validate_config_files
from recbole_h2o.tuning.options import Resources

if TYPE_CHECKING:
    from recbole_h2o.leaderboard.jobs import Executor, JobRunner
    from recbole_h2o.leaderboard.planning import ComparisonGroup
    from recbole_h2o.leaderboard.report import Leaderboard

# Settings that --set may not give, each with the option that gives it.
_OPTION_BY_RESERVED_KEY = {"model": "--models", "dataset": "--dataset", "checkpoint_dir": "--runs"}

Out = Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The directory of the reports.")]
Seeds = Annotated[
    int,
    typer.Option(
        min=1,
        metavar="N",
        help="Runs of each model, with seeds counted up from the setting seed. A deterministic model "
        "runs once.",
    ),
]
Protocol = Annotated[
    str | None, typer.Option(metavar="P", help="full or sampled. Default: the dataset's, or else full.")
]
ConfigFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--config_files", "--config-files", metavar="FILE", help="YAML settings for all models. Repeatable."
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[LABEL.]KEY=VALUE",
        help="A setting for all entries, or for one, over any config file. Repeatable.",
    ),
]
Runs = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        file_okay=False,
        help="The directory of reusable runs, which commands can share. Default: OUT/runs.",
    ),
]
NoTest = Annotated[
    bool,
    typer.Option(
        "--no-test",
        help="Report validation only, without significance tests, slices or coverage. The same command "
        "without this flag tests the trained runs.",
    ),
]
Baselines = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL,...", help="The entries to beat for a star. Default: every other entry."),
]
Datasets = Annotated[
    list[str], typer.Option(metavar="NAME", help="A dataset. Give several with commas, or by repeating.")
]
_BINS_HELP = "Slice {} at these counts of training interactions: 5,20 gives 0-4, 5-19 and 20 or more. "
"Default: quartiles."
UserBins = Annotated[str | None, typer.Option(metavar="N,...", help=_BINS_HELP.format("users"))]
ItemBins = Annotated[str | None, typer.Option(metavar="N,...", help=_BINS_HELP.format("items"))]
Tune = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="First give each entry N trials on validation. Settings that you gave stay fixed, and the "
        "sweeps are kept in RUNS/sweeps/.",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Do N runs at once, on Ray. They slow each other, so do not publish their times. Default: "
        "one, without Ray.",
    ),
]


def leaderboard(
    dataset: Datasets,
    out: Out,
    data_path: DataPath = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Each as [LABEL=]MODEL[:SETTINGS.yaml], where MODEL is a general or sequential model, "
            f"FILE.py:Class or package.module:Class. `fast` stands for {', '.join(FAST_MODELS)}. "
            f"Default: {', '.join(DEFAULT_LEADERBOARD_MODELS)}, "
            f"with {', '.join(DEFAULT_SOCIAL_MODELS)} where there are links, "
            f"{', '.join(DEFAULT_TIME_AWARE_MODELS)} where there are timestamps, "
            f"{', '.join(DEFAULT_SEQUENTIAL_MODELS)} where each user's last items are held out, "
            f"and {', '.join(DEFAULT_REPEAT_MODELS)} with --set exclude_seen=false.",
        ),
    ] = None,
    baselines: Baselines = None,
    seeds: Seeds = 3,
    protocol: Protocol = None,
    config_files: ConfigFiles = None,
    assignments: Assignments = None,
    runs: Runs = None,
    no_test: NoTest = False,
    user_bins: UserBins = None,
    item_bins: ItemBins = None,
    figures: Annotated[
        bool,
        typer.Option(
            "--figures",
            help="Also save each chart as figure-*.pdf and .png (300 dpi), 3.4 inches wide for a paper's "
            "column. They replace those of an earlier report. The charts are differences, loss, "
            "validation-by-{time,epoch}, accuracy-by-{time,memory}, cold-start, items-by-popularity "
            "and users-by-*.",
        ),
    ] = False,
    stock: Annotated[
        bool,
        typer.Option(
            "--stock",
            help="Run the baselines as stock RecBole, in a table of their own. Only the stopping rule and "
            "the metrics are the leaderboard's, so its rows are comparable only with each other. Each "
            "seed draws a new split unless the dataset stores one, and there are no significance "
            "tests or slices. With --workers, workers need the dataset on their disks.",
        ),
    ] = False,
    tune: Tune = None,
    spaces: Annotated[
        list[str] | None,
        typer.Option("--space", metavar="LABEL=FILE", help="An entry's search space for --tune. Repeatable."),
    ] = None,
    workers: Workers = None,
    cpus_per_trial: CpusPerTrial = 1,
    gpus_per_trial: GpusPerTrial = None,
    address: Address = None,
) -> None:
    """Train several models on one split, and say which is best and whether the difference is real.

    The command first runs one epoch of each model, and estimates the remaining time for 10 to 130 epochs,
    except on Ray or with --stock. The exit status is 0 if no model failed, 1 if one did, and 2 for bad input.
    A model that only pre-trains, such as RaCT, is ranked by its last epoch.

    Cost columns: Train s is building the model and all its epochs, without validation. Epoch s is the mean
    training epoch. Eval s is one pass over the validation split, and Test s is loading the selected weights
    and one pass over the test split. Peak MiB is the most memory that any seed's run added to its process,
    GPU memory included. Params counts the gradient-trained weights. A reused run keeps its earlier times.

    Coverage is the fraction of items in some user's top-k on the test split, at the cutoff of valid_metric;
    if ItemCoverage is among the metrics, it is that value, which counts RecBole's padding id as an item.
    Popularity is the recommended items' mean number of training interactions.
    """
    datasets = parse_datasets(dataset)
    entries = parse_entries(_split_names(models, "--models"))
    baseline_labels = parse_baselines(baselines)
    settings = parse_shared_settings(assignments, data_path=data_path, protocol=protocol)
    setup = Setup(
        runs or out / "runs",
        seeds,
        validate_config_files(config_files),
        settings,
        not no_test,
        stock,
        user_bins=parse_bins(user_bins, "--user-bins"),
        item_bins=parse_bins(item_bins, "--item-bins"),
    )
    resources = Resources(address, workers, cpus_per_trial, gpus_per_trial)
    if tune and stock:
        raise UserError("--stock keeps RecBole's own settings, so it cannot go with --tune.")
    if spaces and not tune:
        raise UserError("--space needs --tune.")
    initialize_runtime(resources, tune)

    from recbole_h2o.leaderboard import progress
    from recbole_h2o.leaderboard.jobs import run_job
    from recbole_h2o.leaderboard.output import write_reports, write_reports_with_figures
    from recbole_h2o.leaderboard.planning import build_default_entries, plan
    from recbole_h2o.leaderboard.running import run_leaderboard

    entries_by_dataset = {
        name: assign_search_spaces(entries or build_default_entries(name, setup), spaces or [])
        for name in datasets
    }
    groups = [
        group
        for name, dataset_entries in entries_by_dataset.items()
        for group in plan(name, mark_baselines(dataset_entries, baseline_labels), setup)
    ]
    progress.log_dataset_notes(groups, err.print)
    groups = tune_if_requested(groups, setup, tune, resources, out)
    executor = create_executor(resources, setup, run_job)
    log_outcome = progress.make_outcome_logger(groups, err.print)
    write = write_reports_with_figures if figures else write_reports
    report_result(run_leaderboard(groups, out, executor, log_outcome, format_command_line(), write), out)


def initialize_runtime(resources: Resources, trial_count: int | None) -> None:
    """Start the fork server unless jobs run on Ray, and then import RecBole while the server does too."""
    if not (resources.workers or resources.address):
        if resources != Resources() and not trial_count:
            raise UserError("--cpus-per-trial and --gpus-per-trial need --tune, --workers or --address.")
        start_fork_server()
    recbole_h2o.register()  # It imports RecBole faster than a plain import does.


def tune_if_requested(
    groups: list["ComparisonGroup"],
    setup: Setup,
    trial_count: int | None,
    resources: Resources,
    output_directory: Path,
) -> list["ComparisonGroup"]:
    """Return `groups` after `trial_count` tuning trials for each entry, or unchanged if that is None."""
    if not trial_count:
        return groups
    from recbole_h2o.leaderboard.tuning import tune_groups

    with show_sweep_progress(trial_count) as on_trial_update:
        return tune_groups(
            groups, setup, trial_count, resources, output_directory, err.print, on_trial_update
        )


def create_executor(resources: Resources, setup: Setup, runner: "JobRunner") -> "Executor":
    """Return the Ray executor under --workers or --address, and otherwise the subprocess executor."""
    if resources.workers or resources.address:
        from recbole_h2o.leaderboard.ray_executor import run_on_ray

        runs_directory = setup.runs.expanduser().resolve()
        return partial(run_on_ray, resources=resources, runs_directory=runs_directory, runner=runner)
    from recbole_h2o.cli.leaderboard_display import show_job_progress
    from recbole_h2o.leaderboard.process_executor import run_in_subprocesses

    return partial(run_in_subprocesses, monitor=show_job_progress, log=err.print, runner=runner)


def report_result(result: "Leaderboard", output_directory: Path) -> None:
    """Print `result`, and exit with status 1 if an entry failed."""
    from recbole_h2o.cli.leaderboard_display import print_leaderboard

    print_leaderboard(result, output_directory)
    if result.failures:
        raise typer.Exit(1)


def format_command_line() -> str:
    return shlex.join(["recbole-h2o", *sys.argv[1:]])


def parse_datasets(values: list[str]) -> list[str]:
    datasets = _split_names(values, "--dataset")
    validate_unique_names("dataset", datasets)
    return datasets


def parse_bins(text: str | None, option: str) -> list[int]:
    try:
        return [] if text is None else [int(count) for count in text.split(",")]
    except ValueError:
        raise UserError(f"{option} takes integers, as in {option} 5,20,100, and not {text!r}.") from None


def parse_baselines(values: list[str] | None) -> list[str]:
    return _split_names(values, "--baselines")


def parse_shared_settings(assignments: list[str] | None, **options: str | None) -> Settings:
    """Return the settings from the --set `assignments` and from `options`, such as `protocol`."""
    return parse_overrides(assignments or [], _OPTION_BY_RESERVED_KEY, **options)


def _split_names(values: list[str] | None, option: str) -> list[str]:
    """Split the comma-separated `values` of the repeatable `option`."""
    names = [name.strip() for value in values or [] for name in value.split(",")]
    if not all(names):
        raise UserError(f"{option} has an empty name.")
    return names

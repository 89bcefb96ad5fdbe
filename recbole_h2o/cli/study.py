"""`recbole-h2o study`."""

from functools import partial
from typing import Annotated

import typer

from recbole_h2o.cli import leaderboard as shared
from recbole_h2o.cli.console import err
from recbole_h2o.cli.tune import Address, CpusPerTrial, GpusPerTrial
from recbole_h2o.leaderboard.entries import Setup
from recbole_h2o.reporting.text import escape_unprintable
from recbole_h2o.settings.files import find_built_in_studies, validate_config_files
from recbole_h2o.tuning.options import Resources


def study(
    name: Annotated[
        str,
        typer.Argument(
            metavar="STUDY", help=f"A YAML file, or one of: {', '.join(find_built_in_studies())}."
        ),
    ],
    dataset: shared.Datasets,
    out: shared.Out,
    data_path: shared.DataPath = None,
    choice: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Which settings a study with choices runs, on all datasets. h2o-main needs movielens, "
            "steam or yelp.",
        ),
    ] = None,
    baselines: shared.Baselines = None,
    seeds: shared.Seeds = 3,
    protocol: shared.Protocol = None,
    config_files: shared.ConfigFiles = None,
    assignments: shared.Assignments = None,
    runs: shared.Runs = None,
    no_test: shared.NoTest = False,
    user_bins: shared.UserBins = None,
    item_bins: shared.ItemBins = None,
    tune: shared.Tune = None,
    workers: shared.Workers = None,
    cpus_per_trial: CpusPerTrial = 1,
    gpus_per_trial: GpusPerTrial = None,
    address: Address = None,
) -> None:
    """Run a paper's experiment, or your own list of variants, and say which differences are real.

    Later sources of a setting override earlier ones: the study's config_files and settings; --config_files;
    --set and --protocol; the variant's config_files and settings; --set LABEL.KEY=VALUE. A variant that must
    equal another is not trained, and the report names the one that it equals.

    With --tune, the settings that a variant names stay fixed. Sweep points take their variant's tuned
    settings, and a study of homophily subsets tunes on the whole dataset.
    """
    from recbole_h2o.studies.definition import read_study

    definition, datasets = read_study(name, choice), shared.parse_datasets(dataset)
    baseline_labels = shared.parse_baselines(baselines)
    settings = shared.parse_shared_settings(assignments, data_path=data_path, protocol=protocol)
    setup = Setup(
        runs or out / "runs",
        seeds,
        validate_config_files(config_files),
        settings,
        not no_test,
        user_bins=shared.parse_bins(user_bins, "--user-bins"),
        item_bins=shared.parse_bins(item_bins, "--item-bins"),
    )
    resources = Resources(address, workers, cpus_per_trial, gpus_per_trial)
    shared.initialize_runtime(resources, tune)

    from recbole_h2o.leaderboard import progress
    from recbole_h2o.studies.planning import plan_study
    from recbole_h2o.studies.running import get_job_runner, run_study

    tuner = partial(shared.tune_if_requested, trial_count=tune, resources=resources, output_directory=out)
    if tune:  # Validate first, so that a later dataset does not fail after hours of tuning.
        for dataset_name in datasets[1:]:
            plan_study(definition, dataset_name, setup, baselines=baseline_labels)
    plans = [plan_study(definition, dataset_name, setup, tuner, baseline_labels) for dataset_name in datasets]
    groups = [group for plan in plans for group in plan.groups]
    progress.log_dataset_notes(groups, err.print)
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        err.print(escape_unprintable(note))
    executor = shared.create_executor(resources, setup, get_job_runner(definition))
    log_outcome = progress.make_outcome_logger(groups, err.print)
    shared.report_result(run_study(plans, out, executor, log_outcome, shared.format_command_line()), out)

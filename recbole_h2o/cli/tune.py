"""The `tune` command."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

from recbole_h2o.cli import console
from recbole_h2o.errors import UserError
from recbole_h2o.leaderboard.entries import parse_assignments
from recbole_h2o.models.registry import validate_model_name
from recbole_h2o.settings.files import Settings, list_dotted_keys, validate_config_files
from recbole_h2o.storage.files import validate_output_path
from recbole_h2o.tuning.options import DEFAULT_GRACE_EPOCHS, DEFAULT_TRIALS, Plan, Resources

if TYPE_CHECKING:
    from recbole_h2o.tuning.state import SweepState, Trial

Address = Annotated[str | None, Option(help="HOST:PORT of a Ray cluster's head node, or auto.")]
DataPath = Annotated[
    str | None, Option("--data_path", "--data-path", metavar="DIR", help="The datasets' parent directory.")
]
CpusPerTrial = Annotated[int, Option(help="Cores, and so threads, for each run on Ray.")]
GpusPerTrial = Annotated[
    float | None,
    Option(
        help="The fraction of a GPU for each run on Ray, or 0 for the CPU. It limits the number of "
        "runs and not their memory. Default: 0.25 outside a sweep. In a sweep, the first trial "
        "runs alone until its first validation, and each GPU then takes up to 8 trials, at 1.5 "
        "times the largest measured peak plus 1 GiB each."
    ),
]
# Settings that --set rejects, and the option to use for each.
_OPTION_BY_KEY = {
    "model": "--model",
    "dataset": "--dataset",
    "checkpoint_dir": "--out",
    "threads": "--cpus-per-trial",
}


def parse_overrides(assignments: list[str], option_by_key: dict[str, str], **options: str | None) -> Settings:
    """Return the settings from the --set `assignments` and `options`. Reject the keys of `option_by_key`."""
    option_assignments = [f"{key}={value}" for key, value in options.items() if value is not None]
    settings = parse_assignments([*assignments, *option_assignments])
    for key in settings.keys() & option_by_key:
        raise UserError(f"--set cannot give {key}. Use {option_by_key[key]}.")
    return settings


def tune(
    model: Annotated[
        str, Option(help="A built-in general or sequential model, FILE.py:Class or package.module:Class.")
    ],
    dataset: Annotated[str, Option(help="The dataset's name.")],
    out: Annotated[Path, Option(file_okay=False, help="The sweep's directory. The same command resumes it.")],
    data_path: DataPath = None,
    space: Annotated[
        str | None, Option(help="A YAML file, or a built-in space such as H2OGNN-wide. Default: the model's.")
    ] = None,
    trials: Annotated[
        int | None, Option(help=f"Default: {DEFAULT_TRIALS}, or the full grid, or what --time-budget allows.")
    ] = None,
    time_budget: Annotated[
        float | None,
        Option(
            help="Seconds, summed over resumed commands, after which no trial starts. Running trials then "
            "stop, except trial 0 and the best so far."
        ),
    ] = None,
    search: Annotated[
        str,
        Option(
            help="tpe (Optuna's, once 8 trials have ended), random, or grid (every combination in a "
            "shuffled order, so the space cannot have uniform or loguniform)."
        ),
    ] = "tpe",
    prune: Annotated[
        bool | None,
        Option(
            "--prune/--no-prune",
            help="Stop a trial at epoch 5, 15, 45 and so on, unless its best score so far is in the top "
            "third of the trials that reached that epoch. Trial 0 is neither stopped nor compared "
            "with, since poor settings often learn fast at first. Default: with tpe only.",
        ),
    ] = None,
    grace_epochs: Annotated[
        int | None, Option(help=f"Epochs before any pruning. Default: {DEFAULT_GRACE_EPOCHS}.")
    ] = None,
    search_seed: Annotated[int, Option(help="Seeds the search. Trials share the model's seed.")] = 0,
    protocol: Annotated[str | None, Option(help="full or sampled.")] = None,
    config_files: Annotated[
        list[str] | None,
        Option(
            "--config_files",
            "--config-files",
            metavar="FILE",
            help="YAML settings for trial 0. The search still varies those in the space.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting for every trial, left out of the search."),
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            help="Concurrent trials. Default: as many as fit. With tpe and --trials, at most a third of "
            "the trials or 9, whichever is more, since TPE learns only from ended trials."
        ),
    ] = None,
    cpus_per_trial: CpusPerTrial = 1,
    gpus_per_trial: GpusPerTrial = None,
    address: Address = None,
) -> None:
    """Search for a model's best settings on validation, and test the best trial once.

    A failed trial is recorded with its reason, and the sweep continues. If its settings may not be the cause,
    it resumes from its last checkpoint in a new process: once after an error on a GPU or a dead process, with
    a whole GPU reserved, and up to three times after a lost node. If Ray kills a worker for lack of memory,
    the running trials resume half as many at a time, and the kill counts only against a trial that ran alone.
    A full disk stops the sweep and counts against no trial.
    """
    validate_model_name(model)
    files = validate_config_files(config_files)
    overrides = parse_overrides(settings or [], _OPTION_BY_KEY, data_path=data_path, protocol=protocol)
    fixed = tuple(list_dotted_keys(overrides))
    plan = Plan(space, trials, time_budget, search, prune, grace_epochs, search_seed, fixed)
    resources = Resources(address, workers, cpus_per_trial, gpus_per_trial)

    from recbole_h2o import experiment
    from recbole_h2o.data.loading import load_data
    from recbole_h2o.integration.config import uses_plugin_pipeline
    from recbole_h2o.reporting.tables import render_terminal
    from recbole_h2o.reporting.text import escape_unprintable
    from recbole_h2o.tuning import outputs, page
    from recbole_h2o.tuning.sweep import sweep

    for name in outputs.OUTPUT_FILES:
        validate_output_path(out / name, [*files, space])
    config = experiment.configure(model, dataset, files, overrides)
    data = load_data(config.final_config_dict) if uses_plugin_pipeline(config) else None
    console.err.print(escape_unprintable(f"Data: {config['data_path']}"))
    for note in data.notes if data else []:
        console.err.print(escape_unprintable(note))
    with show_sweep_progress(plan.max_trials) as on_trial_update:
        result = sweep(config, out, plan, resources, data=data, on_trial_update=on_trial_update)
    console.out.print("\n".join(page.summarize_sweep(result.state, result.best_trial)))
    tables = [
        page.build_params_table(result.state, result.best_trial),
        page.build_test_table(result.best_trial),
    ]
    for table in filter(None, tables):
        console.out.print(render_terminal(table))
    console.out.print(escape_unprintable(f"Wrote {', '.join(outputs.OUTPUT_FILES)} in {out}."))


@contextmanager
def show_sweep_progress(trial_count: float) -> Iterator[Callable[["SweepState", "Trial"], None]]:
    """Yield a callback that prints each ended trial and, on a terminal, updates a progress bar."""
    from recbole_h2o.reporting.text import escape_unprintable

    columns = [TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)]
    is_live = console.err.is_terminal
    with Progress(
        *columns, console=console.err, transient=True, disable=not is_live, refresh_per_second=2
    ) as bar:
        task = bar.add_task("starting workers", total=None if math.isinf(trial_count) else trial_count)

        def format_progress(trial: "Trial") -> str:
            return f"epoch {trial.epochs}" + (f", {trial.score:.4f}" if trial.score is not None else "")

        def show_update(state: "SweepState", trial: "Trial") -> None:
            best_trial = state.best_trial
            best = f"best {state.metric} {best_trial.score:.4f}" if best_trial else "no completed trial yet"
            if trial.status != "unfinished":
                line = (
                    f"trial {trial.number} {trial.status} ({format_progress(trial)}); {best}. {trial.error}"
                )
                console.err.print(escape_unprintable(line.strip()))
            running = [other for other in state.trials if other.status == "unfinished"]
            text = "  ".join([best, *(f"#{other.number} {format_progress(other)}" for other in running[:3])])
            bar.update(task, completed=len(state.trials) - len(running), description=text)

        yield show_update

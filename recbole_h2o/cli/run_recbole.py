"""The `run_recbole` command: RecBole's script, with any setting as `--key=value` or `--key value`."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from recbole_h2o.cli.console import err, out, report_errors
from recbole_h2o.errors import UserError
from recbole_h2o.models.registry import validate_model_name
from recbole_h2o.runtime.cgroups import limit_thread_pools
from recbole_h2o.runtime.gc import avoid_full_collections
from recbole_h2o.settings.files import validate_config_files
from recbole_h2o.storage.files import validate_output_path

USAGE = """\
usage: run_recbole --model=NAME [--dataset=NAME] [options] [--SETTING=VALUE ...]

Train one model, select its epoch on validation, and test it once.

  -m, --model NAME      a built-in model, such as H2OGNN or RecBole's LightGCN; or your own, as
                        FILE.py:Class or package.module:Class
  -d, --dataset NAME    default: ml-100k, which ships with RecBole; `sample` is a small synthetic one
  --data_path DIR       the dataset's parent directory; default: ./atomic_data, then ./dataset
  --protocol P          full (default): rank the whole catalogue; sampled: rank against 100 fixed negatives
  --config_files F      YAML settings; give several by repeating the option
  --result_file F       also write the result JSON here
  --refit               then train on all splits for the selected epochs: a model to serve, with no metric
  --stock               RecBole's own data handling, defaults and classes, with only its crashes repaired
  --SETTING=VALUE       any setting, such as --epochs=50, --seed=1 or --eval_args.order=TO;
                        `recbole-h2o settings [MODEL]` lists them

Each run has a directory under ./saved. The same command resumes an interrupted run.
The exit status is 2 for bad input or a NaN loss or score, 1 for a failed read or write, and 130 for Ctrl-C.
"""

_SHORT_OPTIONS = {"-m": "--model", "-d": "--dataset"}
_FLAGS = ("stock", "refit")


def parse_options(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return (options, config_files) from the command-line `arguments`. The values stay strings."""
    options: dict[str, str] = {}
    files: list[str] = []
    remaining = list(arguments)
    while remaining:
        name, has_value, value = remaining.pop(0).partition("=")
        name = _SHORT_OPTIONS.get(name, name)
        if not name.startswith("--"):
            raise UserError(f"Unexpected argument {name!r}. Write settings as --key=value; see --help.")
        key = name[2:].replace("-", "_")
        if not has_value and key in _FLAGS:
            value = "true"
        elif not has_value:
            if not remaining or remaining[0].startswith("--"):
                raise UserError(f"{name} needs a value, as in {name}=VALUE.")
            value = remaining.pop(0)
        if key == "config_files":
            files += [value] if Path(value).is_file() else value.split()  # RecBole's script splits on blanks.
        elif options.setdefault(key, value) != value:
            raise UserError(f"{name} is given twice, as {options[key]!r} and {value!r}.")
    return options, files


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        out.print(USAGE, end="")
        sys.exit(0 if arguments else 2)
    avoid_full_collections()
    limit_thread_pools()
    with report_errors():
        _run_command(*parse_options(arguments))


def _pop_flag(options: dict[str, str], key: str) -> bool:
    value = options.pop(key, "false").lower()
    if value not in ("true", "false"):
        raise UserError(f"--{key} cannot be {value!r}: it takes no value.")
    return value == "true"


def _run_command(options: dict[str, str], config_files: list[str]) -> None:
    stock, refit = _pop_flag(options, "stock"), _pop_flag(options, "refit")
    result_file = Path(options.pop("result_file")) if "result_file" in options else None
    if result_file and result_file.is_dir():
        raise UserError(f"--result_file must name a file, and {result_file} is a directory.")
    model, dataset = options.pop("model", None), options.pop("dataset", None)
    validate_config_files(config_files)
    if model or not config_files:  # A file may name the model.
        validate_model_name(model)

    from recbole_h2o import experiment
    from recbole_h2o.cli.run_display import print_result, show_epoch_progress
    from recbole_h2o.integration.config import uses_plugin_pipeline
    from recbole_h2o.integration.sequential import explain_stock_mode

    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    config = experiment.configure(model, dataset, config_files, dict(options), stock)
    if refit:
        experiment.validate_refit(config)
    if not uses_plugin_pipeline(config) and not config.external_config_dict.get("stock"):
        err.print(
            f"{config['model']} runs as stock RecBole, on RecBole's split: {explain_stock_mode(config)}"
        )
    if result_file and not result_file.is_char_device():
        validate_output_path(result_file, map(Path, config_files))
        result_file.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(result_file.parent, os.W_OK):
            raise UserError(f"--result_file cannot be written: {result_file.resolve().parent} is read-only.")
    with show_epoch_progress(config) as on_epoch:
        result = experiment.run(config, reuse=refit, on_epoch=on_epoch)
    print_result(result)
    if refit:
        with show_epoch_progress(config, result.best_epoch) as on_epoch:
            result = experiment.refit(config, result, on_epoch)
        out.print(
            f"Refit on all splits up to epoch {result.best_epoch}, so it has no metric: {result.run_dir}"
        )
    if result_file:
        result.save(result_file)

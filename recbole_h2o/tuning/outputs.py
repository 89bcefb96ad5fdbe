"""A sweep's output files: best.yaml, trials.csv and sweep.html."""

import re
from pathlib import Path
from typing import Any

import yaml

from recbole_h2o.data.loading import LOADING_KEYS
from recbole_h2o.models.registry import GRAPH_MODELS, import_graph_model
from recbole_h2o.reporting.spreadsheet import write_csv
from recbole_h2o.settings.layers import read_plugin_defaults, read_recbole_data_defaults
from recbole_h2o.settings.resolving import drop_keys
from recbole_h2o.storage.files import write_text
from recbole_h2o.tuning.page import render_sweep_page
from recbole_h2o.tuning.state import SweepState, Trial

BEST_FILE, TRIALS_FILE, PAGE_FILE = OUTPUT_FILES = ("best.yaml", "trials.csv", "sweep.html")
_TRIAL_COUNT_PREFIX = "# tuning_trials: "
_LAYOUT_KEYS = (
    *("encoding", "field_separator", "seq_separator", "load_col", "additional_feat_suffix"),
    *("alias_of_user_id", "alias_of_item_id", "NET_SOURCE_ID_FIELD", "NET_TARGET_ID_FIELD"),
    *("USER_ID_FIELD", "ITEM_ID_FIELD", "RATING_FIELD", "TIME_FIELD", "CATEGORY_FIELD", "TITLE_FIELD"),
)


def write_trials_table(state: SweepState, directory: Path) -> None:
    write_csv(directory / TRIALS_FILE, [_build_trial_row(state, trial) for trial in state.trials])


def write_outputs(state: SweepState, directory: Path) -> None:
    write_trials_table(state, directory)
    if state.best_trial:
        write_text(directory / BEST_FILE, render_best_yaml(state, state.best_trial))
        write_text(directory / PAGE_FILE, render_sweep_page(state, state.best_trial))


def render_best_yaml(state: SweepState, best_trial: Trial) -> str:
    """Return YAML with every model and training setting, so that a changed default does not affect it.

    The dataset's path and file layout are omitted, so that the file works with a copy of the dataset.
    """
    data_defaults = read_recbole_data_defaults(state.settings["dataset"]) | {
        key: value for key, value in read_plugin_defaults().items() if key in LOADING_KEYS
    }
    omitted_keys = {"data_path", "benchmark_filename", *best_trial.params}
    default_keys = [key for key, default in data_defaults.items() if state.settings.get(key) == default]
    omitted_keys |= {*_LAYOUT_KEYS, "retrain", *default_keys} - set(state.given)
    shared_settings = drop_keys(
        state.settings | _get_added_settings(state) | state.placement, list(omitted_keys)
    )
    sections = {
        f"Trial {best_trial.number}: validation {state.metric} {best_trial.score}": best_trial.params,
        "The same in every trial": shared_settings,
    }
    return f"{_TRIAL_COUNT_PREFIX}{state.executed_trial_count}\n" + "\n".join(
        f"# {title}\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}"
        for title, settings in sections.items()
    )


def read_trial_count(path: Path) -> int | None:
    """Return the trial count in the header of the best.yaml at `path`, or None if it has none."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    match = re.search(rf"^{_TRIAL_COUNT_PREFIX}(\d+)\s*$", text, re.MULTILINE)
    return int(match[1]) if match else None


def _get_added_settings(state: SweepState) -> dict[str, object]:
    """Return the settings added to the model since the sweep, at their defaults, which keep its behavior."""
    if (model := state.settings["model"]) not in GRAPH_MODELS:
        return {}
    model_class: Any = import_graph_model(model)
    fields = model_class.Settings.model_fields
    return {key: field.default for key, field in fields.items() if key not in state.settings}


def _build_trial_row(state: SweepState, trial: Trial) -> dict[str, object]:
    return {
        "trial": trial.number,
        "status": trial.status,
        f"valid_{state.metric}": trial.score,
        **trial.params,
        "best_epoch": trial.records[-1][0] if trial.records else None,
        "epochs": trial.epochs,
        "seconds": round(trial.seconds, 2),
        "ended_at_seconds": round(trial.ended_at, 2),
        "device": trial.device,
        "error": trial.error,
    }

"""Tuning each entry before the comparison. This module is imported on demand, because it imports Ray."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from recbole_h2o import experiment
from recbole_h2o.leaderboard.entries import Entry, Setup
from recbole_h2o.leaderboard.output import validate_output_directory
from recbole_h2o.leaderboard.planning import ComparisonGroup, ResolvedEntry, rebuild_group
from recbole_h2o.leaderboard.progress import Log
from recbole_h2o.reporting.text import escape_unprintable
from recbole_h2o.storage.files import lock_directory
from recbole_h2o.tuning import options
from recbole_h2o.tuning.cluster import ray_session
from recbole_h2o.tuning.controller import TrialCallback
from recbole_h2o.tuning.space import find_space, load_space
from recbole_h2o.tuning.sweep import NoCompletedTrialError, sweep


def tune_groups(
    groups: Sequence[ComparisonGroup],
    setup: Setup,
    trial_count: int,
    resources: options.Resources,
    output_directory: Path,
    log: Log,
    on_trial_update: TrialCallback = lambda state, trial: None,
) -> list[ComparisonGroup]:
    """Return `groups` with each entry's best settings from `trial_count` trials on the validation split."""

    def tune_entry(resolved: ResolvedEntry, dataset: str) -> Entry:
        entry, job = resolved.entry, resolved.jobs[0]
        assert job.data is not None
        name = escape_unprintable(f"{entry.label} on {dataset}")

        def skip_tuning(reason: str) -> Entry:
            log(f"{name} is not tuned: {reason}.")
            return replace(entry, untuned_reason=reason)

        if not (named_space := find_space(resolved.model, entry.space)):
            return skip_tuning("it has no search space")
        # The user's explicit settings stay fixed, or tuning would undo an ablation.
        space, fixed_keys = named_space[1], tuple(sorted(resolved.explicit_keys))
        if space.keys() <= resolved.explicit_keys:
            return skip_tuning("all the settings of its space were given")
        config = experiment.configure_from_settings(job.model, job.settings | {"gpu_id": None})
        inputs = [job.data.fingerprint, space, fixed_keys, resources.cpus_per_trial, resources.gpus_per_trial]
        key = experiment.compute_run_key(config, hashlib.sha256(repr(inputs).encode()).hexdigest())
        directory = setup.runs / "sweeps" / f"{job.model.name}-{dataset}-{trial_count}-{key}"
        log(f"Tuning {name} in {escape_unprintable(directory)}")
        search = options.Plan(entry.space, trial_count, fixed=fixed_keys)
        try:
            outcome = sweep(
                config,
                directory,
                search,
                resources,
                data=job.data,
                test=False,
                on_trial_update=on_trial_update,
            )
        except NoCompletedTrialError as error:
            log(escape_unprintable(error))
            return skip_tuning("none of its trials ran to its end")
        return replace(
            entry, trial_count=outcome.state.executed_trial_count, tuned_settings=outcome.best_trial.params
        )

    # Validate all search spaces first, so that an invalid one does not fail after hours of tuning.
    for resolved in (resolved for group in groups for resolved in group.entries):
        if find_space(resolved.model, resolved.entry.space):
            load_space(resolved.model, resolved.jobs[0].settings, resolved.entry.space)
    with lock_directory(output_directory):
        validate_output_directory(output_directory)
        with ray_session(resources.address):
            tuned = [[tune_entry(resolved, group.dataset) for resolved in group.entries] for group in groups]
    return [rebuild_group(group, entries, setup) for group, entries in zip(groups, tuned, strict=True)]

"""Computing one dataset's results from its jobs' outcomes. All selection uses the validation split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from pydantic_core import to_jsonable_python
from recbole.evaluator import metrics_dict

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.timestamps import has_timestamp_field
from recbole_h2o.evaluation import per_user
from recbole_h2o.evaluation.significance import apply_holm_correction, run_paired_test
from recbole_h2o.evaluation.slices import (
    Slice,
    build_repeat_slices,
    build_returning_user_slices,
    build_slices,
)
from recbole_h2o.leaderboard.conclusion import list_caveats
from recbole_h2o.leaderboard.jobs import Job, JobOutcome
from recbole_h2o.leaderboard.planning import ComparisonGroup, ResolvedEntry
from recbole_h2o.leaderboard.records import (
    Comparison,
    Cost,
    DatasetLeaderboard,
    EntryResult,
    MeanStd,
    RunSummary,
    Setting,
    SliceResult,
    Task,
)
from recbole_h2o.storage.results import Rankings, RunResult

RankingMetrics = dict[str, list[dict[str, np.ndarray]]]  # label -> seed index -> metric -> (rankings,)


def summarize_group(group: ComparisonGroup, outcomes: Mapping[Job, JobOutcome]) -> DatasetLeaderboard:
    """Return the ranked entries of `group`, with their significance tests and slices."""
    metric = group.shared_settings["valid_metric"].lower()
    outcomes_by_label = {
        resolved.label: [outcomes[job] for job in resolved.jobs] for resolved in group.entries
    }
    rows = [
        _summarize_entry(resolved, outcomes_by_label[resolved.label], group.data, metric)
        for resolved in group.entries
    ]
    if not group.control:
        # A baseline wins a tie, since a new model has to beat it.
        rows.sort(key=lambda row: (-row.valid[metric].mean if row.valid else np.inf, not row.is_baseline))
    finished_rows = [row for row in rows if row.status == "finished"]
    baselines = _select_baselines(group, finished_rows)
    candidates = baselines if baselines or group.control else [row.label for row in finished_rows]
    reference = next(iter(candidates), None)
    is_retrained = any(_is_retrained(outcomes[job]) for job in group.jobs)
    metrics = list(finished_rows[0].valid) if finished_rows else [metric]

    comparisons, slice_results = [], []
    rankings = {row.label: _get_rankings(outcomes_by_label[row.label]) for row in finished_rows}
    if group.data and reference and rankings[reference]:
        values = {
            label: [per_user.compute_ranking_metrics(run, metrics) for run in runs]
            for label, runs in rankings.items()
        }
        reference_run = rankings[reference][0]
        comparisons = _compare_entries(
            values, reference_run.users, baselines or [reference], metric, is_ranked=not group.control
        )
        training_data = _get_training_data(group.data, is_retrained)
        slices = [
            *build_repeat_slices(group.data, reference_run),
            *build_returning_user_slices(group.data, reference_run),
            *build_slices(training_data, reference_run, group.user_bins, group.item_bins),
        ]
        slice_results = [_summarize_slice(subset, reference_run.users, rankings, values) for subset in slices]
    board = DatasetLeaderboard(
        task=_identify_task(group),
        exclude_seen=group.data is None or group.data.exclude_seen,
        is_retrained=is_retrained,
        data_dir=group.shared_settings["data_path"],
        unapplied=group.notes,
        windows=group.data.windows if group.data else [],
        dataset=group.dataset,
        protocol=group.shared_settings["protocol"],
        stock=group.data is None,
        is_tested=group.test,
        metric=metric,
        metric_names={key: format_metric_name(key) for key in metrics},
        sizes=_count_dataset_sizes(group.data) if group.data else {},
        data_fingerprint=group.data.fingerprint if group.data else None,
        notes=group.data_notes,
        rules=group.reported_settings,
        rows=rows,
        reference=reference,
        baselines=baselines,
        control=group.control,
        comparisons=comparisons,
        slices=slice_results,
    )
    board.cautions = list_caveats(board)
    return board


def _identify_task(group: ComparisonGroup) -> Task:
    """Return what the test split holds. It is the next item if leave-one-out followed the timestamps."""
    if group.data and group.data.is_last_order_split:
        return "next order"
    if group.data and group.data.recipe:
        # `convert` stores the timestamps that it split by, whether or not models may use them.
        directory, settings = (
            Path(group.shared_settings["data_path"]),
            group.shared_settings | {"use_times": None},
        )
        is_leave_one_out = group.data.recipe["options"].get("split") == "leave-one-out"
        return "next item" if is_leave_one_out and has_timestamp_field(directory, settings) else "top-N"
    # The reported value lacks the split's keys if the split is stored.
    eval_args = next(setting.value for setting in group.reported_settings if setting.key == "eval_args")
    return "next item" if "LS" in eval_args.get("split", {}) and eval_args["order"] == "TO" else "top-N"


def _get_rankings(outcomes: Sequence[JobOutcome]) -> list[Rankings]:
    return [outcome.rankings for outcome in outcomes if outcome.rankings]


def _is_retrained(outcome: JobOutcome) -> bool:
    return bool(outcome.result and outcome.result.retrained and outcome.result.test_result)


def _get_training_data(data: PreparedData, is_retrained: bool) -> PreparedData:
    """Return `data` with the training split of the tested models."""
    if not is_retrained:
        return data
    return data.graphs.get_or_compute("as retrained", data.with_validation_in_training)


def _select_baselines(group: ComparisonGroup, finished_rows: Sequence[EntryResult]) -> list[str]:
    """Return the labels that the user named as references, in the order of `finished_rows`."""
    if group.control:
        return [row.label for row in finished_rows if row.label == group.control]
    if not any(resolved.entry.is_baseline for resolved in group.entries):
        return []
    return [row.label for row in finished_rows if row.is_baseline]


def _compute_mean_std(values: Sequence[float]) -> MeanStd:
    has_std = len(values) > 1 and np.isfinite(values).all()
    return MeanStd(mean=fmean(values), std=stdev(values) if has_std else None, values=list(values))


def _aggregate_seeds(metrics_by_seed: Sequence[Mapping[str, float] | None]) -> dict[str, MeanStd]:
    """Return each metric's mean and standard deviation over the seeds that were evaluated."""
    runs = [metrics for metrics in metrics_by_seed if metrics]
    return {key: _compute_mean_std([metrics[key] for metrics in runs]) for key in next(iter(runs), {})}


def _summarize_entry(
    resolved: ResolvedEntry, outcomes: Sequence[JobOutcome], data: PreparedData | None, metric: str
) -> EntryResult:
    """Return the row of `resolved`. It has no scores unless all `outcomes` finished and were validated."""
    uncounted_files = [file for file, count in resolved.file_trial_counts.items() if count is None]
    trial_count = resolved.entry.trial_count + sum(filter(None, resolved.file_trial_counts.values()))
    row = EntryResult(
        label=resolved.label,
        model=resolved.model.label,
        trials=None if uncounted_files and not trial_count else trial_count,
        files_without_trial_count=uncounted_files,
        why_untuned="" if trial_count else resolved.entry.untuned_reason,
        is_baseline=resolved.is_baseline,
        is_deterministic=resolved.is_deterministic,
        status="finished",
        settings=resolved.reported_settings,
    )
    # A mean over the finished seeds only would be biased in favor of an unstable model.
    if unfinished := [outcome for outcome in outcomes if outcome.result is None]:
        worst = min(unfinished, key=lambda outcome: outcome.status != "failed")
        prefix = f"{len(unfinished)} of {len(outcomes)} seeds: " if len(unfinished) < len(outcomes) else ""
        row.status, row.reason, row.traceback = worst.status, prefix + worst.reason, worst.traceback
        return row

    results = [outcome.result for outcome in outcomes if outcome.result]
    if not all(result.best_valid_result for result in results):
        row.status = "failed"
        row.reason = "It was never validated, so it cannot be ranked. Set eval_step between 1 and epochs."
        return row
    row.valid = _aggregate_seeds([result.best_valid_result for result in results])
    row.test = _aggregate_seeds([result.test_result for result in results])
    row.cost = _summarize_cost(results)
    row.runs = [_summarize_run(result, metric) for result in results]
    row.settings = [_get_used_setting(setting, resolved.jobs[0], results[0]) for setting in row.settings]
    row.unused_inputs = results[0].unused_inputs
    row.undated_side_information = results[0].undated_side_information
    # A reused run may have been tested by another command.
    row.fallback_user_counts = {
        split: max((result.fallback_user_counts or {}).get(split, 0) for result in results)
        for split in results[0].fallback_user_counts or {}
        if split == "valid" or row.test
    }
    if data and (runs := _get_rankings(outcomes)):
        training_data, k = _get_training_data(data, _is_retrained(outcomes[0])), int(metric.partition("@")[2])
        # RecBole's formulas count the padding item. If they are among the metrics, only they are reported.
        row.coverage = row.test.get(f"itemcoverage@{k}") or _compute_mean_std(
            [per_user.compute_coverage(rankings, training_data, k) for rankings in runs]
        )
        row.popularity = row.test.get(f"averagepopularity@{k}") or _compute_mean_std(
            [per_user.compute_mean_popularity(rankings, training_data, k) for rankings in runs]
        )
    return row


def _get_used_setting(setting: Setting, job: Job, result: RunResult) -> Setting:
    """Return `setting` with the value that the run recorded, if the model resolved it from the data."""
    requested = job.settings.get(setting.key)
    used = result.settings.get(setting.key, requested)
    if setting.key == "seed" or to_jsonable_python(used) == to_jsonable_python(requested):
        return setting
    return Setting(key=setting.key, value=used, origin=f"the run, given {requested!r} by {setting.origin}")


def _has_trained_weights(result: RunResult) -> bool:
    return result.parameters > 1  # RecBole's non-gradient models have one dummy weight.


def _summarize_cost(results: Sequence[RunResult]) -> Cost:
    has_weights, is_tested = _has_trained_weights(results[0]), all(result.test_result for result in results)
    epoch_seconds = fmean(epoch.train_seconds for result in results for epoch in result.history)
    return Cost(
        epoch_seconds=epoch_seconds if has_weights else None,
        test_seconds=fmean(result.timings["test"] for result in results) if is_tested else None,
        # EASE and ItemKNN are fitted in their constructors.
        train_seconds=fmean(result.timings["build"] + result.timings["train"] for result in results),
        evaluation_seconds=fmean(
            epoch.valid_seconds for result in results for epoch in result.history if epoch.valid_result
        ),
        # None only in runs of earlier releases, whose run key differs.
        peak_memory_mb=max(result.peak_memory_increase_mb or 0.0 for result in results),
        parameters=results[0].parameters if has_weights else None,
        best_epoch=fmean(result.best_epoch for result in results),
        epochs=fmean(len(result.history) for result in results),
    )


def _summarize_run(result: RunResult, metric: str) -> RunSummary:
    # A retrained run's timing covers two builds of about equal length.
    build_seconds = result.timings["build"] / (1 + result.retrained)
    elapsed_seconds = build_seconds + np.cumsum([epoch.train_seconds for epoch in result.history])
    evaluations_since_best = sum(
        1 for epoch in result.history if epoch.valid_result and epoch.epoch > result.best_epoch
    )
    trained_epochs = result.history if _has_trained_weights(result) else []
    loss_terms = [epoch.loss_terms or [] for epoch in trained_epochs]
    return RunSummary(
        curve_epochs=[epoch.epoch for epoch in trained_epochs if epoch.valid_result],
        losses=[epoch.loss for epoch in trained_epochs],
        loss_terms=loss_terms if len({len(terms) for terms in loss_terms}) == 1 and loss_terms[0] else [],
        seed=result.settings["seed"],
        run_dir=result.run_dir,
        device=result.device,
        code_fingerprint=result.code_fingerprint,
        best_epoch=result.best_epoch,
        epochs=len(result.history),
        was_cut_short=_has_trained_weights(result)
        and len(result.history) >= result.settings["epochs"]
        and evaluations_since_best <= result.settings["stopping_step"],
        curve=[
            (round(seconds, 6), epoch.valid_result[metric])
            for seconds, epoch in zip(elapsed_seconds.tolist(), result.history, strict=True)
            if epoch.valid_result
        ],
    )


def _compare_entries(
    values: RankingMetrics, users: np.ndarray, references: Sequence[str], primary_metric: str, is_ranked: bool
) -> list[Comparison]:
    """Test each entry against `references`, which are ordered best first.

    users: the user of each ranking.
    is_ranked: whether `values` is ordered best first. Its first entry is then tested against all others.
    """
    labels, best_reference = list(values), references[0]
    pairs = [
        (label, reference)
        for label in labels
        for reference in ([best_reference] if label in references else references)
        if label != reference
    ]
    # The families are corrected separately, so that adding a metric cannot change the conclusion.
    primary_family = [(*pair, primary_metric) for pair in pairs]
    if is_ranked and labels[0] != best_reference:
        primary_family += [
            (labels[0], label, primary_metric) for label in labels[1:] if label not in references
        ]
    secondary_family = [
        (*pair, metric) for pair in pairs for metric in values[best_reference][0] if metric != primary_metric
    ]

    def stack_user_values(label: str, metric: str) -> np.ndarray:
        return np.stack([per_user.aggregate_by_user(run[metric], users) for run in values[label]])

    comparisons = []
    for family in (primary_family, secondary_family):
        tests = [
            run_paired_test(stack_user_values(label, metric), stack_user_values(against, metric))
            for label, against, metric in family
        ]
        corrected_p_values = apply_holm_correction([test.p_value for test in tests])
        comparisons += [
            Comparison(
                label=label,
                against=against,
                metric=metric,
                difference=test.mean_difference,
                interval=test.interval,
                p_value=test.p_value,
                p_corrected=corrected,
            )
            for (label, against, metric), test, corrected in zip(
                family, tests, corrected_p_values, strict=True
            )
        ]
    return comparisons


def _summarize_slice(
    subset: Slice, users: np.ndarray, rankings: Mapping[str, Sequence[Rankings]], values: RankingMetrics
) -> SliceResult:
    """Return each entry's metrics within `subset`. `users` has the user of each ranking."""

    def compute_means(run: Rankings, run_values: dict[str, np.ndarray]) -> dict[str, float]:
        if subset.targets is None:
            return {key: float(array[subset.ranking_mask].mean()) for key, array in run_values.items()}
        slice_values = per_user.compute_ranking_metrics(subset.select_rankings(run), run_values)
        return {key: float(array.mean()) for key, array in slice_values.items()}

    labels = list(rankings) if subset.ranking_mask.any() else []
    return SliceResult(
        group=subset.group,
        name=subset.name,
        users=len(np.unique(users[subset.ranking_mask])),
        test_rows=int(subset.positives.sum()),
        results={
            label: _aggregate_seeds(list(map(compute_means, rankings[label], values[label])))
            for label in labels
        },
    )


def format_metric_name(key: str) -> str:
    """Return the display name of `key`, such as NDCG@10 for ndcg@10."""
    name, separator, cutoff = key.partition("@")
    return metrics_dict[name].__name__ + separator + cutoff


def _count_dataset_sizes(data: PreparedData) -> dict[str, int]:
    split_sizes = {f"{split} rows": data.get_targets(split).nnz for split in data.splits}
    link_count = data.with_side_information_of().links.nnz
    return {"users": len(data.users) - 1, "items": len(data.items) - 1, **split_sizes, "links": link_count}

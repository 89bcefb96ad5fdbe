"""One dataset's conclusion as text: which entry is best, and whether the difference is significant."""

import json
from collections import defaultdict
from dataclasses import dataclass

from recbole_h2o.data.windows import LAST_ORDER_NOTE, describe_undated, describe_windows
from recbole_h2o.evaluation.significance import SIGNIFICANCE_LEVEL
from recbole_h2o.leaderboard.records import Comparison, DatasetLeaderboard, EntryResult

_NOT_TESTED = "The test split was not evaluated"


@dataclass(frozen=True)
class Conclusion:
    headline: str
    details: list[str]
    caveats: list[str]


def build_conclusion(board: DatasetLeaderboard) -> Conclusion:
    if not board.finished_rows:
        return Conclusion("No model finished.", [], list_caveats(board))
    headline, details = _describe_variants(board) if board.control else _describe_best_entry(board)
    return Conclusion(headline, details, list_caveats(board))


def format_p_value(p_value: float) -> str:
    """Format `p_value` with enough digits that it does not round to SIGNIFICANCE_LEVEL."""
    if p_value < 0.001:
        return "<0.001"
    return f"{p_value:.3f}" if round(p_value, 3) != SIGNIFICANCE_LEVEL else f"{p_value:.5f}"


def list_caveats(board: DatasetLeaderboard) -> list[str]:
    """Return the sentences that qualify the results of `board`."""
    rows = board.finished_rows
    caveats = [f"{row.label} {row.status}. {row.reason}" for row in board.rows if row.status != "finished"]
    if board.stock:
        caveats.append(
            "These ran as stock RecBole, with its default settings and its own loading and negatives. Unless "
            "the dataset stores a split, each seed drew a new one. They share the stopping rule and can be "
            "compared with each other. Their accuracy cannot be compared with any table that is not stock, "
            "where the test split or the candidates may differ."
        )
    caveats += _describe_rules(board)
    caveats += describe_windows(board.windows, board.exclude_seen)
    caveats += [LAST_ORDER_NOTE] * (board.task == "next order")
    if board.task == "next item" and not (board.stock or board.is_retrained):
        caveats.append(
            "No model trained on the validation items. Models that score from a history, such as SASRec and "
            "EASE, read them in the test query. Those with an embedding for each user cannot: "
            "--set retrain=true trains all models on them."
        )
    caveats += describe_undated(sorted({name for row in rows for name in row.undated_side_information}))
    caveats += _describe_fallback(board)
    caveats += _describe_unused_inputs(board)
    if board.is_retrained:
        caveats.append(
            "Each model's epoch was chosen on validation. It was then trained again on the training and "
            "validation splits, and tested once."
        )
    if labels := [row.label for row in rows if any(run.was_cut_short for run in row.runs)]:
        caveats.append(f"Stopped by the limit on epochs, and perhaps still improving: {', '.join(labels)}.")
    if _has_single_seed(board):
        caveats.append("With one seed, the variance over seeds is unknown, and may explain a difference.")
    caveats += [
        f"{row.label} was not tuned, since {row.why_untuned}. It may trail tuned entries for that alone."
        for row in rows
        if row.why_untuned and row.trials == 0
    ]
    if files := list(dict.fromkeys(file for row in rows for file in row.files_without_trial_count)):
        caveats.append(f"The number of tuning trials behind these files is unknown: {', '.join(files)}.")
    return [*caveats, *board.unapplied]


def _describe_rules(board: DatasetLeaderboard) -> list[str]:
    """Return a sentence for each distinct value of the setting `rules`, with the entries that have it."""
    labels_by_rules: dict[str, list[str]] = {}
    for row in board.finished_rows:
        if rules := {setting.key: setting.value for setting in (*board.rules, *row.settings)}.get("rules"):
            labels_by_rules.setdefault(json.dumps(rules, ensure_ascii=False), []).append(row.label)
    return [
        f"Evaluated with the rules {rules}: {', '.join(labels)}." for rules, labels in labels_by_rules.items()
    ]


def _describe_best_entry(board: DatasetLeaderboard) -> tuple[str, list[str]]:
    """Return the headline and details on the best entry on validation."""
    best, *others = board.finished_rows
    score = f"{board.reported_split} {board.metric_name} is {board.get_scores(best)[board.metric].mean:.4f}"
    if not others:
        return f"{best.label} is the only model in this table.", [f"Its {score}."]

    details = [f"{best.label} leads on validation; its {score}."]
    if not board.is_tested:
        details = [f"Its {score}, against {others[0].valid[board.metric].mean:.4f} for {others[0].label}."]
    if not board.comparisons:
        reason = "Stock runs keep no per-user results" if board.is_tested else _NOT_TESTED
        details.append(f"{reason}, so no difference was tested.")
        return f"{best.label} leads on validation. The lead is untested.", details

    tests = _select_reported_comparisons(board)
    details += [
        _describe_comparison(board, test) for row in others for test in tests if test.against == row.label
    ]
    best_on_test = max(board.finished_rows, key=lambda row: row.test[board.metric].mean)
    if best_on_test is not best:
        details.append(
            f"{best_on_test.label} has the highest test mean, {best_on_test.test[board.metric].mean:.4f}. "
            "The order stays that of validation, since selecting on test would bias the result."
        )
    return _build_headline(best.label, tests, _has_single_seed(board)), details


def _select_reported_comparisons(board: DatasetLeaderboard) -> list[Comparison]:
    """Return the best entry's tests against the runner-up and the best baseline, in validation order.

    An entry that is lower on validation can be level on test. The strongest such entry is put first.
    """
    best, *others = board.finished_rows
    reported, unbeaten = [], []
    for row in others:
        test = board.get_comparison(best.label, row.label, board.metric)
        assert test is not None
        if row is others[0] or row is _get_best_baseline(board):
            reported.append(test)
        elif test.finding != "better":
            unbeaten.append(test)
    return sorted(unbeaten, key=lambda test: test.difference)[:1] + reported


def _describe_variants(board: DatasetLeaderboard) -> tuple[str, list[str]]:
    """Return the headline and details on a study's variants, each compared with the control."""
    control = next((row for row in board.finished_rows if row.label == board.control), None)
    if control is None:
        return f"{board.control} did not finish, so nothing was compared with it.", []
    score = board.get_scores(control)[board.metric].mean
    details = [f"{control.label} has {board.reported_split} {board.metric_name} {score:.4f}."]
    tests = [test for test in board.comparisons if test.metric == board.metric]
    if not tests:
        details += [f"{_NOT_TESTED}."] * (not board.is_tested)
        return f"No difference from {control.label} was tested.", details
    counts = []
    for finding in ("worse", "better", "within noise"):
        variants = [f"{test.label} ({test.difference:+.4f})" for test in tests if test.finding == finding]
        counts.append(f"{len(variants)} {finding}")
        details += [f"{finding.capitalize()}: {'; '.join(variants)}."] * bool(variants)
    return f"Against {control.label}: {', '.join(counts)}.", details


def _build_headline(label: str, tests: list[Comparison], has_single_seed: bool) -> str:
    """Summarize the `tests` of entry `label`. The last is against the best baseline or the runner-up."""
    if losses := [test for test in tests if test.finding == "worse"]:
        return f"No clear winner: {label} leads on validation, but loses to {losses[0].against} on test."
    ties = [test for test in tests if not test.is_significant]
    if has_single_seed and tests[-1].is_significant:
        return f"{label} leads, but one seed cannot show that the difference is real."
    if not ties:
        return f"{label} is best, and the difference is real."
    if tests[-1].is_significant:
        return f"{label} really beats {tests[-1].against}, but is within noise of {ties[0].against}."
    return f"{label} leads, but its difference from {ties[-1].against} is within noise."


def _get_best_baseline(board: DatasetLeaderboard) -> EntryResult | None:
    return next((row for row in board.finished_rows if row.is_baseline), None)


def _describe_comparison(board: DatasetLeaderboard, test: Comparison) -> str:
    other = board.get_row(test.against)
    role = "the runner-up" if other is board.finished_rows[1] else "another entry"
    role = "the best baseline" if other is _get_best_baseline(board) else role
    other_score = other.test[board.metric].mean
    relative = f" ({test.difference / other_score:+.1%})" if other_score else ""
    interval = f", 95% interval {test.interval[0]:+.4f} to {test.interval[1]:+.4f}" if test.interval else ""
    p_text = format_p_value(test.p_corrected)
    return (
        f"Against {role}, {other.label} ({other_score:.4f}): {test.difference:+.4f}{relative}{interval}, "
        f"corrected p {p_text.replace('<', '< ') if '<' in p_text else f'= {p_text}'}."
    )


def _has_single_seed(board: DatasetLeaderboard) -> bool:
    """Return whether a non-deterministic entry has only one run."""
    return any(len(row.runs) == 1 and not row.is_deterministic for row in board.finished_rows)


def _describe_unused_inputs(board: DatasetLeaderboard) -> list[str]:
    labels_by_inputs = defaultdict(list)
    # Sorted, so that the main table can merge equal caveats of several datasets.
    for row in sorted(board.finished_rows, key=lambda row: row.label):
        if row.unused_inputs:
            labels_by_inputs[", ".join(row.unused_inputs).replace("_", " ")].append(row.label)
    groups = [f"{inputs} ({', '.join(labels)})" for inputs, labels in labels_by_inputs.items()]
    return [f"Inputs that were not read: {'; '.join(groups)}."] * bool(groups)


def _describe_fallback(board: DatasetLeaderboard) -> list[str]:
    """Return a caveat with each entry's `fallback_user_counts`, unless all are zero."""
    if not any(any(row.fallback_user_counts.values()) for row in board.finished_rows):
        return []
    labels_by_counts = defaultdict(list)
    for row in board.finished_rows:
        counts = [
            f"{row.fallback_user_counts[split]:,} {name}"
            for split, name in {"valid": "validation", "test": "test"}.items()
            if split in row.fallback_user_counts
        ]
        labels_by_counts[" and ".join(counts) or "an unknown number of"].append(row.label)
    groups = [f"{counts} users of {', '.join(labels)}" for counts, labels in labels_by_counts.items()]
    return [f"Scores were replaced by popularity for {'; '.join(groups)}."]

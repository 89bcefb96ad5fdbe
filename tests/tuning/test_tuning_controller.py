"""The time budget and the state file, on synthetic learning curves."""

import csv
import errno
import json
from pathlib import Path

import pytest
from sweep_helpers import complete_two_trials, create_controller, create_state, simulate_trial

from recbole_h2o.errors import UserError
from recbole_h2o.tuning.options import Plan


def test_only_trial_zero_and_the_best_trial_continue_past_the_time_budget():
    controller = create_controller(Plan(time_budget=1000))
    trials = [controller.start_next_trial() for _ in range(3)]
    for trial, max_score in zip(trials, (1, 3, 2), strict=True):
        simulate_trial(controller, trial, [max_score], finish=False)
    controller.state.seconds = 1000
    assert [controller.handle_report(trial, {"scores": [(2, 0)], "seconds": 0}) for trial in trials] == [
        True,
        True,
        False,
    ]
    assert controller.start_next_trial() is None
    assert create_controller(Plan(time_budget=2000)).state.trials[2].status == "unfinished"


def test_the_end_of_the_time_budget_names_the_awaited_trials_once(caplog):
    controller = create_controller(Plan(time_budget=1000))
    trials = [controller.start_next_trial() for _ in range(3)]
    for trial, curve in zip(trials, ([1], [2], [1, 3]), strict=True):
        simulate_trial(controller, trial, curve, finish=False)
    controller.check_time_budget()
    assert not caplog.messages
    controller.state.seconds = 1000
    controller.check_time_budget()
    controller.check_time_budget()
    (message,) = caplog.messages
    assert "trial 0, which has the default settings" in message and "trial 1" not in message
    assert "trial 2, which has the best score so far, to complete (epoch 2 of at most 100)" in message
    for trial in trials[0], trials[2]:
        simulate_trial(controller, trial, [3])
    controller.check_time_budget()
    assert "trial 1 to stop at its next validation" in caplog.messages[1]


def test_trials_csv_is_current_while_trials_run():
    controller = create_controller(Plan())
    simulate_trial(controller, controller.start_next_trial(), [0.25, 0.5])
    controller.start_next_trial()
    rows = csv.DictReader(Path("trials.csv").read_text().splitlines())
    assert [(row["status"], row["valid_ndcg@10"]) for row in rows] == [
        ("completed", "0.5"),
        ("unfinished", ""),
    ]


def test_a_full_disk_stops_the_sweep_and_leaves_the_trial_unfinished():
    controller = create_controller(Plan())
    with pytest.raises(OSError, match="full"):
        controller.handle_report(controller.start_next_trial(), {"os_error": (errno.ENOSPC, "full", "file")})
    assert create_controller(Plan()).start_next_trial().number == 0


def test_a_mismatched_newer_or_corrupt_state_file_is_rejected():
    complete_two_trials([1])
    with pytest.raises(UserError, match="differs in epochs, search"):
        create_controller(Plan(seed=1), epochs=5)
    with pytest.raises(UserError, match="differs in data"):
        create_state(Plan()).model_copy(update={"data_fingerprint": "other"}).resume_from(Path())
    for content, expected_message in [(json.dumps({"format_version": 2}), "Upgrade"), ("{", "corrupt")]:
        Path("sweep.json").write_text(content)
        with pytest.raises(UserError, match=expected_message):
            create_controller(Plan())

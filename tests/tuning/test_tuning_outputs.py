"""The reports of a sweep, on synthetic learning curves."""

import csv
import math
import random
from collections import Counter
from pathlib import Path

from sweep_helpers import (
    create_controller,
    create_state,
    simulate_search,
)

from recbole_h2o.tuning.importance import compute_importances
from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.outputs import write_outputs
from recbole_h2o.tuning.page import summarize_sweep
from recbole_h2o.tuning.space import Dimension
from recbole_h2o.tuning.state import Trial


def test_the_summary_states_that_a_trial_could_not_use_its_gpu():
    state = simulate_search(create_controller(Plan(trials=1)), lambda params: 1)
    state.placement = {"use_gpu": True}
    for device in ("cpu", "cuda:0"):
        state.best_trial.device = device
        assert ("trained on the CPU" in " ".join(summarize_sweep(state, state.best_trial))) == (
            device == "cpu"
        )


def test_the_outputs_report_importances_and_escape_user_text():
    space = {"x": Dimension("loguniform", [0.01, 1]), "y": Dimension("choice", [1, 2])}
    state = simulate_search(
        create_controller(Plan(trials=30, search="random"), space), lambda params: math.log(params["x"])
    )
    state.trials.append(Trial(number=30, params={"x": 1, "y": 1}, status="failed", error="=1+<b>"))
    state.space = {key: {dimension.distribution: dimension.values} for key, dimension in space.items()}
    assert compute_importances(state)["x"] > 0.8
    write_outputs(state, Path())
    page = Path("sweep.html").read_text()
    assert page.count("<svg") == 5
    assert "had no statistically significant effect: y." in page
    assert "<script>d" not in page and "<b>" not in page
    rows = list(csv.DictReader(Path("trials.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row["x"]) for row in rows] == [trial.params["x"] for trial in state.trials]
    assert rows[-1]["error"] == "'=1+<b>"


def test_importance_detects_peaks_and_choices_with_few_false_positives():
    detection_counts, rng = Counter(), random.Random(0)
    for _ in range(100):
        state = create_state(Plan())
        state.space = {
            "peak": {"uniform": [0, 1]},
            "kind": {"choice": ["a", ["b"]]},
            "irrelevant": {"int": [1, 5]},
        }
        for number in range(30):
            params = {"peak": rng.random(), "kind": rng.choice(["a", ["b"]]), "irrelevant": rng.randint(1, 5)}
            score = rng.gauss(0.3 * (params["kind"] == "a") - 2 * abs(params["peak"] - 0.5), 0.1)
            state.trials.append(Trial(number=number, params=params, status="completed", records=[(1, score)]))
        detection_counts.update(key for key, importance in compute_importances(state).items() if importance)
    assert (
        min(detection_counts["peak"], detection_counts["kind"]) >= 95 and detection_counts["irrelevant"] <= 15
    )
    for trial in state.trials:
        trial.records = [(1, 0.5)]
    assert compute_importances(state) == {"peak": 0, "kind": 0, "irrelevant": 0}
    del state.trials[12:]
    assert compute_importances(state) is None

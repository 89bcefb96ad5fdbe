import pytest
from sweep_helpers import create_state

from recbole_h2o.tuning.heatmap import plot_best_scores
from recbole_h2o.tuning.options import Plan
from recbole_h2o.tuning.state import Trial


@pytest.mark.parametrize(("is_bigger_better", "expected"), [(True, [1, 3, 5]), (False, [0, 2, 4])])
def test_a_cell_has_the_best_completed_score_of_its_bin(is_bigger_better, expected):
    state = create_state(Plan())
    state.settings["valid_metric_bigger"] = is_bigger_better
    state.space = {"learner": {"choice": ["a", "b"]}, "x": {"uniform": [0, 9]}}
    state.trials = [
        Trial(number=x, params={"learner": learner, "x": x}, status="completed", records=[(1, min(x, 6))])
        for x, learner in enumerate("aaaaaabb")
    ]
    state.trials.append(Trial(number=8, params={"learner": "b", "x": 0}, status="pruned", records=[(1, 9)]))
    axes = plot_best_scores(state, ["learner", "x"])
    assert axes.collections[0].get_array().tolist() == [[*expected, None], [None, None, None, 6]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0 to 1", "2 to 3", "4 to 5", "6 to 7"]

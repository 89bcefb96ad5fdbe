"""A leaderboard shows what business rules cost."""

from pathlib import Path


def test_an_entry_with_rules_is_a_separate_run_and_is_named(run_comparison, skip_html):
    settings = {"capped.rules.max_per.category": "1"}
    leaderboard, outcomes = run_comparison(Path("out"), ["ItemKNN", "capped=ItemKNN"], 1, settings)
    plain, capped = (outcomes[label, 2020] for label in ("ItemKNN", "capped"))
    assert not plain.was_reused
    assert not capped.was_reused
    assert capped.result.best_valid_score < plain.result.best_valid_score
    (board,) = leaderboard.boards
    assert board.cautions[0] == 'Evaluated with the rules {"max_per": {"category": 1}}: capped.'
    assert board.get_comparison("capped", "ItemKNN", board.metric)
    assert "Evaluated with the rules" in Path("out/leaderboard.md").read_text()


def test_shared_rules_are_named_for_the_entries_that_keep_them(run_comparison, skip_html):
    settings = {"rules": {"diversity": 1}, "plain.rules": None}
    leaderboard, _ = run_comparison(Path("out"), ["Pop", "plain=Pop"], 1, settings, test=False)
    assert leaderboard.boards[0].cautions[0] == 'Evaluated with the rules {"diversity": 1.0}: Pop.'

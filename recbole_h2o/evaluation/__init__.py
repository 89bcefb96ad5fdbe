"""Ranking held-out items. The metrics themselves come from the evaluator of RecBole."""

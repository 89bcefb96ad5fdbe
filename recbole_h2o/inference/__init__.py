"""Scoring, the cold-start fallback, masking and top-k: one path for evaluation and serving."""

"""Hyperparameter sweeps on Ray Tune. No other package imports Ray."""

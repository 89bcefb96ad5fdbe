"""Tensor and sparse-matrix operations that the models are built from. Nothing here imports RecBole."""

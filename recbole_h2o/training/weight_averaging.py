"""An exponential moving average of a model's weights over epochs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """Between epochs the model holds the average, which is therefore validated, saved and served."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.weights = [weights.detach() for weights in model.parameters()] if decay else []
        self.decay = decay
        self.raw_weights: list[Tensor] = []

    @contextmanager
    def use_raw_weights(self, completed_epochs: int) -> Iterator[None]:
        """Give the model its raw weights for one epoch of training, and then the updated average."""
        averages = [weights.clone() for weights in self.weights]
        for weights, raw_weights in zip(self.weights, self.raw_weights, strict=False):
            weights.copy_(raw_weights)
        yield
        self.raw_weights = [weights.clone() for weights in self.weights]
        # A warm-up of the decay, without which the average would lag far behind in early epochs.
        decay = min(self.decay, completed_epochs / (completed_epochs + 5))
        for weights, average in zip(self.weights, averages, strict=True):
            torch.lerp(weights, average, decay, out=weights)

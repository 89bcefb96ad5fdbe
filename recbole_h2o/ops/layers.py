"""Layers that several models share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

NEGATIVE_SLOPE = 0.2  # of LeakyReLU


def dropout(vectors: Tensor, rate: float, training: bool) -> Tensor:
    """Apply dropout with uniform samples. torch's Bernoulli sampler is four times slower on a CPU."""
    if not training or rate == 0:
        return vectors
    return vectors * torch.rand_like(vectors).ge_(rate).div_(1 - rate)


def shrink_embeddings(embeddings: Tensor, interaction_counts: Tensor, shrinkage: float) -> Tensor:
    """Multiply each embedding by n / (n + `shrinkage`), where n is its entry of `interaction_counts`."""
    return embeddings * (interaction_counts / (interaction_counts + shrinkage))[:, None]


class RelationAttention(nn.Module):
    """CoHet4Rec's Eq. 4 and 5: W(target) @ message, with W(h) = reshape(Linear1(LeakyReLU(Linear2(h))))."""

    def __init__(self, embedding_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.linear2 = nn.Linear(embedding_dim, hidden_size)
        self.linear1 = nn.Linear(hidden_size, embedding_dim * embedding_dim, bias=False)

    def forward(self, targets: Tensor, messages: Tensor) -> Tensor:
        """Transform `messages` (nodes, d). The largest temporary is (nodes, H, d), not (nodes, d, d)."""
        dim = targets.shape[1]
        coefficients = leaky_relu(self.linear2(targets), NEGATIVE_SLOPE)
        bases = self.linear1.weight.view(dim, dim, -1).permute(1, 2, 0).flatten(1)
        return (coefficients[:, :, None] * (messages @ bases).unflatten(1, (-1, dim))).sum(dim=1)

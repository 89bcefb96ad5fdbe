"""Dense operations that are faster on a CPU than their torch equivalents."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

# torch and oneDNN each cache kernels for the last 1,024 shapes. Sampling creates new shapes in every step,
# and their kernels pin freed heap blocks, so a run would grow by gigabytes. Both are read at first use.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")

_MIN_NORM = 1e-12  # `eps` of torch's `normalize`


def compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`. Shapes: (n, d), (m, d) -> (n, m)."""
    if not (left.requires_grad or right.requires_grad):
        return _multiply_transposed(left, right)
    return _InnerProducts.apply(left, right)


def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    # For a single row, oneDNN takes twice as long as `@`.
    is_supported = left.is_cpu and left.dtype == torch.float32 and len(left) > 1 and right.numel()
    return _multiply_with_onednn(left, right) if is_supported and _is_onednn_usable() else left @ right.T


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    # `@` calls MKL, which on some AMD processors takes over twice as long as oneDNN does.
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


@cache
def _is_onednn_usable() -> bool:
    """Test the operator. It is private to torch, so a build may lack it and a release may change it."""
    left, right = torch.arange(15, dtype=torch.float32, device="cpu").view(5, 3).split([2, 3])
    try:
        return all(torch.equal(_multiply_with_onednn(left, view), left @ view.T) for view in (right, right.T))
    except (AttributeError, RuntimeError, TypeError):
        return False


class _InnerProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply_transposed(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        left_grad = _multiply_transposed(grad, right.T)
        # A transposed first operand is copied, so the one with fewer columns goes first.
        if left.shape[1] < grad.shape[1]:
            return left_grad, _multiply_transposed(left.T, grad.T).T
        return left_grad, _multiply_transposed(grad.T, left.T)


def l2_normalize(vectors: Tensor) -> Tensor:
    """Scale each row to unit length. The gradient takes a third of the passes of torch's `normalize`."""
    return _L2Normalize.apply(vectors)


class _L2Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        inverse_norms = (
            torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_(min=_MIN_NORM).reciprocal_()
        )
        normalized = vectors * inverse_norms
        ctx.save_for_backward(normalized, inverse_norms)
        return normalized

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        normalized, inverse_norms = ctx.saved_tensors
        buffer = grad * normalized
        radial_grad = buffer.sum(dim=1, keepdim=True)
        return torch.addcmul(grad, normalized, radial_grad, value=-1, out=buffer).mul_(inverse_norms)

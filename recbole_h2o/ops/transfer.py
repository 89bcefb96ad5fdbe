"""Asynchronous host-to-device transfer of many small tensors, with one copy per dtype."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Tree = TypeVar("Tree")

# Some cuSPARSE releases fail on index arrays that are not aligned to 16 bytes.
_ALIGNMENT_ELEMENTS = 16


def move_to_device(tree: Tree, device: torch.device) -> Tree:
    """Return `tree` on `device`. It nests tensors and `Edges` in tuples, lists and dicts."""
    if device.type == "cpu":
        return tree
    tensors_by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
    _map_cpu_tensors(
        tree, lambda tensor: tensors_by_dtype.setdefault(tensor.dtype, {}).setdefault(id(tensor), tensor)
    )
    device_tensors = {}
    for dtype, tensors in tensors_by_dtype.items():
        sizes = [tensor.numel() + -tensor.numel() % _ALIGNMENT_ELEMENTS for tensor in tensors.values()]
        # Only a copy from pinned memory is asynchronous. torch reuses the buffer once the copy has finished.
        packed = torch.empty(sum(sizes), dtype=dtype, pin_memory=device.type == "cuda")
        for tensor, flat in zip(tensors.values(), packed.split(sizes), strict=True):
            flat[: tensor.numel()] = tensor.detach().flatten()
        for key, flat in zip(tensors, packed.to(device, non_blocking=True).split(sizes), strict=True):
            # `data` gives each view a separate version counter, so writing to one invalidates no other.
            device_tensors[key] = flat[: tensors[key].numel()].view(tensors[key].shape).data
    return _map_cpu_tensors(tree, lambda tensor: device_tensors.get(id(tensor), tensor))


def _map_cpu_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to each CPU tensor in `tree`. A module's buffers are replaced in place."""
    if isinstance(tree, Tensor):
        return function(tree) if tree.is_cpu else tree
    if isinstance(tree, nn.Module):
        for name, buffer in tree.named_buffers():
            setattr(tree, name, _map_cpu_tensors(buffer, function))
    if isinstance(tree, dict):
        return {key: _map_cpu_tensors(child, function) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(_map_cpu_tensors(child, function) for child in tree)
    return tree

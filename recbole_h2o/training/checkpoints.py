"""Writing and reading checkpoints, which hold RecBole's keys and load with `weights_only` on."""

import errno
import io
import pickle
import zlib
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from recbole.trainer import Trainer
from torch.utils._pytree import tree_leaves

from recbole_h2o.errors import is_out_of_memory_error
from recbole_h2o.storage.arrays import make_corrupt_file_error
from recbole_h2o.storage.files import atomic_write, check_format_version
from recbole_h2o.storage.json_values import to_json_value
from recbole_h2o.training.checkpoint_values import StoredValue, to_checkpoint_value

FORMAT_VERSION = 3
_READ_ERRORS = (BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, OSError, RuntimeError, ValueError)
# The `device` of the running `read_checkpoint` call. It is None when RecBole calls `torch.load` itself.
target_device: ContextVar[torch.device | None] = ContextVar("target_device", default=None)


def build_checkpoint(trainer: Trainer, epoch: int, **extra_entries: Any) -> dict[str, Any]:
    """Return the state of `trainer` under RecBole's keys, and `extra_entries`. Tensors are not copied."""
    return {
        "format_version": FORMAT_VERSION,
        "config": StoredValue("config", to_json_value(trainer.config.final_config_dict)),
        "epoch": epoch,
        "cur_step": trainer.cur_step,
        "best_valid_score": float(trainer.best_valid_score),
        "state_dict": trainer.model.state_dict(),
        "other_parameter": _collect_other_parameters(trainer),
        "optimizer": trainer.optimizer.state_dict(),
    } | extra_entries


def copy_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `checkpoint` that further training does not change. Tensors stay on their device."""
    # `deepcopy` itself rejects CSR tensors and tensors with a gradient history.
    tensors = (leaf for leaf in tree_leaves(checkpoint) if isinstance(leaf, torch.Tensor))
    return deepcopy(checkpoint, {id(tensor): tensor.detach().clone() for tensor in tensors})


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write `checkpoint` atomically to `path`."""
    # Serialised in memory first, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def _collect_other_parameters(trainer: Trainer) -> dict[str, Any]:
    """Return the model's `other_parameter()`, without the matrices that a built-in's constructor rebuilds."""
    parameters = {}
    for name, value in trainer.model.other_parameter().items():
        if trainer.config["MODEL_DIGEST"] or isinstance(value, torch.Tensor | int | None):
            with suppress(TypeError):  # `matches_saved_scores` detects an omission that changes the scores.
                parameters[name] = to_checkpoint_value(value)
    return parameters


def read_checkpoint(path: Path, device: torch.device) -> dict[str, Any]:
    """Load a checkpoint with its tensors and its Config on `device`. Raise UserError if it is corrupt."""
    with path.open("rb") as file:
        token = target_device.set(device)
        try:
            if corrupt_entry := ZipFile(file).testzip():  # torch writes CRCs, but does not check them.
                raise BadZipFile(corrupt_entry)
            file.seek(0)
            checkpoint = torch.load(file, map_location=device, weights_only=True)
        except _READ_ERRORS as error:
            # A truncated file makes torch seek before offset 0 (EINVAL). Other errnos do not mean corruption.
            is_device_error = is_out_of_memory_error(error) or "CUDA" in str(error)
            if is_device_error or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise make_corrupt_file_error(path) from None
        finally:
            target_device.reset(token)
    check_format_version(path, checkpoint.get("format_version"), FORMAT_VERSION)
    return checkpoint

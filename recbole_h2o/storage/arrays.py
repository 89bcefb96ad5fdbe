"""Named arrays in a safetensors file, with a checksum."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import atomic_write


def make_corrupt_file_error(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or was not written by recbole-h2o. Delete it and train again.")


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` atomically, with a CRC-32 in the metadata, since safetensors has no checksum."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, {"crc32": _compute_checksum(arrays)}))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in `path`. Raise UserError if the file is corrupt."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            metadata = file.metadata()
    except safetensors.SafetensorError:
        raise make_corrupt_file_error(path) from None
    if metadata and metadata.get("crc32") != _compute_checksum(arrays):  # Release 0.1 wrote no metadata.
        raise make_corrupt_file_error(path)
    return arrays


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    return str(zlib.crc32(repr([(name, zlib.crc32(arrays[name].data)) for name in sorted(arrays)]).encode()))

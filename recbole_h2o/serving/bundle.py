"""A Snapshot as a directory: two safetensors files, and a JSON manifest with their checksums."""

import hashlib
import json
import re
import shutil
import uuid
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from filelock import FileLock

from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError
from recbole_h2o.serving.snapshot import ModelDescription, Snapshot, Weights
from recbole_h2o.storage.files import (
    atomic_write,
    check_format_version,
    copy_permissions,
    lock_directory,
    make_temporary_path,
    write_json,
)
from recbole_h2o.storage.migrations.bundle import get_needs_class, migrate_manifest
from recbole_h2o.storage.results import DATA_FILE

FORMAT_VERSION = 4
MANIFEST_FILE = "bundle.json"
WEIGHTS_FILE = "weights.safetensors"
_ARRAY_FILES = (DATA_FILE, WEIGHTS_FILE)
# A refresh writes its files beside the old ones, under a new stamp, and then replaces only the manifest.
_STAMP_PATTERN = r"(-[0-9a-f]{8})?"
_RECOVERY_HINT = "Copy or export the bundle again."


def validate_bundle_destination(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or not all(map(_is_ignorable, directory.iterdir()))):
        raise UserError(f"{directory} already exists, and a bundle replaces nothing. Choose a new directory.")


def _is_ignorable(path: Path) -> bool:
    """A new volume has lost+found, and an interrupted export leaves its lock and staging directory."""
    return path.name in ("lost+found", ".lock") or path.match(".*.partial")


def write_bundle(snapshot: Snapshot, directory: Path) -> None:
    """Write `snapshot` atomically to a new or empty `directory`. A concurrent second export fails."""
    validate_bundle_destination(directory)
    directory = directory.resolve()
    # An existing directory is filled and not replaced: it may be a mount point, and it has its own mode.
    is_in_place = directory.exists()
    with lock_directory(directory) if is_in_place else nullcontext():
        staging = make_temporary_path(directory / "bundle" if is_in_place else directory)
        staging.mkdir(parents=True)
        try:
            _write_manifest(staging, _write_files(snapshot, staging, stamp=""))
            validate_bundle_destination(directory)
            if is_in_place:
                for name in (*_ARRAY_FILES, MANIFEST_FILE):
                    (staging / name).rename(directory / name)
            else:
                staging.rename(directory)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def replace_bundle(snapshot: Snapshot, directory: Path) -> None:
    """Make `snapshot` the current version, and the current one the previous. There must be one writer only.

    One manifest names the files of both versions, so replacing it is the only step that readers observe.
    """
    current = _read_manifest(directory / MANIFEST_FILE)
    current.pop("previous", None)
    stamp = f"-{uuid.uuid4().hex[:8]}"
    try:
        for name, path in _get_file_paths(directory, {"stamp": stamp}).items():
            path.touch(0o600)
            copy_permissions(_get_file_paths(directory, current)[name], path)
        _write_manifest(directory, _write_files(snapshot, directory, stamp) | {"previous": current})
    finally:
        _delete_unreferenced_files(directory)


def restore_previous_version(directory: Path) -> PreparedData:
    """Exchange the current and previous versions, and return the restored data. There must be one writer."""
    current = _read_manifest(directory / MANIFEST_FILE)
    if not (previous := current.pop("previous", None)):
        raise UserError(
            f"{directory} has no previous version to restore. A refresh keeps the one it replaces."
        )
    _, data, *_ = _read_files(directory, previous)
    _write_manifest(directory, previous | {"previous": current})
    return data


def _delete_unreferenced_files(directory: Path) -> None:
    manifest = _read_manifest(directory / MANIFEST_FILE)
    versions = (manifest, manifest.get("previous", manifest))
    referenced = {path for version in versions for path in _get_file_paths(directory, version).values()}
    for path in directory.iterdir():
        is_bundle_file = re.fullmatch(
            rf"\.?(data|weights){_STAMP_PATTERN}\.safetensors(\..*\.partial)?", path.name
        )
        if is_bundle_file and path not in referenced:
            path.unlink()


def _get_file_paths(directory: Path, manifest: dict[str, Any]) -> dict[str, Path]:
    if not re.fullmatch(_STAMP_PATTERN, stamp := str(manifest["stamp"])):
        raise UserError(f"{directory / MANIFEST_FILE} names files that no bundle has. {_RECOVERY_HINT}")
    return {name: directory / name.replace(".", f"{stamp}.") for name in _ARRAY_FILES}


def _write_files(snapshot: Snapshot, directory: Path, stamp: str) -> dict[str, Any]:
    """Write the array files with `stamp` in their names, and return their manifest."""
    (weights, needs_class), paths = snapshot.collect_weights(), _get_file_paths(directory, {"stamp": stamp})
    if snapshot.stored_lists:
        weights = weights | snapshot.stored_lists.to_weights()
    snapshot.data.save(paths[DATA_FILE])
    with atomic_write(paths[WEIGHTS_FILE]) as file:
        file.write(
            safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in weights.items()})
        )
    return {
        "format_version": FORMAT_VERSION,
        "description": snapshot.description.model_dump(),
        "needs_class": needs_class,
        "stamp": stamp,
        "files": {
            name: {"bytes": path.stat().st_size, "sha256": _compute_file_digest(path)}
            for name, path in paths.items()
        },
    }


def _write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    write_json(directory / MANIFEST_FILE, manifest | {"sha256": _compute_json_digest(manifest)})


def read_bundle_version(directory: Path) -> str:
    """Return a digest of the current version's content. It is equal on all hosts, and after a rollback."""
    if not (directory / MANIFEST_FILE).is_file():
        raise UserError(f"{directory} is not a bundle: it has no {MANIFEST_FILE}. Make one with `export`.")
    manifest = _read_manifest(directory / MANIFEST_FILE)
    return _compute_json_digest({key: manifest[key] for key in ("description", "files")})[:12]


def read_bundle(
    directory: Path, shared_directory: Path | None = None
) -> tuple[ModelDescription, PreparedData, Weights, bool]:
    """Return the description, the data, the weights, and whether the weights need the model's class.

    shared_directory: processes that give the same one share one memory mapping of the weights.
    """
    while True:
        manifest = _read_manifest(_require_file(directory / MANIFEST_FILE))
        try:
            return _read_files(directory, manifest, shared_directory)
        except (UserError, OSError):
            if (
                _read_manifest(directory / MANIFEST_FILE) == manifest
            ):  # Otherwise a refresh intervened: retry.
                raise


def _read_files(
    directory: Path, manifest: dict[str, Any], shared_directory: Path | None = None
) -> tuple[ModelDescription, PreparedData, Weights, bool]:
    paths = _get_file_paths(directory, manifest)
    for name, path in paths.items():
        _verify_checksum(_require_file(path), manifest["files"][name])
    if shared_directory:
        weights = _map_copy(paths[WEIGHTS_FILE], manifest["files"][WEIGHTS_FILE], shared_directory)
    else:
        weights = safetensors.numpy.load_file(paths[WEIGHTS_FILE])
    needs_class = get_needs_class(manifest, weights)
    return (
        ModelDescription(**manifest["description"]),
        PreparedData.load(paths[DATA_FILE]),
        weights,
        needs_class,
    )


def _map_copy(path: Path, expected: dict[str, Any], shared_directory: Path) -> Weights:
    """Map a copy of `path`: if the original were overwritten in place, a mapping would change or fault."""
    copy_path = shared_directory / f"{_compute_json_digest(expected)}.safetensors"
    with FileLock(shared_directory / ".lock"):
        if not copy_path.exists():
            for old_path in shared_directory.glob("*.safetensors"):
                with suppress(PermissionError):  # Windows cannot unlink a mapped file.
                    old_path.unlink()
            partial_path = shutil.copyfile(path, shared_directory / "partial.safetensors")
            _verify_checksum(partial_path, expected)
            partial_path.rename(copy_path)
        # The torch loader returns views of a copy-on-write mapping, and the numpy one returns copies.
        return {name: tensor.numpy() for name, tensor in safetensors.torch.load_file(copy_path).items()}


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"The bundle {path.parent} is incomplete: it has no {path.name}. {_RECOVERY_HINT}")
    return path


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise UserError(f"{path} is cut off or damaged: it is not valid JSON. {_RECOVERY_HINT}") from None
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        raise UserError(f"{path} is not the manifest of a recbole-h2o bundle.")
    check_format_version(path, manifest["format_version"], FORMAT_VERSION)
    if manifest.pop("sha256", None) != _compute_json_digest(manifest):
        raise UserError(f"{path} was altered after the export: its checksum differs. {_RECOVERY_HINT}")
    return migrate_manifest(manifest)


def _verify_checksum(path: Path, expected: dict[str, Any]) -> None:
    if (size := path.stat().st_size) < expected["bytes"]:
        raise UserError(
            f"{path} is cut off: it has {size:,} of {expected['bytes']:,} bytes. {_RECOVERY_HINT}"
        )
    if _compute_file_digest(path) != expected["sha256"]:
        raise UserError(f"{path} was altered after the export: its checksum differs. {_RECOVERY_HINT}")


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_json_digest(content: dict[str, Any]) -> str:
    """Hash the parsed `content`, so that converted line endings do not change the digest."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

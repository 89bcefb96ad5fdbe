"""Locate a dataset's directory and files. Nothing is downloaded."""

from pathlib import Path

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.files import RESOURCE_DIRECTORY, Settings, find_recbole_directory, read_yaml

_SPLIT_NAMES = ("train", "valid", "test")


def _get_bundled_datasets() -> dict[str, Path]:
    return {
        "sample": RESOURCE_DIRECTORY / "atomic_data" / "sample",
        "ml-100k": find_recbole_directory() / "dataset_example" / "ml-100k",
    }


def find_dataset_directory(name: str, data_path: str | Path | None) -> Path:
    """Return the directory of dataset `name`. It need not exist: a cluster worker has no dataset on disk."""
    if Path(name).name != name or not name:
        raise UserError(f"The dataset {name!r} must be a name. Give its parent directory as data_path.")
    roots = ["atomic_data", "dataset"] if data_path is None else [data_path]
    candidates = [Path(root).expanduser().resolve() / name for root in roots]
    # A mistyped data_path must not lead to a bundled dataset of the same name.
    if name in _get_bundled_datasets() and (data_path is None or candidates[0].parent.is_dir()):
        candidates.append(_get_bundled_datasets()[name])
    return next((directory for directory in candidates if directory.is_dir()), candidates[0])


def require_dataset(directory: Path) -> None:
    """Raise a UserError that suggests the nearest dataset name, unless `directory` exists."""
    if directory.is_dir():
        return
    sibling_names = [path.parent.name for path in directory.parent.glob("*/*.inter")]
    error = make_unknown_name_error(
        "dataset", directory.name, {*sibling_names, *_get_bundled_datasets()} - {directory.name}
    )
    raise UserError(
        f"{error} There is no directory {directory}; set data_path to the dataset's parent directory."
    )


def find_split_files(directory: Path, file_suffixes: list[str] | None) -> dict[str, Path]:
    """Return the files of a stored split by split name, or {} if there is none. `valid` may be absent.

    `file_suffixes` is the setting `benchmark_filename`.
    """
    paths = [directory / f"{directory.name}.{name}.inter" for name in file_suffixes or _SPLIT_NAMES]
    if not file_suffixes and not any(path.exists() for path in paths):
        return {}
    if len(paths) == 2 or not (file_suffixes or paths[1].exists()):
        return {"train": paths[0], "test": paths[-1]}
    return dict(zip(_SPLIT_NAMES, paths, strict=True))


def read_dataset_settings(directory: Path) -> Settings:
    """Return NAME.yaml without `model`, `dataset` and `data_path`, since the dataset may have moved."""
    path = directory / f"{directory.name}.yaml"
    stored = read_yaml(path) if path.is_file() else {}
    return {key: value for key, value in stored.items() if key not in ("dataset", "data_path", "model")}

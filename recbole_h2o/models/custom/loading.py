"""Loading a custom class from `FILE.py:Class` or `package.module:Class`, in this process or another."""

import hashlib
import importlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from logging import getLogger
from pathlib import Path
from types import ModuleType

import cloudpickle

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.models.custom.fingerprint import CodeFingerprint, has_code_changed
from recbole_h2o.models.custom.source_files import find_imported_files, unload_modules
from recbole_h2o.models.registry import parse_class_reference

TRAINER_ATTRIBUTE = "_trainer_class"
_imported_files: set[Path] = set()


def load_class(reference: str, directory: Path = Path()) -> type:
    """Import the class that `reference` names. `directory` resolves relative files and local modules."""
    location, name = parse_class_reference(reference) or ("", "")
    try:
        if location.endswith(".py"):
            module = _execute_file((directory / Path(location).expanduser()).resolve())
        else:
            _append_to_sys_path(directory.resolve())
            module = importlib.import_module(location)
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    except ImportError as error:
        raise UserError(f"{location} cannot be imported: {error}.") from None
    try:
        model_class = reduce(getattr, name.split("."), module)
    except AttributeError:
        class_names = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise make_unknown_name_error(f"class in {location}", name, class_names) from None
    if not isinstance(model_class, type):
        raise UserError(f"{reference} is not a class.")
    attach_trainer(model_class)
    return model_class


def attach_trainer(cls: type) -> None:
    """Store `<Name>Trainer` from its module on each custom class, so that it is hashed and pickled too."""
    for base in filter(is_custom_class, cls.__mro__):
        if trainer := getattr(sys.modules.get(base.__module__), f"{base.__name__}Trainer", None):
            setattr(base, TRAINER_ATTRIBUTE, trainer)


def is_custom_class(cls: type) -> bool:
    """Return whether `cls` is defined outside RecBole, torch and this package."""
    return cls.__module__.partition(".")[0] not in ("recbole", "recbole_h2o", "torch", "builtins")


def validate_model_matches(directory: Path, name: str, digest: str | None, model: type | str | None) -> None:
    """Raise UserError unless `model` is the model `name` stored in `directory`. Warn if its code has changed.

    `digest` is the stored `CodeFingerprint.digest`, or None for a built-in model.
    """
    if model is None:
        raise UserError(
            f"{directory} holds the custom model {name}, and stored files never choose code to run. "
            f"Give its class, as in --model FILE.py:{name}."
        )
    model_name = model if isinstance(model, str) else model.__name__
    is_built_in = isinstance(model, str) or not is_custom_class(model)
    if model_name != name or is_built_in == bool(digest):
        model_type = "custom" if digest else "built-in"
        raise UserError(
            f"{directory} holds the {model_type} model {name}, which is not the {model_name} that was given."
        )
    if digest and isinstance(model, type) and has_code_changed(digest, CodeFingerprint(model).digest):
        getLogger().warning(f"{name}'s code has changed since {directory} was trained.")


def _append_to_sys_path(directory: Path | str) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _execute_file(path: Path) -> ModuleType:
    """Execute the file `path` as a new module.

    The files that it imports are reloaded: they may have been edited, or share names with another model's.
    """
    root = next(directory for directory in path.parents if not (directory / "__init__.py").is_file())
    directories = list(dict.fromkeys(map(str, [path.parent, root])))
    sys.path[:] = [*directories, *(directory for directory in sys.path if directory not in directories)]
    importlib.invalidate_caches()

    _imported_files.update(find_imported_files([path]) - {path})
    unload_modules(_imported_files)

    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


@dataclass(frozen=True)
class _FileLoader:
    """Loads `reference` in another process, provided that its files still have `files_digest`."""

    reference: str
    directory: Path
    search_path: list[str]
    files_digest: str

    def __call__(self) -> type:
        for directory in self.search_path:
            _append_to_sys_path(directory)
        try:
            cls = load_class(self.reference, self.directory)
        except FileNotFoundError as error:
            raise UserError(f"This worker cannot see {error.filename}. Put it on shared storage.") from None
        if CodeFingerprint(cls).files_digest != self.files_digest:
            raise UserError(f"{self.reference} was edited after this command began. Run the command again.")
        return cls


@dataclass(frozen=True)
class _PickleLoader:
    """Unpickles a class in another process."""

    content: bytes
    search_path: list[str]

    def __call__(self) -> type:
        for directory in self.search_path:
            _append_to_sys_path(directory)
        return pickle.loads(self.content)


def create_file_loader(reference: str, fingerprint: CodeFingerprint) -> Callable[[], type]:
    """Return a picklable function that loads the class of `reference` from its files."""
    return _FileLoader(reference, Path.cwd(), _get_search_path(), fingerprint.files_digest)


def create_pickle_loader(cls: type, fingerprint: CodeFingerprint) -> Callable[[], type]:
    """Return a picklable function that gives `cls` by value: it may have no file, or differ from its file."""
    registered_names = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module for module in fingerprint.modules if module.__name__ not in {*registered_names, "__main__"}
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _PickleLoader(cloudpickle.dumps(cls), _get_search_path())
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{cls.__name__} cannot be sent to another process ({error}). Name it as FILE.py:{cls.__name__}."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _get_search_path() -> list[str]:
    return [str(Path(directory).resolve()) for directory in sys.path]

"""A run's key, and the run directory that is named after it."""

import glob
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from recbole.config import Config

from recbole_h2o.integration.config import get_user_settings, uses_plugin_pipeline
from recbole_h2o.models.custom.fingerprint import compute_source_digest
from recbole_h2o.settings.files import PACKAGE_DIRECTORY
from recbole_h2o.storage.files import DirectoryInUseError, atomic_write, lock_directory
from recbole_h2o.storage.results import BEST_CHECKPOINT, FIT_FILE, LAST_CHECKPOINT, RESULT_FILE

SELECTION_DIRECTORY = "selection"  # In a run that retrains: the training that selected its epoch.
# No run executes these. All other code is in the run key.
CODE_OUTSIDE_RUNS = (
    "cli",
    "convert",
    "leaderboard",
    "reporting",
    "serving",
    "studies",
    "tuning",
    "testing.py",
)
_RESUME_FILES = (FIT_FILE, LAST_CHECKPOINT, BEST_CHECKPOINT)
_KEYS_WITHOUT_EFFECT = {
    "model",  # The key has its name and its code digest, but not its path.
    "check_memory",
    "data_path",
    "checkpoint_dir",
    "show_progress",
    "state",
    "gpu_id",
    "log_wandb",
    "product_columns",  # If rules read them, the data's fingerprint has their values.
}


@cache
def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("recbole-h2o", "recbole", "torch", "numpy", "scipy", "pandas")}


@cache
def compute_code_fingerprint() -> str:
    """Hash the library versions and the code that a run can execute, ignoring comments and docstrings."""
    digest = hashlib.sha256(json.dumps(get_library_versions()).encode())
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if path.relative_to(PACKAGE_DIRECTORY).parts[0] not in CODE_OUTSIDE_RUNS:
            digest.update(compute_source_digest(path).encode())
    return digest.hexdigest()


def compute_run_key(config: Config, data_fingerprint: str) -> str:
    """Hash the model, the settings, the device type, the data and the code to 12 hexadecimal digits."""
    settings = {
        key: value for key, value in get_user_settings(config).items() if key not in _KEYS_WITHOUT_EFFECT
    }
    model = [config["model"], config["MODEL_DIGEST"], uses_plugin_pipeline(config)]
    identity = [model, settings, config["device"].type, data_fingerprint, compute_code_fingerprint()]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


@contextmanager
def claim_run_directory(
    config: Config, data_fingerprint: str, reuse: bool, suffix: str = ""
) -> Iterator[Path]:
    """Lock and yield this run's first directory that is unlocked and, unless `reuse`, has no result."""
    name = f"{config['model']}-{config['dataset']}-{compute_run_key(config, data_fingerprint)}{suffix}"
    root = Path(config["checkpoint_dir"]).expanduser().resolve()
    result_paths = sorted(root.glob(f"{glob.escape(name)}-[0-9]*/{RESULT_FILE}")) if reuse else []
    finished_directories = (
        [] if (root / name / RESULT_FILE).exists() else [path.parent for path in result_paths]
    )
    numbered_directories = (
        root / (name if attempt == 1 else f"{name}-{attempt}") for attempt in itertools.count(1)
    )
    locked_directory = None
    for directory in itertools.chain(finished_directories, numbered_directories):
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(directory))
            except DirectoryInUseError:
                locked_directory = locked_directory if (directory / RESULT_FILE).exists() else directory
                continue
            except OSError as error:
                advice = f"{error.strerror}, so choose another directory with checkpoint_dir"
                raise OSError(error.errno, advice, str(root)) from error
            if reuse or not (directory / RESULT_FILE).exists():
                if locked_directory and not any(directory.rglob("*.pth")):
                    _copy_checkpoints(locked_directory, directory)
                yield directory
                return


def _copy_checkpoints(source: Path, target: Path) -> None:
    """Copy the files that resuming needs from the locked directory `source` to `target`.

    On NFS a failed node's lock persists. Resuming from a copy is safe even if the lock's holder is alive.
    """
    # The last checkpoint is read before the best, so that the best is never older than the last expects.
    for subdirectory, name in itertools.product(("", SELECTION_DIRECTORY), _RESUME_FILES):
        with suppress(FileNotFoundError), (source / subdirectory / name).open("rb") as original:
            (target / subdirectory).mkdir(exist_ok=True)
            with atomic_write(target / subdirectory / name) as copy:
                shutil.copyfileobj(original, copy)

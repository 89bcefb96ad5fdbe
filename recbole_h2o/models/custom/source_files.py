"""Python source files: parsing them, following their imports, and unloading their modules."""

import ast
import py_compile
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

from recbole_h2o.settings.files import PACKAGE_DIRECTORY


def strip_docstrings(tree: ast.Module) -> list[Any]:
    """Remove the constant expression statements from `tree`. Return all remaining statements, nested too."""
    statements: list[Any] = [tree]
    for statement in statements:
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            if children := getattr(statement, field, None):
                children[:] = [child for child in children if not _is_docstring(child)]
                statements += children
    return statements


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def parse_source(source: bytes, path: Path) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """Return the dump of the syntax tree of `source` without docstrings, and its import statements."""
    tree = ast.parse(source, path)
    imports = [node for node in strip_docstrings(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return ast.dump(tree), imports


def get_module_file(module: ModuleType | None) -> Path | None:
    """Return the resolved path of the .py file of `module`, or None if it has none."""
    path = Path(vars(module).get("__file__") or "" if isinstance(module, ModuleType) else "")
    return path.resolve() if path.suffix == ".py" and path.is_file() else None


@cache
def _get_library_directories() -> list[Path]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(directory).resolve() for directory in (*directories, str(PACKAGE_DIRECTORY))]


def is_custom_module(name: str, path: Path | None, package: str) -> bool:
    """Return whether the module `name`, at `path`, is the user's code and not a library.

    `package`, which holds the model's class, is the user's even if it is installed like a library.
    """
    top_level_name = name.partition(".")[0]
    if top_level_name in ("recbole", "recbole_h2o") or top_level_name in sys.stdlib_module_names:
        return False
    if top_level_name in (package, "__main__"):
        return True
    # A cluster's environment modules put other environments' site-packages on sys.path.
    if path is None or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(map(path.is_relative_to, _get_library_directories()))


def find_imported_files(paths: Iterable[Path], package: str = "__main__") -> set[Path]:
    """Return `paths` and the user's files that they import transitively, inside functions too."""
    visited, pending = set(), list(paths)
    while pending:
        if (path := pending.pop()) not in visited:
            visited.add(path)
            pending += [
                imported_path
                for statement in parse_source(path.read_bytes(), path)[1]
                for name, imported_path in _resolve_import(statement, path)
                if is_custom_module(name or package, imported_path, package)
            ]
    return visited


def _resolve_import(statement: ast.Import | ast.ImportFrom, importer: Path) -> Iterator[tuple[str, Path]]:
    """Yield (module name, path) for each file that `statement` imports. A relative import's name is empty."""
    names, level = [alias.name for alias in statement.names], 0
    if isinstance(statement, ast.ImportFrom):
        names = [f"{statement.module}.{name}" if statement.module else name for name in names]
        level = statement.level
    for name in names:
        directories = [str(importer.parents[level - 1])] if level else [str(importer.parent), *sys.path]
        for component in name.split("."):
            if not (spec := PathFinder.find_spec(component, directories)):
                break
            if spec.origin and spec.origin.endswith(".py"):
                yield "" if level else name, Path(spec.origin).resolve()
            directories = list(spec.submodule_search_locations or ())


def unload_modules(paths: set[Path]) -> None:
    """Remove the modules of `paths` from sys.modules, so that the next import runs their current source."""
    stems = {path.parent.name if path.stem == "__init__" else path.stem for path in paths}
    for name, module in list(sys.modules.items()):
        if (
            name != "__main__"
            and name.rpartition(".")[2] in stems
            and (path := get_module_file(module)) in paths
        ):
            del sys.modules[name]
            # A timestamp-based .pyc misses an edit within the same second, and a hash-based one does not.
            if Path(cache_from_source(str(path))).exists():
                with suppress(OSError):
                    py_compile.compile(
                        str(path), invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH, quiet=2
                    )

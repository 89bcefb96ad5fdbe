"""Hashes of source code and of the values that it reads, which ignore comments, docstrings and layout."""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import joblib
import torch

from recbole_h2o.models.custom.source_files import (
    find_imported_files,
    get_module_file,
    is_custom_module,
    parse_source,
    strip_docstrings,
    unload_modules,
)

_DIGEST_VERSION = "v2-"  # Digests of other versions cannot be compared with these.
# Python and libraries add these attributes to a class. They do not affect what it computes.
_IGNORED_ATTRIBUTES = ("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__")
_IGNORED_PREFIXES = ("_abc_", "__pydantic_", "__signature__", "__annotat", "_backward_cls")
_WRAPPER_TYPES = (MethodType, staticmethod, classmethod, property, cached_property, partial)
_WRAPPED_ATTRIBUTES = ("__func__", "__self__", "fget", "fset", "func", "args", "keywords")

_last_file_digests: dict[Path, str] = {}


def compute_source_digest(path: Path) -> str:
    """Return the SHA-256 of the syntax tree of the Python file `path`, without its docstrings."""
    return hashlib.sha256(parse_source(path.read_bytes(), path)[0].encode()).hexdigest()


def has_code_changed(stored_digest: str, current_digest: str | None) -> bool:
    """Return whether two `CodeFingerprint` digests differ. False if `stored_digest` has another version."""
    return stored_digest.startswith(_DIGEST_VERSION) and stored_digest != current_digest


class CodeFingerprint:
    """A hash of the user's code that `model_class` can reach, both in files and in memory.

    The files cover modules that are imported lazily. The objects in memory cover a notebook's definitions,
    the variables that a script has set, and a module that was imported before its file was edited.
    """

    def __init__(self, model_class: type) -> None:
        self._package = model_class.__module__.partition(".")[0]
        self._visited: dict[int, Any] = {}  # by id; holding the objects keeps their ids unique
        self._module_names: set[str] = set()
        self.string_constants: set[str] = set()  # any of which may be a setting's key
        self.config_keys: set[str] = set()  # those that occur as `config["key"]`
        description = repr(self._describe(model_class))

        self.modules = [sys.modules[name] for name in self._module_names if name in sys.modules]
        loaded_files = set(filter(None, map(get_module_file, self.modules)))
        digests = {
            path: compute_source_digest(path) for path in find_imported_files(loaded_files, self._package)
        }
        # `description` does not cover a lazily imported module, so an edited one must be imported again.
        edited_files = {
            path for path, digest in digests.items() if _last_file_digests.get(path, digest) != digest
        }
        unload_modules(edited_files - loaded_files)
        _last_file_digests.update(digests)
        self.files_digest = hashlib.sha256("".join(sorted(digests.values())).encode()).hexdigest()
        self.digest = _DIGEST_VERSION + hashlib.sha256((self.files_digest + description).encode()).hexdigest()

    def _is_custom(self, module_name: str) -> bool:
        return is_custom_module(module_name, get_module_file(sys.modules.get(module_name)), self._package)

    def _describe(self, value: Any, attribute_names: tuple[str, ...] = ()) -> Any:
        """Return nested primitives that identify `value`. Of a module, only `attribute_names` are covered."""
        match value:
            case str():
                self.string_constants.add(value)
                return value
            case None | int() | float() | bytes():
                return value
            case list() | tuple():
                return [self._describe(element) for element in value]
            case set() | frozenset():
                return sorted(repr(self._describe(element)) for element in value)
            case dict():
                return self._describe(list(value.items()))
            case Enum():
                return repr(value)
            case CodeType():
                return (
                    self._describe([value.co_code, value.co_exceptiontable, value.co_consts]),
                    value.co_names,
                    value.co_varnames,
                )
            case ModuleType() | FunctionType() | type():
                return self._describe_definition(value, attribute_names)
            case torch.Tensor():  # Its pickle holds a memory address.
                return str(value.dtype), joblib.hash(value.detach().cpu().to_dense().double().numpy())
        if isinstance(value, _WRAPPER_TYPES):
            return self._describe([getattr(value, name, None) for name in _WRAPPED_ATTRIBUTES])
        if callable(value) and hasattr(value, "__wrapped__"):
            return self._describe(value.__wrapped__)
        if hasattr(value, "__dict__") and (
            isinstance(value, torch.nn.Module) or self._is_custom(type(value).__module__)
        ):
            if id(value) in self._visited:
                return type(value).__name__
            self._visited[id(value)] = value
            return self._describe([type(value), vars(value)])
        try:
            return joblib.hash(value)
        except Exception:  # Unpicklable, such as a lock. The address in its repr prevents the reuse of a run.
            return repr(value)

    def _describe_definition(self, value: Any, attribute_names: tuple[str, ...]) -> Any:
        """Describe a module, a class or a function: a library's by name, and the user's by content."""
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not self._is_custom(module_name or ""):
            return module_name, value.__name__
        self._module_names.add(module_name)
        members = vars(value)
        if isinstance(value, ModuleType):
            other_names = tuple(name for name in attribute_names if name not in members)
            return [self._describe(members[name], other_names) for name in attribute_names if name in members]
        if id(value) in self._visited:
            return value.__name__
        self._visited[id(value)] = value
        return self._describe_class(value) if isinstance(value, type) else self._describe_function(value)

    def _describe_class(self, cls: type) -> Any:
        # A pydantic schema's defaults are covered by the run's settings.
        ignored_prefixes = _IGNORED_PREFIXES + (("__", "model_") if hasattr(cls, "model_fields") else ())
        members = [
            (name, self._describe(member))
            for name, member in vars(cls).items()
            if name not in _IGNORED_ATTRIBUTES and not name.startswith(ignored_prefixes)
        ]
        return cls.__name__, self._describe(cls.__bases__), members

    def _describe_function(self, function: FunctionType) -> Any:
        """Describe the source, defaults and closure of `function`, and the globals that it reads."""
        code, namespace = function.__code__, function.__globals__
        if "__wrapped__" in vars(function) and not self._is_custom(namespace.get("__name__", "")):
            return self._describe(
                vars(function)["__wrapped__"]
            )  # A library's decorator, such as torch.no_grad.
        names = tuple(dict.fromkeys(name for nested in _iter_code_objects(code) for name in nested.co_names))
        if definition := _find_definition(code):
            body, variable_names = ast.dump(definition), self._scan_definition(definition)
        else:
            body, variable_names = self._describe(code), set(names)
        variables = [
            self._describe(namespace[name], names)
            for name in names
            if name in variable_names and name in namespace
        ]
        closure = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
        return body, variables, self._describe([function.__defaults__, function.__kwdefaults__, closure])

    def _scan_definition(self, definition: ast.FunctionDef) -> set[str]:
        """Record the string constants and config keys in `definition`, and return its variables' names."""
        variable_names = set()
        for node in ast.walk(definition):
            match node:
                case ast.Name(id=name):
                    variable_names.add(name)
                case ast.Constant(value=str(text)):
                    self.string_constants.add(text)
                case ast.Subscript(ast.Name("config") | ast.Attribute(attr="config"), ast.Constant(str(key))):
                    self.config_keys.add(key)
        return variable_names


def _find_definition(code: CodeType) -> ast.FunctionDef | None:
    """Return the `def` statement that `code` was compiled from, in a file or a notebook cell.

    Return None for a lambda, if there is no source, or if the source was edited after `code` was compiled.
    """
    linecache.checkcache(code.co_filename)
    return _index_definitions("".join(linecache.getlines(code.co_filename))).get(code)


@cache
def _index_definitions(source: str) -> dict[CodeType, ast.FunctionDef | None]:
    """Map each code object that `source` compiles to, to its `def` statement without docstrings."""
    try:
        tree = ast.parse(source)
        # IPython compiles a cell's statements one by one, which can give other bytecode.
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        compiled_units = [
            compile(unit, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True) for unit in units
        ]
    except SyntaxError:
        return {}
    definitions = {
        (node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node
        for node in strip_docstrings(tree)
        if isinstance(node, ast.FunctionDef)
    }
    code_objects = (code for unit in compiled_units for code in _iter_code_objects(unit))
    return {code: definitions.get((code.co_name, code.co_firstlineno)) for code in code_objects}


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)

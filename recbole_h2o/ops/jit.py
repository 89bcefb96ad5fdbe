"""Compiles loops over numpy arrays with numba, which is imported only when a kernel is first needed.

A kernel's annotations are its only signature, so it is compiled once and then read from numba's disk cache.
It allocates nothing, writes its results to `Output` arrays, calls no other kernel, and releases the GIL.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import starmap
from operator import call
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np


class _ArrayType(NamedTuple):
    dtype: type
    ndim: int
    is_output: bool = False

    def build_converter(self) -> Callable[[np.ndarray], np.ndarray]:
        if self.is_output:  # A converted copy would lose the results.
            return lambda array: array.view(np.uint32) if array.dtype == np.int32 else array
        if self.dtype is np.uint32:  # Unsigned indices need no test for wraparound.
            return lambda array: np.ascontiguousarray(array, np.int32).view(np.uint32)
        return partial(np.ascontiguousarray, dtype=self.dtype)


Indices = Annotated[np.ndarray, _ArrayType(np.uint32, 1)]
IndexMatrix = Annotated[np.ndarray, _ArrayType(np.uint32, 2)]
Floats = Annotated[np.ndarray, _ArrayType(np.float32, 1)]
FloatMatrix = Annotated[np.ndarray, _ArrayType(np.float32, 2)]
FloatTensor = Annotated[np.ndarray, _ArrayType(np.float32, 3)]
OutputIndices = Annotated[np.ndarray, _ArrayType(np.uint32, 1, is_output=True)]
OutputFloats = Annotated[np.ndarray, _ArrayType(np.float32, 1, is_output=True)]
OutputFloatMatrix = Annotated[np.ndarray, _ArrayType(np.float32, 2, is_output=True)]
OutputFloatTensor = Annotated[np.ndarray, _ArrayType(np.float32, 3, is_output=True)]

_PREFETCH_OFFSETS = range(0, 448, 64)  # in bytes, one for each cache line
_KERNELS: list["Kernel"] = []


def prefetch(array: np.ndarray, index: int) -> None:
    """In a kernel, start loading a block at `array.flat[index]` into the CPU cache. Any index is safe."""


@cache
def _import_numba() -> Any:
    """Return numba, with `prefetch` compiled to LLVM's instruction."""
    import numba.extending
    from llvmlite import ir

    def emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # a read, to keep in all cache levels, of data
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        for offset in _PREFETCH_OFFSETS:
            builder.call(function, [builder.gep(address, [ir.IntType(64)(offset)]), *flags])

    instruction: Any = numba.extending.intrinsic(
        lambda _, array, index: (numba.void(array, numba.int64), emit_prefetch)
    )
    numba.extending.overload(prefetch)(lambda array, index: lambda array, index: instruction(array, index))
    return numba


class Kernel:
    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        hints = get_type_hints(function, include_extras=True)
        del hints["return"]
        self._types = [getattr(hint, "__metadata__", [hint])[0] for hint in hints.values()]
        self._converters = [
            hint.build_converter() if isinstance(hint, _ArrayType) else hint for hint in self._types
        ]
        # Without `_nrt=False`, numba may count references to arrays inside inner loops, at twice their cost.
        self._function, self._options = (
            function,
            options | {"nogil": True, "error_model": "numpy", "_nrt": False},
        )
        _KERNELS.append(self)

    @cached_property
    def compiled(self) -> Callable[..., None]:
        numba = _import_numba()
        signature = tuple(
            numba.types.Array(numba.from_dtype(hint.dtype), hint.ndim, "C", readonly=not hint.is_output)
            if isinstance(hint, _ArrayType)
            else {int: numba.int64, float: numba.float32, bool: numba.boolean}[hint]
            for hint in self._types
        )
        try:
            return numba.njit(signature, cache=True, **self._options)(self._function)
        except (RuntimeError, OSError):  # No cache directory is writable.
            return numba.njit(signature, **self._options)(self._function)

    def __call__(self, *arguments: Any) -> None:
        self.compiled(*starmap(call, zip(self._converters, arguments, strict=True)))


def compile_checked(function: Callable[..., None]) -> Kernel:
    """Decorate a kernel in which an index out of bounds raises IndexError. Sums keep their order."""
    return Kernel(function, boundscheck=True)


def compile_vectorized(function: Callable[..., None]) -> Kernel:
    """Decorate a kernel whose sums may be reordered for SIMD. Its caller must validate shapes and indices."""
    return Kernel(function, fastmath={"reassoc", "contract", "nsz"})


def load_kernels() -> None:
    """Compile or load the kernels of all imported modules now, and not during a request."""
    for kernel in _KERNELS:
        _ = kernel.compiled

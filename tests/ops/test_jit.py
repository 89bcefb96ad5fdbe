import numpy as np

from recbole_h2o.ops import jit

KERNEL_SOURCE = """
def double(values: jit.Floats, results: jit.OutputFloats) -> None:
    for index in range(len(values)):
        results[index] = 2 * values[index]
"""


def test_kernel_without_a_cache_directory_runs_with_one_signature(monkeypatch):
    monkeypatch.setattr(jit, "_KERNELS", [])
    # numba finds no cache directory for a function without a file, as for a read-only installation.
    exec(compile(KERNEL_SOURCE, "missing.py", "exec"), namespace := {"jit": jit})
    kernel, results = jit.compile_checked(namespace["double"]), np.zeros(3, np.float32)
    for values in (np.arange(3), np.arange(6.0)[::2], np.broadcast_to(np.float32(5), 3)):
        kernel(values, results)
        assert results.tolist() == (2 * values).tolist()
    assert len(kernel.compiled.signatures) == 1

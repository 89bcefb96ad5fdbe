"""A process that kills a local Ray's processes when the command exits or is killed.

Ray's agents run for a minute after their driver is killed, and `ray.shutdown` does not wait for workers.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_OWNER_VARIABLE = "RECBOLE_H2O_RAY_OWNER"
_EXIT_TIMEOUT_SECONDS = 1


@contextmanager
def start_reaper() -> Iterator[dict[str, str]]:
    """Yield environment variables. A process that has them is killed when the block or this process ends."""
    owner_id = uuid.uuid4().hex
    # The reaper runs in a new session, so that it does not receive Ctrl-C.
    command = [sys.executable, "-P", __file__, owner_id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            # Without SPT_NOENV, setting a process's title, as Ray does, overwrites its visible environment.
            yield {_OWNER_VARIABLE: owner_id, "SPT_NOENV": "1"}
        finally:
            reaper.communicate(b"\n")


def _find_processes(owner_id: str) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_OWNER_VARIABLE) == owner_id:
                processes.append(process)
    return processes


def _kill_processes_on_exit(owner_id: str) -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent process writes or dies.
    while processes := _find_processes(owner_id):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, _EXIT_TIMEOUT_SECONDS)


if __name__ == "__main__":
    _kill_processes_on_exit(sys.argv[1])

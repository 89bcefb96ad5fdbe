"""The fork server of the job processes, which imports torch and RecBole once for all jobs."""

import multiprocessing
import signal
import sys
from typing import Any


def get_process_context() -> Any:
    """Return the multiprocessing context for jobs, and start its fork server if it is not running."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["recbole_h2o.leaderboard.preload"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def start_fork_server() -> None:
    """Start the fork server. A command calls this before it imports torch, so that the imports overlap."""
    # The server inherits SIG_IGN, so only the command handles a SIGINT during the server's imports.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        get_process_context()
    finally:
        signal.signal(signal.SIGINT, handler)

"""The entry point of a job's process."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
from multiprocessing.connection import Connection

import torch


def run_worker(payload: bytes, thread_count: int, connection: Connection) -> None:
    """Run the pickled (Job, JobRunner) in `payload`. Send its Epochs and JobOutcome to `connection`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles SIGINT.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    torch.set_num_threads(thread_count)
    job, runner = pickle.loads(payload)
    connection.send(runner(job, connection.send))


def _exit_with_parent() -> None:
    """Exit when the parent does. An orphan would hold the run directory's lock, and block a resume."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

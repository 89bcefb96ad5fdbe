"""Comparison of several models on one split.

`plan` validates entries and builds their jobs. `run_leaderboard` runs the jobs on an executor, computes the
statistics (`summary`) and writes the reports (`output`).
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbole_h2o.leaderboard.entries import Entry, Setup
    from recbole_h2o.leaderboard.planning import plan
    from recbole_h2o.leaderboard.report import Leaderboard
    from recbole_h2o.leaderboard.running import run_leaderboard

__all__ = ["Entry", "Leaderboard", "Setup", "plan", "run_leaderboard"]

_MODULE_BY_NAME = {
    "Entry": "entries",
    "Setup": "entries",
    "plan": "planning",
    "Leaderboard": "report",
    "run_leaderboard": "running",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the CLI can validate its arguments without torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

"""Python runs this in each process that a test starts, Ray's too. It saves a third of their imports' time."""

import runpy
from pathlib import Path

# By its path, since some tests need a process that has not imported the package.
runpy.run_path(Path(__file__).parents[2] / "recbole_h2o" / "runtime" / "gc.py")["avoid_full_collections"]()

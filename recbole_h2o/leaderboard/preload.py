"""The fork server imports this module, once for all jobs."""

from importlib import import_module

from recbole_h2o.runtime.gc import avoid_full_collections

avoid_full_collections()
import_module("recbole_h2o.leaderboard.worker")
import_module("recbole_h2o.leaderboard.jobs")
# Cache the fingerprint of the imported source, which may be edited during a long leaderboard.
import_module("recbole_h2o.experiment.run_directory").compute_code_fingerprint()

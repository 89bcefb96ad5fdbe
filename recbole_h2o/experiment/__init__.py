"""One seeded run gives one result. Every command trains through this package."""

from recbole_h2o.integration import register

register()

from recbole_h2o.experiment.configuration import configure, configure_from_settings  # noqa: E402
from recbole_h2o.experiment.model_loading import open_run  # noqa: E402
from recbole_h2o.experiment.run_directory import compute_run_key  # noqa: E402
from recbole_h2o.experiment.runner import refit, refit_on_data, run, validate_refit  # noqa: E402

__all__ = [
    "compute_run_key",
    "configure",
    "configure_from_settings",
    "open_run",
    "refit",
    "refit_on_data",
    "run",
    "validate_refit",
]

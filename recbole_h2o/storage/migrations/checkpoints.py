"""Checkpoints of format versions 1 and 2."""

from typing import Any

# These versions name one function for each type of stored value: its pickled name, by value type.
LEGACY_RESTORE_FUNCTIONS = {
    "config": "recbole_h2o.compat.config.restore_config",
    "array": "recbole_h2o.compat.checkpoints.restore_array",
    "sparse": "recbole_h2o.compat.checkpoints.restore_sparse",
}


def migrate_checkpoint_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with PLUGIN_MODE, which format version 1 does not store."""
    if "PLUGIN_MODE" in settings:
        return settings
    if settings.get("stock") is None:
        mode = "UNTOUCHED"
    elif settings["stock"] or not settings.get("data_fingerprint"):  # The script built a RecBole Dataset.
        mode = "STOCK"
    else:
        mode = "SHARED"
    return settings | {"PLUGIN_MODE": mode}

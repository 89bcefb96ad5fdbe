"""Bundle manifests of format versions 1 and 2."""

from collections.abc import Iterable
from typing import Any


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with the keys that its release did not write."""
    description = {"model_digest": None, "uses_friends": False, "training": None} | manifest["description"]
    migrated = {"stamp": ""} | manifest | {"description": description}
    if manifest.get("previous"):
        migrated["previous"] = migrate_manifest(manifest["previous"])
    return migrated


def get_needs_class(manifest: dict[str, Any], weight_names: Iterable[str]) -> bool:
    """Return whether the weights need the model's class. Version 1 shows it only in `weight_names`."""
    return manifest.get("needs_class", any(name.startswith("network.") for name in weight_names))

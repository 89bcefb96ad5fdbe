"""H2OPlus's settings, as runs and bundles store them."""

from typing import Any

# Before release 0.3, H2OPlus had no ranker and always trained embeddings. Its runs lack these keys.
SETTINGS_WITHOUT_RANKER: dict[str, Any] = {
    "candidates": 0,
    "item_neighbours": 0,
    "user_neighbours": 0,
    "second_hop_items": 0,
    "spectral_rank": 0,
    "als_factors": 0,
    "ranker_lists": 1,
    "ranker_passes": 1,
    "embeddings_below": None,
}

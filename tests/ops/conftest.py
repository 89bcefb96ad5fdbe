from model_helpers import seeded_rngs, segment_backend  # noqa: F401

"""The code that depends on RecBole's internals: repairs, hooks, model lookup and the adapter.

The repairs do not change what RecBole computes: `--stock` runs RecBole with only those.
"""

from functools import cache

from recbole_h2o.integration.lazy_imports import defer_optional_imports


@cache
def register() -> None:
    """Apply the repairs and install the hooks, once per process."""
    with defer_optional_imports():
        import recbole.config
        import recbole.model.general_recommender  # noqa: F401

    from recbole_h2o.integration import (
        checkpoint_repairs,
        config_hooks,
        dataset_repairs,
        hyper_tuning,
        import_repairs,
        model_lookup,
        model_repairs,
        pipeline_hooks,
    )

    for module in (import_repairs, dataset_repairs, checkpoint_repairs, hyper_tuning, model_repairs):
        module.apply_repairs()
    for module in (model_lookup, pipeline_hooks, config_hooks):
        module.install_hooks()

"""`recbole-h2o settings`."""

from typing import Annotated

import typer

from recbole_h2o.cli.console import out


def settings(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A built-in model, FILE.py:Class or package.module:Class."),
    ] = None,
) -> None:
    """Print a model's settings, or else those of all models, with their defaults and descriptions.

    The output is YAML, so you can save it, edit it and pass it to --config_files.
    """
    from recbole_h2o.settings.descriptions import format_config_file, read_descriptions
    from recbole_h2o.settings.files import merge_settings
    from recbole_h2o.settings.layers import ModelKeys, combine_layers, read_recbole_defaults
    from recbole_h2o.settings.schema import PluginSettings, RecBoleSettings

    comments, recbole_defaults = read_descriptions(RecBoleSettings, PluginSettings), read_recbole_defaults()
    if model is None:
        defaults = combine_layers(ModelKeys(), "ml-100k", [], recbole_defaults, stock=False).values
        values = {key: defaults.get(key) for key in comments}
        for key, value in values.items():
            if recbole_defaults.get(key, value) != value:
                comments[key] += f" RecBole's default is {recbole_defaults[key]}."
    else:
        from recbole_h2o import experiment

        config = experiment.configure(model, overrides={"eval_args": {"order": "TO"}})  # for sequential ones
        schema, keys = config.model_spec.schema, config.model_spec.keys()
        comments |= read_descriptions(schema)
        defaults = {key: field.default for key, field in schema.model_fields.items() if not field.exclude}
        defaults |= merge_settings(keys.recbole_defaults, *(layer.values for layer in keys.defaults))
        values = {key: config.resolved.values.get(key, value) for key, value in defaults.items()}
    out.print(format_config_file(values, comments), end="")

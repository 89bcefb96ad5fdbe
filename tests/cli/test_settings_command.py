"""`recbole-h2o settings`."""

from pathlib import Path

import pytest
import yaml

from recbole_h2o import experiment
from recbole_h2o.integration.baselines import REPAIRED_MODELS
from recbole_h2o.models.registry import GRAPH_MODELS
from recbole_h2o.settings.descriptions import read_descriptions
from recbole_h2o.settings.schema import PluginSettings


@pytest.mark.parametrize("model", [*GRAPH_MODELS, *REPAIRED_MODELS])
def test_every_setting_of_a_model_has_a_description(model):
    schema = experiment.configure(model).model_spec.schema
    keys = {key for key, field in schema.model_fields.items() if not field.exclude}
    assert set(read_descriptions(schema)) == keys


def test_every_setting_that_the_plugin_adds_has_a_description():
    assert set(read_descriptions(PluginSettings)) == set(PluginSettings.model_fields)


@pytest.mark.parametrize("arguments", [[], ["H2OGNN"], ["H2OPlus"], ["LightGCN"], ["NeuMF"]])
def test_the_output_is_a_config_file_of_the_defaults(command, arguments):
    Path("defaults.yaml").write_text(command("settings", *arguments))
    values = yaml.safe_load(Path("defaults.yaml").read_text())
    model = arguments[0] if arguments else "Pop"
    expected, actual = (experiment.configure(model, "ml-100k", files) for files in ([], ["defaults.yaml"]))
    assert len(values) > 3
    assert {key: actual[key] for key in values} == {key: expected[key] for key in values}


def test_descriptions_precede_their_keys(command):
    assert "# The paper's K.\nn_interests: 2\n" in command("settings", "H2OGNN")
    assert "RecBole's default is 300.\nepochs: 500\n" in command("settings")

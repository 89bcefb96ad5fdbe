from recbole.config import Config

from recbole_h2o.integration import config_hooks


def test_cached_property_files_equal_upstreams_and_are_not_shared_between_configs(monkeypatch):
    Config("FM", "ml-100k").internal_config_dict["load_col"]["inter"].append("mutated")
    actual = Config("FM", "ml-100k").internal_config_dict
    name = "_update_internal_config_dict"
    monkeypatch.setattr(Config, name, config_hooks._upstream_methods[name])
    assert actual == Config("FM", "ml-100k").internal_config_dict

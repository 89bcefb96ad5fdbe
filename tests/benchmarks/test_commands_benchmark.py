import json
from importlib import import_module

from run_helpers import REPOSITORY


def test_a_rerun_replaces_only_the_rows_of_its_size_and_group(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    replace_group_rows, path = import_module("commands").replace_group_rows, tmp_path / "commands.json"
    path.write_text(json.dumps({"results": [{"size": "small", "case": "from before the groups"}]}))
    runs = [("small", "data"), ("small", "runs"), ("large", "data"), ("small", "data")]
    for index, (size, group) in enumerate(runs):
        replace_group_rows(path, size, group, [{"size": size, "group": group, "case": index}])
    assert [row["case"] for row in json.loads(path.read_text())["results"]] == [1, 2, 3]

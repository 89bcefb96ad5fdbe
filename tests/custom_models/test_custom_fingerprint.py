"""Which edits to a custom model change its digest, and which code runs after an edit."""

import ast
import importlib
import linecache
import sys
from pathlib import Path

import numpy as np
import pytest

from recbole_h2o import experiment
from recbole_h2o.integration.model_spec import find_model
from recbole_h2o.models.custom.fingerprint import CodeFingerprint, compute_source_digest
from recbole_h2o.models.custom.loading import load_class, validate_model_matches
from recbole_h2o.models.custom.source_files import find_imported_files

pytestmark = pytest.mark.usefixtures("examples")


def test_library_of_another_environment_is_not_custom_code(monkeypatch):
    library, model = Path("other/site-packages/helpful.py").resolve(), Path("model.py").resolve()
    library.parent.mkdir(parents=True)
    library.write_text("")
    model.write_text("import helpful")
    monkeypatch.syspath_prepend(library.parent)
    assert find_imported_files([model]) == {model}


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_key"),
    [
        ("a/net.py", "class Net(LightGCN):", 'class Net(LightGCN):\n    """Text."""  # More.\n', False),
        ("a/net.py", "return scaled", '"Text."\n\n        return scaled', False),
        ("a/net.py", "scaled(1)", "scaled(2)", True),
        ("a/parts.py", "SCALE = 1", "SCALE = 2", True),
        ("a/late.py", "1", "2", True),
    ],
)
def test_run_key_covers_imported_files_but_not_comments_or_docstrings(file, old, new, changes_key):
    Path("a").mkdir()
    Path("a/parts.py").write_text(
        "SCALE = 1\ndef scaled(x):\n    from late import MORE\n    return SCALE * MORE"
    )
    Path("a/late.py").write_text("MORE = 1")
    Path("a/net.py").write_text(
        "from recbole.model.general_recommender import LightGCN\nfrom parts import scaled\n"
        "class Net(LightGCN):\n    def weight(self):\n        return scaled(1)"
    )

    def compute_key():
        return experiment.compute_run_key(experiment.configure("a/net.py:Net", "sample"), "")

    before = compute_key()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert (compute_key() != before) == changes_key


def test_models_in_two_directories_import_their_own_helper_module():
    for directory in "ab":
        Path(directory).mkdir()
        Path(directory, "helper.py").write_text(f"DIRECTORY = {directory!r}")
        Path(directory, "net.py").write_text(
            "from recbole_h2o.models import GraphModel\nimport helper\n"
            "class Net(GraphModel):\n    directory = helper.DIRECTORY"
        )
    assert [find_model(f"{directory}/net.py:Net").source_class.directory for directory in "aba"] == list(
        "aba"
    )


def test_digest_of_a_class_without_source_covers_its_code_and_variables():
    cell = "from recbole_h2o.models import GraphModel\nclass Net(GraphModel):\n  def loss(self, b): return {}"

    def compute_digest(expression, **variables):
        namespace = {"__name__": "__main__", **variables}
        exec(cell.format(expression), namespace)
        return find_model(namespace["Net"]).digest

    assert compute_digest("A", A=1, unread=1) == compute_digest("A  # Text.", A=1, unread=2)
    assert (
        len(
            {
                compute_digest("A", A=1),
                compute_digest("A", A=2),
                compute_digest("-A", A=1),
                compute_digest("A", A=np.ones(2)),
            }
        )
        == 4
    )


def test_source_digest_ignores_comments_docstrings_and_layout():
    texts = [
        "def f():\n    return 1\n",
        '"""A."""\n# B\ndef f():\n    """C."""\n    return (\n1)',
        "def f(): return 2",
    ]
    for index, text in enumerate(texts):
        Path(f"{index}.py").write_text(text)
    first, same, other = (compute_source_digest(Path(f"{index}.py")) for index in range(3))
    assert first == same != other


def test_digest_is_repeatable_and_covers_instances_schemas_and_tensors():
    cell = """
import torch
from recbole_h2o.models import GraphModel, Schema
class Sign(torch.nn.Module):
    def forward(self, x): return {} x
sign, TABLE = torch.nn.Sequential(Sign()), torch.tensor([{}])
class Net(GraphModel):
    class Settings(Schema):
        @property
        def twice(self): return {}
    def loss(self, batch): return sign(TABLE)
"""

    def compute_digest(*placeholders):
        namespace = {"__name__": "__main__"}
        exec(cell.format(*placeholders), namespace)
        return find_model(namespace["Net"]).digest

    assert compute_digest("+", 1, 2) == compute_digest("+", 1, 2)
    assert (
        len(
            {
                compute_digest("+", 1, 2),
                compute_digest("-", 1, 2),
                compute_digest("+", 3, 2),
                compute_digest("+", 1, 4),
            }
        )
        == 4
    )


@pytest.mark.parametrize("reference", ["lazy.py:Lazy", "lazy:Lazy"])
def test_lazily_imported_module_is_reloaded_after_an_edit(reference, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    body = "    def value():\n        import late_part\n        return late_part.VALUE"
    Path("lazy.py").write_text(f"from recbole_h2o.models import GraphModel\nclass Lazy(GraphModel):\n{body}")
    for value in (1, 2):
        Path("late_part.py").write_text(f"VALUE = {value}")
        assert find_model(reference).source_class.value() == value
    del sys.modules["late_part"]
    sys.modules.pop("lazy", None)


def test_digest_of_a_notebook_class_covers_only_its_source_and_the_variables_that_it_reads(monkeypatch):
    cell = """
import math
class Net:
    @staticmethod
    def loss(config):
        {}
        return math.exp({}) * config["weight"].users
"""

    def compute_fingerprint(docstring, expression, **variables):
        source, namespace = cell.format(docstring, expression), {"__name__": "__main__", **variables}
        # As IPython does: cache the cell's lines, and compile each statement alone.
        monkeypatch.setitem(
            linecache.cache, "cell.py", (len(source), None, source.splitlines(True), "cell.py")
        )
        for statement in ast.parse(source).body:
            exec(compile(ast.Module([statement], []), "cell.py", "exec"), namespace)
        return CodeFingerprint(namespace["Net"])

    original = compute_fingerprint("", "A", A=1, users=1)
    assert original.config_keys == {"weight"}
    assert compute_fingerprint('"Text."', "(\nA)", A=1, users=2).digest == original.digest
    assert compute_fingerprint("", "A", A=2).digest != original.digest
    assert compute_fingerprint("", "-A", A=1).digest != original.digest


def test_class_imported_before_an_edit_does_not_get_the_digest_of_the_edited_file():
    source = "class Net:\n    def loss(self, x):\n        return {}"
    Path("edited.py").write_text(source.format("x + x"))
    stale_class = load_class("edited:Net")
    Path("edited.py").write_text(source.format("x ** x"))
    stale_digest = CodeFingerprint(stale_class).digest
    reloaded_class = importlib.reload(sys.modules["edited"]).Net
    assert stale_digest != CodeFingerprint(reloaded_class).digest
    assert CodeFingerprint(reloaded_class).digest == CodeFingerprint(load_class("edited.py:Net")).digest
    del sys.modules["edited"]


def test_edited_helper_is_reloaded_and_its_bytecode_cache_is_not_deleted(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("net.py").write_text("import cached_helper\nclass Net:\n    value = cached_helper.VALUE")
    Path("cached_helper.py").write_text("VALUE = 1")
    assert load_class("net.py:Net").value == 1
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # so that the import cannot restore the cache
    Path("cached_helper.py").write_text("VALUE = 2")
    assert load_class("net.py:Net").value == 2
    assert Path(sys.modules.pop("cached_helper").__cached__).exists()


@pytest.mark.parametrize(("stored_digest", "warns"), [("v2-" + "0" * 64, True), ("0" * 64, False)])
def test_changed_code_is_reported_only_for_a_digest_of_the_current_version(stored_digest, warns, caplog):
    validate_model_matches(Path("run"), "Friendly", stored_digest, load_class("friendly.py:Friendly"))
    assert ("code has changed" in caplog.text) == warns

"""The built-in models' names. This module imports no model and no torch, so that validation is fast."""

import importlib
import re
from pathlib import Path

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.recbole_files import find_recbole_model_files

# Each is the class of that name in models.<lower-case name>. Reports mark the baselines as such.
PROJECT_MODELS = ("H2OGNN", "CoHet4Rec", "H2OPlus")
BASELINE_MODELS: tuple[str, ...] = ("ChebyCF", "XSimGCL", "IALS", "SHT", "MHCN", "DiffNet", "DGNN")
BASELINE_MODELS += ("RecentPop", "PersonalPop", "TIFUKNN")
GRAPH_MODELS = (*PROJECT_MODELS, *BASELINE_MODELS)
# The fast models behind names of RecBole's, whose classes still serve stock runs.
SEQUENTIAL_GRAPH_MODELS = ("SASRec",)

DEFAULT_LEADERBOARD_MODELS = (*PROJECT_MODELS, "LightGCN", "NGCF", "SGL", "EASE", "Pop", "ChebyCF", "XSimGCL")
DEFAULT_SOCIAL_MODELS = ("MHCN",)  # added to the default leaderboard if the dataset has links
DEFAULT_TIME_AWARE_MODELS = ("RecentPop",)  # added if it has timestamps
DEFAULT_SEQUENTIAL_MODELS = ("SASRec",)  # added if the split follows each user's sequence
DEFAULT_REPEAT_MODELS = ("PersonalPop", "TIFUKNN")  # added if exclude_seen is false
FAST_MODELS = ("H2OPlus", "ChebyCF", "IALS", "Pop")

# Packages that RecBole imports only in the middle of training.
LAZY_DEPENDENCIES = {"NCL": "faiss"}

_REFERENCE = re.compile(r"(?P<location>.+\.py|[^\W\d]\w*(?:\.\w+)*):(?P<name>[^\W\d]\w*(?:\.\w+)*)")


def get_built_in_names() -> frozenset[str]:
    """Return the names of RecBole's models and this package's."""
    return frozenset({*find_recbole_model_files(), *GRAPH_MODELS})


def import_graph_model(name: str) -> type:
    """Import and return the class of `name`, which is in `GRAPH_MODELS` or `SEQUENTIAL_GRAPH_MODELS`."""
    return getattr(importlib.import_module(f"recbole_h2o.models.{name.lower()}"), name)


def parse_class_reference(text: str) -> tuple[str, str] | None:
    """Split `FILE.py:Class` or `package.module:Class` at the colon. Return None for any other `text`."""
    match = _REFERENCE.fullmatch(text)
    return (match["location"], match["name"]) if match else None


def validate_model_name(text: str | None) -> str:
    """Return `text` if it names a built-in model or is a class reference, else raise UserError."""
    if not text:
        raise UserError("Name a model, as in --model=H2OGNN.")
    if reference := parse_class_reference(text):
        if reference[0].endswith(".py") and not Path(reference[0]).expanduser().is_file():
            raise UserError(f"The model's file {reference[0]!r} does not exist.")
    elif text not in get_built_in_names():
        advice = "Name your own as FILE.py:Class or package.module:Class."
        raise UserError(f"{make_unknown_name_error('model', text, get_built_in_names())} {advice}")
    return text

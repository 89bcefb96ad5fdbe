"""The source files of RecBole's models, found without importing RecBole."""

import re
from functools import cache
from pathlib import Path

from recbole_h2o.settings.files import find_recbole_directory


@cache
def find_recbole_model_files() -> dict[str, Path]:
    """Return the file of each RecBole model by name. Importing them would need undeclared dependencies."""
    return {
        name: path
        for path in find_recbole_directory().glob("model/*_recommender/*.py")
        for name in re.findall(r"^class (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        if name.lower() == path.stem
    }

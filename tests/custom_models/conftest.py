import re
import sys
from pathlib import Path

import pytest

PAGE_TEXT = (Path(__file__).parents[2] / "docs" / "own-model.md").read_text(encoding="utf-8")


@pytest.fixture
def examples(chdir_to_tmp_path, monkeypatch):
    """Write the page's named code blocks to the working directory. Return the others, by language."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    unnamed_blocks = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE_TEXT, re.DOTALL):
        if match := re.match(r"# (\S+\.\w+)\n", text):
            Path(match[1]).write_text(text)
        else:
            unnamed_blocks[language] = text
    return unnamed_blocks

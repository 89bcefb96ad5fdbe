"""Escaping of users' text for the terminal, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Container
from itertools import chain, count

_UNPRINTABLE_CATEGORIES = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Braced, so that a row's first cell is not read as an option of the `\\` before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': "''",
    "±": r"$\pm$",
    "†": r"\dag{}",
}
# The letters that pdflatex typesets with no package.
_LATEX_LETTERS = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def escape_unprintable(text: object) -> str:
    """Return `text` as one line, with its control and bidirectional formatting characters escaped."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES
        else character
        for character in str(text)
    )


def escape_markdown(text: object) -> str:
    # An @ or a full stop is harmless alone, but starts a mention or a link in these positions.
    return re.sub(r"[\\`*_\[\]<>|~&$#!]|(?<!\w)@|:(?=\S)|(?<=www)\.", r"\\\g<0>", escape_unprintable(text))


def escape_latex(text: object) -> str:
    """Return `text` escaped for pdflatex. A character with no glyph is written as its code point."""
    escaped = "".join(
        _LATEX_ESCAPES.get(character)
        or (character if _LATEX_LETTERS.match(character) else f"{{[U+{ord(character):04X}]}}")
        for character in escape_unprintable(text)
    )
    return re.sub(r"-(?=-)", "-{}", escaped)


def slugify(*texts: str) -> str:
    """Return the ASCII words of `texts` joined by hyphens, for a file name or a LaTeX label."""
    return "-".join(re.findall(r"[a-z0-9_]+", " ".join(texts).lower()))[:80]


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not in `used_names`."""
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)

"""Notes on ids and category names that are kept unchanged but may be data errors."""

import shlex

import pyarrow as pa
import pyarrow.compute as pc

_MIN_NUMERIC_FRACTION = 0.75
_PLACEHOLDER_PATTERN = (
    r"(?i)^(null|\(null\)|\\N|none|nil|nan|<?na>?|#?n/a|undefined|unknown|guest|anonymous|[-?]|-1)$"
)


def describe_similar_names(description: str, names: pa.Array) -> list[str]:
    """Return a note if some `names` differ only in letter case, Unicode form or a trailing `.0`."""
    normalized = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(names, "NFKC")), r"\.+0?$", "")
    counts = pc.value_counts(normalized)
    duplicates = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(duplicates):
        return []
    first, second = names.filter(pc.equal(normalized, duplicates[0]))[:2].to_pylist()
    return [
        f"{len(duplicates):,} set(s) of {description} differ only in letter case, Unicode form "
        f"or a final '.' or '.0', such as {first!a} and {second!a}. They remain distinct."
    ]


def describe_placeholder_names(description: str, names: pa.Array) -> list[str]:
    """Return a note if `names` include placeholders for a missing value, such as NULL."""
    placeholders = names.filter(pc.match_substring_regex(names, _PLACEHOLDER_PATTERN)).to_pylist()
    if not placeholders:
        return []
    options = " ".join(f"--missing {shlex.quote(name)}" for name in placeholders)
    return [
        f"The {description} include {', '.join(placeholders)}, kept unchanged. "
        f"To drop such rows, add {options}"
    ]


def describe_non_numeric_ids(description: str, ids: pa.Array) -> list[str]:
    """Return a note if few `ids` are not integers. These often come from an error cell or a row of units."""
    non_numeric = ids.filter(pc.invert(pc.ascii_is_decimal(ids)))
    if not 0 < len(non_numeric) <= (1 - _MIN_NUMERIC_FRACTION) * len(ids):
        return []
    return [
        f"All {description} are integers except {len(non_numeric):,}, "
        f"such as {non_numeric[0].as_py()!r}. They are kept."
    ]

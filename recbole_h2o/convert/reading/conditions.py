"""Filter rows by conditions such as `Quantity>0`."""

import operator
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Condition
from recbole_h2o.convert.reading.cells import Cells, format_column, match_pattern
from recbole_h2o.convert.reading.columns import CONDITION_ROLE_PREFIX
from recbole_h2o.convert.reading.values import NUMBER_PATTERN, parse_numbers
from recbole_h2o.errors import UserError

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONJUNCTION = re.compile(r"(?i)(?:\s+and\s+|\s*(?:&&?|[,;])\s*)(?=[^<>=!&,;]+(?:[<>=]|!=))")
_LIST_SEPARATOR = re.compile(r"(?i)\s*[,;]\s*|\s+(?:or|and)\s+")
_EXAMPLE_COUNT = 8


class UnmatchedConditionError(UserError):
    """No value of `condition` occurs in any row."""

    def __init__(self, message: str, condition: str) -> None:
        super().__init__(message)
        self.condition = condition


@dataclass
class ConditionValues:
    """Tracks which values of the = and != conditions occur in any of the files."""

    unmatched: dict[str, list[str]] = field(default_factory=dict)  # by condition
    examples: dict[str, list[str]] = field(default_factory=dict)

    def update(self, cells: Cells, conditions: Sequence[str]) -> None:
        for text in conditions if len(cells.table) else ():
            if (condition := Condition.parse(text)).operator in _COMPARISONS:
                continue
            distinct = pc.unique(cells[CONDITION_ROLE_PREFIX + condition.column])
            values = self.unmatched.get(text, list(filter(None, condition.value.split("|"))))
            values = pa.array(values, pa.string())
            is_present = pc.is_in(_normalize_values(values), _normalize_values(distinct))
            self.unmatched[text] = values.filter(pc.invert(is_present)).to_pylist()
            examples = {*self.examples.get(text, ()), *distinct[:_EXAMPLE_COUNT].to_pylist()}
            self.examples[text] = sorted(examples)[:_EXAMPLE_COUNT]

    def validate(self) -> list[str]:
        """Raise for a condition that matches no row. Return notes on alternatives that match none."""
        notes = []
        for text, values in self.unmatched.items():
            if not values:
                continue
            condition = Condition.parse(text)
            problem = (
                f"--where {shlex.quote(text)}: no row has {' or '.join(map(repr, values))} in column "
                f"{condition.column!r}, whose values include {', '.join(map(repr, self.examples[text]))}."
            )
            if len(clauses := _CONJUNCTION.split(text)) > 1:
                options = " ".join(f"--where {shlex.quote(clause)}" for clause in clauses)
                advice = f"Give each condition its own option: {options}"
            elif re.search("[<>=]", "".join(values)):
                advice = "Each --where tests one column; separate its values with |."
            elif any(map(_LIST_SEPARATOR.search, values)):
                alternatives = (clause.strip("()[]'\" ") for clause in _LIST_SEPARATOR.split(condition.value))
                corrected = condition.column + condition.operator + "|".join(alternatives)
                advice = f"Separate several values with |: --where {shlex.quote(corrected)}"
            elif values == condition.value.split("|"):
                advice = "Correct the value, or remove the condition."
            else:
                notes.append(problem)
                continue
            if values == condition.value.split("|"):
                raise UnmatchedConditionError(f"{problem} {advice}", text)
            raise UserError(f"{problem} {advice}")
        self.unmatched.clear()
        return notes


def filter_rows_by_conditions(
    cells: Cells, conditions: Sequence[str], decimal: str | None
) -> tuple[Cells, dict[str, int]]:
    """Return the rows that satisfy all `conditions`, without their columns, and the count dropped by each."""
    dropped_counts = {}
    for text in conditions:
        mask = _evaluate_condition(cells, Condition.parse(text), decimal)
        dropped_counts[text], cells = int((~mask).sum()), cells.filter(mask)
    labels = {
        role: label for role, label in cells.labels.items() if not role.startswith(CONDITION_ROLE_PREFIX)
    }
    return replace(cells, table=cells.table.select(list(labels)), labels=labels), dropped_counts


def _evaluate_condition(cells: Cells, condition: Condition, decimal: str | None) -> np.ndarray:
    role = CONDITION_ROLE_PREFIX + condition.column
    if condition.operator in _COMPARISONS:
        mask = cells.get_non_empty_mask(role).copy()
        values = parse_numbers(cells.filter(mask), role, decimal, "Correct it, or compare it with = or !=.")
        mask[mask.copy()] = _COMPARISONS[condition.operator](values, float(condition.value))
        return mask
    expected = _normalize_values(pa.array(condition.value.split("|")))
    distinct = pc.unique(cells[role])
    equal = distinct.filter(pc.is_in(_normalize_values(distinct), expected))
    return np.asarray(pc.is_in(cells[role], equal)) == (condition.operator == "=")


def _normalize_values(values: pa.Array) -> pa.Array:
    """Lower-case `values` and strip trailing zeros, so that `Purchase` equals `purchase` and 1.0 equals 1."""
    values = pc.utf8_lower(format_column(values))
    return pc.if_else(
        match_pattern(values, NUMBER_PATTERN),
        pc.replace_substring_regex(values, r"(\.\d*[1-9])0+$|\.0*$", r"\1"),
        values,
    )

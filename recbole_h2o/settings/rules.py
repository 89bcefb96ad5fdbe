"""The business rules of a top-k list. The settings, the command, Python and HTTP share this schema."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from recbole_h2o.errors import UserError, make_unknown_name_error
from recbole_h2o.settings.schema import Count, Weight, validate_schema

CATEGORY_COLUMN = "category"
MAX_RULE_WEIGHT = 100


class Rules(BaseModel):
    """Rules that rerank a list by product columns. They read the model's ranks, not its score scale."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_per: dict[str, Annotated[Count, Field(lt=2**31)]] = Field(
        default={}, description="By product column: the maximum number of a list's items that share a value."
    )
    boost: dict[str, Annotated[float, Field(strict=True, ge=-MAX_RULE_WEIGHT, le=MAX_RULE_WEIGHT)]] = Field(
        default={},
        description="By numeric product column: a weight. An item's rank is divided by 1 + weight x its "
        "percentile in the column. A negative weight favours low values.",
    )
    diversity: Annotated[Weight, Field(le=MAX_RULE_WEIGHT)] = Field(
        default=0.0,
        description="An item's rank is multiplied by 1 + diversity x the number of times that the items "
        "above it have one of its values.",
    )
    diversity_by: str = Field(default=CATEGORY_COLUMN, description="The product column that diversity reads.")

    @property
    def columns(self) -> list[str]:
        """The product columns that the rules read."""
        return list(dict.fromkeys([*self.max_per, *self.boost, *[self.diversity_by] * bool(self.diversity)]))

    def __bool__(self) -> bool:
        return bool(self.columns)


class _RulesSetting(BaseModel):
    rules: Rules


_NO_RULES = Rules()


def parse_rules(rules: Rules | Mapping[str, Any] | None) -> Rules:
    """Return `rules` validated, or raise a one-line UserError. None gives no rules."""
    if isinstance(rules, Rules | None):
        return rules or _NO_RULES
    if not isinstance(rules, Mapping):
        raise UserError(f"rules cannot be {rules!r}: it must be a mapping like {{max_per: {{category: 2}}}}.")
    for name in rules.keys() - Rules.model_fields.keys():
        raise make_unknown_name_error("rule", name, Rules.model_fields)
    return validate_schema(_RulesSetting, {"rules": dict(rules)}).rules

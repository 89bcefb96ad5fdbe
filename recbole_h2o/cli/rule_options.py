"""The options of `recbole-h2o recommend` that give business rules."""

from typing import Annotated, Any

import typer

from recbole_h2o.errors import UserError

MaxPerOption = Annotated[
    list[str] | None,
    typer.Option(
        help="List at most N items with any one value of a product column, as in category=2. Repeatable.",
        metavar="COLUMN=N",
    ),
]
BoostOption = Annotated[
    list[str] | None,
    typer.Option(
        help="Divide each item's rank by 1 + WEIGHT x its percentile in a numeric product column, as in "
        "margin=1. A negative weight favours low values. Repeatable.",
        metavar="COLUMN=WEIGHT",
    ),
]
DiversityOption = Annotated[
    float | None,
    typer.Option(
        help="Multiply each item's rank by 1 + WEIGHT x the number of times that the items above it have "
        "one of its categories.",
        metavar="WEIGHT",
    ),
]
DiversityByOption = Annotated[
    str | None,
    typer.Option(help="The product column that --diversity reads. Default: category.", metavar="COLUMN"),
]
NoRulesOption = Annotated[
    bool,
    typer.Option(
        "--no-rules",
        help="Ignore the setting `rules` of the run. Otherwise users' lists follow it, unless --max-per, "
        "--boost or --diversity replaces it.",
    ),
]


def build_rules(
    max_per: list[str] | None,
    boost: list[str] | None,
    diversity: float | None,
    diversity_by: str | None,
    no_rules: bool,
) -> dict[str, Any] | None:
    """Return the argument `rules` of `Recommender.stream`, or None if no option is given."""
    if diversity_by is not None and diversity is None:
        raise UserError("--diversity-by needs --diversity.")
    options = {
        "max_per": max_per and _parse_assignments("--max-per", max_per, "category=2", int),
        "boost": boost and _parse_assignments("--boost", boost, "margin=0.5", float),
        "diversity": diversity,
        "diversity_by": diversity_by,
    }
    rules = {name: value for name, value in options.items() if value not in (None, [])}
    if no_rules and rules:
        raise UserError("--no-rules cannot go with --max-per, --boost or --diversity.")
    return rules if rules or no_rules else None


def _parse_assignments(option: str, texts: list[str], example: str, number_type: type) -> dict[str, float]:
    numbers = {}
    for text in texts:
        name, _, number = text.partition("=")
        if name in numbers:
            raise UserError(f"{option} names the column {name!r} twice.")
        try:
            numbers[name] = number_type(number)
        except ValueError:
            raise UserError(
                f"{option} takes one column and a number, as in {example}, not {text!r}."
            ) from None
    return numbers

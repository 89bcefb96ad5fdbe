"""The bodies of requests and responses. Fields are named as the arguments of `Recommender.stream`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from recbole_h2o.ops.scoring import SeenMode
from recbole_h2o.settings.rules import Rules

MAX_BODY_BYTES = 2**20
MAX_K = 1000
MAX_EXPLAINED_K = 100  # Each item can have a row for each item of the history.
MAX_BASKET_SIZE = 500
_MAX_NAME_COUNT = 100
_MAX_ID_LENGTH = 1000

Id = Annotated[StrictStr, Field(pattern=r"[^\s\x00-\x1f]", max_length=_MAX_ID_LENGTH)] | StrictInt
Ids = Annotated[list[Id], Field(fail_fast=True)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    rules: Rules | None = None
    """Business rules. The default is the rules that the model was evaluated with."""
    columns: Ids = Field(default_factory=list, max_length=_MAX_NAME_COUNT)
    """Product columns to add to each item."""
    strict: StrictBool = False
    """Respond with 422 to an unknown id, and to filters that no item passes."""

    @field_validator("rules")
    @classmethod
    def validate_rule_count(cls, rules: Rules | None) -> Rules | None:
        if rules and len(rules.columns) > _MAX_NAME_COUNT:
            raise ValueError(f"rules can read at most {_MAX_NAME_COUNT} columns")
        return rules


class _FilteredBody(_Body):
    k: StrictInt = Field(10, ge=1, le=MAX_K)
    """The length of the list."""
    categories: Ids | None = Field(None, max_length=_MAX_NAME_COUNT)
    """Recommend only items in any of these categories."""
    items: Ids | None = None
    """Recommend only among these items."""
    exclude_items: Ids = Field(default_factory=list)
    """Recommend none of these items."""


class _UserBody(_Body):
    user_id: Id | None = None
    """The user. Omit it for an anonymous visitor."""
    at: Annotated[StrictStr, Field(max_length=_MAX_ID_LENGTH)] | StrictFloat | None = None
    """The query's time, for a model that reads it: "now", an ISO date and time, or Unix seconds."""
    exclusions: Ids | None = None
    """Items that `user_id` must not get. Unlike an item filter, they change no score."""
    explain: StrictBool = False
    """Return a row for each contribution to a score. The list can then have at most 100 items."""

    @model_validator(mode="after")
    def validate_explained_length(self) -> Self:
        fields = vars(self)
        if self.explain and (fields.get("k") or len(fields["items"])) > MAX_EXPLAINED_K:
            raise ValueError(f"with explain, k and the items to rank are limited to {MAX_EXPLAINED_K}")
        return self


class RecommendationsBody(_FilteredBody, _UserBody):
    seen: SeenMode | None = None
    """Exclude or include the user's own items, or list only those. The default is as in training."""
    friends: Ids | None = Field(None, max_length=MAX_BASKET_SIZE)
    """An anonymous visitor's friends, among the known users."""


class BasketBody(RecommendationsBody):
    basket: Ids = Field(max_length=MAX_BASKET_SIZE)
    """The items in the basket, oldest first. They are never recommended."""


class BuyAgainBody(_FilteredBody, _UserBody):
    user_id: Id
    """The user whose earlier items are ranked."""


class RankBody(_UserBody):
    items: Ids = Field(min_length=1, max_length=MAX_K)
    """The items to rank."""
    basket: Ids | None = Field(None, max_length=MAX_BASKET_SIZE)
    """The items in the basket, oldest first. They are left out of the result."""


class RelatedBody(_FilteredBody):
    item_id: Id
    """The item whose related items are listed."""


class RankedItem(BaseModel):
    """A row of the Python call's table, without the id that the request gave."""

    model_config = ConfigDict(extra="allow")

    rank: int
    item_id: str
    score: float


class ItemsResponse(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    items: list[RankedItem]
    unknown: dict[str, list[str]]
    """The ids that the model does not know, by the Python argument that they were given as."""
    version: str
    """The version of the bundle that computed the list."""


class HealthResponse(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    status: Literal["ready"]
    version: str
    is_stale: bool
    """Whether the bundle on disk failed to load, so that an earlier version is served."""


class ModelResponse(BaseModel):
    version: str
    description: dict[str, Any]
    user_count: int
    item_count: int
    product_columns: list[str]


class ErrorResponse(BaseModel):
    detail: str

"""Pydantic types and schemas for settings. The defaults of built-in models are in properties/.

A default in a built-in model's schema is the value for runs and bundles that predate the setting.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
)

from recbole_h2o.errors import UserError, make_unknown_name_error


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Whole = Annotated[int, BeforeValidator(_reject_bool), Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(lt=2**32)]
Weight = Annotated[float, BeforeValidator(_reject_bool), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Weight, Field(gt=0)]
Share = Annotated[Weight, Field(lt=1)]
Switch = StrictBool
StringList = Annotated[list[str], BeforeValidator(_wrap_in_list)]


class Schema(BaseModel):
    """Base class for settings. It validates the keys that it declares, and ignores all others."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class _NestedSchema(Schema):
    model_config = ConfigDict(extra="forbid")


class EvalArgs(_NestedSchema):
    split: dict[str, Any]
    group_by: Literal["user", "none"]
    order: Literal["RO", "TO"]
    mode: str | dict[Literal["valid", "test"], str]

    @field_validator("group_by", mode="before")
    @classmethod
    def _normalize_group_by(cls, value: Any) -> str:
        return str(value).lower()

    @field_validator("split")
    @classmethod
    def _validate_split(cls, split: dict[str, Any]) -> dict[str, Any]:
        match split:
            case {"RS": [int() | float(), int() | float(), int() | float()] as ratios} if len(split) == 1:
                if ratios[0] > 0 and min(ratios) >= 0:
                    return split
            case {"LS": "valid_and_test" | "valid_only" | "test_only"} if len(split) == 1:
                return split
        raise ValueError("it must be like {RS: [0.8, 0.1, 0.1]} or {LS: valid_and_test}")


class NegativeSampling(_NestedSchema):
    distribution: Literal["uniform", "popularity"] = "uniform"
    sample_num: Count | Literal["none"] = "none"
    alpha: float = 1.0
    dynamic: Switch = False
    candidate_num: Whole = 0


class GradientClipping(_NestedSchema):
    max_norm: Positive
    norm_type: Annotated[float, Field(gt=0)] = 2.0  # It may be inf.
    error_if_nonfinite: Switch = False


_NESTED_SCHEMAS: dict[str, type[Schema]] = {
    "eval_args": EvalArgs,
    "train_neg_sample_args": NegativeSampling,
    "clip_grad_norm": GradientClipping,
}


class RecBoleSettings(Schema):
    """RecBole's general keys, which RecBole does not validate."""

    seed: Seed
    """Seeds the model's initial weights and batches. The split has its own seed, split_seed."""
    use_gpu: Switch
    """Whether to train on a CUDA GPU when there is one. gpu_id selects among the visible GPUs."""
    shuffle: Switch
    show_progress: Switch
    reproducibility: Switch
    repeatable: Switch
    valid_metric_bigger: Switch
    epochs: Count
    """The maximum number of epochs."""
    train_batch_size: Count
    """The interactions in a step, or the users for a model that trains on batches of users."""
    learner: Literal["adam", "adamw", "sgd", "adagrad", "rmsprop", "sparse_adam"]
    """The optimiser: adam, adamw, sgd, adagrad, rmsprop or sparse_adam."""
    learning_rate: Positive
    """The optimiser's learning rate."""
    weight_decay: Weight
    """The optimiser's weight decay."""
    train_neg_sample_args: NegativeSampling | None
    """How training negatives are sampled. It has no effect on closed-form models, on models that train on
    batches of users, such as H2OGNN, or under cosine_softmax."""
    clip_grad_norm: GradientClipping | None
    eval_step: Whole
    stopping_step: Whole
    """Training stops after more than this many validations without improvement."""
    eval_args: EvalArgs
    """The split and the candidates, which `protocol` sets. `order: TO` holds out the latest interactions,
    and `mode: uni50` ranks against 50 negatives. A stored split takes precedence."""
    metrics: Annotated[StringList, Field(min_length=1)]
    """RecBole's ranking metrics. Sampled metrics are far higher than full ones, and not comparable with
    them."""
    topk: Annotated[list[Count], BeforeValidator(_wrap_in_list), Field(min_length=1)]
    """The cutoffs of the metrics."""
    valid_metric: str
    """Selects the epoch, the best trial and the best model. It is added to metrics and topk if they lack
    it."""
    eval_batch_size: Count
    """The number of scores in an evaluation batch. A batch has at least 128 users."""
    metric_decimal_place: Whole
    """The decimal places to which metrics are rounded."""
    rm_dup_inter: Literal["first", "last"] | None
    """With first or last, a repeated pair keeps that row before val_interval applies, as in RecBole."""
    val_interval: dict[str, Any] | None
    """Keeps the rows whose values are in an interval, as in {rating: "[4,inf)"}. It may name a field of
    NAME.inter, NAME.item or NAME.user. An empty cell fails."""
    field_separator: Annotated[str, Field(min_length=1)]
    """Separates the fields of the atomic files."""
    seq_separator: Annotated[str, Field(min_length=1)]
    """Separates the tokens of a token_seq field, in all of a dataset's files."""
    checkpoint_dir: str
    """The parent directory of the run directories."""
    encoding: str | None = None
    """The encoding of the atomic files, if it is not UTF-8."""
    USER_ID_FIELD: str
    """The field of user ids. Field names match in any letter case."""
    ITEM_ID_FIELD: str
    """The field of item ids."""

    @field_validator("learner", mode="before")
    @classmethod
    def _normalize_learner(cls, value: Any) -> str:
        return str(value).lower()

    @field_validator("train_neg_sample_args", mode="before")
    @classmethod
    def _normalize_no_sampling(cls, value: Any) -> Any:
        """RecBole writes `distribution: none` into a resolved Config, and rejects it when passed back."""
        choice = value.get("distribution", "uniform") if isinstance(value, dict) else value
        return None if str(choice).lower() == "none" else value


class PluginSettings(Schema):
    """The keys that this plugin adds for every model."""

    split_seed: Seed
    """Seeds the split and the sampled negatives, so every model and every seed gets the same ones."""
    benchmark_filename: Annotated[list[str], Field(min_length=2, max_length=3)] | None
    """The two or three parts of a stored split, if its files are not NAME.{train,valid,test}.inter."""
    CATEGORY_FIELD: str | None
    """The categories in NAME.item. By default, the first of categories, category, class, genre and genres."""
    TITLE_FIELD: str | None
    """The titles in NAME.item. By default, the first of title, movie_title, item_name and name."""
    NET_SOURCE_ID_FIELD: str
    """The field of NAME.net that holds a link's source user, as in RecBole-GNN."""
    NET_TARGET_ID_FIELD: str
    """The field of NAME.net that holds a link's target user."""
    product_columns: StringList
    """The fields of NAME.item, such as brand or margin, that runs and bundles keep for rules and outputs."""
    rules: dict[str, Any] | None
    """Business rules for every evaluated list, such as `{max_per: {category: 2}}`. See docs/rules.md."""
    extra_relations: StringList
    """Further token fields of NAME.item or NAME.user, whose values CoHet4Rec adds as nodes, as in [brand].
    Write item.city or user.city for a field that both files have."""
    feature_fields: StringList
    """The float and float_seq fields of NAME.item or NAME.user that models get as features, as in [price].
    `convert` lists those that it writes. Write item.age or user.age for a field that both files have."""
    undirected_net: Switch
    """Whether to add each link's reverse. CoHet4Rec and H2OPlus use links in both directions anyway."""
    lr_decay: Annotated[Positive, Field(le=1)]
    """The factor that multiplies the learning rate after each epoch."""
    weight_averaging: Share
    """Above 0, the run validates, saves and serves a running average of the weights, which decays by this
    factor in each epoch."""
    max_steps_per_epoch: Count | None
    """Enlarges the batches so that an epoch has at most this many steps. It saves time because each step
    of a graph model propagates the whole graph."""
    threads: Count | None
    """CPU threads; by default all cores, within any CPU quota. Their number changes the order of
    floating-point sums, and training can magnify that to about 2% of a metric."""
    check_memory: Switch
    """Whether to reject a run whose estimated memory exceeds the free memory. EASE is always checked."""
    retrain: Switch | None
    """Whether to train again on the training and validation splits before the test. By default it is on if
    `convert` split by time or by last order, or if the validation split was held out from the training
    split."""
    use_times: Switch | None
    """Whether models get the interactions' timestamps. By default they do if the split is by global time,
    and get only each user's order if it is by the user's own time. False hides the order too."""
    rank_new_items: Switch
    """Whether evaluation also ranks items with no training interaction, scored from their descriptions.
    Use it only if the product file lists what was on sale at the time, or the file reveals which items
    will sell."""
    exclude_seen: Switch
    """If false, a user's earlier items are candidates and targets too, for every model."""
    drop_interactions: Share
    """The fraction of the training interactions to drop at random. The targets and the sampled negatives
    stay those of the unchanged data, and full ranking still masks the dropped interactions."""
    add_interactions: Weight
    """The fraction of random training interactions to add. The user is drawn in proportion to their count,
    and the item uniformly. The timestamp, order and weight are those of one of the user's interactions. No
    held-out pair is added, and full ranking masks the added ones."""
    drop_links: Annotated[Weight, Field(le=1)]
    """The fraction of the links to drop at random. Symmetric links stay symmetric."""
    add_links: Weight
    """The fraction of random links to add, drawn as for add_interactions."""
    perturbation_seed: Seed
    """Seeds those four settings. With one seed, a larger fraction includes the changes of a smaller one."""


AnySchema = TypeVar("AnySchema", bound=BaseModel)


def validate_schema(schema: type[AnySchema], settings: Mapping[str, Any]) -> AnySchema:
    """Return `settings` validated as `schema`, or raise a one-line UserError for the first invalid value."""
    try:
        return schema.model_validate(dict(settings))
    except ValidationError as error:
        detail = error.errors()[0]
    # Pydantic also puts list positions and the names of a union's members in the path.
    path = [str(component) for component in detail["loc"] if str(component).isidentifier()]
    name = ".".join(path)
    if detail["type"] == "extra_forbidden" and path[0] in _NESTED_SCHEMAS:
        siblings = list(_NESTED_SCHEMAS[path[0]].model_fields)
        suggestions = [key for key in siblings if path[-1] in key.split("_")][:1] or siblings
        raise make_unknown_name_error("setting", name, [f"{path[0]}.{key}" for key in suggestions])
    if detail["type"] == "missing":
        raise UserError(f"The setting {name} has no default, so give it a value.")
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"]
        raise UserError(
            f"{make_unknown_name_error(name, detail['input'], choices.split(chr(39))[1::2])} Use {choices}."
        )
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    raise UserError(f"The setting {name} cannot be {detail['input']!r}: {reason}." if name else reason)

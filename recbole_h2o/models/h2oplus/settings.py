"""H2OPlus's settings."""

from typing import Annotated

from pydantic import Field

from recbole_h2o.settings.schema import Count, Positive, Schema, Share, Switch, Weight, Whole
from recbole_h2o.storage.migrations.h2oplus_settings import SETTINGS_WITHOUT_RANKER


class H2OPlusSettings(Schema):
    """A field's default serves only runs stored without it. New runs take properties/models/H2OPlus.yaml."""

    use_categories: Switch
    """Whether the features and the embeddings read categories."""
    use_links: Switch
    """Whether the votes, the features and the embeddings read links."""
    regression_items: Annotated[Whole, Field(le=20_000)]
    """The number of most popular items that the regression covers: 0 for none, and at most 20,000."""
    regression_penalty: Positive
    """The regression's ridge penalty, to which each item's weighted count is added."""

    candidates: Annotated[Whole, Field(le=2000)] = SETTINGS_WITHOUT_RANKER["candidates"]
    """The number of candidates for each user, at most 2,000. With 0 there is no ranker."""
    item_neighbours: Whole = SETTINGS_WITHOUT_RANKER["item_neighbours"]
    """The number of similar items that an item keeps, or 0 for none."""
    user_neighbours: Whole = SETTINGS_WITHOUT_RANKER["user_neighbours"]
    """The number of similar users that a user keeps, or 0 for none."""
    second_hop_items: Whole = SETTINGS_WITHOUT_RANKER["second_hop_items"]
    """The number of top candidates from which item similarities are followed again, or 0 for none."""
    spectral_rank: Whole = SETTINGS_WITHOUT_RANKER["spectral_rank"]
    """The number of eigenvectors, or 0 for none. It is capped at a quarter of the users or items."""
    als_factors: Whole = SETTINGS_WITHOUT_RANKER["als_factors"]
    """The number of iALS factors, or 0 for none."""
    ranker_lists: Count = SETTINGS_WITHOUT_RANKER["ranker_lists"]
    """About how many queries the ranker trains on. A query is one user's candidates in one fold."""
    ranker_passes: Count = SETTINGS_WITHOUT_RANKER["ranker_passes"]
    """How often the ranker sees each query; up to four times as often if time windows hold too few
    queries."""
    regression_neighbours: Whole = 0
    """The number of weights that an item keeps in the full regression, or 0 for no full regression."""
    lightgcn_steps: Whole = 0
    """The training steps of the graph embeddings, or 0 for none."""
    last_order_folds: Switch | None = None
    """Whether the ranker learns from users' last orders. With null, it does under a last-order split."""
    use_transitions: Switch = False
    """Whether to predict the next item from the history's order, if each user's events are split by time."""

    embeddings_below: Weight | None = SETTINGS_WITHOUT_RANKER["embeddings_below"]
    """Embeddings are trained if the mean item has fewer interactions than this, and the data has no
    timestamps, orders, weights or event types. 0 means never, and null always."""
    embedding_passes: Whole = 0
    """The embeddings' passes over the users. With 0, they train in validated epochs and are no input to
    the ranker."""
    embedding_size: Count
    """The dimension of the embeddings and of the graph embeddings."""
    dropout: Share
    """The dropout rate of the item vectors that enter a history's mean."""
    query_dropout: Share
    """The dropout rate of the user's vector."""
    temperature: Positive
    """The temperature that divides the embeddings' cosines."""
    use_item_audience: Switch
    """Whether an item's vector includes the mean of its users' vectors."""
    shrinkage: Weight
    """An item with n users has its embedding multiplied by n / (n + shrinkage)."""
    regression_boost: Weight
    """With embedding_passes: 0, multiplies the regression's learned weight after training. That weight is
    too low, because the embeddings overfit their training targets."""
    embedding_loss_weight: Weight
    """With embedding_passes: 0, the share of the loss that omits the regression, so that the embeddings do
    not depend on it."""
    hide_ratio: Annotated[Share, Field(gt=0)]
    """The fraction of each batch user's items that the embeddings mask and predict."""
    softmax_items: Whole
    """The number of items sampled for the embeddings' softmax in a larger catalogue, or 0 for all."""
    target_weight_power: Weight
    """A target's weight is its user's number of targets to the power of minus this."""

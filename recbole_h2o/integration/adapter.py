"""The adapter that makes a GraphModel a RecBole GeneralRecommender of the same name."""

from functools import cache
from logging import Logger
from typing import Any, ClassVar, Self

import numpy as np
import torch
from recbole.config import Config
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.utils import InputType, ModelType
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.errors import UserError
from recbole_h2o.inference.encoded_scoring import EncodedScoring
from recbole_h2o.integration.link_usage import build_with_link_tracking
from recbole_h2o.models.base import Batch, GraphModel, PlannedBatch
from recbole_h2o.ops.scoring import Scorer
from recbole_h2o.runtime.random_state import get_random_state, start_from_random_state
from recbole_h2o.settings.schema import validate_schema
from recbole_h2o.storage.migrations.model_state import migrate_training_only_keys
from recbole_h2o.training.device_batches import AdapterInterface, PlannedInteraction


class Adapter(EncodedScoring, GeneralRecommender, AdapterInterface):
    """Wraps a GraphModel, `network`. The constructor is quick: `fit_closed_form` is a separate step.

    Scripts in RecBole's style do not know that step, so every use of the model calls `ensure_fitted`.
    """

    network_class: ClassVar[type[GraphModel]]
    settled: ClassVar[Any]
    logger: Logger
    device: torch.device

    def __init__(self, config: Config, dataset: Any) -> None:
        name = type(self).__name__
        if not hasattr(dataset, "prepared"):
            raise UserError(
                f"{name} needs the dataset that recbole.data.create_dataset makes for its Config."
            )
        super().__init__(config, dataset)
        graphs, schema = dataset.prepared.graphs, self.network_class.Settings
        settings, is_custom = validate_schema(schema, config.final_config_dict), bool(config["MODEL_DIGEST"])
        if is_custom and self.network_class.uses_friends is None and graphs.links.nnz:
            network, are_links_read = build_with_link_tracking(self.network_class, settings, graphs)
        else:
            network, are_links_read = self.network_class(settings, graphs), False
        self.is_link_usage_inferred = are_links_read and network.uses_friends is None
        if self.is_link_usage_inferred:
            network.uses_friends = True
        self.network = network.to(self.device)
        self.is_fitted = False
        self._initial_random_state = get_random_state()
        if not self._has_weights:
            self.placeholder = torch.nn.Parameter(torch.zeros(1))  # An optimizer rejects an empty list.
        self._log_input_warnings(is_custom)

    def fit_closed_form(self, stored_fit: dict[str, Tensor] | None = None) -> None:
        """Set `network.fitted` to `stored_fit` or, without one, to the result of `network.fit()`.

        The fit starts from the constructor's random state, so it does not depend on when it is called.
        """
        with start_from_random_state(self._initial_random_state), torch.inference_mode(False):
            fitted = stored_fit or self.network.fit()
            if not isinstance(fitted, dict) or not all(map(_is_dense_tensor, fitted.values())):
                raise UserError(
                    f"{type(self).__name__}.fit must return a dict of dense tensors, "
                    "which becomes self.fitted."
                )
            device = self.network.is_unseen.device  # The model may have moved since its construction.
            self.network.set_fitted({name: tensor.detach().to(device) for name, tensor in fitted.items()})
        if self._has_weights and hasattr(self, "placeholder"):  # `fit` has created the weights.
            del self.placeholder
        self.is_fitted = True

    def ensure_fitted(self) -> None:
        if not self.is_fitted:
            self.fit_closed_form()

    @property
    def _has_weights(self) -> bool:
        return next(self.network.parameters(), None) is not None

    @property
    def is_closed_form(self) -> bool:
        return not (self._has_weights and self.network.overrides_method("loss"))

    def _log_input_warnings(self, is_custom: bool) -> None:
        name, network, graphs = type(self).__name__, self.network, self.network.graphs
        is_missing = {
            "links": network.uses_friends and not graphs.links.nnz,
            "categories": network.uses_categories and not graphs.categories.nnz,
            # H2OPlus reads features where there are any, and most datasets have none.
            "item features": is_custom and network.uses_item_features and not graphs.item_features.size,
            "user features": is_custom and network.uses_user_features and not graphs.user_features.size,
        }
        if missing_inputs := [input_name for input_name in is_missing if is_missing[input_name]]:
            self.logger.warning(
                f"The dataset has no {' and no '.join(missing_inputs)}; {name} runs on what there is."
            )
        is_declared = network.uses_friends or "uses_friends" in {*vars(network), *vars(type(network))}
        if is_custom and not is_declared:
            is_link_only = (get_row_degrees(graphs.interactions) == 0) & (get_row_degrees(graphs.friends) > 0)
            if user_count := is_link_only.sum():
                self.logger.warning(
                    f"{name} does not declare uses_friends, so popularity replaces its scores for "
                    f"{user_count:,} users with links and no training interaction. Set uses_friends = True "
                    "on the class if it reads links, and False if it does not."
                )

    @property
    def uses_friends(self) -> bool:
        return bool(self.network.uses_friends and self.network.graphs.links.nnz)

    @property
    def incoming_neighbours(self) -> Any:
        return self.network.incoming_neighbours

    def plan(self, interaction: Interaction, rng: np.random.Generator) -> Any:
        self.ensure_fitted()
        return self.network.plan(self._to_batch(interaction), rng)

    def calculate_loss(self, interaction: Interaction) -> Tensor | tuple[Tensor, ...]:
        self.ensure_fitted()
        self._cached_scorer = None
        if self.is_closed_form:  # A custom trainer takes steps on every model.
            return 0 * next(self.parameters()).sum()
        if self.network.overrides_method("iter_batches"):
            if not isinstance(interaction, PlannedInteraction):
                raise UserError(
                    f"{type(self).__name__} defines iter_batches, which a custom step loop cannot read."
                )
            return self.network.loss(interaction.plan)
        batch = self._to_batch(interaction)
        if isinstance(interaction, PlannedInteraction):
            batch = PlannedBatch(*batch)
            batch.plan = interaction.plan
        return self.network.loss(batch)

    def _to_batch(self, interaction: Interaction) -> Batch:
        users = interaction[self.USER_ID]
        if self.network.batches_users:
            return Batch(users, users[:0], users[:0])
        return Batch(users, interaction[self.ITEM_ID], interaction[self.NEG_ITEM_ID])

    def train(self, mode: bool = True) -> Self:
        self.ensure_fitted()
        return super().train(mode)

    def get_scorer(self) -> Scorer:
        self.ensure_fitted()
        return super().get_scorer()

    def encode(self) -> Scorer:
        self.ensure_fitted()
        scorer = self.network.encode()
        if not isinstance(scorer, Scorer) or scorer.shape not in (None, (self.n_users, self.n_items)):
            raise UserError(
                f"{type(self).__name__}.encode must return Encoded(users, items), with {self.n_users} and "
                f"{self.n_items} rows (the padding included), or another Scorer."
            )
        return scorer

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.ensure_fitted()
        migrate_training_only_keys(state, prefix, self.network.training_only)
        super()._load_from_state_dict(state, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle by `network_class`, since a class that is created at run time cannot be found by name."""
        if "network_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _create_empty_adapter, (self.network_class,), self.__getstate__()


@cache
def get_adapter_class(model: type[GraphModel]) -> type[Adapter]:
    """Return the Adapter subclass for `model`, with the class attributes that RecBole reads."""
    # A model with custom batches gets the users' loader, which samples no negatives.
    batches_users = model.batches_users or model.overrides_method("iter_batches")
    members = {
        "__module__": f"recbole.model.general_recommender.{model.__name__.lower()}",
        "__doc__": model.__doc__,
        "network_class": model,
        "type": ModelType.GENERAL if model.overrides_method("loss") else ModelType.TRADITIONAL,
        "input_type": InputType.PAIRWISE
        if model.overrides_method("loss") and not batches_users
        else InputType.POINTWISE,
        "Settings": model.Settings,
        "batches_users": batches_users,
        "memory": staticmethod(model.memory),
        "settled": staticmethod(model.settled),
    }
    return type(model.__name__, (Adapter,), members)


def _is_dense_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _create_empty_adapter(model: Any) -> Adapter:
    return object.__new__(get_adapter_class(model))

"""Presents PreparedData through RecBole's Dataset interface."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.lib.stride_tricks import sliding_window_view
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.data.transform import construct_transform
from recbole.utils import FeatureSource, FeatureType, ModelType

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PADDING, PreparedData
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.settings.validation import STOCK_OPTION_HINT


def _select_training_variant(data: PreparedData, config: Config) -> PreparedData:
    """Return the variant of `data` that a restored `config` was trained on, such as that of a refit."""
    expected_fingerprint = getattr(config, "training_data_fingerprint", None)
    if expected_fingerprint in (None, data.fingerprint):
        return data
    undated = data.with_side_information_of()
    # Side information had no timestamps until release 0.5, and interactions had none until 0.4.
    # Positions came with 0.6.
    for version in (data, data.without_positions(), undated, undated.without_timestamps()):
        for variant in (
            version,
            version.with_validation_in_training(),
            version.with_all_splits_in_training(),
        ):
            if variant.fingerprint == expected_fingerprint:
                return variant
    raise UserError(
        f"The files in {config['data_path']} have changed since this model was trained, "
        "so its ids would mean other users and items. Restore them, or train again."
    )


class GraphDataset(Dataset):
    def __init__(self, config: Config, prepared: PreparedData | None = None) -> None:
        self.prepared = _select_training_variant(prepared or load_data(config.final_config_dict), config)
        config["data_fingerprint"] = self.prepared.fingerprint
        super().__init__(config)
        for note in [] if prepared else self.prepared.notes:
            self.logger.warning(note)

    def _from_scratch(self) -> None:
        self._get_preset()
        self._get_field_from_config()
        self.user_feat = self.item_feat = None
        self.feat_name_list = ["inter_feat"]
        for field, tokens in ((self.uid_field, self.prepared.users), (self.iid_field, self.prepared.items)):
            self.set_field_property(field, FeatureType.TOKEN, FeatureSource.INTERACTION, 1)
            self.field2id_token[field] = np.array(tokens, dtype=object)
            self.field2token_id[field] = {token: index for index, token in enumerate(tokens)}
        matrices = [self.prepared.splits[split] for split in SPLIT_NAMES]
        columns = {
            self.uid_field: torch.from_numpy(
                np.concatenate([get_row_indices(matrix) for matrix in matrices])
            ),
            self.iid_field: torch.from_numpy(np.concatenate([matrix.indices for matrix in matrices])).long(),
        }
        if (ratings := self.prepared.ratings) is not None:
            field = self.config["RATING_FIELD"]
            self.set_field_property(field, FeatureType.FLOAT, FeatureSource.INTERACTION, 1)
            held_out_count = len(columns[self.uid_field]) - len(ratings)
            columns[field] = torch.from_numpy(np.pad(ratings, (0, held_out_count)))
        self.inter_feat = Interaction(columns)
        for field, relation in self.prepared.relations.items():
            source = FeatureSource.ITEM if relation.side == "item" else FeatureSource.USER
            max_length = max(1, get_row_degrees(relation.members).max())
            self.set_field_property(field, FeatureType.TOKEN_SEQ, source, max_length)
            self.field2id_token[field] = np.array([PADDING, *relation.labels], dtype=object)
            self.field2token_id[field] = {
                token: index for index, token in enumerate(self.field2id_token[field])
            }
        for name, feature in self.prepared.features.items():
            (side, field), column_count = name.split(".", 1), feature.values.shape[1]
            field_type = FeatureType.FLOAT_SEQ if column_count > 1 else FeatureType.FLOAT
            self.set_field_property(field, field_type, FeatureSource(side), column_count)

    def net_matrix(self, form: str = "coo", value_field: None = None) -> Any:
        """Source users x target users, as in RecBole-GNN."""
        return sp.csr_matrix(self.prepared.links, copy=True).asformat(form)

    def category_matrix(self, form: str = "coo") -> Any:
        """Items x categories, with no columns if the dataset has none."""
        return sp.csr_matrix(self.prepared.graphs.categories, copy=True).asformat(form)

    def get_item_feature(self) -> Interaction:
        return self._build_features("item", self.iid_field)

    def get_user_feature(self) -> Interaction:
        return self._build_features("user", self.uid_field)

    def _build_features(self, side: str, id_field: str) -> Interaction:
        """Return the relations of `side`, as RecBole's padded token sequences, and its features."""
        columns = {id_field: torch.arange(self.num(id_field))}
        for field, relation in self.prepared.relations.items():
            if relation.side == side:
                rows, members = get_row_indices(relation.members), relation.members
                tokens = np.zeros((members.shape[0], self.field2seqlen[field]), dtype=np.int64)
                tokens[rows, np.arange(members.nnz) - members.indptr[rows]] = members.indices + 1
                columns[field] = torch.from_numpy(tokens)
        for name, feature in self.prepared.graphs.features.items():
            if name.startswith(f"{side}."):
                columns[name.removeprefix(f"{side}.")] = torch.tensor(feature.values).squeeze(1)
        return Interaction(columns)

    def build(self) -> list["GraphDataset"]:
        """Return the train, valid and test splits, which do not depend on the model's seed."""
        ends = np.cumsum([self.prepared.splits[split].nnz for split in SPLIT_NAMES])
        train, *held_out = (self.copy(self.inter_feat[start:end]) for start, end in pairwise([0, *ends]))
        return [
            PrefixDataset(train) if self.config["MODEL_TYPE"] == ModelType.SEQUENTIAL else train,
            *held_out,
        ]


class PrefixDataset(GraphDataset):
    """The training split for RecBole's sequential models: one example for each prefix of a sequence."""

    def __init__(self, dataset: GraphDataset) -> None:
        self.__dict__.update({name: value for name, value in vars(dataset).items() if name != "inter_feat"})
        config, self._sequences = self.config, self.prepared.graphs.sequences
        self.item_id_list_field = self.iid_field + config["LIST_SUFFIX"]
        self.item_list_length_field = config["ITEM_LIST_LENGTH_FIELD"]
        self.max_item_list_len = length = config["MAX_ITEM_LIST_LENGTH"]
        self.set_field_property(
            self.item_id_list_field, FeatureType.TOKEN_SEQ, FeatureSource.INTERACTION, length
        )
        self.set_field_property(self.item_list_length_field, FeatureType.TOKEN, FeatureSource.INTERACTION, 1)
        if not len(self):
            raise UserError(f"{config['model']} learns from sequences, and no user has two training items.")
        for field in config["selected_features"] or ():
            if field not in self.prepared.relations:
                raise UserError(
                    f"{config['model']} reads the item field {field!r} (selected_features), and the "
                    f"dataset has {', '.join(self.prepared.relations) or 'none'}. Categories are named "
                    "`categories`, and extra_relations adds other token fields. For RecBole's own loader, "
                    f"use an unsplit .inter file and {STOCK_OPTION_HINT}."
                )

    def __len__(self) -> int:
        return int((self._sequences.lengths - 1).clip(min=0).sum())

    @cached_property
    def inter_feat(self) -> Interaction:
        """The examples. They are built on demand, since the fast SASRec does not read them."""
        sequences = self._sequences
        users, starts = sequences.rows, sequences.row_starts[sequences.rows]
        targets = np.flatnonzero(np.arange(len(users)) > starts)
        examples = self._build_inputs(users[targets], sequences.items, starts[targets], targets)
        examples[self.iid_field] = to_index_tensor(sequences.items[targets])
        return examples

    def inter_matrix(self, form: str = "coo", value_field: None = None) -> Any:
        return sp.csr_matrix(self.prepared.splits["train"], copy=True).asformat(form)

    def build_queries(self, users: np.ndarray, sequences: Sequences) -> Interaction:
        """Return a model's inputs for the item after each of `sequences`, which belong to `users`."""
        queries = self._build_inputs(
            users, sequences.items, sequences.row_starts[:-1], sequences.row_starts[1:]
        )
        if self.config["transform"] == "mask_itemseq":  # It is random, and only training reads its fields.
            return queries
        return construct_transform(self.config)(self, queries)

    def _build_inputs(
        self, users: np.ndarray, items: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> Interaction:
        """Return the latest of each `items[start:end]`, padded on the right. An empty one has length 1."""
        max_length = self.max_item_list_len
        lengths = (ends - starts).clip(max=max_length)
        item_lists = sliding_window_view(np.pad(items, (0, max_length)), max_length)[ends - lengths]
        item_lists[np.arange(max_length) >= lengths[:, None]] = 0
        columns = {
            self.uid_field: users,
            self.item_id_list_field: item_lists,
            self.item_list_length_field: lengths.clip(min=1),
        }
        return Interaction({field: to_index_tensor(column) for field, column in columns.items()})

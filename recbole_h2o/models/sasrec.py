"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation" (ICDM 2018).

A causal transformer, in RecBole's architecture, predicts each next item with a softmax over the catalogue.
RecBole makes one padded example for each prefix. Here one pass covers all positions of packed sequences.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator
from torch import Tensor, nn

from recbole_h2o.data.graphs import Graphs, get_column_degrees
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.models.base import DATA_SIZE_LABEL, GraphModel, MemoryEstimate, Sizes
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.layers import dropout
from recbole_h2o.ops.losses import compute_weighted_logsumexp
from recbole_h2o.ops.packing import PackedSequences, attend_causally, build_causal_mask, pack_sequences
from recbole_h2o.ops.scoring import Profile
from recbole_h2o.ops.sequence_scoring import SequenceScorer
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.settings.schema import Count, Positive, Schema, Share

_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "swish": nn.SiLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


class SASRec(GraphModel):
    class Settings(Schema):
        MAX_ITEM_LIST_LENGTH: Count
        """The number of latest items that a prediction reads."""
        hidden_size: Count
        """The size of item embeddings and hidden states."""
        inner_size: Count
        """The size of the feed-forward network's hidden layer."""
        n_layers: Count
        """The number of transformer layers."""
        n_heads: Count
        """The number of attention heads, which must divide hidden_size."""
        hidden_dropout_prob: Share
        """The dropout rate of the embeddings and of each sublayer's output."""
        attn_dropout_prob: Share
        """The dropout rate of the attention weights."""
        hidden_act: Literal["gelu", "relu", "swish", "tanh", "sigmoid"]
        """The feed-forward network's activation function."""
        layer_norm_eps: Positive
        """The constant that layer normalisation adds to the variance."""
        initializer_range: Positive
        """The standard deviation of the initial weights."""

        @model_validator(mode="after")
        def _validate_head_count(self) -> Self:
            if self.hidden_size % self.n_heads:
                raise ValueError(f"The setting n_heads must divide hidden_size ({self.hidden_size}).")
            return self

    settings: Settings
    uses_sequences = batches_newcomers = True

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        super().__init__(settings, graphs)
        self._is_trained = get_column_degrees(graphs.interactions) > 0
        self.item_embedding = nn.Embedding(self.item_count, settings.hidden_size)
        self.position_embedding = nn.Embedding(settings.MAX_ITEM_LIST_LENGTH, settings.hidden_size)
        self.input_norm = nn.LayerNorm(settings.hidden_size, settings.layer_norm_eps)
        self.layers = nn.ModuleList(_TransformerLayer(settings) for _ in range(settings.n_layers))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=settings.initializer_range)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, packed: PackedSequences) -> Tensor:
        """Return the hidden state (tokens, hidden_size) after each item of `packed`."""
        states = self.input_norm(
            self.item_embedding(packed.items) + self.position_embedding(packed.positions)
        )
        states = dropout(states, self.settings.hidden_dropout_prob, self.training)
        mask = build_causal_mask(packed)
        for layer in self.layers:
            states = layer(states, packed, mask)
        return states

    def iter_batches(
        self, batch_size: int, rng: np.random.Generator
    ) -> Iterator[tuple[PackedSequences, Tensor]]:
        """Yield shuffled windows and their next items. `batch_size` counts targets, as in RecBole."""
        inputs, targets = split_into_windows(self.graphs.sequences, self.settings.MAX_ITEM_LIST_LENGTH, rng)
        order = rng.permutation(len(inputs))
        target_counts = inputs.lengths[order].cumsum()
        batch_count = math.ceil(target_counts[-1] / batch_size)
        batch_indices = (target_counts - 1) * batch_count // target_counts[-1]
        for rows in np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1):
            yield pack_sequences(inputs[rows]), to_index_tensor(targets[rows].items)

    def loss(self, batch: tuple[PackedSequences, Tensor]) -> Tensor:
        packed, targets = batch
        states = self(packed)
        weights = states.new_full((len(states),), 1 / len(states))
        target_scores = (states * self.item_embedding(targets)).sum(dim=1)
        return compute_weighted_logsumexp(weights, states, self.item_embedding.weight) - target_scores.mean()

    def encode(self) -> SequenceScorer:
        return SequenceScorer(self.graphs, self._score_sequences)

    def newcomer_scores(self, encoded: SequenceScorer, profile: Profile) -> Tensor:
        return encoded.newcomer_scores(profile)

    def _score_sequences(self, sequences: Sequences) -> Tensor:
        """Score the item after each sequence. Untrained items are skipped, and an empty row scores 0."""
        sequences = sequences.select_items(self._is_trained[sequences.items])
        sequences, items = (
            sequences.select_latest(self.settings.MAX_ITEM_LIST_LENGTH),
            self.item_embedding.weight,
        )
        queries = items.new_zeros(len(sequences), items.shape[1])
        if len(rows := np.flatnonzero(sequences.lengths)):
            indices = to_index_tensor(rows), to_index_tensor(sequences.row_starts[rows + 1] - 1)
            packed, (row_indices, last_tokens) = move_to_device(
                (pack_sequences(sequences[rows]), indices), items.device
            )
            queries[row_indices] = self(packed)[last_tokens]
        return compute_inner_products(queries, items)

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        size, inner_size, layer_count = settings["hidden_size"], settings["inner_size"], settings["n_layers"]
        length, token_count = settings["MAX_ITEM_LIST_LENGTH"], min(settings["train_batch_size"], sizes.rows)
        activations = layer_count * (24 * size + 3 * inner_size + 8 * settings["n_heads"] * length)
        weights = (sizes.items + length) * size + layer_count * size * (4 * size + 2 * inner_size)
        return {
            "hidden_size or inner_size": 10 * weights,
            "train_batch_size or MAX_ITEM_LIST_LENGTH": (token_count + length) * activations,
            "the number of items": min(token_count * sizes.items, 2**27),
            DATA_SIZE_LABEL: 16 * sizes.rows,
        }


def split_into_windows(
    sequences: Sequences, max_length: int, rng: np.random.Generator
) -> tuple[Sequences, Sequences]:
    """Return windows of at most `max_length` inputs, and each input's next item.

    Every item but a sequence's first is a target once. A longer sequence is cut at a random offset, so the
    targets that get a short context differ between epochs.
    """
    is_input = sequences.ages > 0
    inputs = sequences.select_items(is_input)
    offsets = rng.integers(max_length, size=len(inputs)) * (inputs.lengths > max_length)
    is_last = (inputs.ages == 0) | ((inputs.ages + offsets[inputs.rows]) % max_length == 0)
    row_starts = np.r_[0, np.flatnonzero(is_last) + 1]
    return Sequences(row_starts, inputs.items), Sequences(row_starts, sequences.items[1:][is_input[:-1]])


class _TransformerLayer(nn.Module):
    """Self-attention and a feed-forward network, each with dropout, a residual sum and a layer norm."""

    def __init__(self, settings: SASRec.Settings) -> None:
        super().__init__()
        self.settings, size = settings, settings.hidden_size
        self.query_key_value = nn.Linear(size, 3 * size)
        self.attention_output = nn.Linear(size, size)
        self.attention_norm = nn.LayerNorm(size, settings.layer_norm_eps)
        self.feed_forward = nn.Sequential(
            nn.Linear(size, settings.inner_size),
            _ACTIVATIONS[settings.hidden_act](),
            nn.Linear(settings.inner_size, size),
        )
        self.output_norm = nn.LayerNorm(size, settings.layer_norm_eps)

    def forward(self, states: Tensor, packed: PackedSequences, mask: Tensor) -> Tensor:
        settings, rate = self.settings, self.settings.hidden_dropout_prob
        projections = self.query_key_value(states).unflatten(1, (3, settings.n_heads, -1))
        attended = attend_causally(projections, packed, mask, settings.attn_dropout_prob * self.training)
        states = self.attention_norm(states + dropout(self.attention_output(attended), rate, self.training))
        return self.output_norm(states + dropout(self.feed_forward(states), rate, self.training))

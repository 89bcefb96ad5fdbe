"""Causal self-attention over concatenated sequences of different lengths."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_h2o.data.sequences import Sequences
from recbole_h2o.ops.layers import dropout
from recbole_h2o.ops.sparse import to_index_tensor


class PackedSequences(NamedTuple):
    """Concatenated sequences, and their layout in a matrix in which several sequences share a row."""

    items: Tensor  # (tokens,)
    positions: Tensor  # (tokens,) within each sequence, from 0
    cell_indices: Tensor  # (tokens,) in the flattened matrix
    token_indices: Tensor  # (rows, max length): the inverse of `cell_indices`, with 0 for padding


def pack_sequences(sequences: Sequences) -> PackedSequences:
    """Pack non-empty `sequences` into rows, by next-fit decreasing."""
    items, lengths = sequences.items, sequences.lengths
    column_count, next_cell = int(lengths.max()), 0
    first_cells, order = np.empty(len(lengths), np.int64), np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if length > (free_count := -next_cell % column_count):
            next_cell += free_count
        first_cells[index] = next_cell
        next_cell += length
    positions = np.arange(len(items)) - np.repeat(sequences.row_starts[:-1], lengths)
    cell_indices = np.repeat(first_cells, lengths) + positions
    token_indices = np.zeros((math.ceil(next_cell / column_count), column_count), np.int64)
    token_indices.flat[cell_indices] = np.arange(len(items))
    return PackedSequences(*map(to_index_tensor, (items, positions, cell_indices, token_indices)))


def build_causal_mask(packed: PackedSequences) -> Tensor:
    """Return (rows, 1, columns, columns): 0 where a token may attend to another, and -inf elsewhere."""
    columns = torch.arange(packed.token_indices.shape[1], device=packed.items.device)
    distances = columns[:, None] - columns
    is_hidden = (distances < 0) | (distances > packed.positions[packed.token_indices][:, None, :, None])
    return torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill_(is_hidden, -torch.inf)


def attend_causally(
    projections: Tensor, packed: PackedSequences, mask: Tensor, dropout_rate: float
) -> Tensor:
    """Return the attention output (tokens, heads * d) of `projections` (tokens, 3, heads, d).

    projections: each token's queries, keys and values. mask: the result of `build_causal_mask`.
    """
    cells = projections.index_select(0, packed.token_indices.flatten())
    queries, keys, values = cells.unflatten(0, packed.token_indices.shape).permute(2, 0, 3, 1, 4)
    weights = torch.add(mask, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(dim=-1)
    outputs = dropout(weights, dropout_rate, training=True) @ values
    return outputs.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, packed.cell_indices)

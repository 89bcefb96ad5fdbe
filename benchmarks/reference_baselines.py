"""MHCN and XSimGCL as they are usually written, on torch's CSR products or on PyG's.

Each has the real model's weights, graphs and random draws, so the two give the same loss.
"""

from collections.abc import Callable
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, logsigmoid, normalize

from recbole_h2o.models.base import Batch
from recbole_h2o.models.mhcn import SelfGates
from recbole_h2o.models.xsimgcl import select_first_distinct
from recbole_h2o.ops.sparse import Edges

Operator = Callable[[sp.sparray, Tensor], Any]  # It gives what `@` multiplies with.


def to_torch_csr(matrix: sp.sparray, like: Tensor) -> Tensor:
    rows = sp.csr_array(matrix).sorted_indices()
    parts = (torch.from_numpy(part) for part in (rows.indptr, rows.indices, rows.data))
    return torch.sparse_csr_tensor(*parts, rows.shape, check_invariants=True).to(like)


class PyGOperator:
    """`EdgeIndex` keeps its transpose between steps, which makes it PyG's fastest product."""

    def __init__(self, matrix: sp.sparray, like: Tensor) -> None:
        from torch_geometric import EdgeIndex

        entries = sp.csr_array(matrix).sorted_indices().tocoo()
        ends = torch.stack([torch.from_numpy(entries.row), torch.from_numpy(entries.col)]).long()
        self.index = EdgeIndex(
            ends.to(like.device), sparse_size=entries.shape, sort_order="row"
        ).fill_cache_()
        self.weights = torch.from_numpy(entries.data).to(like)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.index.matmul(vectors, self.weights)


def to_scipy(edges: Edges) -> sp.csr_array:
    parts = tuple(part.cpu().numpy() for part in (edges.weights, edges.columns, edges.row_starts))
    return sp.csr_array(parts, shape=edges.shape)


class PlainXSimGCL:
    def __init__(self, model: Any, operator: Operator = to_torch_csr) -> None:
        self.model, self.graph = model, operator(to_scipy(model.graph), model.nodes)

    def loss(self, batch: Batch) -> Tensor:
        model, settings = self.model, self.model.settings
        layers = [model.nodes]
        for _ in range(settings.n_layers):
            layer = self.graph @ layers[-1]
            layers.append(layer + settings.noise * layer.sign() * normalize(torch.rand_like(layer)))
        outputs, contrasted = torch.stack(layers[1:]).mean(dim=0), layers[settings.contrast_layer]
        sides = [batch.users, model.user_count + batch.positives, model.user_count + batch.negatives]
        users, positives, negatives = (outputs[side] for side in sides)
        loss = -logsigmoid((users * positives).sum(dim=1) - (users * negatives).sum(dim=1)).mean()
        loss = loss + settings.reg_weight * sum(model.nodes[side].square().sum() for side in sides) / (
            2 * len(users)
        )
        for side in sides[:2]:
            nodes, is_real = select_first_distinct(side, len(outputs), settings.contrast_nodes)
            nodes = nodes[is_real]
            logits = normalize(outputs[nodes]) @ normalize(contrasted[nodes]).T / settings.temperature
            loss = loss + settings.contrast_weight * cross_entropy(logits, torch.arange(len(nodes)).to(nodes))
        return loss


def apply_gates(gates: SelfGates, users: Tensor) -> list[Tensor]:
    layers = zip(gates.weight.split(gates.in_features), gates.bias.split(gates.in_features), strict=True)
    return [users * torch.sigmoid(linear(users, weight, bias)) for weight, bias in layers]


class PlainMHCN:
    def __init__(self, model: Any, operator: Operator = to_torch_csr) -> None:
        """`model` is a fitted MHCN."""
        self.model, like, count = model, model.user_embedding, model.channel_count
        pairs, weights = (model.fitted[name].cpu().numpy() for name in ("pairs", "weights"))
        channels = sp.csr_array((weights, tuple(pairs)), shape=(count * model.user_count,) * 2)
        self.channels = [operator(channels[first::count, first::count], like) for first in range(count)]
        interactions = to_scipy(model.interactions)
        self.to_users, self.to_items = operator(interactions, like), operator(interactions.T, like)

    def attend(self, channels: list[Tensor]) -> Tensor:
        matrix, vector = self.model.attention_matrix, self.model.attention_vector
        weights = torch.stack([linear(channel, matrix) @ vector for channel in channels]).softmax(dim=0)
        return (weights[:, :, None] * torch.stack(channels)).sum(dim=0)

    def outputs(self) -> tuple[Tensor, Tensor]:
        model = self.model
        channels, items = apply_gates(model.channel_gates, model.user_embedding), model.item_embedding
        (users,) = apply_gates(model.interaction_gate, model.user_embedding)
        sums = [*channels, users, items]
        for _ in range(model.settings.n_layers):
            mixed = self.attend(channels) + users / 2
            channels = [matrix @ channel for matrix, channel in zip(self.channels, channels, strict=True)]
            users, items = self.to_users @ items, self.to_items @ mixed
            sums = [
                total + normalize(new) for total, new in zip(sums, [*channels, users, items], strict=True)
            ]
        *channels, users, items = sums
        return self.attend(channels) + users / 2, items

    def self_supervision(self, users: Tensor) -> Tensor:
        rows, columns = (torch.randperm(size, device=users.device) for size in users.shape)
        loss = users.new_zeros(())
        for matrix, nodes in zip(self.channels, apply_gates(self.model.ssl_gates, users), strict=True):
            local = matrix @ nodes
            shuffled = local[rows][:, columns]
            for other in (nodes, local.mean(dim=0)):
                loss = loss - logsigmoid((local * other).sum(dim=1) - (shuffled * other).sum(dim=1)).mean()
        return loss

    def loss(self, batch: Batch) -> Tensor:
        model, (users, items) = self.model, self.outputs()
        batch_users = users[batch.users]
        margins = (batch_users * items[batch.positives]).sum(dim=1) - (
            batch_users * items[batch.negatives]
        ).sum(dim=1)
        settings, loss = model.settings, -logsigmoid(margins).mean()
        if settings.ssl_weight:
            loss = loss + settings.ssl_weight * self.self_supervision(users)
        if settings.reg_weight:
            squares = sum(table.square().sum() for table in (model.user_embedding, model.item_embedding))
            loss = loss + settings.reg_weight * squares / model.graphs.interactions.nnz
        return loss

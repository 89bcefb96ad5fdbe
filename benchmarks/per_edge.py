"""Our two models' message passing as it is usually written: gather each edge's ends, then scatter.

Weights, losses and everything that works on nodes are shared with the real models, and all that
can be computed for a node is computed before the gather.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from recbole_h2o.ops.layers import NEGATIVE_SLOPE
from recbole_h2o.ops.sparse import Edges


def scatter_sum(values: Tensor, targets: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, targets, values)


def scatter_softmax(logits: Tensor, targets: Tensor, count: int) -> Tensor:
    peaks = logits.new_full((count, logits.shape[1]), -torch.inf)
    peaks.scatter_reduce_(0, targets[:, None].expand_as(logits), logits.detach(), "amax")
    weights = (logits - peaks.index_select(0, targets)).exp()
    return weights / scatter_sum(weights, targets, count).index_select(0, targets)


def attend_per_edge(
    layer: Any, edges: Edges, users: Tensor, items: Tensor, edge_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    edge_count = len(edges.rows) * len(users) // edges.shape[0]  # Off the CPU, each head repeats the edges.
    rows, columns = edges.rows[:edge_count], edges.columns[:edge_count]
    if edge_mask is not None:
        rows, columns = rows[~edge_mask], columns[~edge_mask]
    users, items = (nodes.unflatten(1, layer.user_side.shape) for nodes in (users, items))
    edge_users, edge_items = users.index_select(0, rows), items.index_select(0, columns)
    products = edge_users * edge_items
    user_norms, item_norms = (nodes.norm(dim=2).clamp(min=1e-6) for nodes in (users, items))
    cosine = products.sum(dim=2) / (user_norms.index_select(0, rows) * item_norms.index_select(0, columns))
    boost = 1 + layer.mu * (1 - cosine)
    # One matrix product gives the logits of both directions and all heads.
    sides = torch.cat([torch.block_diag(*side) for side in (layer.user_side, layer.item_side)])
    to_users, to_items = leaky_relu(products.flatten(1) @ sides.T, NEGATIVE_SLOPE).chunk(2, dim=1)

    def aggregate(logits: Tensor, messages: Tensor, targets: Tensor, count: int) -> Tensor:
        alpha = scatter_softmax(logits * boost, targets, count)
        return scatter_sum((alpha[:, :, None] * messages).flatten(1), targets, count)

    return aggregate(to_users, edge_items, rows, len(users)), aggregate(
        to_items, edge_users, columns, len(items)
    )


def forward_cohet_per_edge(network: Any, node_indices: Tensor) -> Tensor:
    """Each edge's message is W(target) @ source, in the factorised form that avoids edges x d x d."""
    edges, settings, depths = network.mean_of_neighbours, network.settings, [network.embedding]
    for layer in network.layers:
        nodes, encoder, width = depths[-1], layer.neighbour_attention, settings.embedding_size
        mixtures = leaky_relu(encoder.linear2(nodes), NEGATIVE_SLOPE)
        bases = encoder.linear1.weight.view(width, width, -1).permute(1, 2, 0).flatten(1)
        projected = nodes @ bases
        edge_mixtures = mixtures.index_select(0, edges.rows) * edges.weights[:, None]
        edge_sources = projected.index_select(0, edges.columns).unflatten(1, (-1, width))
        messages = (edge_mixtures[:, None] @ edge_sources)[:, 0]
        means = scatter_sum(messages, edges.rows, len(nodes))
        depths.append(leaky_relu(layer.norm(means) + layer.self_attention(nodes, nodes), NEGATIVE_SLOPE))
    return network.norm(torch.cat(depths, dim=1).index_select(0, node_indices))


def rewrite_per_edge(model: Any) -> None:
    if type(model).__name__ == "CoHet4Rec":
        model.network.forward = MethodType(forward_cohet_per_edge, model.network)
    else:
        model.network.attention.forward = MethodType(attend_per_edge, model.network.attention)

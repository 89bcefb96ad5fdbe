"""LightGCN's propagation, which most graph models build on."""

from collections.abc import Sequence

import scipy.sparse as sp
from torch import Tensor

from recbole_h2o.data.graphs import get_row_degrees, get_row_indices
from recbole_h2o.ops.sparse import Edges


def normalised_adjacency(interactions: sp.spmatrix) -> Edges:
    """Return D^-1/2 A D^-1/2 for the bipartite graph of `interactions`. Users come before items."""
    adjacency = sp.csr_array(sp.block_array([[None, interactions], [interactions.T, None]], format="csr"))
    adjacency.sum_duplicates()
    scales = (get_row_degrees(adjacency) + 1e-7) ** -0.5
    adjacency.data = scales[get_row_indices(adjacency)] * scales[adjacency.indices]
    return Edges(adjacency)


def propagate_and_sum(adjacencies: Sequence[Edges], embeddings: Tensor) -> Tensor:
    """Return x + A1 x + A2 A1 x + ..., where x is `embeddings` and each layer has one of `adjacencies`."""
    total = embeddings
    for adjacency in adjacencies:
        embeddings = adjacency @ embeddings
        total = total + embeddings
    return total

"""H2O GNN's hypergraphs (section 3.2) as (hyperedges, nodes) incidence matrices, and contrastive pairs."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_h2o.data.graphs import Graphs, build_binary_matrix, get_row_degrees
from recbole_h2o.ops.masking import sample_below
from recbole_h2o.ops.negatives import AbsentColumns
from recbole_h2o.ops.sparse import to_index_tensor
from recbole_h2o.ops.transfer import move_to_device

# Neighbours are searched within blocks, which keeps the cost linear in the number of users.
_USERS_PER_BLOCK = 8192
_USERS_PER_CHUNK = 512


def build_category_hyperedges(graphs: Graphs, neighbour_count: int) -> sp.csr_array:
    """Return a (users, users) matrix whose row u holds u and its `neighbour_count` nearest users.

    Similarity is the cosine of the users' category distributions. Without categories the matrix is empty.
    """
    distributions = sp.csr_array(graphs.interactions @ graphs.categories)
    shape = (distributions.shape[0],) * 2
    users = np.flatnonzero(get_row_degrees(distributions))
    if not neighbour_count or len(users) < 2:
        return sp.csr_array(shape, dtype=np.float32)
    norms = np.sqrt(distributions.multiply(distributions).sum(axis=1)).clip(min=1)
    distributions = sp.csr_array(sp.diags_array(1 / norms) @ distributions)
    centres, members = [users], [users]
    shuffled_users = np.random.RandomState(0).permutation(users)
    for block in np.array_split(shuffled_users, -(-len(users) // _USERS_PER_BLOCK)):
        block_distributions = distributions[block]
        for start in range(0, len(block), _USERS_PER_CHUNK):
            chunk = block[start : start + _USERS_PER_CHUNK]
            similarity = torch.from_numpy(
                block_distributions @ distributions[chunk].T.toarray()
            ).T.contiguous()
            similarity.diagonal(start).zero_()
            cosines, nearest = similarity.topk(min(neighbour_count, len(block) - 1))
            centres.append(chunk[cosines.nonzero()[:, 0].numpy()])
            members.append(block[nearest[cosines > 0].numpy()])
    return build_binary_matrix(np.concatenate(centres), np.concatenate(members), shape)


class ContrastSampler:
    """Samples nodes inside and outside hyperedges, on `device`.

    incidences: (hyperedges, nodes) matrices, whose hyperedges are numbered consecutively.
    """

    def __init__(self, incidences: list[sp.csr_array], device: torch.device) -> None:
        node_counts = np.concatenate([np.full(matrix.shape[0], matrix.shape[1]) for matrix in incidences])
        width = node_counts.max()
        widened = [
            sp.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))
            for matrix in incidences
        ]
        incidence = sp.vstack(widened, format="csr")
        sizes = get_row_degrees(incidence)
        self._non_members = move_to_device(AbsentColumns(incidence), device)
        self._members = to_index_tensor(np.append(incidence.indices, [0, 0]), device)
        self._starts = to_index_tensor(incidence.indptr, device)
        # (hyperedges, 2): the numbers of other members and of non-members
        self.candidate_counts = to_index_tensor(
            np.stack([sizes - 1, node_counts - 1 - sizes], axis=1), device
        )

    def sample_nodes(self, hyperedges: Tensor, anchors: Tensor, pair_count: int) -> tuple[Tensor, Tensor]:
        """Return (n, 1 + 2 * pair_count) nodes: an anchor, other members of its hyperedge, then non-members.

        Also return the (n,) mask of usable anchors, whose hyperedge has another member and a non-member.
        """
        counts, starts = self.candidate_counts[hyperedges][:, :, None], self._starts[hyperedges][:, None]
        member_ranks, ranks = sample_below(counts.clamp(min=1).expand(-1, -1, pair_count)).unbind(1)
        positions, anchors = starts + member_ranks, anchors[:, None]
        # Members are sorted, so skipping the anchor keeps the sample uniform over the other members.
        members = self._members[positions + (self._members[positions] >= anchors)]
        # Ranks stay below the non-member count, which excludes the columns that only a wider matrix has.
        rows = hyperedges[:, None]
        non_members = self._non_members.select(rows, (ranks + 0.5) / self._non_members.absent_weights[rows])
        has_candidates = counts > 0
        nodes = torch.cat(
            [anchors, members * has_candidates[:, 0], non_members * has_candidates[:, 1]], dim=1
        )
        return nodes, has_candidates.all(dim=1)[:, 0]

"""H2O GNN: heterophily-aware hypergraph attention, two contrasted channels, and K interests.

Equation numbers are the paper's. docs/h2ognn.md gives the equations, the gaps filled and the departures.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, cast

import numpy as np
import scipy.sparse as sp
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, pad

from recbole_h2o.data.graphs import CachedValue, Graphs, get_column_degrees
from recbole_h2o.models.base import DATA_SIZE_LABEL, Batch, GraphModel, MemoryEstimate, Part, Sizes
from recbole_h2o.ops.chunks import apply_row_wise
from recbole_h2o.ops.dense import l2_normalize
from recbole_h2o.ops.hypergraphs import ContrastSampler, build_category_hyperedges
from recbole_h2o.ops.layers import NEGATIVE_SLOPE, dropout, shrink_embeddings
from recbole_h2o.ops.losses import (
    compute_correlation,
    info_nce_loss,
    sampled_softmax_loss,
)
from recbole_h2o.ops.masking import InteractionMasker, MaskedBatch
from recbole_h2o.ops.scoring import Encoded, GatedInterests, Profile
from recbole_h2o.ops.sparse import Edges, segment_softmax
from recbole_h2o.ops.transfer import move_to_device
from recbole_h2o.settings.schema import Count, Positive, Schema, Share, Switch, Weight, Whole

# A catalogue is large if at least _LARGE_ITEM_COUNT items have at least _MIN_ITEM_DEGREE training users.
_LARGE_ITEM_COUNT, _MIN_ITEM_DEGREE = 6000, 10
# The values of settings that are None: (for a small catalogue, for a large one).
_VALUES_BY_SIZE = {
    "softmax_temperature": (0.0, 0.1),
    "input_smoothing": (0.0, 2.0),
    "regularisation_scale": (1.0, 1 / 3),
}
_SCALED_KEYS = ("dropout", "lambda1", "lambda2", "shrinkage")


class ContrastNodes(NamedTuple):
    """One step's contrastive samples. The first axis is the item hypergraph, then the user hypergraph."""

    nodes: Tensor  # (2, anchors, 1 + 2 * contrast_pairs): see `ContrastSampler.sample_nodes`
    is_usable: Tensor  # (2, anchors)


class H2OGNN(GraphModel):
    class Settings(Schema):
        embedding_size: Count
        """The paper's d."""
        n_heads: Count
        """The number of attention heads. The paper's d' is n_heads times head_size."""
        head_size: Count
        """The dimension of each head."""
        dropout: Share
        """The dropout rate of the embeddings, and of a user's vector before the interests."""
        mu: Weight
        """The weight of heterophily in the attention. 0 is the paper's ablation of it."""
        n_interests: Count
        """The paper's K."""
        tau: Positive
        """The temperature of the contrastive losses."""
        lambda1: Weight
        """The weight of the item hypergraph's contrastive loss."""
        lambda2: Weight
        """The weight of the user hypergraph's contrastive loss."""
        beta: Weight
        """The weight of the correlation loss. With lambda1, lambda2 and beta at 0, there is no contrastive
        module."""
        multi_interest: Switch
        """If false, a score is the inner product of the user's and the item's vectors."""
        category_neighbours: Whole
        """The other users in a category hyperedge, or 0 for no such hyperedges."""
        contrast_anchors: Count
        """The number of contrastive anchors in a step."""
        contrast_pairs: Count
        """The number of pairs inside and outside its hyperedge for each anchor."""
        rescale_interests: Switch
        """Whether to multiply the interests by d', which undoes the shrinking by their softmax."""
        hide_ratio: Share
        """The fraction of each batch user's edges that is masked. 0 masks none and predicts all."""
        exclude_visible: Switch
        """Whether a user's unmasked items are excluded from the softmax."""
        ranking_loss: Literal["softmax", "binary"]
        """softmax for the usual cross-entropy, or binary for the paper's Eq. 19."""
        softmax_items: Whole
        """The number of items sampled for the softmax in a larger catalogue, or 0 for all."""
        correlation_reduction: Literal["mean", "sum"]
        """Whether the correlation loss is the mean or the sum over nodes."""
        item_residual: Switch
        """Whether an item's vector includes its own projected embedding."""
        target_weight_power: Weight
        """A target's weight is its user's number of targets to the power of minus this."""
        shrinkage: Weight = 0.0
        """An item with n unmasked users has its embedding multiplied by n / (n + shrinkage)."""
        contrast_mlp: Switch = True
        """Whether the contrast takes cosines after a 2-layer MLP."""
        share_outsiders: Switch = False
        """Whether each anchor also takes the other anchors' outside nodes as negatives."""
        ranking_targets: Literal["masked", "all"] = "masked"
        """Whether the loss predicts only the masked items, or all of a user's items."""
        softmax_temperature: Weight | None = 0.0
        """Divides cosine scores; 0 keeps inner products. With null, it is 0.1 for a large catalogue, and
        else 0."""
        popularity_weight: Weight = 0.0
        """The weight of log(1 + the item's unmasked users) in a score."""
        input_smoothing: Weight | None = 0.0
        """The weight of two graph hops in the items' inputs, or 0 for none. With null, it is 2 for a large
        catalogue, and else 0."""
        regularisation_scale: Annotated[Weight, Field(le=1)] | None = 1.0
        """Multiplies dropout, lambda1, lambda2 and shrinkage, including values that you set or tune. With
        null, it is 1/3 for a large catalogue, and else 1."""

    batches_users = True
    uses_friends = False
    training_only = ("objective",)

    def __init__(self, settings: Settings, graphs: Graphs) -> None:
        settings = settings.model_copy(update=H2OGNN.settled(dict(settings), graphs))
        scale = cast(float, settings.regularisation_scale)
        scaled = {key: scale * getattr(settings, key) for key in _SCALED_KEYS}
        settings = settings.model_copy(update=scaled | {"regularisation_scale": 1.0})
        super().__init__(settings, graphs)
        self.edges = Edges(graphs.interactions)
        hidden_dim = settings.n_heads * settings.head_size
        if not settings.input_smoothing:
            self.user_embedding = nn.Parameter(0.1 * torch.randn(self.user_count, settings.embedding_size))
        self.item_embedding = nn.Parameter(0.1 * torch.randn(self.item_count, settings.embedding_size))
        self.user_projection = nn.Linear(settings.embedding_size, hidden_dim, bias=False)
        self.item_projection = nn.Linear(settings.embedding_size, hidden_dim, bias=False)
        self.attention = HeterophilyAttention(settings.n_heads, settings.head_size, settings.mu)
        self.interests = Interests(hidden_dim, settings.n_interests, settings.rescale_interests)
        self.objective = Objective(settings)
        self._device_cache: dict[tuple[Any, ...], Any] = {}

    def _get_on_device(self, build: Callable[..., CachedValue], *arguments: Any) -> CachedValue:
        """Return `build(device, *arguments)` for the parameters' device. It is built once, at first use."""
        key = build.__name__, self.item_embedding.device, *arguments
        if key not in self._device_cache:
            self._device_cache[key] = build(*key[1:])
        return self._device_cache[key]

    def _build_attention_edges(self, device: torch.device) -> Edges:
        """Return one head's edges for a CPU, where they fit the cache, and otherwise a block per head."""
        if device.type == "cpu":
            return self.edges
        blocks = sp.block_diag([self.graphs.interactions] * self.settings.n_heads, format="csr")
        return move_to_device(Edges(sp.csr_array(blocks)), device)

    def _build_masker(self, device: torch.device, mask_ratio: float) -> InteractionMasker:
        settings = self.settings
        return InteractionMasker(
            self.graphs.interactions,
            mask_ratio,
            settings.exclude_visible,
            settings.softmax_items,
            settings.target_weight_power,
            device,
        )

    def _build_contrast_sampler(self, device: torch.device) -> ContrastSampler:
        """Number the hyperedges: users' items, users' category neighbours, then items' users."""
        graphs, neighbour_count = self.graphs, self.settings.category_neighbours
        category_hyperedges = graphs.get_or_compute(
            ("category_hyperedges", neighbour_count),
            lambda: build_category_hyperedges(graphs, neighbour_count),
        )
        return ContrastSampler(
            [graphs.interactions, category_hyperedges, graphs.interactions.T.tocsr()], device
        )

    def compute_item_inputs(self, edge_mask: Tensor | None = None) -> Tensor:
        """Return the item embeddings, shrunk for items with few unmasked users, which would overfit."""
        if not self.settings.shrinkage:
            return self.item_embedding
        return shrink_embeddings(
            self.item_embedding, self._count_item_users(edge_mask), self.settings.shrinkage
        )

    def _count_item_users(self, edge_mask: Tensor | None = None) -> Tensor:
        return self.edges.compute_column_sums(self.edges.get_unmasked_weights(edge_mask))

    def compute_inputs(self, edge_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return x of every user and item. With smoothing, they are AX and X + input_smoothing * A'AX."""
        items, edges = self.compute_item_inputs(edge_mask), self.edges
        if not self.settings.input_smoothing:
            return self.user_embedding, items
        weights = edges.get_unmasked_weights(edge_mask)
        user_degrees = weights.new_zeros(self.user_count).scatter_add_(0, edges.rows, weights)
        item_degrees = edges.compute_column_sums(weights)
        degrees = user_degrees.index_select(0, edges.rows) * item_degrees.index_select(0, edges.columns)
        weights = degrees.clamp_(min=1).rsqrt_().mul_(weights)
        users = edges.sum_by_row(items, weights)
        return users, items.add(edges.sum_by_column(users, weights), alpha=self.settings.input_smoothing)

    def project(self, edge_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return h of every user and item (Eq. 4)."""
        users, items = (
            dropout(inputs, self.settings.dropout, self.training) for inputs in self.compute_inputs(edge_mask)
        )
        return self.user_projection(users), self.item_projection(items)

    def forward(self, edge_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return h' of every user and item (Eq. 4-9), without the edges where `edge_mask` is true."""
        users, items = self.project(edge_mask)
        edges = self._get_on_device(self._build_attention_edges)
        new_users, new_items = self.attention(edges, users, items, edge_mask)
        return new_users, new_items.add_(items) if self.settings.item_residual else new_items

    def compute_queries(self, users: Tensor) -> Tensor:
        """Return the queries (n, Q, d) for h' of some `users` (Eq. 15). The scorer applies Eq. 16-18."""
        settings, users = self.settings, dropout(users, self.settings.dropout, self.training)
        if temperature := settings.softmax_temperature:
            users = l2_normalize(users)
        queries = self.interests(users) if settings.multi_interest else users[:, None]
        if not (temperature or settings.popularity_weight):
            return queries
        interests, *gates = queries.chunk(2, dim=1)
        if temperature:
            interests = l2_normalize(interests.flatten(0, 1)).view_as(interests)
        if settings.popularity_weight:
            interests = pad(interests, (0, 1), value=settings.popularity_weight * (temperature or 1))
            gates = [pad(gate, (0, 1)) for gate in gates]
        return torch.cat([interests, *gates], dim=1) / (temperature or 1)

    def compute_keys(self, items: Tensor, edge_mask: Tensor | None = None) -> Tensor:
        """Return the vectors that queries score, for h' of all `items`. Any extra column is log counts."""
        keys = l2_normalize(items) if self.settings.softmax_temperature else items
        if not self.settings.popularity_weight:
            return keys
        return torch.cat([keys, self._count_item_users(edge_mask).log1p()[:, None]], dim=1)

    def encode(self) -> Encoded:
        users, items = self()
        scorer_class = GatedInterests if self.settings.multi_interest else Encoded
        return scorer_class(self.compute_queries(users), self.compute_keys(items), is_unseen=self.is_unseen)

    def sample_batch(self, users: Tensor, mask_ratio: float) -> MaskedBatch:
        """Sample `mask_ratio` of the edges of `users` as masked targets, and their negatives."""
        queries_per_user = 2 * self.settings.n_interests if self.settings.multi_interest else 1
        return self._get_on_device(self._build_masker, mask_ratio).sample_batch(users, queries_per_user)

    def sample_contrast_nodes(self, batch: MaskedBatch) -> ContrastNodes:
        """Sample the contrastive pairs. Anchors are the endpoints of `batch`'s target edges."""
        sampler = self._get_on_device(self._build_contrast_sampler)
        edges = batch.sample_target_edges(self.settings.contrast_anchors)
        users, items = self.edges.rows[edges], self.edges.columns[edges]
        # Half of the user anchors use their category hyperedge, and the others that of the masked item.
        category_hyperedges = self.user_count + users
        has_neighbours = sampler.candidate_counts[:, 0][category_hyperedges] > 0
        uses_category = (torch.rand(len(users), device=users.device) < 0.5) & has_neighbours
        hyperedges = torch.where(uses_category, category_hyperedges, 2 * self.user_count + items)
        samples = sampler.sample_nodes(
            torch.cat([users, hyperedges]), torch.cat([items, users]), self.settings.contrast_pairs
        )
        return ContrastNodes(*(tensor.unflatten(0, (2, -1)) for tensor in samples))

    def loss(self, batch: Batch) -> Tensor:
        settings, masked = self.settings, self.sample_batch(batch.users, self.settings.hide_ratio)
        edge_mask = self.edges.build_edge_mask(masked.masked_edges)
        users, items = self(edge_mask)
        queries = self.compute_queries(users.index_select(0, batch.users))
        targets = masked if settings.ranking_targets == "masked" else self.sample_batch(batch.users, 0)
        keys = self.compute_keys(items, edge_mask)
        loss = sampled_softmax_loss(queries, keys, targets, settings.ranking_loss == "binary")
        matrices = self.objective.build_channel_matrices()
        if settings.lambda1 or settings.lambda2:
            sample = self.sample_contrast_nodes(masked)
            item_loss, user_loss = self.objective.contrastive_loss(users, items, matrices, sample)
            loss = loss.add(item_loss, alpha=settings.lambda1).add(user_loss, alpha=settings.lambda2)
        if settings.beta:
            loss = loss.add(self.objective.correlation_loss(users, items, matrices), alpha=settings.beta)
        return loss  # Eq. 14 and 20

    def compute_channels(self) -> list[tuple[Tensor, Tensor]]:
        """Return the (homophily, heterophily) channels of all users, and those of all items."""
        users, items = self()
        return [self.objective.user_channels(users), self.objective.item_channels(items)]

    def newcomer_scores(self, encoded: Encoded, profile: Profile) -> Tensor:
        user = self._compute_messages(encoded, profile).sum(dim=0, keepdim=True)
        return encoded.score_queries(self.compute_queries(user))

    def explain(self, encoded: Encoded, profile: Profile, items: Tensor) -> list[Part]:
        """With the attention, feature weights, norms and gates fixed, a score is linear in the messages."""
        settings, messages = self.settings, self._compute_messages(encoded, profile)
        user, keys = messages.sum(dim=0, keepdim=True), encoded.items[items]
        queries, dim = self.compute_queries(user)[0], user.shape[1]
        names, gates, feature_weights = ["history"], keys.new_ones(len(keys), 1), torch.ones_like(user)
        if settings.multi_interest:
            names = [f"interest {number + 1}" for number in range(settings.n_interests)]
            gates = (keys @ queries[settings.n_interests :].T).softmax(dim=1)
            features = l2_normalize(user) if settings.softmax_temperature else user
            feature_weights = self.interests.scale * self.interests.compute_feature_weights(features)[0]
        if settings.softmax_temperature:
            norms = (feature_weights * user).norm(dim=1, keepdim=True).clamp(min=1e-12)
            feature_weights = feature_weights / (norms * settings.softmax_temperature)
        parts = [
            Part(name, "item", profile.history.indices, gate[:, None] * keys[:, :dim] * weights @ messages.T)
            for name, gate, weights in zip(names, gates.T, feature_weights, strict=True)
        ]
        if settings.popularity_weight:
            parts.append(
                Part("popularity", "item", np.zeros(1, dtype=int), settings.popularity_weight * keys[:, dim:])
            )
        return parts

    def _compute_messages(self, encoded: Encoded, profile: Profile) -> Tensor:
        """Return the terms (history, d) of Eq. 9's sum. The user's input affects only the attention."""
        history = profile.history.indices
        user_inputs, item_inputs = encoded.get_or_compute(self.compute_inputs)
        if self.settings.input_smoothing:
            degrees = len(history) * encoded.get_or_compute(self._count_item_users)[history]
            weights = degrees.clamp(min=1).rsqrt()[:, None]
            user = (weights * encoded.get_or_compute(self.compute_item_inputs)[history]).sum(
                dim=0, keepdim=True
            )
        else:
            user = Edges(profile.identity) @ user_inputs
        user, items = self.user_projection(user), self.item_projection(item_inputs[history])
        edges = Edges(profile.history[:, history])
        head_messages = [
            self.attention.compute_weights(edges, *head)[0][:, None] * head.items[0]
            for head in self.attention.split_heads(user, items)
        ]
        return torch.cat(head_messages, dim=1)

    @cached_property
    def uses_categories(self) -> bool:  # type: ignore[override]
        return self.settings.category_neighbours > 0

    @staticmethod
    def settled(settings: Mapping[str, Any], graphs: Graphs) -> dict[str, Any]:
        """Return values for the settings that are None, by the size of the catalogue."""
        is_large = (get_column_degrees(graphs.interactions) >= _MIN_ITEM_DEGREE).sum() >= _LARGE_ITEM_COUNT
        return {
            key: values[int(is_large)]
            for key, values in _VALUES_BY_SIZE.items()
            if settings.get(key, 0) is None
        }

    @staticmethod
    def memory(settings: Mapping[str, Any], sizes: Sizes) -> MemoryEstimate:
        dim, interest_count = settings["n_heads"] * settings["head_size"], settings["n_interests"]
        contrast_count = bool(settings["lambda1"]) + bool(settings["lambda2"])
        contrast_nodes = contrast_count * settings["contrast_anchors"] * (1 + 2 * settings["contrast_pairs"])
        shared_pairs = settings["share_outsiders"] * settings["contrast_anchors"] ** 2
        return {
            "embedding_size": 6 * (sizes.nodes + 2 * dim) * settings["embedding_size"],
            "n_heads or head_size": (9 * sizes.nodes + 20 * dim) * dim + 6 * sizes.rows * settings["n_heads"],
            "n_interests": settings["multi_interest"] * interest_count * (4 * sizes.users + 8 * dim) * dim,
            "contrast_anchors or contrast_pairs": 10 * (contrast_nodes * dim + contrast_count * shared_pairs),
            DATA_SIZE_LABEL: 14 * sizes.rows,
        }


class HeadGroup(NamedTuple):
    """The inputs of the attention heads that are computed together."""

    users: Tensor  # (heads, users, head_size)
    items: Tensor  # (heads, items, head_size)
    user_side: Tensor  # (heads, 1, head_size): the attention vectors
    item_side: Tensor


class HeterophilyAttention(nn.Module):
    """Eq. 5-9, in both directions. Each head works on a separate slice of the features."""

    def __init__(self, head_count: int, head_size: int, mu: float) -> None:
        super().__init__()
        self.mu = mu
        self.user_side = nn.Parameter(nn.init.xavier_uniform_(torch.empty(head_count, head_size)))
        self.item_side = nn.Parameter(nn.init.xavier_uniform_(torch.empty(head_count, head_size)))

    def forward(
        self, edges: Edges, users: Tensor, items: Tensor, edge_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Aggregate `users` and `items` over `edges`. An edge where `edge_mask` is true has no message.

        If `edges` repeats the graph in several diagonal blocks, that many heads are computed together.
        """
        group_size, new_users, new_items = edges.shape[0] // len(users), [], []
        edge_mask = None if edge_mask is None else edge_mask.repeat(group_size)
        for group in self.split_heads(users, items, group_size):
            user_alphas, item_alphas = self.compute_weights(edges, *group, edge_mask)
            user_sums = edges.sum_by_row(group.items.flatten(0, 1), user_alphas)  # Eq. 9
            item_sums = edges.sum_by_column(group.users.flatten(0, 1), item_alphas)
            new_users.append(user_sums.view_as(group.users).transpose(0, 1))
            new_items.append(item_sums.view_as(group.items).transpose(0, 1))
        return torch.cat(new_users, dim=1).flatten(1), torch.cat(new_items, dim=1).flatten(1)

    def split_heads(self, users: Tensor, items: Tensor, group_size: int = 1) -> list[HeadGroup]:
        """Split the columns of `users` and `items` into groups of `group_size` heads."""
        shape = self.user_side.shape
        tensors = (
            users.unflatten(1, shape),
            items.unflatten(1, shape),
            self.user_side[None],
            self.item_side[None],
        )
        groups = zip(*(tensor.split(group_size, dim=1) for tensor in tensors), strict=True)
        return [HeadGroup(*(tensor.transpose(0, 1).contiguous() for tensor in group)) for group in groups]

    def compute_weights(
        self,
        edges: Edges,
        users: Tensor,
        items: Tensor,
        user_side: Tensor,
        item_side: Tensor,
        edge_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return a HeadGroup's alpha for each edge, normalised per user and normalised per item."""
        items = items.flatten(0, 1)
        products = [edges.dot((users * side).flatten(0, 1), items) for side in (user_side, item_side)]
        logits = leaky_relu(torch.stack(products), NEGATIVE_SLOPE)  # Eq. 5
        if self.mu:
            cosine = edges.dot(l2_normalize(users.flatten(0, 1)), l2_normalize(items))
            logits = logits * torch.rsub(cosine, 1 + self.mu, alpha=self.mu)  # Eq. 6-7: 1 + mu (1 - cos)
        if edge_mask is not None:
            # A masked edge's alpha and gradient are exactly 0, so autograd need not track the write.
            logits.data.masked_fill_(edge_mask, -torch.inf)
        centres = torch.cat([edges.rows, edges.columns + edges.shape[0]])
        user_alphas, item_alphas = segment_softmax(logits.flatten(), centres, sum(edges.shape)).chunk(
            2
        )  # Eq. 8
        return user_alphas, item_alphas


class Channels(nn.Module):
    """Eq. 10: splits a vector into a homophily and a heterophily component, which sum to it.

    The split is linear within each head, so it commutes with that head's aggregation: splitting
    afterwards equals aggregating two channels under shared attention, and costs nothing per edge.
    """

    def __init__(self, head_count: int, head_size: int) -> None:
        super().__init__()
        noise = torch.randn(head_count, head_size, head_size) / head_size**0.5
        self.to_homophily = nn.Parameter((torch.eye(head_size) + noise) / 2)

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        homophily, heterophily = (vectors @ build_channel_matrix(self.to_homophily)).chunk(2, dim=-1)
        return homophily, heterophily


def build_channel_matrix(blocks: Tensor) -> Tensor:
    """Map `to_homophily` blocks (..., heads, s, s) to (..., d, 2d): their block diagonal M, beside I - M."""
    matrix = blocks.movedim(-3, -1).diag_embed(dim1=-4, dim2=-2).flatten(-4, -3).flatten(-2)
    return torch.cat([matrix, torch.eye(matrix.shape[-1], device=blocks.device) - matrix], dim=-1)


class Interests(nn.Module):
    """Eq. 15, and the user-side factor of Eq. 16."""

    def __init__(self, hidden_dim: int, interest_count: int, rescale: bool) -> None:
        super().__init__()
        self.scale = hidden_dim if rescale else 1
        self.feature_logits = nn.Linear(hidden_dim, interest_count * hidden_dim, bias=False)
        self.gate = nn.Linear(hidden_dim, hidden_dim, bias=False)

    def forward(self, users: Tensor) -> Tensor:
        """Return (n, 2K, d) for `users` (n, d): the K interests, then their K gate queries."""
        interests = self.compute_feature_weights(users) * (self.scale * users[:, None])
        return torch.cat([interests, self.gate(interests)], dim=1)

    def compute_feature_weights(self, users: Tensor) -> Tensor:
        """Return each interest's softmax (n, K, d) over the features of `users` (n, d)."""
        return self.feature_logits(users).unflatten(1, (-1, users.shape[1])).softmax(dim=2)


class Objective(nn.Module):
    """The contrastive and correlation losses (Eq. 10-13). Inference needs none of their parameters."""

    def __init__(self, settings: H2OGNN.Settings) -> None:
        super().__init__()
        self.settings = settings
        dim = settings.n_heads * settings.head_size
        self.user_channels = Channels(settings.n_heads, settings.head_size)
        self.item_channels = Channels(settings.n_heads, settings.head_size)
        mlp = [nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim)] if settings.contrast_mlp else []
        self.theta = nn.Sequential(*mlp)

    def build_channel_matrices(self) -> Tensor:
        """Return (2, d, 2d): the matrices that map items, and then users, to both of their channels."""
        return build_channel_matrix(
            torch.stack([self.item_channels.to_homophily, self.user_channels.to_homophily])
        )

    def contrastive_loss(
        self, users: Tensor, items: Tensor, matrices: Tensor, sample: ContrastNodes
    ) -> Tensor:
        """Return Eq. 12-13 for the item and the user hypergraph, as the mean over their usable anchors.

        Pairs inside a hyperedge are homophily's positives, and heterophily's negatives.
        """
        item_nodes, user_nodes = sample.nodes.flatten(1)
        channels = (
            torch.stack([items.index_select(0, item_nodes), users.index_select(0, user_nodes)]) @ matrices
        )
        vectors = l2_normalize(self.theta(channels.view(-1, users.shape[1])))
        vectors = vectors.view(*sample.nodes.shape, 2, -1).movedim(
            3, 1
        )  # (hypergraph, channel, anchor, node, d)
        pair_count = sample.nodes.shape[2] // 2
        anchors, members, non_members = vectors.split([1, pair_count, pair_count], dim=3)
        anchors = anchors / self.settings.tau
        inside = (anchors * members).sum(dim=4)
        if self.settings.share_outsiders:  # Each anchor is paired with one non-member of every anchor.
            outside = anchors.squeeze(3) @ non_members[:, :, :, -1].mT
        else:
            outside = (anchors * non_members).sum(dim=4)
        (homophily_inside, heterophily_inside), (homophily_outside, heterophily_outside) = (
            inside.unbind(1),
            outside.unbind(1),
        )
        losses = info_nce_loss(homophily_inside, homophily_outside) + info_nce_loss(
            heterophily_outside, heterophily_inside
        )
        return (losses * sample.is_usable).sum(dim=1) / sample.is_usable.sum(dim=1).clamp(min=1)

    def correlation_loss(self, users: Tensor, items: Tensor, matrices: Tensor) -> Tensor:
        """Eq. 11, over every node except the padding."""

        def correlate_channels(vectors: Tensor, matrix: Tensor) -> Tensor:
            return apply_row_wise(
                lambda rows: compute_correlation((rows @ matrix).unflatten(1, (2, -1))),
                vectors,
                parameters=[matrix],
                elements_per_row=vectors.shape[1],
            )[1:]

        terms = torch.cat([*map(correlate_channels, (items, users), matrices)]).abs()
        return terms.mean() if self.settings.correlation_reduction == "mean" else terms.sum()

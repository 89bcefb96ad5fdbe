"""Ranking and contrastive losses, as functions of tensors."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, logsigmoid, softplus

from recbole_h2o.ops.chunks import get_chunk_size
from recbole_h2o.ops.dense import compute_inner_products
from recbole_h2o.ops.masking import MaskedBatch, SoftmaxChunk
from recbole_h2o.ops.scoring import mix_interests, score_all_items

# Replaces -inf, so that gradients stay finite, even where padding adds it many times.
_EXCLUDED_SCORE = -1e20


def bpr(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    """Return the mean Bayesian personalised ranking loss, -log sigmoid(positive - negative)."""
    return -logsigmoid(positive_scores - negative_scores).mean()


def compute_correlation(pairs: Tensor) -> Tensor:
    """Return Pearson's r of each pair of vectors, or 0 if one is constant. Shapes: (n, 2, d) -> (n,)."""
    first, second = layer_norm(pairs, pairs.shape[2:], eps=1e-20).unbind(1)
    return (first * second).sum(dim=1) / pairs.shape[2]


def compute_absolute_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return |Pearson's r| of each pair of rows. Shapes: (n, d), (n, d) -> (n,)."""
    return compute_correlation(torch.stack([first, second], dim=1)).abs()


def info_nce_loss(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return the mean InfoNCE loss (...) of the logits `positives` (..., p) against `negatives` (..., m)."""
    return softplus(negatives.logsumexp(dim=-1, keepdim=True) - positives).mean(dim=-1)


@dataclass(frozen=True)
class AdditiveScoreTerm:
    """A fixed feature of (user, item) pairs that is added to the scores, times a learned weight per user."""

    user_weights: Tensor  # (batch users, 1)
    compute_feature: Callable[[int], tuple[Tensor, Tensor]]  # chunk index -> (users, negatives), (targets,)
    auxiliary_loss_weight: float  # of a second loss, on the scores without this term


def sampled_softmax_loss(
    queries: Tensor,
    items: Tensor,
    batch: MaskedBatch,
    binary: bool = False,
    additive_term: AdditiveScoreTerm | None = None,
) -> Tensor:
    """Return the weighted mean over targets of -log softmax(target), among the user's targets and negatives.

    queries: (batch users, Q, d). items: (items, d).
    binary: also add -log(1 - p) for every other item, as in H2O GNN's Eq. 19.
    """
    is_sampled = batch.negative_log_q is not None
    # Without sampling every target is among the negatives, so it needs no embedding of its own.
    indices = [batch.negatives] + [chunk.targets[: None if is_sampled else 0] for chunk in batch.chunks]
    embeddings = items.index_select(0, torch.cat(indices))
    negative_embeddings, *target_embeddings = embeddings.split([*map(len, indices)])

    def compute_chunk_loss(
        chunk_index: int, queries: Tensor, negatives: Tensor, targets: Tensor, *term_weights: Tensor
    ) -> Tensor:
        chunk, scores = batch.chunks[chunk_index], score_all_items(queries, negatives)
        if is_sampled:
            products = (queries.index_select(0, chunk.target_users) * targets[:, None]).sum(dim=2)
            target_scores = mix_interests(products)
        else:
            target_scores = scores.flatten().index_select(
                0, chunk.target_users * len(negatives) + chunk.targets - 1
            )
        target_scores = target_scores.masked_fill(chunk.target_weights == 0, _EXCLUDED_SCORE)
        # An excluded item's probability and gradient are exactly 0, so autograd need not track the write.
        exclusion_weights = chunk.exclusion_weights.to(scores.dtype)
        scores.data.view(-1).index_add_(0, chunk.excluded_indices, exclusion_weights, alpha=_EXCLUDED_SCORE)
        compute_loss = partial(_cross_entropy_loss, chunk=chunk, log_q=batch.negative_log_q, binary=binary)
        if additive_term is None:
            return compute_loss(scores, target_scores)
        auxiliary_weight = additive_term.auxiliary_loss_weight
        auxiliary_loss = auxiliary_weight * compute_loss(scores, target_scores) if auxiliary_weight else 0
        (weights,), (negative_feature, target_feature) = (
            term_weights,
            additive_term.compute_feature(chunk_index),
        )
        target_scores = target_scores + target_feature * weights[:, 0].index_select(0, chunk.target_users)
        return compute_loss(torch.addcmul(scores, negative_feature, weights), target_scores) + auxiliary_loss

    chunk_size = batch.chunks[0].users.stop
    chunked_inputs = [
        queries.split(chunk_size),
        [negative_embeddings] * len(batch.chunks),
        target_embeddings,
    ]
    chunked_inputs += [additive_term.user_weights.split(chunk_size)] if additive_term else []
    apply: Callable[..., Tensor] = _EagerGradient.apply if len(batch.chunks) > 1 else operator.call
    losses = [
        apply(partial(compute_chunk_loss, chunk_index), *inputs)
        for chunk_index, inputs in enumerate(zip(*chunked_inputs, strict=True))
    ]
    return sum(losses[1:], losses[0])


def _cross_entropy_loss(
    negative_scores: Tensor, target_scores: Tensor, chunk: SoftmaxChunk, log_q: Tensor | None, binary: bool
) -> Tensor:
    """Return the weighted sum of one chunk's losses. Shapes: (users, negatives) and (targets,)."""
    users, weights = chunk.target_users, chunk.target_weights
    corrected_scores = negative_scores if log_q is None else negative_scores - log_q
    log_partition = _LogPartition.apply(corrected_scores, target_scores, users)
    target_losses = log_partition.index_select(0, users) - target_scores
    if not binary:
        return (weights * target_losses).sum()
    log_p = -target_losses
    negative_terms = _log1mexp(negative_scores - log_partition[:, None]) * (
        1 if log_q is None else (-log_q).exp()
    )
    user_terms = negative_terms.sum(dim=1).index_add(0, users, _log1mexp(log_p))
    return -(weights * (log_p - _log1mexp(log_p) + user_terms.index_select(0, users))).sum()


def _log1mexp(log_p: Tensor) -> Tensor:
    """Return log(1 - p), with p clamped below 1."""
    return torch.log1p(-log_p.exp().clamp(max=1 - 1e-6))


class _LogPartition(torch.autograd.Function):
    """Each user's logsumexp over negatives and targets. torch.logsumexp and its gradient take 7 passes."""

    @staticmethod
    def forward(ctx: Any, negative_scores: Tensor, target_scores: Tensor, target_users: Tensor) -> Tensor:
        probabilities = negative_scores.softmax(dim=1)
        negative_log_mass = negative_scores.amax(dim=1) - probabilities.amax(dim=1).log_()
        maxima = negative_log_mass.scatter_reduce(0, target_users, target_scores, "amax")
        negative_mass = negative_log_mass.sub_(maxima).exp_()
        target_masses = (target_scores - maxima.index_select(0, target_users)).exp_()
        mass = negative_mass.index_add(0, target_users, target_masses)
        ctx.save_for_backward(probabilities, negative_mass, target_masses, mass, target_users)
        return maxima.add_(mass.log())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        probabilities, negative_mass, target_masses, mass, target_users = ctx.saved_tensors
        scales = grad / mass
        negative_grad = probabilities * (scales * negative_mass)[:, None]
        return negative_grad, target_masses * scales.index_select(0, target_users), None


class _EagerGradient(torch.autograd.Function):
    """Differentiates a scalar function in the forward pass, so that its temporaries are freed immediately."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            value = function(*leaves)
        ctx.save_for_backward(*torch.autograd.grad(value, leaves, materialize_grads=True))
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad * saved for saved in ctx.saved_tensors)


def compute_weighted_logsumexp(weights: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Return sum_i weights[i] * log sum_j exp(queries[i] . keys[j]), with no (queries, keys) temporary."""
    return _WeightedLogSumExp.apply(weights, queries, keys)


class _WeightedLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        total, query_grads, keys_grad = queries.new_zeros(()), [], keys.new_zeros(keys.shape[::-1])
        chunk_size = get_chunk_size(keys.device, len(keys), min_size=128)
        chunks = zip(weights[:, None].split(chunk_size), queries.split(chunk_size), strict=True)
        for chunk_weights, chunk_queries in chunks:
            # In base 2, because exp2 is faster than exp on a CPU.
            terms = compute_inner_products(chunk_queries / math.log(2), keys)
            maxima = terms.amax(dim=1, keepdim=True)
            sums = terms.sub_(maxima).exp2_().sum(dim=1, keepdim=True)
            total += (chunk_weights * (maxima * math.log(2) + sums.log())).sum()
            scales = chunk_weights / sums
            query_grads.append(compute_inner_products(terms, keys.T) * scales)
            keys_grad += compute_inner_products((chunk_queries * scales).T, terms.T)
        ctx.save_for_backward(torch.cat(query_grads), keys_grad.T.contiguous())
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad * saved for saved in ctx.saved_tensors)

"""Reference implementations of the papers' equations, one node and one edge at a time."""

import numpy as np
import torch


def leaky_relu(value):
    return torch.where(value > 0, value, 0.2 * value)


def cosine(first, second):
    """It is 0 for a zero vector, which a node with no unmasked edge has."""
    return first @ second / ((first.norm() * second.norm()) or 1)


def softmax(values):
    return values.exp() / values.exp().sum()


def attend(pairs, centres, members, attention_vectors, mu, message=lambda head, vector: vector):
    """H2O GNN's Eq. 5-9. Row c of the dense `pairs` is the hyperedge around centre c."""
    heads, size = attention_vectors.shape
    outputs = centres.new_zeros(len(centres), heads, size)
    for centre, row in enumerate(pairs):
        for head in range(heads if row.any() else 0):
            centre_vector = centres[centre].view(heads, size)[head]
            others = [members[member].view(heads, size)[head] for member in np.flatnonzero(row)]
            logits = [
                leaky_relu((centre_vector * other) @ attention_vectors[head])
                * (1 + mu * (1 - cosine(centre_vector, other)))
                for other in others
            ]
            alphas = softmax(torch.stack(logits))
            outputs[centre, head] = sum(
                a * message(head, other) for a, other in zip(alphas, others, strict=True)
            )
    return outputs.flatten(1)


def attend_both_sides(layer, pairs, users, items, mu):
    return attend(pairs, users, items, layer.user_side, mu), attend(
        pairs.T, items, users, layer.item_side, mu
    )


def split_channels(layer, vector):
    """H2O GNN's Eq. 10."""
    matrices = layer.to_homophily
    heads = zip(vector.chunk(len(matrices)), matrices, strict=True)
    homophily = torch.cat([head @ matrix for head, matrix in heads])
    return homophily, vector - homophily


def absolute_correlation(first, second):
    """One term of H2O GNN's Eq. 11. A node with no edges has no variance, and counts as 0."""
    return torch.corrcoef(torch.stack([first, second]))[0, 1].abs() if first.any() else first.new_zeros(())


def info_nce(positives, negatives, tau):
    negative_mass = sum((negative / tau).exp() for negative in negatives)
    return sum(
        -((positive / tau).exp() / ((positive / tau).exp() + negative_mass)).log() for positive in positives
    ) / len(positives)


def contrastive_loss(theta, layer, vectors, nodes, is_usable, tau, share_outsiders):
    """H2O GNN's Eq. 12 and 13. A row of `nodes` is an anchor, n members, then n non-members."""
    total = 0
    for row in nodes[is_usable]:
        for channel in (0, 1):
            anchor, *others = (theta(split_channels(layer, vectors[node])[channel]) for node in row)
            similarities = [cosine(anchor, other) for other in others]
            inside, outside = similarities[: len(others) // 2], similarities[len(others) // 2 :]
            if share_outsiders:
                outside = [
                    cosine(anchor, theta(split_channels(layer, vectors[n])[channel])) for n in nodes[:, -1]
                ]
            total += info_nce(outside, inside, tau) if channel else info_nce(inside, outside, tau)
    return total / is_usable.sum()


def score_interests(layer, user, items, rescale, temperature=0):
    """H2O GNN's Eq. 15-17, and the inner products of 18."""
    dim = len(user)
    matrices, gate = layer.feature_logits.weight.split(dim), layer.gate.weight.T
    interests = torch.stack([softmax(matrix @ user) * user for matrix in matrices]) * (dim if rescale else 1)
    gate_queries = interests @ gate
    if temperature:
        interests, gate_queries = (
            interests / interests.norm(dim=1, keepdim=True).clamp(min=1e-12) / temperature,
            gate_queries / temperature,
        )
    return torch.stack([softmax(gate_queries @ item) @ interests @ item for item in items])


def cross_entropy(scores, targets, candidates, user_weights, binary):
    """H2O GNN's Eq. 18 and 19, as a weighted mean over targets. All but the weights are users x items."""
    total = weight_sum = 0
    for user, target in zip(*np.nonzero(targets), strict=True):
        items = np.flatnonzero(candidates[user])
        probabilities, is_target = softmax(scores[user, items]), torch.tensor(items == target)
        loss = -probabilities[is_target].log().sum() - (
            (1 - probabilities[~is_target]).log().sum() if binary else 0
        )
        total, weight_sum = total + user_weights[user] * loss, weight_sum + user_weights[user]
    return total / weight_sum


def compute_message(encoder, target, source):
    """CoHet4Rec's Eq. 4 and 5."""
    hidden = leaky_relu(encoder.linear2.weight @ target + encoder.linear2.bias)
    return (encoder.linear1.weight @ hidden).reshape(len(target), len(target)) @ source


def layer_norm(norm, vector):
    return norm.weight * (vector - vector.mean()) / (vector.var(correction=0) + 1e-5).sqrt() + norm.bias


def apply_cohet_layer(layer, adjacency, nodes, settings):
    """CoHet4Rec's Eq. 6 and 7."""

    def message(encoder, target, source):
        return compute_message(encoder, target, source) if settings.use_attention else source

    outputs = []
    for node, row in zip(nodes, adjacency, strict=True):
        messages = [message(layer.neighbour_attention, node, nodes[source]) for source in np.flatnonzero(row)]
        output = sum(messages) / len(messages) if messages else torch.zeros_like(node)
        if settings.use_layer_norm:
            output = layer_norm(layer.norm, output)
        if settings.use_self_loop:
            output = output + message(layer.self_attention, node, node)
        outputs.append(leaky_relu(output))
    return torch.stack(outputs)


def compute_cohet_outputs(network, adjacency, settings):
    """CoHet4Rec's Eq. 8."""
    states = [network.embedding]
    for layer in network.layers:
        states.append(apply_cohet_layer(layer, adjacency, states[-1], settings))
    outputs = torch.cat(states, dim=1) if settings.concat_layers else states[-1]
    return (
        torch.stack([layer_norm(network.norm, row) for row in outputs])
        if settings.use_output_norm
        else outputs
    )

"""The fast SASRec against RecBole's class, with the same weights."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender import SASRec as UpstreamSASRec
from run_helpers import configure_model
from torch.testing import assert_close
from walk_helpers import convert_walks, make_walks

from recbole_h2o.data.sequences import Sequences
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.models.sasrec import split_into_windows
from recbole_h2o.ops.scoring import UNSEEN_SCORE


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    convert_walks(make_walks(), "walks", directory := tmp_path_factory.mktemp("walks"))
    return str(directory)


def map_weights(upstream, select):
    """Return `select` of each of the upstream parameters, under the fast model's names."""
    modules = {
        "item_embedding": [upstream.item_embedding],
        "position_embedding": [upstream.position_embedding],
        "input_norm": [upstream.LayerNorm],
    }
    for index, layer in enumerate(upstream.trm_encoder.layer):
        attention, feed_forward = layer.multi_head_attention, layer.feed_forward
        modules |= {
            f"layers.{index}.query_key_value": [attention.query, attention.key, attention.value],
            f"layers.{index}.attention_output": [attention.dense],
            f"layers.{index}.attention_norm": [attention.LayerNorm],
            f"layers.{index}.feed_forward.0": [feed_forward.dense_1],
            f"layers.{index}.feed_forward.2": [feed_forward.dense_2],
            f"layers.{index}.output_norm": [feed_forward.LayerNorm],
        }
    return {
        f"{prefix}.{name}": torch.cat([select(getattr(source, name)) for source in sources])
        for prefix, sources in modules.items()
        for name, _ in sources[0].named_parameters()
    }


def build_models(data_path, **settings):
    config = configure_model("SASRec", "walks", data_path=data_path, hidden_size=8, inner_size=12, **settings)
    dataset = GraphDataset(config).build()[0]
    torch.manual_seed(0)
    upstream, network = UpstreamSASRec(config, dataset), config.model_class(config, dataset).network
    for parameter in upstream.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    network.load_state_dict(map_weights(upstream, torch.Tensor.detach))
    return network.eval(), upstream.eval(), dataset


@pytest.mark.parametrize("activation", ["gelu", "relu", "swish", "tanh", "sigmoid"])
def test_scores_equal_upstream_scores(data_path, activation):
    network, upstream, _ = build_models(data_path, hidden_act=activation, MAX_ITEM_LIST_LENGTH=6)
    histories = [history[-6:] for history in network.graphs.sequences.to_lists()[1:]]
    inputs = {
        "item_id_list": torch.tensor([history + [0] * (6 - len(history)) for history in histories]),
        "item_length": torch.tensor([*map(len, histories)]),
    }
    expected = upstream.full_sort_predict(Interaction(inputs)).masked_fill(network.is_unseen, UNSEEN_SCORE)
    assert network.graphs.sequences.lengths.max() > 6
    assert_close(network.encode().scores(torch.arange(1, network.user_count)), expected)


def test_one_pass_has_the_loss_and_gradients_of_all_prefixes(data_path):
    network, upstream, dataset = build_models(data_path, MAX_ITEM_LIST_LENGTH=12)
    (batch,) = network.iter_batches(len(dataset), np.random.default_rng(0))
    loss, expected = network.loss(batch), upstream.calculate_loss(dataset.inter_feat)
    (loss + expected).backward()
    assert_close(loss, expected)
    gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
    assert_close(gradients, map_weights(upstream, lambda parameter: parameter.grad))


def test_the_batch_size_counts_targets(data_path):
    network, _, dataset = build_models(data_path, MAX_ITEM_LIST_LENGTH=4)
    sizes = [len(targets) for _, targets in network.iter_batches(50, np.random.default_rng(0))]
    assert sum(sizes) == len(dataset) and len(sizes) == -(-len(dataset) // 50)
    assert max(sizes) < 50 + 4


@given(st.lists(st.integers(0, 20), min_size=1), st.integers(1, 7), st.integers(0, 99))
def test_windows_cover_each_transition_once(lengths, max_length, seed):
    lists = [list(range(100 * row, 100 * row + length)) for row, length in enumerate(lengths)]
    inputs, targets = split_into_windows(Sequences.from_lists(lists), max_length, np.random.default_rng(seed))
    transitions = Counter(zip(inputs.items.tolist(), targets.items.tolist(), strict=True))
    assert transitions == Counter(pair for items in lists for pair in pairwise(items))
    windows = inputs.to_lists()
    assert all(
        0 < len(window) <= max_length and window[-1] - window[0] == len(window) - 1 for window in windows
    )
    assert all(items[:-1] in windows for items in lists if 1 < len(items) <= max_length + 1)


def test_untrained_items_of_a_history_are_skipped(data_path):
    network, _, _ = build_models(data_path)
    scores = network.encode().score_sequences(Sequences.from_lists([[3, 4], [3, 0, 4, 0], [0], []]))
    assert_close(scores[1], scores[0])
    assert scores[0].any() and not scores[2:].any()

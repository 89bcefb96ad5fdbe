"""H2OPlus for the next item: its features against their equations, its folds, and serving."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from model_helpers import make_graphs, make_settings, set_seed
from numpy.testing import assert_allclose
from run_helpers import have_equal_weights, run_model
from sequence_helpers import LEAVE_ONE_OUT, convert_histories, make_histories
from simulated_gpu import HostRandomMode

import recbole_h2o
from recbole_h2o.convert import convert_frames
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import CATEGORIES
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.models.h2oplus import H2OPlus
from recbole_h2o.models.h2oplus.folds import iter_next_item_folds
from recbole_h2o.models.h2oplus.pipeline import FeaturePipeline, fit_sources
from recbole_h2o.models.h2oplus.sources.sequence_base import build_ordered_histories

USER_COUNT, ITEM_COUNT, CPU = 40, 50, torch.device("cpu")
RNG = np.random.RandomState(0)
# The padding user, a user with one item, and sequences in which an item can repeat.
LISTS = [[], [7], *(RNG.randint(1, ITEM_COUNT, RNG.randint(3, 14)).tolist() for _ in range(USER_COUNT - 2))]
SETTINGS = {"candidates": 20, "ranker_lists": 60, "ranker_passes": 1}
RUN_SETTINGS = SETTINGS | {"data_path": "dataset", "topk": [1], "valid_metric": "Hit@1"}


def build_graphs(lists=LISTS, events_per_position=1):
    sequences, pairs = Sequences.from_lists(lists), np.zeros((USER_COUNT, ITEM_COUNT), bool)
    pairs[sequences.rows, sequences.items] = True
    positions = 1 + (sequences.lengths[sequences.rows] - 1 - sequences.ages) // events_per_position
    table = EventTable.from_columns(sequences.rows, sequences.items, positions=positions)
    return replace(make_graphs(pairs), event_table=table)


def build_decayed_histories(decay):
    histories = np.zeros((USER_COUNT, ITEM_COUNT))
    for user, items in enumerate(LISTS):
        for index, item in enumerate(items):
            histories[user, item] = decay ** (len(items) - 1 - index)
    return histories


def count_transitions():
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for items in LISTS:
        for index, item in enumerate(items):
            for distance, successor in enumerate(items[index + 1 : index + 9]):
                counts[item, successor] += (item != successor) * 0.7**distance
    totals = (counts + counts.T).sum(axis=0) + 3
    return counts / np.sqrt(np.outer(totals, totals))


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)


def compute_features(source_name, device=CPU):
    """Return the fitted tensors, every user's candidates, and one source's features."""
    set_seed()
    graphs, settings = build_graphs(), make_settings("H2OPlus", **SETTINGS)
    pipeline = FeaturePipeline(graphs, settings, fitted := fit_sources(graphs, settings, device))
    users = pipeline.build_user_batch(build_ordered_histories(graphs.sequences, ITEM_COUNT), graphs.friends)
    candidates = pipeline.select_candidates(users)
    (source,) = (source for source in pipeline.sources if source.name == source_name)
    return fitted, candidates.items, source.compute_features(users, candidates)


def assert_matches(features, expected, items):
    expected = np.take_along_axis(expected, items, axis=1)[items > 0]
    assert expected.any()
    assert_allclose(features[items > 0], expected, rtol=1e-3, atol=1e-5)


def fit_model(graphs, **overrides):
    set_seed()
    model = H2OPlus(make_settings("H2OPlus", **SETTINGS | overrides), graphs)
    model.set_fitted(model.fit())
    return model.eval()


def test_transition_features_match_their_equations():
    _, items, features = compute_features("transitions")
    forward = count_transitions()
    seeds = build_decayed_histories(0.6) @ (forward + 0.5 * forward.T)
    for name, matrix in {"forward": forward, "backward": forward.T}.items():
        assert_matches(features.pair[f"{name} second hop"], seeds @ matrix, items)
        for decay in (0.0, 0.6, 0.93):
            assert_matches(features.pair[f"{name} {decay}"], build_decayed_histories(decay) @ matrix, items)


def test_spectrum_features_are_cosines_to_the_history_and_its_neighbours():
    fitted, items, features = compute_features("transition spectrum")
    vectors, forward = fitted["transitions.vectors"].numpy(), count_transitions()
    query_vectors = [vectors, normalize_rows(forward @ vectors), normalize_rows(forward.T @ vectors)]
    queries = [build_decayed_histories(decay) @ rows for decay in (0, 0.6, 0.93) for rows in query_vectors]
    for values, query in zip(features.trend, queries, strict=True):
        assert_matches(values, normalize_rows(query) @ vectors.T, items)


def test_category_features_are_cosines_of_inverse_document_frequencies():
    _, items, features = compute_features("latest categories")
    categories = build_graphs().categories.toarray()
    vectors = normalize_rows(categories * np.log(ITEM_COUNT / categories.sum(axis=0).clip(min=1)))
    for values, decay in zip(features.trend, (0, 0.6, 0.93), strict=True):
        assert_matches(values, normalize_rows(build_decayed_histories(decay) @ vectors) @ vectors.T, items)


def test_features_agree_between_devices(gpu):
    with HostRandomMode():
        on_gpu, on_cpu = (compute_features("transition spectrum", device)[2].trend for device in (gpu, CPU))
    assert_allclose(on_gpu, on_cpu, atol=1e-3)


@pytest.mark.parametrize("events_per_position", [1, 3])
@pytest.mark.parametrize("query_count", [5, 30, 1000])
def test_folds_hold_prefixes_and_lack_their_targets(query_count, events_per_position):
    graphs = build_graphs([list(dict.fromkeys(items)) for items in LISTS], events_per_position)
    lists, ages = graphs.sequences.to_lists(), []
    for fold in iter_next_item_folds(graphs, query_count):
        fold_lists, histories = fold.graphs.sequences.to_lists(), fold.histories.toarray()
        for row, user in enumerate(fold.users[1:], start=1):
            index = lists[user].index(*fold.targets[[row]].indices)
            assert (
                np.argsort(histories[row])[-np.count_nonzero(histories[row]) :].tolist()
                == lists[user][:index]
            )
            assert set(fold_lists[user]) == set(fold.graphs.interactions[[user]].indices)
            assert set(fold_lists[user]) <= set(lists[user][:index])
            ages.append(len(lists[user]) - 1 - index)
        assert all(fold_lists[user] == lists[user] for user in set(range(USER_COUNT)) - set(fold.users))
    all_ages = sorted(age for items in lists for age in range(len(items) - 1))
    assert sorted(ages) == all_ages[: 3 * query_count]


def test_permuting_ids_changes_no_candidate_and_no_feature(monkeypatch):
    """The ranker sees only features. Random draws follow their users and items, as another seed's might."""
    graphs, settings, randn = build_graphs(), make_settings("H2OPlus", **SETTINGS), torch.randn

    def compute_item_features(user_order, item_order):
        new_items = np.argsort(item_order)
        categories = replace(graphs.relations[CATEGORIES], members=graphs.categories[item_order])
        permuted = replace(
            build_graphs([new_items[LISTS[user]].tolist() for user in user_order]),
            links=graphs.links[user_order][:, user_order],
            relations={CATEGORIES: categories},
        )
        set_seed()
        monkeypatch.setattr(torch, "randn", lambda *size: randn(size)[item_order])
        pipeline = FeaturePipeline(permuted, settings, fit_sources(permuted, settings, CPU))
        histories = build_ordered_histories(permuted.sequences, ITEM_COUNT)
        batch = pipeline.build_candidate_batch(histories, permuted.friends)
        features = np.zeros((USER_COUNT, ITEM_COUNT, batch.features.shape[2]))
        features[user_order[:, None], item_order[batch.items.numpy()]] = batch.features.numpy()
        return features[:, 1:]

    rng, counts = np.random.RandomState(1), (USER_COUNT, ITEM_COUNT)
    expected = compute_item_features(*map(np.arange, counts))
    actual = compute_item_features(*(np.r_[0, 1 + rng.permutation(count - 1)] for count in counts))
    assert expected.any(axis=2).sum() > USER_COUNT * 10
    assert_allclose(actual, expected, atol=1e-3)


def test_order_is_ignored_without_use_transitions():
    ordered = build_graphs()
    unordered = replace(ordered, event_table=None, _cache={})
    models = (
        fit_model(ordered, use_transitions=False, embeddings_below=0),
        fit_model(unordered, embeddings_below=0),
    )
    assert torch.equal(*(model.encode().scores(torch.arange(USER_COUNT)) for model in models))
    assert not any(model.uses_sequences for model in models)


def test_users_with_one_item_each_give_finite_scores():
    model = fit_model(build_graphs([items[:1] for items in LISTS]))
    assert model.encode().scores(torch.arange(USER_COUNT)).isfinite().all()


def test_held_out_items_change_no_weight():
    histories = make_histories()
    convert_histories(histories)
    convert_histories({user: items[:-2] + items[:-3:-1] for user, items in histories.items()}, "swapped")
    results = [run_model("H2OPlus", dataset, **RUN_SETTINGS) for dataset in ("cycle", "swapped")]
    assert have_equal_weights(*results)
    assert results[0].test_result["hit@1"] == 1  # Only the validation item identifies the test item.

    # A served history ends with two items that are not in the training data.
    rows = recbole_h2o.load(results[0].run_dir).recommend(["3", "4"], k=5, explain=True)
    groups = rows.groupby(["user_id", "item_id"])
    assert_allclose(groups["contribution"].sum(), groups["score"].first(), rtol=1e-4, atol=1e-5)
    assert histories["3"][-1] in rows.query("user_id == '3' and source == 'similar items'")["via"].tolist()


def test_bundle_reads_ordered_requests_and_explains_them_after_a_refresh():
    histories = make_histories()
    successors = {items[0]: items[1] for items in histories.values()}
    # Each user starts in another part of the cycle, so that only the last item identifies the next one.
    starts = [items[:2] for items in histories.values()]
    starts = [starts[(index + 12 + index % 13) % len(starts)] for index in range(len(starts))]
    rows = [(user, item) for user, items in histories.items() for item in starts[int(user)] + items]
    frame = pd.DataFrame(rows, columns=["user", "item"])
    convert_frames(frame, "cycle", "dataset", options=LEAVE_ONE_OUT)
    recbole_h2o.load(run_model("H2OPlus", "cycle", **RUN_SETTINGS | {"ranker_lists": 120}).run_dir).export(
        "bundle"
    )
    first, second = histories["24"][0], histories["11"][0]
    frame.loc[len(frame)] = ("3", second)
    recbole_h2o.refresh("bundle", orders=frame)
    recommender = recbole_h2o.load("bundle")

    def get_top_item(*users, **request):
        return recommender.recommend(*users, k=1, **request)["item_id"].item()

    assert get_top_item("4") == successors[histories["4"][-1]]
    assert get_top_item("3") == get_top_item(history=[first, second]) == successors[second]
    assert get_top_item(history=[second, first]) == get_top_item("3", history=[first]) == successors[first]

    explanation = recommender.recommend(history=[first, second], k=1, explain=True)
    assert_allclose(explanation["contribution"].sum(), explanation["score"].iloc[0], rtol=1e-4)
    transitions = explanation[explanation["source"] == "transitions"]
    assert transitions.loc[transitions["contribution"].idxmax(), "via"] == second

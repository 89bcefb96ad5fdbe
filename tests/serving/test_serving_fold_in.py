from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.errors import UserError
from recbole_h2o.inference.profiles import build_indicator_row, compute_neighbour_weights
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.serving.recommender import Recommender

VARIANTS = [
    ("H2OGNN", {"multi_interest": True, "n_interests": 3, "learning_rate": 0.1}),
    ("H2OGNN", {"multi_interest": False}),
    ("H2OGNN", {"softmax_temperature": 0.2, "popularity_weight": 0.4, "input_smoothing": 2.0}),
    ("H2OPlus", {"regression_items": 60}),
    ("H2OPlus", {"regression_items": 0}),
]
COHET4REC_VARIANTS = [("CoHet4Rec", {"n_layers": 3}), ("CoHet4Rec", {"n_layers": 1, "concat_layers": False})]


def find_linked_user(data):
    """Return the index, the training item ids and the friend ids of a user with 4 friends."""
    links = data.links + data.links.T
    user = int(np.flatnonzero(np.diff(links.indptr) == 4)[0])
    items = [data.items[item] for item in data.splits["train"][[user]].indices]
    return user, items, [data.users[friend] for friend in links[[user]].indices]


@pytest.mark.parametrize(
    "model, settings", [*VARIANTS, *COHET4REC_VARIANTS, ("EASE", {}), ("ItemKNN", {}), ("BPR", {})]
)
def test_fold_in_of_a_known_users_profile_reproduces_their_scores(model, settings, train_run, monkeypatch):
    run = train_run(model, **settings)
    trained_model, data, _ = experiment.open_run(run)
    user, items, friends = find_linked_user(data)
    user_weights = build_indicator_row(np.array([user]), len(data.users))
    monkeypatch.setattr("recbole_h2o.inference.profiles.compute_neighbour_weights", lambda *_: user_weights)
    recommender = Recommender(load_snapshot(run))
    frame = recommender.recommend(
        history=items, friends=friends if model in ("CoHet4Rec", "H2OPlus") else [], k=999
    )
    expected = trained_model.full_sort_predict({trained_model.USER_ID: torch.tensor([user])})
    assert set(frame["item_id"]) == set(data.items[1:]) - set(items)
    assert set(frame["basis"]) == {"model"} and frame["user_id"].isna().all()
    columns = [data.items.index(item) for item in frame["item_id"]]
    np.testing.assert_allclose(frame["score"], expected.detach()[columns], atol=2e-5)


def test_neighbour_weights_are_uniform_over_users_who_share_an_item(train_run):
    rows = build_binary_matrix(np.array([1, 1, 2, 3]), np.array([1, 2, 2, 3]), (4, 4))
    data = replace(
        load_snapshot(train_run("Pop")).data, users=list("-abc"), items=list("-xyz")
    ).with_event_table(EventTable.from_matrices({"train": rows}))
    assert compute_neighbour_weights(data, build_indicator_row(np.array([1, 2]), 4)).toarray().tolist() == [
        [0, 0.5, 0.5, 0]
    ]


@pytest.mark.parametrize("model", ["CoHet4Rec", "H2OPlus"])
def test_friends_alone_personalise(model, train_run):
    recommender = recbole_h2o.load(train_run(model))
    one, other = (recommender.recommend(friends=friend) for friend in ("u1", "u2"))
    assert set(one["basis"]) == {"model"}
    assert one["item_id"].tolist() != other["item_id"].tolist()
    with pytest.raises(UserError, match="Unknown user 'nobody'"):
        recommender.recommend(friends=["u1", "nobody"], strict=True)


def test_friends_are_rejected_by_a_model_that_ignored_links(train_run):
    with pytest.raises(UserError, match="without links"):
        recbole_h2o.load(train_run("CoHet4Rec", use_links=False)).recommend(friends="u1")


def test_an_empty_profile_gets_popular_items(train_run, command):
    run = train_run("H2OGNN")
    data = load_snapshot(run).data
    counts = Counter(data.items[item] for item in data.splits["train"].indices)
    frame = recbole_h2o.load(run).recommend(history=[], explain=True)
    assert frame["score"].tolist() == [count for _, count in counts.most_common(10)]
    assert frame["contribution"].tolist() == [counts[item] for item in frame["item_id"]]
    assert set(frame["basis"]) == set(frame["source"]) == {"popularity"}
    assert "popular items" in command("recommend", run, "--new")


def test_a_history_of_untrained_items_gets_popular_items(train_run):
    snapshot = load_snapshot(train_run("BPR"))
    train = snapshot.data.splits["train"].toarray()
    train[:, 5] = 0
    data = snapshot.data.with_event_table(
        EventTable.from_matrices(snapshot.data.splits | {"train": sp.csr_array(train)})
    )
    data = replace(data, titles=None, relations={})  # No description to fall back on.
    frame = Recommender(replace(snapshot, data=data)).recommend(history=data.items[5])
    assert set(frame["basis"]) == {"popularity"}


@pytest.mark.parametrize("model, settings", VARIANTS)
def test_attributions_sum_to_the_score(model, settings, train_run):
    recommender = recbole_h2o.load(train_run(model, **settings))
    requests = [{"users": recommender.users[:8]}, {"history": ["i1", "i2", "i200"]}]
    if model == "H2OPlus":
        requests += [{"friends": ["u1", "u5"]}, {"history": "i3", "friends": "u1"}]
    for request in requests:
        expected = recommender.recommend(**request, k=999)
        attributions = recommender.recommend(**request, k=999, explain=True)
        sums = attributions.groupby(["user_id", "item_id"], sort=False, dropna=False)["contribution"].sum()
        np.testing.assert_allclose(sums, expected["score"], atol=2e-4)


def test_each_h2ognn_attribution_is_its_items_message_through_its_interest(train_run):
    run = train_run("H2OGNN", **VARIANTS[0][1])
    model, data, _ = experiment.open_run(run)
    network, (user, _, _) = model.network.requires_grad_(False), find_linked_user(data)
    users, items = network.project()
    heads = network.attention.split_heads(users, items)
    alphas = [network.attention.compute_weights(network.edges, *head)[0] for head in heads]
    encoded, vector = network.encode(), network()[0][user]
    attributions = recbole_h2o.load(run).recommend(data.users[user], k=2, explain=True)
    assert set(attributions["source"]) == {"interest 1", "interest 2", "interest 3"}
    for attribution in attributions.itertuples():
        via, interest = data.items.index(attribution.via), int(attribution.source[-1]) - 1
        [edge] = ((network.edges.rows == user) & (network.edges.columns == via)).nonzero()[0]
        message = torch.cat(
            [alpha[edge] * head.items[0, via] for alpha, head in zip(alphas, heads, strict=True)]
        )
        key = encoded.items[data.items.index(attribution.item_id)]
        gate = (encoded.queries[user, 3:] @ key).softmax(0)[interest]
        expected = gate * (encoded.queries[user, interest] / vector * message) @ key
        assert attribution.contribution == pytest.approx(expected.item(), abs=1e-5)


def test_h2oplus_attributes_scores_to_the_users_items_and_friends(train_run, command):
    run = train_run("H2OPlus")
    data = load_snapshot(run).data
    user, items, friends = find_linked_user(data)
    attributions = recbole_h2o.load(run).recommend(data.users[user], k=999, explain=True)
    via = attributions.groupby("source")["via"].agg(set)
    assert via["history embeddings"] == set(items) >= via["history regression"]
    assert via["friend embeddings"] == set(friends)
    assert "history embeddings: i" in command("recommend", run, "--user", data.users[user], "--explain")

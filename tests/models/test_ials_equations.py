"""IALS against its normal equations, solved densely."""

import numpy as np
import pytest
import torch
from model_helpers import make_graphs, make_random_pairs, to_csr
from order_helpers import build_graphs, draw_events
from torch.testing import assert_close

from recbole_h2o.models.ials import IALS
from recbole_h2o.ops.scoring import Profile

USER_COUNT, ITEM_COUNT = 40, 30
PAIRS = make_random_pairs(USER_COUNT, ITEM_COUNT, 0.2)
HAS_INTERACTION = PAIRS.any(axis=0)
SMALL_SETTINGS = {"embedding_size": 4, "reg_weight": 2.0, "alpha": 5.0, "sweeps": 3, "solver_steps": 4}


def fit_model(pairs=PAIRS, **overrides):
    torch.manual_seed(0)
    model = IALS(IALS.Settings(**SMALL_SETTINGS | overrides), make_graphs(pairs)).double()
    model.set_fitted(model.fit())
    return model


def solve_least_squares(weights, fixed):
    """Return x = (Y'CY + lambda I)^-1 Y'Cp for each row."""
    solutions = []
    for row in torch.tensor(weights, dtype=torch.float64):
        preferences = row.sign()
        weighted = fixed.T @ torch.diag(1 + SMALL_SETTINGS["alpha"] * torch.log2(1 + row))
        system = weighted @ fixed + SMALL_SETTINGS["reg_weight"] * torch.eye(fixed.shape[1])
        solutions.append(torch.linalg.solve(system, weighted @ preferences))
    return torch.stack(solutions)


def compute_objective(model):
    users, items, pairs = model.fitted["users"], model.fitted["items"], torch.tensor(PAIRS).double()
    errors = (1 + SMALL_SETTINGS["alpha"] * pairs) * (pairs - users @ items.T) ** 2
    return float(errors.sum() + SMALL_SETTINGS["reg_weight"] * (users.square().sum() + items.square().sum()))


@pytest.mark.parametrize("block_rows", [7, 1000])
def test_sweep_solves_the_items_and_then_the_users(block_rows, monkeypatch):
    monkeypatch.setattr("recbole_h2o.models.ials.get_chunk_size", lambda *_, **__: block_rows)
    # Conjugate gradients are exact after one step for each factor.
    items = solve_least_squares(PAIRS.T, fit_model(sweeps=2).fitted["users"])
    scores = fit_model(sweeps=3).encode().scores(torch.arange(USER_COUNT))
    assert_close(scores[:, HAS_INTERACTION], solve_least_squares(PAIRS, items) @ items[HAS_INTERACTION].T)


def test_two_solver_steps_converge_to_the_exact_objective():
    objectives = [compute_objective(fit_model(sweeps=sweeps, solver_steps=2)) for sweeps in (1, 2, 4, 40)]
    assert objectives == sorted(set(objectives), reverse=True)
    assert objectives[-1] == pytest.approx(compute_objective(fit_model(sweeps=40)), rel=0.01)


def test_fold_in_solves_the_least_squares_of_the_history():
    model, history = fit_model(), np.isin(np.arange(ITEM_COUNT), [2, 3, 11])[None]
    no_users, items = to_csr(np.zeros((1, USER_COUNT))), model.fitted["items"]
    scores = model.newcomer_scores(model.encode(), Profile(to_csr(history), no_users, no_users))
    assert_close(scores[:, HAS_INTERACTION], solve_least_squares(history, items) @ items[HAS_INTERACTION].T)


def test_weights_and_event_types_are_confidences():
    events = draw_events()
    graphs = build_graphs(events)
    weights = np.zeros(graphs.interactions.shape)
    np.add.at(
        weights,
        (events["users"], events["items"]),
        events["weights"] * np.array([4, 0.5])[events["event_types"]],
    )
    model = IALS(IALS.Settings(**SMALL_SETTINGS), graphs).double()
    model.set_fitted(model.fit())
    items, no_users = model.fitted["items"], graphs.friends[[0]]
    assert_close(model.fitted["users"], solve_least_squares(weights, items), atol=1e-5, rtol=0)

    basket = to_csr(np.eye(len(items))[[np.flatnonzero(weights[3] == 0)[1]]])
    profile = Profile(graphs.interactions[[3]] + basket, no_users, no_users, None, np.array([3]), basket)
    expected = solve_least_squares(weights[[3]] + basket.toarray(), items) @ items.T
    assert_close(model.newcomer_scores(model.encode(), profile), expected, atol=1e-5, rtol=0)


def test_overparameterized_fit_stays_finite():
    model = fit_model(make_random_pairs(5, 6), embedding_size=16, solver_steps=40).float()
    assert all(tensor.isfinite().all() for tensor in model.fit().values())

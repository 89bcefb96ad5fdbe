import copy

import pytest
import torch

from recbole_h2o.ops import optimizers


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_steps_match_torch_across_a_state_dict_reload(name):
    models = [first := torch.nn.Linear(3, 2), copy.deepcopy(first)]
    for model, library in zip(models, (optimizers, torch.optim), strict=True):
        state = None
        for _ in range(3):
            optimizer = getattr(library, name)(model.parameters(), 0.1, weight_decay=0.2, fused=True)
            if state:
                optimizer.load_state_dict(state)
            optimizer.zero_grad()
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            state = optimizer.state_dict()
    assert torch.equal(models[0].weight, models[1].weight)

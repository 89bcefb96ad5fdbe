import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["as installed", "plain torch"])
def either_reduction(request, monkeypatch):
    """The segment softmax with torch-scatter if that is installed, and without it."""
    if request.param == "plain torch":
        monkeypatch.setattr("recbole_h2o.ops.sparse.load_torch_scatter", lambda: None)

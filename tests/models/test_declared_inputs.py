"""Which users get popularity scores, and which shapes `Encoded` accepts."""

import numpy as np
import pytest
import torch
from model_helpers import make_prepared_data, make_settings
from torch.testing import assert_close

from recbole_h2o import experiment
from recbole_h2o.errors import UserError
from recbole_h2o.inference.cold_users import ColdUserFallback
from recbole_h2o.integration.adapter import get_adapter_class
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.models import Encoded, GraphModel, Schema
from recbole_h2o.models.h2ognn import H2OGNN
from recbole_h2o.models.registry import import_graph_model

LINKED_USER, ISOLATED_USER = 1, 11  # Neither has a training interaction.


@pytest.fixture
def data():
    interactions = np.zeros((12, 6), dtype=bool)
    interactions[2:11, 1:4] = True
    data = make_prepared_data(interactions, side_information=True)
    assert data.graphs.friends[[LINKED_USER]].nnz
    return data


def get_fallback_users(data, model):
    return np.flatnonzero(ColdUserFallback(data, model).is_cold).tolist()


@pytest.mark.parametrize("setting", [{}, {"use_links": True}, {"use_links": False}])
@pytest.mark.parametrize("declaration", [{}, {"uses_friends": True}, {"uses_friends": False}])
@pytest.mark.parametrize("parent", [GraphModel, H2OGNN])
def test_only_the_declaration_selects_the_fallback_users(data, parent, declaration, setting):
    settings = make_settings("H2OGNN").model_copy(update=setting)
    model = type("Custom", (parent,), declaration)(settings, data.graphs)
    expected = [ISOLATED_USER] if declaration.get("uses_friends") else [LINKED_USER, ISOLATED_USER]
    assert get_fallback_users(data, model) == expected


@pytest.mark.parametrize("use_links", [True, False])
@pytest.mark.parametrize("name", ["CoHet4Rec", "H2OPlus"])
def test_built_in_declarations_follow_the_setting(data, name, use_links):
    model = import_graph_model(name)(make_settings(name, use_links=use_links), data.graphs)
    assert (LINKED_USER in get_fallback_users(data, model)) != use_links


class Undeclared(GraphModel):
    class Settings(Schema):
        use_links: bool = True


class Declared(Undeclared):
    uses_friends = False


@pytest.mark.parametrize("model_class", [Undeclared, Declared])
def test_a_missing_declaration_logs_the_affected_user_count(data, model_class, caplog):
    config = experiment.configure(model_class, "sample", overrides={"use_gpu": False})
    model = get_adapter_class(model_class)(config, GraphDataset(config, data))
    assert get_fallback_users(data, model) == [LINKED_USER, ISOLATED_USER]
    assert ("for 1 users with links" in caplog.text) == (model_class is Undeclared)


class ReadsLinksInConstructor(Undeclared):
    def __init__(self, settings, graphs):
        super().__init__(settings, graphs)
        self.friends = graphs.friends if settings.use_links else None


class ReadsLinksAndOptsOut(ReadsLinksInConstructor):
    uses_friends = False


@pytest.mark.parametrize("use_links", [True, False])
@pytest.mark.parametrize("model_class", [ReadsLinksInConstructor, ReadsLinksAndOptsOut])
def test_an_undeclared_model_that_reads_links_keeps_its_scores(data, model_class, use_links):
    config = experiment.configure(model_class, "sample", overrides={"use_gpu": False, "use_links": use_links})
    model = get_adapter_class(model_class)(config, GraphDataset(config, data))
    keeps_scores = use_links and model_class is ReadsLinksInConstructor
    assert (LINKED_USER not in get_fallback_users(data, model)) == keeps_scores
    assert type(model.network.graphs) is type(data.graphs)


@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 3, 3), (5, 4, 3), (5, 1, 1, 3), (5, 2), (3,)])
def test_encoded_rejects_queries_that_are_not_one_vector_per_user(shape):
    with pytest.raises(UserError, match=r"shape \(users, d\)"):
        Encoded(torch.ones(shape), torch.ones(7, 3))


def test_encoded_scores_are_inner_products():
    users, items = torch.randn(5, 3), torch.randn(7, 3)
    assert_close(Encoded(users, items).scores(torch.arange(5)), users @ items.T)

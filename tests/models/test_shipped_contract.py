"""`ContractTests` on every built-in GraphModel."""

from model_helpers import get_single_pass_settings

from recbole_h2o import testing
from recbole_h2o.models.registry import GRAPH_MODELS, SEQUENTIAL_GRAPH_MODELS

for name in (*GRAPH_MODELS, *SEQUENTIAL_GRAPH_MODELS):
    attributes = {"model": name}
    if name == "RecentPop":  # The split is random, so a short half-life only discards interactions.
        attributes |= {"is_personalized": False, "settings": {"half_life_days": 10_000}}
    if name == "PersonalPop":  # Own items are excluded there, so only its bestsellers count.
        attributes["is_personalized"] = False
    if name == "TIFUKNN":  # The default would make nearly all of the sample's users neighbours.
        attributes["settings"] = {"user_neighbours": 30}
    if name == "H2OPlus":
        attributes["settings"] = get_single_pass_settings(name)
    if name == "SASRec":
        attributes["settings"] = {"hidden_size": 16, "inner_size": 16, "n_layers": 1, "learning_rate": 0.02}
    globals()[f"Test{name}"] = type(f"Test{name}", (testing.ContractTests,), attributes)

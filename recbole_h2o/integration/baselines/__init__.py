"""RecBole's baselines, with their silent bugs fixed and with faster implementations.

Parameters, initialisation, losses and scores equal those of the upstream classes.
"""

from recbole_h2o.integration.baselines.classic import BPR, EASE, ItemKNN, Pop
from recbole_h2o.integration.baselines.graph import NGCF, SGL, LightGCN

REPAIRED_MODELS: dict[str, type] = {
    model.__name__: model for model in (LightGCN, NGCF, SGL, BPR, Pop, EASE, ItemKNN)
}

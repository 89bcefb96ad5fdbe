"""H2OPlus's sources of candidates and features. To add one, subclass `base.Source` and list it here."""

from recbole_h2o.models.h2oplus.sources.base import Source
from recbole_h2o.models.h2oplus.sources.categories import Categories
from recbole_h2o.models.h2oplus.sources.content import Content
from recbole_h2o.models.h2oplus.sources.event_types import EventTypes
from recbole_h2o.models.h2oplus.sources.factors import Factors
from recbole_h2o.models.h2oplus.sources.first_stage import FirstStage
from recbole_h2o.models.h2oplus.sources.friends import Friends
from recbole_h2o.models.h2oplus.sources.full_regression import FullRegression
from recbole_h2o.models.h2oplus.sources.latest_matches import LatestCategories, LatestItemUsers
from recbole_h2o.models.h2oplus.sources.lightgcn import SoftmaxLightGCN
from recbole_h2o.models.h2oplus.sources.masked_embeddings import MaskedEmbeddings
from recbole_h2o.models.h2oplus.sources.popularity import Popularity
from recbole_h2o.models.h2oplus.sources.recent_neighbours import RecentOrders, RecentUsers
from recbole_h2o.models.h2oplus.sources.regression import Regression
from recbole_h2o.models.h2oplus.sources.repeats import Repeats
from recbole_h2o.models.h2oplus.sources.sales import PersonalPopularity, Sales
from recbole_h2o.models.h2oplus.sources.second_hop import FriendsSecondHop, SecondHop
from recbole_h2o.models.h2oplus.sources.similar_items import SimilarItems
from recbole_h2o.models.h2oplus.sources.similar_users import SimilarUsers
from recbole_h2o.models.h2oplus.sources.spectrum import Spectrum
from recbole_h2o.models.h2oplus.sources.transition_spectrum import TransitionSpectrum
from recbole_h2o.models.h2oplus.sources.transitions import Transitions
from recbole_h2o.models.h2oplus.sources.trends import Trends
from recbole_h2o.models.h2oplus.sources.weights import Weights

# This order determines the feature columns and the order of the random draws, so stored rankers depend on it.
# A new source must be unsupported under the data and settings of every stored run.
SOURCE_TYPES: tuple[type[Source], ...] = (
    FirstStage,
    SimilarUsers,
    SimilarItems,
    SecondHop,
    Friends,
    FriendsSecondHop,
    Categories,
    Content,
    Spectrum,
    Factors,
    Popularity,
    Regression,
    FullRegression,
    MaskedEmbeddings,
    SoftmaxLightGCN,
    Transitions,
    TransitionSpectrum,
    LatestItemUsers,
    LatestCategories,
    RecentUsers,
    RecentOrders,
    Repeats,
    Weights,
    EventTypes,
    Trends,
    Sales,
    PersonalPopularity,
)
# The sources whose fitted tensors the base scorers read, which are needed even without a ranker.
BASE_SCORE_SOURCE_TYPES: tuple[type[Source], ...] = (Spectrum, Regression, MaskedEmbeddings)

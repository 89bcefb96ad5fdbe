import numpy as np
import pytest
from numpy.testing import assert_allclose

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.timeline import EventIndex


@pytest.mark.parametrize("half_life", [0.001, 3, np.inf])
@pytest.mark.parametrize("event_count", [0, 1, 200])
@pytest.mark.parametrize("queries", [[], [7], [20, -np.inf, 0, 3, 3.5, 3, 4, 19, np.inf], [5, 12, 1e12]])
def test_popularity_is_the_decayed_sum_of_earlier_events(half_life, event_count, queries):
    rng = np.random.default_rng(0)
    items, timestamps = rng.integers(1, 8, event_count), rng.integers(20, size=event_count).astype(float)
    events = EventTable(np.ones(event_count, int), items, timestamps=timestamps)
    index = EventIndex(events, np.ones(event_count), (2, 10))
    actual = index.compute_popularity(np.array(queries, float), half_life)
    assert actual.shape == (len(queries), 10)
    for row, item in np.ndindex(actual.shape):
        is_earlier = timestamps < queries[row]
        ages = timestamps[is_earlier].max(initial=0) - timestamps[is_earlier & (items == item)]
        assert_allclose(actual[row, item], (2 ** (-ages / half_life)).sum(), rtol=1e-6, atol=1e-15)

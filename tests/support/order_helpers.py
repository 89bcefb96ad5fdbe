"""A tiny shop with repeats, orders, weights and views, as a DataFrame and as `Graphs`."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from recbole_h2o.data.events import EventTable
from recbole_h2o.data.graphs import Graphs, build_binary_matrix

USER_COUNT, ITEM_COUNT, DAY = 25, 40, 86_400
ALL_COLUMNS = ("timestamps", "orders", "weights", "event_types")


def draw_events(seed=0):
    """User u has up to 9 orders on distinct days, each with their staple u. The last user has none."""
    rng, rows = np.random.RandomState(seed), []
    for user in range(1, USER_COUNT - 1):
        for day in rng.permutation(40)[: rng.randint(1, 10)]:
            for item in {user, *rng.randint(1, ITEM_COUNT, 2)}:
                rows.append((user, item, day * DAY, 100 * user + day, rng.randint(1, 5), 0))
            rows.append((user, rng.randint(1, ITEM_COUNT), rng.randint(40) * DAY, -1, 1, 1))
    return pd.DataFrame(rows, columns=["users", "items", *ALL_COLUMNS])


def build_graphs(events, columns=ALL_COLUMNS, is_last_order_split=False):
    if "event_types" not in columns:
        events = events[events["event_types"] == 0]
    table = EventTable.from_columns(
        **{name: events[name].to_numpy() for name in ("users", "items", *columns)}
    )
    targets = table.select_targets()
    return Graphs(
        build_binary_matrix(targets.users, targets.items, (USER_COUNT, ITEM_COUNT)),
        sp.csr_array((USER_COUNT, USER_COUNT), dtype=np.float32),
        {},
        events=targets if "timestamps" in columns else None,
        event_table=table,
        event_weights={"purchase": 4.0, "view": 0.5} if "event_types" in columns else {},
        exclude_seen=False,
        is_last_order_split=is_last_order_split,
    )

"""The items that each user of a batch must not be recommended."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from recbole_h2o.convert.reading.columns import COLUMN_NAMES, normalize_column_name
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.errors import UserError
from recbole_h2o.serving.ids import IdMap, Ids, UnknownIds, normalize_ids, normalize_pairs

Exclusions = Mapping[Any, Ids] | Iterable[Any]


def resolve_exclusions(
    exclusions: Exclusions | None, batch_ids: pa.Array, users: IdMap, items: IdMap, unknown: UnknownIds
) -> sp.csr_array | None:
    """Return the matrix of `batch_ids` x served items, or None if it is empty. Other users are skipped."""
    if exclusions is None:
        return None
    if isinstance(exclusions, Mapping):
        exclusions = [
            (user, item)
            for user, ids in exclusions.items()
            for item in normalize_ids(ids, "exclusions", items)
        ]
    user_ids, item_ids = normalize_pairs(_select_id_columns(exclusions), users, items, "exclusions")
    rows = pc.index_in(pa.array(user_ids, batch_ids.type), batch_ids).fill_null(-1).to_numpy()
    # A user who is neither known nor in the batch suggests another spelling of the ids.
    users.get_indices([user_ids[index] for index in np.flatnonzero(rows < 0)], "exclusions' users", unknown)
    columns = items.get_indices(item_ids, "exclusions", unknown)
    if not (is_used := (rows >= 0) & (columns > 0)).any():
        return None
    return build_binary_matrix(rows[is_used], columns[is_used], (len(batch_ids), len(items.ids)))


def _select_id_columns(table: Any) -> Any:
    """Return the user and item columns of `table` if their names identify them, and otherwise `table`."""
    names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    matches = [
        [name for name in names if normalize_column_name(str(name)) in COLUMN_NAMES[role]]
        for role in ("user", "item")
    ]
    if all(len(match) == 1 for match in matches):
        selected = [match[0] for match in matches]
        return table.select(selected) if isinstance(table, pa.Table | pa.RecordBatch) else table[selected]
    if len(names) == 2 and (matches[0] == names[1:] or matches[1] == names[:1]):
        raise UserError(f"exclusions has the columns {names}. Name them user_id and item_id.")
    return table

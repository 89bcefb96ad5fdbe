"""Score attributions as table columns.

H2OGNN's sources are `interest 1`, `interest 2` and so on, or `history` without `multi_interest`. H2OPlus's
are the names of its sources, and for its base score `history embeddings`, `friend embeddings`, `history
regression`, `history spectrum` and `popularity`. Similar users are never named in `via`. An untrained item's
whole score has the source `no training row` or `similar descriptions`, and a score with no nonzero
contribution has the source `nothing`.
"""

import numpy as np
import pyarrow as pa
import torch

from recbole_h2o.models.base import Part
from recbole_h2o.serving.ids import IdMap


def append_attributions(recommendations: pa.Table, parts: list[Part], id_maps: dict[str, IdMap]) -> pa.Table:
    """Return one user's `recommendations` with a row for each nonzero contribution, the largest first."""
    # A placeholder in the last column keeps the row of a score that has no contribution.
    parts = [*parts, Part("nothing", "item", np.zeros(1, dtype=int), torch.zeros(len(recommendations), 1))]
    contributions = torch.cat([part.contributions for part in parts], dim=1).numpy()
    is_included = contributions != 0
    is_included[:, -1] = ~is_included.any(axis=1)
    rows, columns = is_included.nonzero()
    order = np.lexsort((-contributions[is_included], rows))
    rows, columns = rows[order], columns[order]
    sources = pa.array([part.source for part in parts for _ in part.via])
    via = pa.concat_arrays([id_maps[part.side].ids.take(part.via) for part in parts])
    return (
        recommendations.take(rows)
        .append_column("source", sources.take(columns))
        .append_column("via", via.take(columns))
        .append_column("contribution", pa.array(contributions[rows, columns]))
    )

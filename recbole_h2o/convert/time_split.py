"""The options on time: the date range to keep, sequence positions, and the cuts of a temporal split."""

from datetime import date

import numpy as np
import pyarrow as pa

from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import ConversionStats, get_required_column
from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.splitting import find_time_cuts
from recbole_h2o.data.windows import EARLIEST_UNIX_TIME, format_timestamp
from recbole_h2o.errors import UserError


def filter_date_range(events: pa.Table, options: Options, stats: ConversionStats) -> pa.Table:
    """Return the `events` from `options.since` to `options.until`, both days included."""
    if not (options.since or options.until):
        return events
    timestamps = _get_unix_timestamps(events, "A date range")
    start = _to_timestamp(options.since) if options.since else -np.inf
    is_in_range = (start <= timestamps) & (timestamps < get_end_timestamp(options))
    return stats.filter_rows("interactions", events, is_in_range, "outside the date range")


def get_end_timestamp(options: Options) -> float:
    """Return the first timestamp after the day `options.until`, or infinity."""
    return _to_timestamp(options.until) + SECONDS_PER_DAY if options.until else np.inf


def append_sequence_positions(interactions: pa.Table) -> pa.Table:
    """For `--sequential`: append each row's position among its user's rows, from 1, as the time column."""
    users = interactions["user"].dictionary_encode().combine_chunks().indices.to_pandas()
    return interactions.append_column("time", pa.array(users.groupby(users).cumcount() + 1.0))


def choose_time_cuts(interactions: pa.Table, options: Options) -> tuple[float, float]:
    """Return the timestamps at which valid and test begin. A cut with no date follows `options.ratios`."""
    if not options.has_split_dates:
        timestamps = get_required_column(interactions, "time", "--split global-time")
        if timestamps.min() == timestamps.max() and any(options.ratios[1:]):
            raise UserError("All rows have the same time, so they cannot be split by it. Use --split ratio.")
        return find_time_cuts(timestamps, options.ratios)
    timestamps = _get_unix_timestamps(interactions, "--valid-from or --test-from")
    valid_from, test_from = (
        _to_timestamp(day) if day else None for day in (options.valid_from, options.test_from)
    )
    for option, cut in (("--valid-from", valid_from), ("--test-from", test_from)):
        if cut is not None and not timestamps.min() < cut <= timestamps.max():
            raise UserError(
                f"{option} {format_timestamp(cut)} leaves no rows on one side: they run from "
                f"{format_timestamp(timestamps.min())} to {format_timestamp(timestamps.max())}."
            )
    train_ratio, valid_ratio, test_ratio = options.ratios
    if valid_from is None:
        valid_from, _ = find_time_cuts(timestamps[timestamps < test_from], (train_ratio, valid_ratio, 0))
        valid_from = min(valid_from, test_from or 0)
    if test_from is None:
        _, test_from = find_time_cuts(timestamps[timestamps >= valid_from], (valid_ratio, 0, test_ratio))
    if not ((valid_from <= timestamps) & (timestamps < test_from)).any():
        raise UserError("The dates leave no validation rows. Choose an earlier --valid-from.")
    return valid_from, test_from


def _get_unix_timestamps(table: pa.Table, required_by: str) -> np.ndarray:
    timestamps = get_required_column(table, "time", required_by)
    if len(timestamps) and np.abs(timestamps).max() < EARLIEST_UNIX_TIME:
        raise UserError(
            f"{required_by} needs dates or Unix times, and the times end at {timestamps.max():g}."
        )
    return timestamps


def _to_timestamp(day: date) -> float:
    return (day.toordinal() - date(1970, 1, 1).toordinal()) * SECONDS_PER_DAY

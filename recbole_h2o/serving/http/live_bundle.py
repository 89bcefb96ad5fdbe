"""The version of a bundle that a worker serves, replaced when the bundle on disk changes."""

import gc
import time
from contextlib import suppress
from functools import partial
from logging import getLogger
from threading import Event
from typing import NamedTuple, get_args
from weakref import WeakSet

import pyarrow as pa

from recbole_h2o.errors import DivergedError, UserError
from recbole_h2o.ops.scoring import SeenMode
from recbole_h2o.runtime.peak_memory import LIBC
from recbole_h2o.serving.bundle import read_bundle_version
from recbole_h2o.serving.http.config import ServerConfig
from recbole_h2o.serving.http.middleware import describe_load_error
from recbole_h2o.serving.loader import load_bundle
from recbole_h2o.serving.recommender import Recommender

_RETRY_SECONDS = 60  # after a failure that no file explains, such as a lack of memory
_WARM_UP_ITEM_COUNT = 20
_logger = getLogger(__name__)


class LoadedBundle(NamedTuple):
    recommender: Recommender
    version: str


class LiveBundle:
    """A request reads `current` once. It is replaced by one assignment, and only with a warm model."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self.is_stale = config, False
        self._recommenders: WeakSet[Recommender] = WeakSet()
        self._load()

    def watch_directory(self, should_stop: Event) -> None:
        """Poll the bundle's files, and load each new version, until `should_stop` is set."""
        last_signature, last_attempt_time = None, 0.0
        while not should_stop.wait(self._config.poll_seconds):
            signature = self._get_file_signature()
            is_retry_due = self.is_stale and time.monotonic() - last_attempt_time > _RETRY_SECONDS
            if signature != last_signature or is_retry_due:
                last_signature, last_attempt_time = signature, time.monotonic()
                self._reload()
            elif len(self._recommenders) > 1:  # A request still held the old one at the last collection.
                self._free_replaced_models()

    def _get_file_signature(self) -> list[tuple[int, int, int]]:
        with suppress(OSError):
            stats = [path.stat() for path in sorted(self._config.bundle.glob("[!.]*"))]
            return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        return []

    def _reload(self) -> None:
        try:
            if read_bundle_version(self._config.bundle) == self.current.version:
                self.is_stale = False
                return
            self._load()
        except Exception as error:
            cause = describe_load_error(error, self._config.logs_ids)
            _logger.error("Keeping version %s: the bundle does not load. %s", self.current.version, cause)
            self.is_stale = True
        self._free_replaced_models()

    def _free_replaced_models(self) -> None:
        gc.collect()  # A model and its caches form reference cycles.
        pa.default_memory_pool().release_unused()
        if LIBC:
            LIBC.malloc_trim(0)

    def _load(self) -> None:
        directory, loaded_version = self._config.bundle, None
        while (version := read_bundle_version(directory)) != loaded_version:  # A refresh may intervene.
            recommender = Recommender(
                load_bundle(directory, self._config.model, self._config.shared_directory)
            )
            self._recommenders.add(recommender)
            _warm_up(recommender)
            loaded_version = version
        self.current, self.is_stale = LoadedBundle(recommender, version), False
        _logger.info("Serving %s, version %s.", recommender.description.model, version)


def _warm_up(recommender: Recommender) -> None:
    """Make each type of request once, which builds every lazy index and imports every lazy module."""
    user, items = recommender.users[0], recommender.items
    sample = [*items[:: max(len(items) // _WARM_UP_ITEM_COUNT, 1)], items[-1]]  # Cold items come last.
    for seen in get_args(SeenMode):  # These must succeed, and only the default mode has stored lists.
        list(recommender.stream(user, seen=seen))
    requests = [
        partial(recommender.stream, user, items=sample, k=len(sample)),  # This k exceeds the stored matches.
        partial(recommender.stream, history=sample),
        partial(recommender.stream, history=[], categories=[]),
        partial(recommender.stream_similar, sample, items=sample[:1]),  # It falls through to every basis.
        *(
            partial(recommender.stream, user, **options)
            for name in recommender.product_columns
            for options in (
                {"columns": name},
                {"rules": {"max_per": {name: 1}}},
                {"rules": {"boost": {name: 1}}},
            )
        ),
    ]
    for request in requests:
        try:
            list(request())
        except DivergedError:
            raise
        except UserError:  # The model or its data does not support this type of request.
            continue

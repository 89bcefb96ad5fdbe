"""Starting a local Ray instance, or connecting to a cluster."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
import ray._private.node
import ray._private.ray_constants
import torch

from recbole_h2o.errors import UserError
from recbole_h2o.runtime.cgroups import count_usable_cores
from recbole_h2o.runtime.gc import avoid_full_collections
from recbole_h2o.runtime.overrides import override_attribute, override_environment
from recbole_h2o.tuning.reaper import start_reaper

_CONNECT_TIMEOUT_SECONDS = 10
_UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


def _do_nothing(*args: Any, **options: Any) -> None:
    """Replace a method with which Ray starts one of its processes."""


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make a Ray instance that starts inside the block listen on loopback only and contact no other host.

    By default Ray listens on every interface and finds its address through a public DNS server. Its API
    server probes cloud metadata addresses, even with the dashboard and usage statistics off.
    """
    with (
        override_environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", TUNE_DISABLE_AUTO_INIT="1"
        ),
        # Ray read the first variable into this constant on import. Its child processes read it again.
        override_attribute(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        override_attribute(ray._private.node.Node, "start_api_server", _do_nothing),
    ):
        yield


@contextmanager
def disable_unused_processes() -> Iterator[None]:
    """Make a Ray instance that starts inside the block omit processes that take seconds to start.

    These are the prestarted workers, which Tune never uses, the autoscaler, and the log monitor.
    """
    with ExitStack() as stack:
        stack.enter_context(
            override_environment(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        )
        for method in ("start_monitor", "start_log_monitor"):
            if hasattr(ray._private.node.Node, method):  # A later Ray without it only starts more slowly.
                stack.enter_context(override_attribute(ray._private.node.Node, method, _do_nothing))
        yield


@contextmanager
def _provide_auth_token() -> Iterator[None]:
    """Give a local Ray a random token if the user has none. Ray would write one to the home directory."""
    loader = ray._raylet.AuthenticationTokenLoader.instance()  # type: ignore[attr-defined]
    if "RAY_AUTH_TOKEN_PATH" in os.environ or loader.has_token(ignore_auth_mode=True):
        yield
        return
    loader.reset_cache()
    try:
        with override_environment(RAY_AUTH_TOKEN=secrets.token_hex(32)):
            yield
    finally:
        loader.reset_cache()


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Connect to the cluster at `address`, or start a local Ray instance, for the duration of the block.

    If this process is already connected to Ray, that connection is used and stays open.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        reaper_environment = {}
        if _UV_VARIABLE not in os.environ:
            # Under `uv run`, Ray would upload the working directory and build an environment for workers.
            stack.enter_context(override_attribute(ray._private.ray_constants, _UV_VARIABLE, False))
        if address is None:
            stack.enter_context(restrict_to_loopback())
            stack.enter_context(disable_unused_processes())
            stack.enter_context(_provide_auth_token())
            reaper_environment = stack.enter_context(start_reaper())
            options = {
                "address": "local",
                "num_cpus": count_usable_cores(),
                "num_gpus": torch.cuda.device_count(),
                "runtime_env": {"worker_process_setup_hook": avoid_full_collections},
            }
        else:
            _validate_address(address)
        stack.callback(ray.shutdown)
        try:
            # Only during `ray.init`, so that the reaper spares the caller's other child processes.
            with override_environment(**reaper_environment):
                ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR, **options)
        except ConnectionError as error:
            raise UserError(f"Cannot connect to Ray: {str(error).splitlines()[0]}") from None
        except OSError as error:
            if "AF_UNIX path length" not in str(error):
                raise
            raise UserError(
                "The path of the temporary directory is too long for Ray's sockets. Set a shorter one, "
                "as in RAY_TMPDIR=/tmp."
            ) from None
        yield


def _validate_address(address: str) -> None:
    """Raise UserError unless a server listens at `address`. Ray would retry for minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(f"//{address}")
        if not url.hostname or not url.port or url.path:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UserError(f"--address must be the head node's HOST:PORT, or auto, not {address!r}.") from None
    except OSError as error:
        raise UserError(f"Cannot connect to a Ray cluster at {address!r}: {error}.") from None

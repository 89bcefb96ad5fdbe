"""The server's parent process. It imports no model, so with several workers it stays small."""

import os
import signal
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import uvicorn
from uvicorn.config import LOGGING_CONFIG

from recbole_h2o.errors import UserError
from recbole_h2o.serving.http.config import CONFIG_VARIABLE, ServerConfig, validate_access


def run_server(
    bundle: Path,
    *,
    model: str | None,
    host: str,
    port: int,
    worker_count: int,
    api_key: str | None,
    logs_ids: bool,
    poll_seconds: float,
) -> None:
    """Serve `bundle` until SIGINT or SIGTERM. Raise UserError if it does not load."""
    validate_access(host, api_key)
    log_config = deepcopy(LOGGING_CONFIG)
    log_config["loggers"]["recbole_h2o"] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    # uvicorn raises the signal again after its shutdown, which must not skip the directory's removal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="recbole-h2o-serve-") as shared_directory:
        config = ServerConfig(
            bundle=bundle.expanduser().absolute(),  # Not resolved: a deployment may repoint a symlink.
            model=model,
            api_key=api_key,
            logs_ids=logs_ids,
            poll_seconds=poll_seconds,
            shared_directory=Path(shared_directory),
        )
        os.environ[CONFIG_VARIABLE] = config.model_dump_json()
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # One request is too small to divide among threads.
        try:
            uvicorn.run(
                "recbole_h2o.serving.http.app:create_worker_app",
                factory=True,
                host=host,
                port=port,
                workers=worker_count,
                log_config=log_config,
                access_log=logs_ids,
                ws="none",
                proxy_headers=False,
                timeout_worker_healthcheck=60,
                timeout_graceful_shutdown=10,
            )
        finally:
            if config.startup_error_path.exists():
                raise UserError(config.startup_error_path.read_text("utf-8")) from None

"""`recbole-h2o serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from recbole_h2o.cli.recommend import CustomModelOption
from recbole_h2o.errors import UserError


def serve(
    bundle: Annotated[Path, typer.Argument(help="A bundle that `export` wrote.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but a loopback address needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. With 0, a free one is used.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of processes. Each uses one core.")] = 1,
    api_key_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file with the key that clients must send. The default key is $RECBOLE_H2O_API_KEY.",
        ),
    ] = None,
    poll_seconds: Annotated[
        float, typer.Option(min=0.01, max=86_400, help="The time between checks for a refreshed bundle.")
    ] = 1.0,
    log_ids: Annotated[
        bool, typer.Option("--log-ids", help="Log URLs and exception messages, which may contain ids.")
    ] = False,
    model: CustomModelOption = None,
) -> None:
    """Serve a bundle over HTTP, and follow its refreshes. The page /docs describes the endpoints."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("The server needs FastAPI and uvicorn. Run: pip install 'recbole-h2o[serve]'")
    from recbole_h2o.serving.http.config import API_KEY_VARIABLE
    from recbole_h2o.serving.http.launch import run_server

    api_key = (
        api_key_file.expanduser().read_text("utf-8-sig", "replace")
        if api_key_file
        else os.environ.get(API_KEY_VARIABLE)
    )
    run_server(
        bundle,
        model=model,
        host=host,
        port=port,
        worker_count=workers,
        api_key=api_key and api_key.strip(),
        logs_ids=log_ids,
        poll_seconds=poll_seconds,
    )

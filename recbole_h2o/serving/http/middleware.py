"""What applies to every request: access control, the body limit, and error logs without ids."""

import hmac
import traceback
from logging import getLogger

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recbole_h2o.errors import UserError
from recbole_h2o.serving.http.config import ServerConfig, is_loopback
from recbole_h2o.serving.http.schemas import MAX_BODY_BYTES

_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")  # They return nothing from the bundle but its version.
_BODY_LIMIT_MESSAGE = f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes."


def format_exception(error: BaseException, logs_ids: bool) -> str:
    """Return the traceback of `error`. Its message may quote an id, so only `logs_ids` includes that."""
    if logs_ids:
        return "".join(traceback.format_exception(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{frames}{type(error).__name__} (--log-ids shows the message)"


def describe_load_error(error: Exception, logs_ids: bool) -> str:
    """Return the message of an expected `error`, which names files and no ids, or else its traceback."""
    return str(error) if isinstance(error, UserError | OSError) else f"\n{format_exception(error, logs_ids)}"


class GuardMiddleware:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if rejection := self._build_rejection(scope):
            return await rejection(scope, receive, send)
        body_size = 0

        async def receive_within_limit() -> Message:  # A chunked body declares no length.
            nonlocal body_size
            message = await receive()
            if (body_size := body_size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _BODY_LIMIT_MESSAGE)
            return message

        try:
            await self._app(scope, receive_within_limit, send)
        except Exception as error:  # Not raised again, since uvicorn would log its message.
            getLogger(__name__).error("A request failed.\n%s", format_exception(error, self._config.logs_ids))
            await JSONResponse({"detail": "Internal error. See the server's log."}, 500)(scope, receive, send)

    def _build_rejection(self, scope: Scope) -> JSONResponse | None:
        headers = dict(scope["headers"])
        if (api_key := self._config.api_key) is None:
            # By DNS rebinding, a web page could otherwise read a loopback server under its own host name.
            if not is_loopback(_parse_host_name(headers.get(b"host", b"").decode("latin-1"))):
                detail = "The Host header must be localhost or a loopback address, unless an API key is set."
                return JSONResponse({"detail": detail}, 403)
        elif scope["path"] not in _PUBLIC_PATHS:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), api_key.encode())):
                detail = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return JSONResponse({"detail": _BODY_LIMIT_MESSAGE}, 413)
        return None


def _parse_host_name(header: str) -> str:
    return (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()

"""The endpoints. Each is one call of `Recommender`.

Handlers run on the event loop: most take less time than a hand-over to a thread, and all hold the GIL.
Ids are sent in POST bodies, since proxies log URLs.
"""

import gc
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from importlib.metadata import version
from threading import Event, Thread
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from uvicorn.config import STARTUP_FAILURE

from recbole_h2o.errors import DivergedError, UserError
from recbole_h2o.serving.http import schemas
from recbole_h2o.serving.http.config import CONFIG_VARIABLE, ServerConfig
from recbole_h2o.serving.http.live_bundle import LiveBundle
from recbole_h2o.serving.http.middleware import GuardMiddleware, describe_load_error
from recbole_h2o.serving.recommender import Stream

_MAX_REPORTED_ERRORS = 5
_LIST_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": schemas.ItemsResponse},
    "4XX": {"model": schemas.ErrorResponse},
}


class _JsonRoute(APIRoute):
    """Gives the body's bytes to pydantic, and reports bad input as one sentence for each cause.

    FastAPI's own parsing is a fifth of a cached request's time, and fails to echo an input such as NaN.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if (body_type := self.endpoint.__annotations__.get("body")) is None:
            return super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                body = body_type.model_validate_json(await request.body())
            except ValidationError as error:
                causes = error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
                sentences = [
                    f"{'.'.join(map(str, cause['loc'])) or 'body'}: {cause['msg']}." for cause in causes
                ]
                return _build_response({"detail": " ".join(sentences)}, 422)
            except ClientDisconnect:
                return Response(status_code=400)
            try:
                return await self.endpoint(body)
            except DivergedError:  # The model's fault, and not the request's.
                raise
            except UserError as error:
                return _build_response({"detail": str(error)}, 422)

        return handle_request


def create_worker_app() -> FastAPI:
    """Load and warm up the bundle. uvicorn calls this in each worker, before that accepts connections."""
    config = ServerConfig.model_validate_json(os.environ[CONFIG_VARIABLE])
    gc.freeze()  # The collection after each reload then skips the libraries' objects.
    try:
        return create_app(LiveBundle(config), config)
    except Exception as error:  # With any other exit code, uvicorn would restart the worker forever.
        cause = describe_load_error(error, config.logs_ids)
        config.startup_error_path.write_text(cause, "utf-8", "backslashreplace")
        sys.exit(STARTUP_FAILURE)


def create_app(bundle: LiveBundle, config: ServerConfig) -> FastAPI:
    @asynccontextmanager
    async def watch_bundle(app: FastAPI) -> AsyncIterator[None]:
        watcher = Thread(target=bundle.watch_directory, args=[should_stop := Event()], daemon=True)
        watcher.start()
        yield
        should_stop.set()
        watcher.join()

    app = FastAPI(
        title="recbole-h2o",
        version=version("recbole-h2o"),
        description=f"A request body is JSON of at most {schemas.MAX_BODY_BYTES:,} bytes.",
        lifespan=watch_bundle,
        redoc_url=None,
        telemetry={"logs": config.logs_ids},
    )
    app.router.route_class = _JsonRoute
    app.add_middleware(GuardMiddleware, config=config)

    def recommend(body: Any, **overrides: Any) -> Response:
        (recommender, bundle_version), options = bundle.current, vars(body) | overrides
        user_id, basket = options.pop("user_id"), options.pop("basket", None)
        if options["exclusions"] is not None:
            if user_id is None:
                raise UserError("exclusions needs a user_id. For an anonymous visitor, give exclude_items.")
            options["exclusions"] = {user_id: options["exclusions"]}
        history = [] if user_id is None and basket is None else basket
        return _build_items_response(recommender.stream(user_id, history=history, **options), bundle_version)

    @app.post("/recommendations", responses=_LIST_RESPONSES)
    async def recommend_items(body: schemas.RecommendationsBody) -> Response:
        """A user's top items, as `recommend(user_id)`. An unknown or anonymous user gets popular items."""
        return recommend(body)

    @app.post("/basket", responses=_LIST_RESPONSES)
    async def complete_basket(body: schemas.BasketBody) -> Response:
        """Items to add to a basket, as `recommend(user_id, history=basket)`."""
        return recommend(body)

    @app.post("/buy-again", responses=_LIST_RESPONSES)
    async def recommend_seen_items(body: schemas.BuyAgainBody) -> Response:
        """A user's earlier items, as `recommend(user_id, seen="only")`."""
        return recommend(body, seen="only")

    @app.post("/rank", responses=_LIST_RESPONSES)
    async def rank_items(body: schemas.RankBody) -> Response:
        """The given items in a user's order, as `recommend(user_id, items=items, seen="include")`."""
        return recommend(body, k=len(body.items), seen="include")

    @app.post("/related", responses=_LIST_RESPONSES)
    async def list_related_items(body: schemas.RelatedBody) -> Response:
        """An item's related items, as `similar_to(item_id)`."""
        (recommender, bundle_version), options = bundle.current, vars(body).copy()
        stream = recommender.stream_similar(options.pop("item_id"), **options)
        return _build_items_response(stream, bundle_version)

    @app.get("/health")
    async def get_health() -> schemas.HealthResponse:
        """The server accepts connections only once its model is warm."""
        return schemas.HealthResponse(
            status="ready", version=bundle.current.version, is_stale=bundle.is_stale
        )

    @app.get("/model")
    async def describe_model() -> schemas.ModelResponse:
        """The model's name, settings and test result."""
        recommender, bundle_version = bundle.current
        return schemas.ModelResponse(
            version=bundle_version,
            description=recommender.description.model_dump(exclude={"training"}),
            user_count=len(recommender.users),
            item_count=len(recommender.items),
            product_columns=recommender.product_columns,
        )

    if config.api_key:  # Declared for the OpenAPI page only: the middleware checks the key before the body.
        app.openapi()["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"apiKey": []}]
    return app


def _build_items_response(stream: Stream, bundle_version: str) -> Response:
    rows = []
    for table in stream:
        columns = table.to_pydict()
        del columns[table.column_names[0]]  # The user or the item of the request.
        rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return _build_response({"items": rows, "unknown": stream.unknown.ids, "version": bundle_version})


def _build_response(content: dict[str, Any], status_code: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status_code, media_type="application/json")

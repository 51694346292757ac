"""The routes that change the pipeline. Each answers once its move is over."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, create_model

from cluster.config.split import SPLIT_FLAGS
from cluster.engine_client import Inspected, Look
from cluster.errors import ConfigError, RequestError, StagecoachError, one_line
from serving.api.encoding import JsonResponse


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")

    replica: StrictInt | None = None  # Serve picks one at random, so clients retry on a 421.


class Drain(_Change):
    node: str
    undo: StrictBool = False


# Each value is checked later, as the setting of that name.
_SPLIT_FIELDS: dict[str, Any] = dict.fromkeys(SPLIT_FLAGS, (Any, None))
Repartition: Any = create_model("Repartition", __base__=_Change, **_SPLIT_FIELDS)


def router(look: Look) -> APIRouter:
    routes = APIRouter(prefix="/v1/pipeline")

    async def answer(body: _Change, change: Callable[[Inspected], Awaitable[None]]) -> Response:
        engines = await look()
        state = engines[0].describe()
        if body.replica not in (None, *range(state["replicas"])):
            raise RequestError(f"there is no replica {body.replica}", "replica")
        if not (meant := [e for e in engines if body.replica in (None, e.describe()["replica"])]):
            advice = f"this is replica {state['replica']}: ask again"
            raise HTTPException(HTTPStatus.MISDIRECTED_REQUEST, advice)
        try:
            for engine in meant:
                await change(engine)
        except ConfigError as error:
            raise RequestError(one_line(error)) from error
        except RequestError:
            raise
        except StagecoachError as error:
            raise HTTPException(409, f"no layers were moved: {one_line(error)}") from error
        return JsonResponse(meant[-1].describe())

    @routes.post("/repartition")
    async def repartition(body: Repartition) -> Response:
        split = body.model_dump(exclude={"replica"}, exclude_none=True)
        return await answer(body, lambda engine: engine.repartition(split))

    @routes.post("/drain")
    async def drain(body: Drain) -> Response:
        return await answer(body, lambda engine: engine.drain(body.node, body.undo))

    return routes

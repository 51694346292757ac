"""The routes that change the pipeline. Each answers once its move is over."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, create_model

from cluster.config.split import SPLIT_FLAGS
from cluster.errors import ConfigError, RequestError, StagecoachError, one_line
from serving.api.encoding import JsonResponse
from serving.core.generation import Generator


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")

    replica: StrictInt | None = None  # Serve picks one at random, so clients retry on a 421.


class Drain(_Change):
    node: str
    undo: StrictBool = False


# Each value is checked later, as the setting of that name.
_SPLIT_FIELDS: dict[str, Any] = dict.fromkeys(SPLIT_FLAGS, (Any, None))
Repartition: Any = create_model("Repartition", __base__=_Change, **_SPLIT_FIELDS)


def router(generator: Generator) -> APIRouter:
    routes = APIRouter(prefix="/v1/pipeline")

    async def answer(body: _Change, change: Callable[[], Awaitable[None]]) -> Response:
        state = generator.engine.describe()
        if body.replica not in (None, *range(state["replicas"])):
            raise RequestError(f"there is no replica {body.replica}", "replica")
        if body.replica not in (None, state["replica"]):
            advice = f"this is replica {state['replica']}: ask again"
            raise HTTPException(HTTPStatus.MISDIRECTED_REQUEST, advice)
        try:
            await change()
        except ConfigError as error:
            raise RequestError(one_line(error)) from error
        except StagecoachError as error:
            raise HTTPException(409, f"no layers were moved: {one_line(error)}") from error
        return JsonResponse(generator.engine.describe())

    @routes.post("/repartition")
    async def repartition(body: Repartition) -> Response:
        split = body.model_dump(exclude={"replica"}, exclude_none=True)
        return await answer(body, lambda: generator.engine.repartition(split))

    @routes.post("/drain")
    async def drain(body: Drain) -> Response:
        return await answer(body, lambda: generator.engine.drain(body.node, body.undo))

    return routes

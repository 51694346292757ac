"""The API key, and who may change the pipeline."""

import logging
import secrets

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.parts import KEY_VARIABLE
from serving.api.guards.hosts import host_of
from serving.api.guards.loopback import is_loopback
from serving.api.guards.refusal import Guard, Refusal, changes_pipeline, only_reads, path_of

logger = logging.getLogger("stagecoach")

_FORWARDED = "x-forwarded-for", "forwarded", "x-real-ip"


class Access(Guard):
    def __init__(self, app: ASGIApp, key: SecretStr | None) -> None:
        super().__init__(app)
        self._key, self._warned = key, False

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not _is_public(scope):
            if self._key:
                _check_key(headers, self._key)
            else:
                self._check_without_key(scope, headers)
        if changes_pipeline(scope) and _is_cross_site(headers):
            raise Refusal(403, "a page from another site may not change the pipeline")
        await self.app(scope, receive, send)

    def _check_without_key(self, scope: Scope, headers: Headers) -> None:
        local = _is_local(scope, headers)
        if not local and not self._warned:  # Under `serve deploy`, the bind address is unknown.
            self._warned = True
            logger.warning("Other machines reach this server, and %s is not set.", KEY_VARIABLE)
        if changes_pipeline(scope) and not (local and is_loopback(host_of(headers))):
            raise Refusal(
                403,
                "without an API key, the pipeline can be changed only over loopback: "
                "ask 127.0.0.1 from the server's own machine, or start it with --api-key",
            )


def _is_public(scope: Scope) -> bool:
    path = path_of(scope)
    is_page = path in ("", "/") or f"{path}/".startswith("/dashboard/")
    return only_reads(scope) and (is_page or path == "/health")


def _check_key(headers: Headers, key: SecretStr) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Anthropic's clients may send both.
    given = [bearer] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]
    right = key.get_secret_value().encode()
    if not given:
        problem = "this server needs an API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    elif not any(secrets.compare_digest(one.strip().encode(), right) for one in given):
        problem = "the API key is wrong"
    else:
        return
    raise Refusal(401, problem, {"WWW-Authenticate": "Bearer"})


def _is_local(scope: Scope, headers: Headers) -> bool:
    """uvicorn may have taken the peer from X-Forwarded-For, so nothing forwarded is local."""
    peer = scope.get("client")
    return bool(peer and is_loopback(peer[0])) and not any(name in headers for name in _FORWARDED)


def _is_cross_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):  # Unlike Host, it survives a reverse proxy.
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")

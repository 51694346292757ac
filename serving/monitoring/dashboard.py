"""The status page's files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted Types make the browser refuse to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {
        path.name: (path.read_bytes(), _TYPES[path.suffix])
        for path in Path(__file__).with_name("page").iterdir()
        if path.suffix in _TYPES
    }
    page = files.pop("index.html")  # Its relative links are right only from /dashboard.

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def root() -> Response:
        return RedirectResponse("dashboard")  # Relative, so that it keeps any prefix or proxy.

    @routes.get("/dashboard")
    async def dashboard() -> Response:
        return Response(page[0], headers=_HEADERS, media_type=page[1])

    @routes.get("/dashboard/{name}")
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    return routes

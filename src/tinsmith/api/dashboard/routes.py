"""The dashboard's files, which hold no data and so need no key, and the outline of a run's history."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from tinsmith.api.call import PREFIX, Caller, reply
from tinsmith.api.dashboard import models, runs
from tinsmith.api.dashboard.bundle import bundle

router = APIRouter()
router.include_router(runs.router)
router.include_router(models.router)
STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}


def _url_path(file: Path) -> str:
    if file.name == "index.html":
        return "/"
    return f"/static/{file.relative_to(STATIC).as_posix()}"


FILES = {_url_path(file): file for file in sorted(STATIC.rglob("*")) if file.suffix in MEDIA_TYPES}
HEADERS = {
    # With trusted types, the browser refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
ICON_HEADERS = HEADERS | {"Cache-Control": "max-age=86400"}
"""A browser would otherwise fetch the icon again whenever the address changes, as it does with each key of a search."""


def static_file(request: Request) -> Response:
    file = FILES[request.scope["route"].path]
    if file.name == "app.js":
        return Response(bundle(STATIC), headers=HEADERS, media_type=MEDIA_TYPES[".js"])
    headers = ICON_HEADERS if file.name == "icon.svg" else HEADERS
    return Response(file.read_bytes(), headers=headers, media_type=MEDIA_TYPES[file.suffix])


for path in FILES:
    router.add_api_route(path, static_file)


@router.get(f"{PREFIX}/training_runs/{{run_id}}/history")
async def history(call: Caller, run_id: str) -> Response:
    return reply({"points": await call.engine.runs.history(call.owner, run_id)})

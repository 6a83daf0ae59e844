"""The status page: the files in page/, as they are, and the reports that they draw."""

from pathlib import Path

from fastapi import FastAPI, Request, Response

from trtserve.core.core import Core
from trtserve.observability.model_report import ModelReport
from trtserve.observability.status_report import StatusReport

_FOLDER = Path(__file__).with_name("page")
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The page holds a key, and shows text from model files, so it runs nothing but its own scripts.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

PAGE_FILES = {
    "/" if each.name == "index.html" else f"/page/{each.name}": each
    for each in _FOLDER.iterdir()
    if each.suffix in MEDIA_TYPES
}


def add_status_page(app: FastAPI, core: Core) -> None:
    """Adds the page's routes. None is `async`, so all stay off the event loop."""

    def page_file(request: Request) -> Response:
        file = PAGE_FILES[request.scope["path"]]
        return Response(
            file.read_bytes(), headers=PAGE_HEADERS, media_type=MEDIA_TYPES[file.suffix]
        )

    for path in PAGE_FILES:
        app.add_route(path, page_file, include_in_schema=False)

    @app.get("/v2/status", response_model=StatusReport)
    def status() -> Response:
        """Returns what the status page shows: the ledger, and each model's state and counts."""
        return Response(core.reports.status(), media_type="application/json")

    @app.get("/v2/status/models/{name}", response_model_exclude_none=True)
    def model_status(name: str) -> ModelReport:
        """Gives a model's shapes against its profiles, or its steps. It never causes a load."""
        return core.reports.model_status(name)

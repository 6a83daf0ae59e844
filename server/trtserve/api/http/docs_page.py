"""Serves /docs: Swagger UI over the OpenAPI document, with no file from another host."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

from trtserve.api.http.status_page import MEDIA_TYPES, PAGE_HEADERS

# By path: the package that holds the file, and its place there.
DOCS_FILES = {
    "/docs": ("trtserve.api.http", "swagger/index.html"),
    "/docs/start.js": ("trtserve.api.http", "swagger/start.js"),
    "/docs/swagger-ui-bundle.js": ("fastapi_swagger", "resources/swagger-ui-bundle.js"),
    "/docs/swagger-ui.css": ("fastapi_swagger", "resources/swagger-ui.css"),
}
_POLICY = "content-security-policy"
# Swagger UI's style sheet has its icons inline.
_HEADERS = PAGE_HEADERS | {_POLICY: f"{PAGE_HEADERS[_POLICY]}; img-src 'self' data:"}


def add_docs_page(app: FastAPI) -> None:
    """Adds the page's routes. They aren't `async`, so files are read off the event loop."""

    def docs_file(request: Request) -> Response:
        package, name = DOCS_FILES[request.scope["path"]]
        media_type = MEDIA_TYPES[name[name.rindex(".") :]]
        content = files(package).joinpath(name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=media_type)

    for path in DOCS_FILES:
        app.add_route(path, docs_file, include_in_schema=False)

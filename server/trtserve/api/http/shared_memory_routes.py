"""The routes of Triton's shared-memory extensions. api/http/inference.py admits their callers."""

from fastapi import FastAPI, Request, Response

from trtserve.api.http import schemas
from trtserve.api.http.repository_routes import read_body
from trtserve.api.intake import Intake
from trtserve.api.shared_memory.registry import RegionStatus, cuda_status, refuse_cuda
from trtserve.core.core import Core

_SYSTEM, _CUDA = "/v2/systemsharedmemory", "/v2/cudasharedmemory"
SHARED_MEMORY_PATHS = _SYSTEM, _CUDA  # by how they begin


def add_shared_memory_routes(app: FastAPI, core: Core, intake: Intake) -> None:
    regions = intake.regions

    @app.get(f"{_SYSTEM}/status")
    async def status_of_regions() -> list[RegionStatus]:
        """Lists the registered regions of system shared memory."""
        return regions.status("")

    @app.get(f"{_SYSTEM}/region/{{region}}/status")
    async def status_of_region(region: str) -> list[RegionStatus]:
        return regions.status(region)

    @app.post(f"{_SYSTEM}/region/{{region}}/register", response_class=Response)
    async def register_region(region: str, request: Request) -> Response:
        """Names a stretch of a POSIX shared-memory object. It needs --allow-client-shm."""
        regions.require_on()
        given = await read_body(core, intake, request, schemas.RegisterRequest)
        regions.register(region, given.key, given.offset, given.byte_size)
        return Response()

    @app.post(f"{_SYSTEM}/region/{{region}}/unregister", response_class=Response)
    async def unregister_region(region: str) -> Response:
        """Unregisters a region. One that is in use stays until its requests have ended."""
        regions.unregister(region)
        return Response()

    @app.post(f"{_SYSTEM}/unregister", response_class=Response)
    async def unregister_regions() -> Response:
        regions.unregister("")
        return Response()

    @app.get(f"{_CUDA}/status", include_in_schema=False)
    @app.get(f"{_CUDA}/region/{{region}}/status", include_in_schema=False)
    async def status_of_cuda(request: Request) -> list[None]:
        return cuda_status(request.path_params.get("region", ""))

    @app.post(f"{_CUDA}/region/{{region}}/register", include_in_schema=False)
    async def register_cuda() -> None:
        refuse_cuda()

    @app.post(f"{_CUDA}/unregister", include_in_schema=False)
    @app.post(f"{_CUDA}/region/{{region}}/unregister", include_in_schema=False)
    async def unregister_cuda() -> Response:
        """Does nothing. Clients clear both kinds before they register either."""
        regions.require_on()
        return Response()

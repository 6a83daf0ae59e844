"""The deployment's class, through which Ray and the fronts reach one replica's server."""

import logging
import os
import pickle
from collections.abc import Mapping

from ray import serve
from ray.serve.context import _get_global_client
from starlette.requests import Request
from starlette.responses import JSONResponse

from trtserve.cli.logs import configure_logging
from trtserve.cli.serve import prepare_process
from trtserve.ray_serve.arguments import Fleet
from trtserve.ray_serve.embedded import EmbeddedServer
from trtserve.ray_serve.messages import Report
from trtserve.ray_serve.reporter import Reporter
from trtserve.ray_serve.responder import Responder

logger = logging.getLogger(__name__)


class Server:
    async def __init__(self, fleet: Fleet, flags: Mapping[str, str]) -> None:  # type: ignore[misc]
        if not fleet.gpus:  # Ray leaves every GPU in sight of an actor that has asked for none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        config = fleet.server_config(flags)
        configure_logging(config.log_format, config.log_level, config.log_file)
        prepare_process()
        client = _get_global_client()
        assert client is not None
        address = client.http_config.host or "127.0.0.1"
        self._server = EmbeddedServer(fleet, config, f"/replicas/{_place()[0]}/", _exit)
        self._core, intake = await self._server.start()
        self._reporter = Reporter(self._core, _place)
        self._responder = Responder(self._core, intake, address, self._reporter)

    async def __call__(self, request: Request) -> JSONResponse:
        """Is reached only through a replica's own port, which Ray's direct ingress opens."""
        return JSONResponse({"error": "a fleet answers only through Ray's proxy"}, 421)

    async def ask(self, question: bytes) -> bytes:
        """Calls a method of `Responder` for a front."""
        method, argument = pickle.loads(question)
        return pickle.dumps(await getattr(self._responder, method)(argument))

    async def check_health(self) -> None:
        """Runs on the server's event loop, so Ray also finds out if that hangs."""
        if failure := self._core.failure:
            raise failure.again()

    async def record_routing_stats(self) -> Report:
        return await self._reporter.report()

    async def __del__(self) -> None:
        """Stops the server. Ray awaits it once the replica's requests have ended."""
        if server := getattr(self, "_server", None):
            await server.stop()


def _place() -> tuple[int, int]:
    context = serve.get_replica_context()
    return context.rank.rank, context.world_size


def _exit(error: BaseException | None) -> None:
    """Ends a replica whose server has ended unasked, so that Ray starts another."""
    logger.critical("the replica's server has ended", exc_info=error)
    os._exit(1)

"""`trtserve serve`: opens the port, then loads the models while it answers."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Sequence

import uvicorn

from trtserve.api.app import create_app
from trtserve.api.http_server import create_server, listen, url_of
from trtserve.backends.selection import open_backend
from trtserve.cli.summary import log_summary
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError
from trtserve.repository.repository import Repository
from trtserve.repository.sources import ModelSource, first_for_cpu
from trtserve.scheduling.device import Device

logger = logging.getLogger(__name__)


def serve(sources: Sequence[ModelSource], config: ServerConfig) -> None:
    faulthandler.enable()  # a crash inside a library then says where it happened
    threading.excepthook = _exit_with_thread
    backend = open_backend(config, first_for_cpu(sources))
    with listen(config.host, config.port) as listener:
        device = Device(backend, config)
        repository = Repository(sources, config, device)
        server = create_server(create_app(repository, config.max_request_bytes))
        device.on_failure = lambda: setattr(server, "should_exit", True)
        # uvicorn takes these over while it runs, and raises them again when it has stopped.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        url = url_of(listener)
        logger.info(
            "listening on %s, with %s %s on %s (lanes: %d)",
            url,
            backend.capabilities.name,
            backend.capabilities.version,
            device.info.id,
            device.info.lane_count,
            extra={"fields": {"url": url}},
        )
        loader = _Loader(repository, server, url)
        loader.start()
        server.run([listener])

    failure = device.failure or loader.failure
    if isinstance(failure, DeviceLostError):
        logger.critical("%s", failure)
        os._exit(failure.exit_status)  # nothing on a lost device can be closed
    if loader.is_loading or server.force_exit or device.dispatcher.jobs:
        # A build or a run may be inside the library, and the interpreter can't shut down safely
        # around one. What a load leaves in the caches is made to be picked up again.
        logger.info("stopped with work under way")
        if loader.failure:
            logger.error("%s", loader.failure)
            os._exit(getattr(loader.failure, "exit_status", 1))
        os._exit(0)
    device.close()
    repository.close()
    backend.close()
    if loader.failure:
        raise loader.failure
    logger.info("stopped")


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """A server that has lost a lane would look alive, and leave its callers waiting."""
    logger.critical("a thread of the server failed", exc_info=failure.exc_value)
    os._exit(1)


class _Loader(threading.Thread):
    def __init__(self, repository: Repository, server: uvicorn.Server, url: str) -> None:
        super().__init__(name="loader", daemon=True)
        self.is_loading = True
        self.failure: Exception | None = None
        self._repository = repository
        self._server = server
        self._url = url

    def run(self) -> None:
        try:
            self._repository.load_all()
            log_summary(self._repository, self._url)
        except Exception as error:
            self.failure = error
        self.is_loading = False
        if self.failure:
            self._server.should_exit = True

"""`trtserve serve`: opens the port, then loads the models while it answers."""

import faulthandler
import logging
import os
import signal
import threading
from concurrent.futures import Future

from trtserve.api.app import create_app
from trtserve.api.http_server import create_server, listen, url_of
from trtserve.backends.selection import open_backend
from trtserve.cli.summary import log_summary
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError
from trtserve.repository.catalog import Catalog
from trtserve.repository.repository import Repository
from trtserve.repository.sources import first_for_cpu
from trtserve.scheduling.device import Device

logger = logging.getLogger(__name__)


def serve(catalog: Catalog, config: ServerConfig) -> None:
    sources = catalog.read_all()
    faulthandler.enable()  # a crash inside a library then says where it happened
    threading.excepthook = _exit_with_thread
    backend = open_backend(config, first_for_cpu(sources))
    with listen(config.host, config.port) as listener:
        device = Device(backend, config)
        repository = Repository(sources, config, device, catalog)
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

        def on_started(start: Future[None]) -> None:
            if start.exception():
                server.should_exit = True
            else:
                log_summary(repository, config, url)

        start = repository.start()
        start.add_done_callback(on_started)
        server.run([listener])

    failure = device.failure or (start.exception() if start.done() else None)
    if isinstance(failure, DeviceLostError):
        logger.critical("%s", failure)
        os._exit(failure.exit_status)  # nothing on a lost device can be closed
    if repository.is_loading or server.force_exit or device.dispatcher.jobs:
        # A build or a run may be inside the library, and the interpreter can't shut down safely
        # around one. What a load leaves in the caches is made to be picked up again.
        logger.info("stopped with work under way")
        if failure:
            logger.error("%s", failure)
            os._exit(getattr(failure, "exit_status", 1))
        os._exit(0)
    repository.close()
    device.close()
    backend.close()
    if failure:
        raise failure
    logger.info("stopped")


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """A server that has lost a lane would look alive, and leave its callers waiting."""
    logger.critical("a thread of the server failed", exc_info=failure.exc_value)
    os._exit(1)

"""`trtserve serve`: opens the port, then loads the models while it answers."""

import faulthandler
import logging
import os
import signal
import socket
import threading
from concurrent.futures import Future

from trtserve.api.app import create_app
from trtserve.api.http_server import create_server, listen, url_of
from trtserve.backends.selection import open_backends
from trtserve.cli.summary import log_summary
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError
from trtserve.repository.catalog import Catalog
from trtserve.repository.repository import Repository
from trtserve.scheduling.device import open_devices

logger = logging.getLogger(__name__)


def serve(catalog: Catalog, config: ServerConfig) -> None:
    sources = catalog.read_all()
    faulthandler.enable()  # a crash inside a library then says where it happened
    threading.excepthook = _exit_with_thread
    with (
        open_backends(config, [each.config for each in sources]) as backends,
        listen(config.host, config.port) as listener,
        open_devices(backends, config) as devices,
    ):
        _run(Repository(sources, config, devices, catalog), listener)
    logger.info("stopped")


def _run(repository: Repository, listener: socket.socket) -> None:
    devices, url = repository.devices, url_of(listener)
    server = create_server(create_app(repository, repository.config.max_request_bytes))
    for device in devices:
        device.on_failure = lambda: setattr(server, "should_exit", True)
    # uvicorn takes these over while it runs, and raises them again when it has stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    described = (
        f"{each.backend.capabilities.name} {each.backend.capabilities.version} on {each.info.id} "
        f"(lanes: {each.info.lane_count})"
        for each in devices
    )
    logger.info(
        "listening on %s, with %s", url, ", ".join(described), extra={"fields": {"url": url}}
    )

    def on_started(start: Future[None]) -> None:
        if start.exception():
            server.should_exit = True
        else:
            log_summary(repository, url)

    start = repository.start()
    start.add_done_callback(on_started)
    server.run([listener])

    failure = next((each.failure for each in devices if each.failure), None) or (
        start.exception() if start.done() else None
    )
    if isinstance(failure, DeviceLostError):
        logger.critical("%s", failure)
        os._exit(failure.exit_status)  # nothing on a lost device can be closed
    if repository.is_loading or server.force_exit or any(each.dispatcher.jobs for each in devices):
        # A build or a run may be inside the library, and the interpreter can't shut down safely
        # around one. What a load leaves in the caches is made to be picked up again.
        logger.info("stopped with work under way")
        if failure:
            logger.error("%s", failure)
            os._exit(getattr(failure, "exit_status", 1))
        os._exit(0)
    repository.close()
    if failure:
        raise failure


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """A server that has lost a lane would look alive, and leave its callers waiting."""
    logger.critical("a thread of the server failed", exc_info=failure.exc_value)
    os._exit(1)

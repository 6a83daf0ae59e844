"""`trtserve serve`: opens the ports, then loads the models while it answers."""

import faulthandler
import logging
import os
import signal
import threading
from concurrent.futures import Future

from trtserve.api.listeners import Listeners
from trtserve.backends.selection import open_backends
from trtserve.cli.summary import log_listening, log_summary
from trtserve.config.fields import suggest
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, DeviceLostError, UnsupportedModelError
from trtserve.repository.catalog import Catalog, Found, sources_of
from trtserve.repository.repository import Repository
from trtserve.scheduling.device import open_devices

logger = logging.getLogger(__name__)


def serve(catalog: Catalog, config: ServerConfig) -> None:
    models = catalog.read_each()
    _require_startable(models, config)
    configs = [each.config for each in sources_of(models)]
    faulthandler.enable()  # a crash inside a library then says where it happened
    threading.excepthook = _exit_with_thread
    with open_backends(config, configs) as backends, open_devices(backends, config) as devices:
        _run(Repository(models, config, devices, catalog))
    logger.info("stopped")


def _require_startable(models: Found, config: ServerConfig) -> None:
    """What would stop the start-up does so before any device is opened."""
    if not config.allow_http and config.grpc_port is None:
        raise ConfigError("allow_http is false and there is no grpc_port, so nothing is served")
    for name in config.preload:
        if name != "*" and name not in models:
            models[name] = ConfigError(
                f"no source holds a model '{name}'. {suggest(name, list(models))}"
            )
    for name, found in models.items():
        if isinstance(found, ConfigError) and config.exit_on_error is not False:
            is_invalid = config.exit_on_error is None and not isinstance(
                found, UnsupportedModelError
            )
            if config.preloads(name) or is_invalid:
                remedy = "\nWith --exit-on-error=false, the other models serve" * (len(models) > 1)
                raise type(found)(f"model '{name}': {found}{remedy}")


def _run(repository: Repository) -> None:
    devices, listeners = repository.devices, Listeners(repository)
    start: Future[None] = Future()

    def on_signal(number: int, frame: object) -> None:
        if repository.is_stopping and number == signal.SIGINT:
            listeners.force()
        listeners.stop()

    def on_open() -> None:
        nonlocal start
        log_listening(devices, listeners.addresses)
        start = repository.start()
        start.add_done_callback(
            lambda _: (
                listeners.stop()
                if start.exception()
                else log_summary(repository, listeners.addresses)
            )
        )

    for device in devices:
        device.on_failure = listeners.stop
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    listeners.run(on_open)

    failure = next((each.failure for each in devices if each.failure), None) or (
        start.exception() if start.done() else None
    )
    if isinstance(failure, DeviceLostError):
        logger.critical("%s", failure)
        os._exit(failure.exit_status)  # nothing on a lost device can be closed
    if (
        repository.is_loading
        or listeners.is_forced
        or any(each.dispatcher.jobs for each in devices)
    ):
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

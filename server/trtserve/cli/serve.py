"""`trtserve serve`: opens the ports, then loads the models while it answers."""

import faulthandler
import importlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from trtserve.api.auth.hosts import parse_allowed_hosts
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import read_tls
from trtserve.api.front_end import FrontEnd
from trtserve.backends.selection import open_backends
from trtserve.cli.summary import log_listening, log_summary
from trtserve.config.fields import suggest
from trtserve.config.server import ServerConfig
from trtserve.core.core import Core
from trtserve.core.services import open_core
from trtserve.errors import ConfigError, DeviceLostError, UnsupportedModelError
from trtserve.executor.executor import open_devices
from trtserve.processes.count import worker_count
from trtserve.repository.catalog import Catalog, Found, are_all_onnx, sources_of
from trtserve.repository.paths import PathHider
from trtserve.repository.startup import fails_alone

if TYPE_CHECKING:
    from trtserve.processes.history import History

logger = logging.getLogger(__name__)

_CANCELLED_LOADS_S = 0.5  # for them to end


class Host(Protocol):
    """What brings a core its requests."""

    def run(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        """Serves until it is stopped or a device fails. `on_open` is given the addresses."""

    def force(self) -> None: ...


def serve(catalog: Catalog, config: ServerConfig) -> int:
    """Serves until it is stopped, and returns the exit status. So does a core that it forks."""
    if not config.allow_http and config.grpc_port is None:
        raise ConfigError("allow_http is false and there is no grpc_port, so nothing is served")
    parse_allowed_hosts(config.allowed_hosts)
    keys, tls = KeyFile(config.api_keys) if config.api_keys else None, read_tls(config)
    prepare_process()
    if not (count := worker_count(config)):
        with opened_core(catalog, config) as (core, _):
            front_end = FrontEnd(core, keys, tls)
            _stop_at_signals(core, front_end)
            run_core(core, front_end)
        logger.info("stopped")
        return 0

    from trtserve.processes.core_host import CoreHost
    from trtserve.processes.supervisor import Supervisor
    from trtserve.processes.worker import run_worker

    if config.grpc_port is not None:  # once, and not in every worker
        importlib.import_module("trtserve.api.grpc.service")
    if isinstance(seat := Supervisor(config, count, keys).run(), int):
        return seat
    if not seat.is_core:
        run_worker(seat, keys, tls, PathHider([config.cache_dir, *catalog.paths]))
        os._exit(0)  # a thread may still be tokenising for a caller who has left
    history = seat.history if seat.history.is_restart else None
    with opened_core(catalog, seat.config, history) as (core, models):
        host = CoreHost(core, models, seat)
        run_core(core, host, host.note_started)
    logger.info("stopped")
    return 0


@contextmanager
def opened_core(
    catalog: Catalog, config: ServerConfig, history: "History | None" = None
) -> Iterator[tuple[Core, Found]]:
    """Opens the devices and the core. With a `history`, it takes the place of one that has died."""
    if history:
        models, config = history.recall(catalog, config)
    else:
        _require_startable(models := catalog.read_each(), config)
    sources = sources_of(models)
    opening = open_backends(
        config, [x.config for x in sources], needs_builder=are_all_onnx(sources)
    )
    with opening as backends, open_devices(backends, config) as devices:
        if backends[0].capabilities.device_kind == "cpu" and not history:
            gauges = backends[0].gauges()
            config = config.beside_host_budget(gauges.total_bytes, gauges.free_bytes)
        core = open_core(models, config, devices, catalog)
        if history:
            history.restore(core.repository)
        yield core, models


def _require_startable(models: Found, config: ServerConfig) -> None:
    """Raises for whatever would stop the start-up, before any device is opened."""
    for name in config.preload:
        if name != "*" and name not in models:
            models[name] = ConfigError(
                f"no source holds a model '{name}'. {suggest(name, list(models))}"
            )
    is_hopeless = bool(config.exit_on_error) and not sources_of(models)
    for name, found in models.items():
        if isinstance(found, ConfigError) and (is_hopeless or not fails_alone(found, config)):
            is_invalid = config.exit_on_error is True and not isinstance(
                found, UnsupportedModelError
            )
            if config.preloads(name) or is_invalid:
                has_others = len(models) > 1 and not is_hopeless
                remedy = "\nWith --exit-on-error=false, the other models serve" * has_others
                raise type(found)(f"model '{name}': {found}{remedy}")


def _stop_at_signals(core: Core, front_end: FrontEnd) -> None:
    def on_signal(number: int, frame: object) -> None:
        if core.is_stopping and number == signal.SIGINT:
            front_end.force()
        front_end.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)


def run_core(core: Core, host: Host, note_started: Callable[[], None] = lambda: None) -> None:
    """Loads the models while the host serves, and closes the core when the host has stopped."""
    repository, devices = core.repository, core.repository.devices
    start: Future[None] = Future()

    def on_open(addresses: Mapping[str, str]) -> None:
        def on_started(start: Future[None]) -> None:
            if start.exception():
                host.force()
            elif not core.is_stopping:
                note_started()
                log_summary(repository, addresses)

        nonlocal start
        log_listening(devices, addresses)
        start = repository.start()
        start.add_done_callback(on_started)

    host.run(on_open)

    failure = repository.failure or (start.exception() if start.done() else None)
    if isinstance(failure, DeviceLostError):
        logger.critical("%s", failure)
        os._exit(failure.exit_status)  # nothing on a lost device can be closed
    repository.workers.wait_until_idle(_CANCELLED_LOADS_S)
    repository.python.stop_all()  # so that the models finalize, however the process then ends
    if repository.is_loading or any(each.scheduler.jobs for each in devices):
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


def prepare_process() -> None:
    _allow_more_files()
    faulthandler.enable()  # a crash inside a library then says where it happened
    threading.excepthook = _exit_with_thread


def _allow_more_files() -> None:
    """Raises the limit on open files. At the usual 1024, callers could block all loads."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        least, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(least, min(most, 1 << 16)), most))


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Ends the process. A server that has lost a thread would look alive, and answer no one."""
    logger.critical("a thread of the server failed", exc_info=failure.exc_value)
    os._exit(1)

"""A server with no ports, inside another program's process and on its event loop."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from trtserve.api.front_end import FrontEnd
from trtserve.api.intake import Intake
from trtserve.api.sockets import Sockets
from trtserve.cli.serve import opened_core, run_core
from trtserve.config.files import locating
from trtserve.config.server import ServerConfig
from trtserve.core.core import Core
from trtserve.core.event_loop import TICK_S, pulse
from trtserve.errors import TrtserveError
from trtserve.ray_serve.arguments import Fleet
from trtserve.repository.catalog import Catalog


class EmbeddedServer:
    """Lives the life of `trtserve serve`, with a thread in place of the main one.

    That thread opens and closes the devices, and sleeps in between. So the watchdog and the stop
    are those of any server, and a lost device ends the process. It is made on the event loop.
    """

    def __init__(
        self,
        fleet: Fleet,
        config: ServerConfig,
        url: str,
        on_unasked_end: Callable[[BaseException | None], None],
    ) -> None:
        self._fleet, self._config, self._url = fleet, config, url
        self._on_unasked_end = on_unasked_end
        self._loop = asyncio.get_running_loop()
        self._core: Core | None = None
        self._is_stopping = False
        self._ended: Future[None] = Future()

    async def start(self) -> tuple[Core, Intake]:
        """Returns once the server is ready, or raises what has kept it from that."""
        threading.Thread(target=self._live, name="server", daemon=True).start()
        while self._core is None or self._core.why_not_ready:
            if self._ended.done():
                raise self._ended.exception() or TrtserveError("it was stopped while it started")
            await asyncio.sleep(TICK_S)
        self._ended.add_done_callback(self._note_end)
        return self._core, self._intake

    async def stop(self) -> None:
        self._is_stopping = True
        while not self._ended.done():
            if self._core:
                self._front_end.stop()
            await asyncio.sleep(TICK_S)

    def run(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        asyncio.run_coroutine_threadsafe(self._serve(on_open), self._loop).result()

    def force(self) -> None:
        self._front_end.force()

    def _live(self) -> None:
        path = self._fleet.config_path
        try:
            with locating(lambda keys: [(path, keys)]):
                catalog = Catalog(self._fleet.sources, self._config, path)
                with opened_core(catalog, self._config) as (core, _):
                    self._intake = Intake(core.config)
                    self._front_end = FrontEnd(core, None, None, self._intake)
                    self._core = core
                    run_core(core, self)
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        assert self._core is not None
        pulse(self._core)
        no_sockets = Sockets(self._config.model_copy(update={"allow_http": False}))
        await self._front_end.serve(no_sockets, lambda _: on_open({"url": self._url}))

    def _note_end(self, ended: Future[None]) -> None:
        if not self._is_stopping:
            self._on_unasked_end(ended.exception())

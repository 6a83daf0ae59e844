"""Gives Python models their way into the core. To it they are one more client."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from trtserve.config.server import ServerConfig
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import NotFoundError, TrtserveError
from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.catalog import Catalog, Found

# Triton's call doesn't wait at all. The model that is unloaded may be waiting for the caller.
_UNLOAD_PATIENCE_S = 2.0


def open_core(
    models: Found, config: ServerConfig, devices: Sequence[DeviceExecutor], catalog: Catalog
) -> Core:
    """Returns a core whose Python models can call other models."""
    core = Core(models, config, devices, catalog)
    core.repository.python.open_services = partial(CoreServices, core)
    return core


class CoreServices:
    """It is made on the Python models' event loop, which alone calls it."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.infer = CoreClient(core).call
        self.public_text = core.public_text

    async def load_model(self, name: str, triton_json: str | None) -> None:
        self._core.require_load_calls()
        await self._core.load(name, triton_json)

    async def unload_model(self, name: str, *, with_steps: bool) -> None:
        self._core.require_load_calls()
        with suppress(NotFoundError, TimeoutError):
            async with asyncio.timeout(_UNLOAD_PATIENCE_S):
                await self._core.unload(name, with_steps=with_steps)

    async def is_model_ready(self, name: str, version: str | None) -> bool:
        try:
            await self._core.require_ready(name, version)
        except TrtserveError:
            return False
        return True

"""The calls besides inference that HTTP and gRPC share: server metadata, index, load and unload."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress

from pydantic import BaseModel

from trtserve import __version__
from trtserve.core.core import Core
from trtserve.core.metadata import IndexRow, State
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    NotFoundError,
    TrtserveError,
    UnsupportedRequestError,
)
from trtserve.protocol.json_data import show

NO_UPLOADS = "files can't be uploaded with a load. Put them in the model's folder, and load it"
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


def describe_server(core: Core) -> ServerMetadata:
    config = core.config
    extensions = [*_EXTENSIONS, "system_shared_memory"] if config.allow_client_shm else _EXTENSIONS
    return ServerMetadata(name=config.server_name, version=__version__, extensions=extensions)


async def index(core: Core, *, only_ready: bool) -> list[IndexRow]:
    rows = await asyncio.to_thread(core.index)
    return [row for row in rows if row.state is State.READY or not only_ready]


async def load(core: Core, name: str, parameters: Mapping[str, object]) -> None:
    core.require_load_calls()
    if any(key.startswith("file:") for key in parameters):
        raise UnsupportedRequestError(NO_UPLOADS)
    if unknown := [key for key in parameters if key != "config"]:
        raise InvalidRequestError(
            f"unrecognized load parameter {show(unknown[0])}, expected 'config'"
        )
    if not isinstance(config := parameters.get("config"), str | None):
        raise InvalidRequestError(
            f"the load parameter 'config' is {show(config)}, expected a string of JSON"
        )
    lead = f"load failed for model {show(name)}"  # Triton's words, which clients match on
    try:
        await _finished(core.load(name, config or None), lead)
    except (ConfigError, NotFoundError) as error:  # 400, as in Triton
        raise InvalidRequestError(core.public_text(error)) from None


async def unload(core: Core, name: str, parameters: Mapping[str, object]) -> None:
    core.require_load_calls()
    with_steps = parameters.get("unload_dependents") is True
    with suppress(NotFoundError):  # as in Triton
        await _finished(core.unload(name, with_steps=with_steps), f"failed to unload {show(name)}")


async def _finished(task: Awaitable[None], lead: str) -> None:
    try:
        await task
    except TrtserveError as error:
        raise error.within(lead) from None

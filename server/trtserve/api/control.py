"""The calls besides inference that HTTP and gRPC share: server metadata, index, load and unload."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel

from trtserve import __version__
from trtserve.api.fleet import Fleet, Header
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

T = TypeVar("T")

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
_under_way: set[asyncio.Task[Any]] = set()  # the loop itself keeps no task alive


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


def describe_server(core: Core) -> ServerMetadata:
    config = core.config
    extensions = [*_EXTENSIONS, "system_shared_memory"] if config.allow_client_shm else _EXTENSIONS
    return ServerMetadata(name=config.server_name, version=__version__, extensions=extensions)


async def index(core: Core, header: Header, *, only_ready: bool) -> list[IndexRow]:
    rows = await Fleet(core.config, header).index(await asyncio.to_thread(core.index))
    return [row for row in rows if row.state is State.READY or not only_ready]


async def load(
    core: Core, header: Header, name: str, parameters: Mapping[str, object]
) -> list[str]:
    """Returns what the load has changed of the model's inputs and outputs.

    Other replicas follow only once it has loaded here, so a broken version reaches none of them.
    """
    core.require_load_calls()
    fleet = Fleet(core.config, header)
    if any(key.startswith("file:") for key in parameters):
        raise UnsupportedRequestError(NO_UPLOADS)
    if unknown := [key for key in parameters if key not in ("config", "on_demand")]:
        raise InvalidRequestError(
            f"unrecognized load parameter {show(unknown[0])}, expected 'config' or 'on_demand'"
        )
    if not isinstance(config := parameters.get("config"), str | None):
        raise InvalidRequestError(
            f"the load parameter 'config' is {show(config)}, expected a string of JSON"
        )
    if not isinstance(on_demand := parameters.get("on_demand", False), bool):
        raise InvalidRequestError(
            f"the load parameter 'on_demand' is {show(on_demand)}, expected true or false"
        )

    async def load_everywhere() -> list[str]:
        changes = await core.load(name, config or None, on_demand=on_demand)
        await fleet.control(name, "load", {**parameters, "on_demand": True})
        return changes

    lead = f"load failed for model {show(name)}"  # Triton's words, which clients match on
    try:
        return await _finished(load_everywhere(), lead)
    except (ConfigError, NotFoundError) as error:  # 400, as in Triton
        raise InvalidRequestError(core.public_text(error)) from None


async def unload(core: Core, header: Header, name: str, parameters: Mapping[str, object]) -> None:
    core.require_load_calls()
    fleet, with_steps = Fleet(core.config, header), parameters.get("unload_dependents") is True

    async def unload_everywhere() -> None:
        with suppress(NotFoundError):  # as in Triton
            await core.unload(name, with_steps=with_steps)
        await fleet.control(name, "unload", {"unload_dependents": with_steps})

    await _finished(unload_everywhere(), f"failed to unload {show(name)}")


def see_through(work: Coroutine[None, None, T]) -> asyncio.Future[T]:
    """Starts work that must outlast its request. Cancelling the future leaves it running."""
    _under_way.add(task := asyncio.create_task(work))
    task.add_done_callback(_under_way.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return asyncio.shield(task)


async def _finished(work: Coroutine[None, None, T], lead: str) -> T:
    """Sees it through even if its caller leaves, or replicas would be left with other versions."""
    try:
        return await see_through(work)
    except TrtserveError as error:
        raise error.within(lead) from None

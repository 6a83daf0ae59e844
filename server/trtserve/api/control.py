"""Triton's model repository extension, for HTTP and gRPC alike: index, load and unload."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress

from trtserve.api.http import schemas
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    NotFoundError,
    TrtserveError,
    UnavailableError,
    UnsupportedRequestError,
)
from trtserve.protocol.json_data import show
from trtserve.repository.repository import Repository
from trtserve.repository.servable import State

NO_UPLOADS = "files can't be uploaded with a load. Put them in the model's folder, and load it"


async def index(repository: Repository, *, only_ready: bool) -> list[schemas.IndexRow]:
    rows = await asyncio.to_thread(lambda: list(_rows(repository)))
    return [row for row in rows if row.state is State.READY or not only_ready]


async def load(repository: Repository, name: str, parameters: Mapping[str, object]) -> None:
    _require_allowed(repository)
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
        await _finished(repository.load(name, config or None), lead)
    except (ConfigError, NotFoundError) as error:  # 400, as in Triton
        raise InvalidRequestError(repository.public_text(error)) from None


async def unload(repository: Repository, name: str) -> None:
    _require_allowed(repository)
    with suppress(NotFoundError):  # as in Triton
        await _finished(repository.unload(name), f"failed to unload {show(name)}")


def _require_allowed(repository: Repository) -> None:
    if repository.is_stopping:
        raise UnavailableError("the server is stopping")
    if not repository.config.allow_load_calls:
        raise UnavailableError(
            "explicit model load / unload is not allowed if polling is enabled, or load calls are "
            "off. Start the server with --model-control-mode=explicit, or with allow_load_calls"
        )


async def _finished(task: Future[None], lead: str) -> None:
    try:
        await asyncio.wrap_future(task)
    except TrtserveError as error:
        raise error.within(lead) from None


def _rows(repository: Repository) -> Iterator[schemas.IndexRow]:
    for name in repository.names():
        entry = repository.entries.get(name)
        if entry is None or entry.state is None:
            yield schemas.IndexRow(name=name)
            continue
        sources, stats = entry.sources, entry.stats
        for version in stats or [None]:
            if version is None or version in sources:
                state, reason = entry.state, entry.reason or None
            else:
                state, reason = State.UNAVAILABLE, "unloaded"
                if not stats[version].loads:  # a new one, which has failed
                    reason = entry.reason or reason
            yield schemas.IndexRow(name=name, version=version, state=state, reason=reason)

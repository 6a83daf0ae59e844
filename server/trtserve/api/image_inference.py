"""Reads a request to a model that has `images`, and turns its files into tensors."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from trtserve.api.intake import Intake
from trtserve.errors import ConfigError, QueueTimeoutError, UnavailableError
from trtserve.executor.executor import MAX_WAIT_NS
from trtserve.protocol.request import InferRequest
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry
from trtserve.spec.views import View
from trtserve.tasks.images.request import Files, Parameters, has_files, request_of_file

if TYPE_CHECKING:
    from trtserve.api.inference import Exchange


async def read_with_images(
    repository: Repository,
    intake: Intake,
    entry: Entry,
    version: str | None,
    exchange: "Exchange[Any]",
) -> tuple[InferRequest, Parameters]:
    """With the response's parameters. The pending allowance has let it in, and isn't yet charged.

    Its `timeout_us` is what the wait for its images has left.
    """
    config = entry.source(version).config
    if (content := await exchange.read_image(entry, version)) is None:
        request = exchange.read_at_once() or await exchange.read(entry, version)
    else:
        intake.reading.held_bytes += len(content)
        try:
            request = request_of_file(content, await _view(repository, entry, version))
        finally:
            intake.reading.held_bytes -= len(content)
    intake.pending.require(request.size_bytes)
    if not has_files(request, config.images):
        return request, {}

    limits_ns = (request.timeout_us * 1000, config.queue.terms(request.priority)[1])
    timeout_ns, started_ns = min(filter(None, limits_ns), default=0), time.monotonic_ns()
    try:
        async with asyncio.timeout(min(timeout_ns, MAX_WAIT_NS) / 1e9 or None):
            parameters = await _decode(repository, intake, entry, version, exchange, request)
    except TimeoutError:
        raise QueueTimeoutError(
            f"Request timeout expired after {timeout_ns / 1e6:g} ms, before its images were decoded"
        ) from None
    if timeout_ns:
        request.timeout_us = max((started_ns + timeout_ns - time.monotonic_ns()) // 1000, 1)
    return request, parameters


async def _decode(
    repository: Repository,
    intake: Intake,
    entry: Entry,
    version: str | None,
    exchange: "Exchange[Any]",
    request: InferRequest,
) -> Parameters:
    """Replaces the request's files by tensors. Whatever would refuse those is asked first."""

    def watch(turn: asyncio.Future[Any]) -> None:
        intake.replies.add(turn)
        turn.add_done_callback(intake.replies.discard)
        exchange.watch(turn)
        if intake.is_given_up and intake.refusal and not turn.done():
            turn.set_exception(intake.refusal.again())

    pending, held_bytes = intake.pending, request.size_bytes
    pending.held_bytes += held_bytes
    try:
        files = Files(request.inputs, await _view(repository, entry, version))
        outlines = await files.outline(repository.config.max_request_bytes, watch)
    finally:
        pending.held_bytes -= held_bytes
    if model := entry.loaded(version):
        model.fitter.fit(request.inputs | outlines)
        model.fitter.check_outputs(request.outputs)
    request.size_bytes = held_bytes = held_bytes + sum(each.nbytes for each in outlines.values())
    require_room = partial(entry.require_room, version, held_bytes)
    require_room()
    pending.require(held_bytes)

    pending.held_bytes += held_bytes
    try:
        tensors, parameters = await files.decode(intake.decoding, watch, require_room)
    finally:
        pending.held_bytes -= held_bytes
    request.inputs |= tensors
    return parameters


async def _view(repository: Repository, entry: Entry, version: str | None) -> View:
    try:
        return await repository.view(entry, entry.source(version))
    except ConfigError as error:  # of a model that loads on demand
        raise UnavailableError(f"'{entry.name}' failed to load: {error}") from None

"""The deployment's request router, which puts the front into each of Ray's HTTP proxies.

Ray would let a router choose a replica before the body has come, and then have that replica fetch
the body and stream its response, which takes several calls between the two. It couldn't place by
a name in the body, nor send a request again. So this one has the proxy take the response from the
front, which makes one call. All that we use of Ray's internals in the proxy is here.

Ray pickles this module's classes whole, with every global that they name.
"""

import asyncio
import logging
import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from ray._private import worker
from ray.exceptions import ActorDiedError, RayActorError, RayError
from ray.serve._private.common import ReplicaID, ReplicaQueueLengthInfo, RequestMetadata
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
from starlette.types import Message

from trtserve.errors import TrtserveError
from trtserve.ray_serve.front import Front
from trtserve.ray_serve.messages import Report
from trtserve.ray_serve.roster import ReplicaEndedError, ReplicaLostError

logger = logging.getLogger(__name__)


class FrontRouter(RequestRouter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._front = Front()
        self._stand_in = _StandIn(self._front, ReplicaID("front", self._deployment_id))

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._front.roster.listed = [_Peer(each) for each in replicas]

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Is asked only about calls through a handle, for which any replica will do."""
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Ray would ask in a busy loop
        return [candidate_replicas]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        if pending_request.metadata.is_http_request:
            return cast(RunningReplica, self._stand_in)
        return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)


class _Peer:
    def __init__(self, replica: RunningReplica) -> None:
        self.key = replica.replica_id.unique_id
        self._replica = replica

    @property
    def report(self) -> Report | None:
        return cast(Report, self._replica.routing_stats) or None

    async def ask(self, method: str, argument: object) -> Any:
        metadata = RequestMetadata("", "", call_method="ask")
        # Ray passes bytes as they are, and its own way with objects costs more than this.
        request = PendingRequest([pickle.dumps((method, argument))], {}, metadata)
        result: Any = self._replica.try_send_request(request, with_rejection=False)
        try:
            return pickle.loads(await result.get_async())
        except ActorDiedError:
            raise ReplicaEndedError("a replica ended before it answered") from None
        except RayActorError:
            raise ReplicaLostError("a replica can't be reached") from None
        except RayError:  # whose text has a traceback, which the proxy would give to the caller
            logger.exception("a call to a replica failed")
            raise TrtserveError("the call failed; the log of Ray's proxy has the cause") from None
        except asyncio.CancelledError:
            result.cancel()
            raise


class _StandIn:
    """Takes the place of a chosen replica."""

    is_cross_language = False
    actor_id = None

    def __init__(self, front: Front, replica_id: ReplicaID) -> None:
        self.replica_id = replica_id
        self._front = front

    def try_send_request(self, request: PendingRequest, with_rejection: bool) -> "_Result":
        return _Result(self._front, request)


class _Result:
    """Takes the place of a replica's result. The proxy iterates over it, on its own event loop."""

    def __init__(self, front: Front, request: PendingRequest) -> None:
        self._callbacks: list[Callable[[object], None]] = []
        self._batches = front.respond(
            pickle.loads(request.args[0]).asgi_scope, _Inbox(request.metadata).receive
        )

    async def get_rejection_response(self) -> ReplicaQueueLengthInfo:
        return ReplicaQueueLengthInfo(accepted=True, num_ongoing_requests=0)

    def add_done_callback(self, callback: Callable[[object], None]) -> None:
        self._callbacks.append(callback)

    def cancel(self) -> None:
        """Only tells Ray's counts. The proxy itself cancels the task that waits for the front."""
        self._finish()

    async def __anext__(self) -> bytes:
        try:
            return pickle.dumps(await anext(self._batches))
        except BaseException:  # which includes the response's end
            self._finish()
            raise

    def _finish(self) -> None:
        with suppress(IndexError):  # the router's thread may be here too
            while True:
                self._callbacks.pop()(None)


class _Inbox:
    """Takes a request's body from the proxy in which it waits."""

    def __init__(self, metadata: RequestMetadata) -> None:
        self._metadata = metadata
        self._messages: deque[Message] = deque()

    async def receive(self) -> Message:
        if not self._messages:
            proxy = worker.global_worker.actors[worker.global_worker.actor_id].http_proxy
            with suppress(KeyError):  # it has finished with the request
                self._messages.extend(await proxy.receive_asgi_messages(self._metadata))
        return self._messages.popleft() if self._messages else {"type": "http.disconnect"}

"""Remembers the requests that can never fit, so that sending one again evicts nothing.

What a run needs may show only by running it, with more room each time. So the first such request
can evict every other model before it is refused. After that it is refused at the door. If its
values decide and are too many to hash on the event loop, it runs in the room that there is, and is
refused when that turns out too small.
"""

import hashlib
import logging
import threading
from typing import NamedTuple

import numpy as np

from trtserve.errors import OutOfMemoryError
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.repository.admission import Admission
from trtserve.repository.servable import Servable
from trtserve.scheduler.requests import Request
from trtserve.spec.tensors import Shape

logger = logging.getLogger(__name__)

_MAX_REMEMBERED = 1024  # in all, since callers choose the shapes
_MAX_ELEMENTS_AT_DOOR = 1 << 14
_STRINGS_PER_STEP = 1 << 12  # between which other threads can have the GIL

# A model's name and revision, whether the request is a slice, and its inputs' shapes.
_Key = tuple[str, int, bool, frozenset[tuple[str, Shape]]]


class _Finding(NamedTuple):
    device: DeviceExecutor
    needed_bytes: int | None  # with the model's own. None: it is too large for the pool.
    error: OutOfMemoryError


class OversizedRequests:
    """Notes each request that can never fit, and refuses its like. Any thread may call."""

    def __init__(self, admission: Admission) -> None:
        self.names: frozenset[str] = frozenset()  # of the models that have any
        self._admission = admission
        # For each key: by the digest of the inputs, or by b"" where the shapes alone decide.
        self._findings: dict[_Key, dict[bytes, _Finding]] = {}
        self._lock = threading.Lock()  # among those who write

    def is_hopeless(
        self,
        servable: Servable,
        device: DeviceExecutor,
        instance: ModelInstance,
        request: Request,
        error: OutOfMemoryError,
    ) -> bool:
        """Says whether no eviction could make room for a refused request, and then remembers it."""
        key = _key(servable, instance.revision, request)
        if self._known(servable, key, request, may_hash=True):
            return True
        own = servable.copies.get(device, {}).values() or [instance]
        own_bytes = sum(each.footprint.kept_bytes for each in own)
        needed_bytes = request.needed_bytes + own_bytes if request.needed_bytes else None
        finding = _Finding(device, needed_bytes, error.again())
        if self._could_fit(servable, finding):
            return False
        logger.warning(
            "model '%s': a request can never fit, and is refused at once from now on: %s",
            servable.name,
            error,
        )
        digest = b"" if instance.is_sized_by_shapes else _digest(request)
        with self._lock:
            self._findings[key] = self._findings.pop(key, {}) | {digest: finding}
            while sum(map(len, self._findings.values())) > _MAX_REMEMBERED:
                del self._findings[next(iter(self._findings))]
            self.names = frozenset(name for name, *_ in self._findings)
        return True

    def refuse_if_known(self, servable: Servable, version: str, request: Request) -> None:
        """Raises OutOfMemoryError if such a request has been hopeless, and still is."""
        instance, artifact = servable.loaded(version), servable.artifact(version)
        if (known := instance or artifact) is None:
            return
        is_small = sum(each.size for each in request.inputs.values()) <= _MAX_ELEMENTS_AT_DOOR
        key = _key(servable, known.revision, request)
        if finding := self._known(servable, key, request, may_hash=is_small):
            finding.device.count_refusal(servable.name, finding.error)
            raise finding.error.again()

    def _known(
        self, servable: Servable, key: _Key, request: Request, *, may_hash: bool
    ) -> _Finding | None:
        if not (findings := self._findings.get(key)):
            return None
        finding = findings.get(b"") or (findings.get(_digest(request)) if may_hash else None)
        return finding if finding and not self._could_fit(servable, finding) else None

    def _could_fit(self, servable: Servable, finding: _Finding) -> bool:
        """Says whether it could fit now: a model that was in its way may have been unloaded."""
        return finding.needed_bytes is not None and any(
            finding.needed_bytes <= self._admission.most_room_bytes(device, servable)
            for device in servable.copies or [finding.device]
        )


def _key(servable: Servable, revision: int, request: Request) -> _Key:
    shapes = frozenset((name, array.shape) for name, array in request.inputs.items())
    return servable.name, revision, request.is_slice, shapes


def _digest(request: Request) -> bytes:
    """Tells requests of one shape apart, so that one caller's values can't shut another's out."""
    digest = hashlib.sha256()
    for name in sorted(request.inputs):
        array = request.inputs[name]
        if array.dtype.hasobject:
            for start in range(0, array.size, _STRINGS_PER_STEP):
                strings = array.flat[start : start + _STRINGS_PER_STEP]
                digest.update(np.fromiter(map(len, strings), np.int64).data)
                digest.update(b"".join(strings))
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()

"""What crosses the core's boundary, and requests that fan out into slices."""

import asyncio
import pickle
import queue

import numpy as np
import pytest

from tests.support.callers import SLOW, Runs
from tests.support.triton_tools import until
from trtserve.errors import InvalidRequestError, NotFoundError, QueueTimeoutError, UnavailableError
from trtserve.repository.servable import State
from trtserve.spec.messages import Answer, CoreRequest, Split

NEGATE = "g (float[N, 1] x) => (float[N, 1] y) {y = Neg(x)}"
DOUBLE = "g (float[N, 1] x) => (float[N, 1] y) {y = Add(x, x)}"
TWO_ROWS = {"profiles": [{"dims": {"N": [1, 1, 2]}}]}


@pytest.fixture
def device():
    return "cpu"


def column(*values):
    return {"x": np.float32(values)[:, None]}


def copied(message):
    """As it would arrive in another process. Futures, locks and engines can't be pickled."""
    return pickle.loads(pickle.dumps(message))


def test_everything_that_crosses_the_boundary_could_travel_between_processes(host):
    host.add("m", NEGATE, **TWO_ROWS)
    core, responses = host.start(load="on-demand").core, queue.SimpleQueue()
    client_id = core.connect(lambda some, is_idle: [responses.put(copied(x)) for x in some])
    wrong = {"x": np.ones((1, 1), np.int64)}
    for inputs, kind in [
        (wrong, InvalidRequestError),
        (column(1), Answer),
        (column(1, 2, 3), Split),
    ]:
        request = copied(CoreRequest("m", inputs))
        assert copied(core.submit(client_id, request)).timeout_ns == 0
        request_id, outcome = responses.get(timeout=60)
        assert (request_id, type(outcome)) == (request.id, kind)
    core.disconnect(client_id)
    assert not host.repository.find("m").is_busy

    reports = core.reports
    snapshots = [core.capacity("m", None), core.index(), core.capabilities(), reports.memory()]
    snapshots += [
        reports.status(),
        reports.statistics(),
        reports.metrics(),
        core.resolve("m", None),
    ]
    snapshots += [asyncio.run(ask("m", None)) for ask in (core.describe, core.view)]
    assert copied(snapshots) == snapshots


def sliced(host, monkeypatch, meanwhile, **options):
    """Sends twelve rows, and calls `meanwhile` while the second slice is running."""
    runs, inputs = Runs(monkeypatch), column(1, 2, SLOW, *range(4, 13))

    async def send():
        answer = host.send("m", inputs, **options)
        await asyncio.to_thread(runs.wait_for_slow)
        await meanwhile()
        runs.release()
        return await answer

    return asyncio.run(send()).outputs["y"] / inputs["x"]


def test_once_a_slice_has_run_no_timeout_or_full_queue_stops_the_rest(host, monkeypatch):
    async def outlast_the_timeout():
        with pytest.raises(QueueTimeoutError):
            await host.send("other", column(1))

    queue_config = {"timeout": "1s", "max_size": 4}
    for name in ("m", "other"):
        host.add(name, NEGATE, queue=queue_config, **TWO_ROWS)
    host.start(streams=1, device={"enable_express_stream": False})
    assert (sliced(host, monkeypatch, outlast_the_timeout) == -1).all()
    assert host.model("m").stats.request_times.count == 1


def test_further_slices_take_no_place_in_the_queue(host, monkeypatch):
    async def fill_the_queue():
        await asyncio.to_thread(until, lambda: host.model("m").queue.depth)
        others.extend(host.send("m", column(1)) for _ in range(4))
        with pytest.raises(UnavailableError, match="maximum queue size of 4"):
            host.send("m", column(1))
        for each in others:
            each.cancel()

    others = []
    host.add("m", NEGATE, queue={"max_size": 4}, **TWO_ROWS)
    host.start(streams=1)
    assert (sliced(host, monkeypatch, fill_the_queue) == -1).all()


def test_an_unload_waits_for_all_slices_and_takes_no_new_request(host, monkeypatch):
    async def unload():
        unloads.append(host.repository.unload("m"))
        await asyncio.to_thread(until, lambda: servable.status.state is State.UNLOADING)
        with pytest.raises(NotFoundError, match="it is being unloaded"):
            host.send("m", column(1))

    host.add("m", NEGATE, **TWO_ROWS)
    unloads, servable = [], host.start(streams=1).repository.find("m")
    assert (sliced(host, monkeypatch, unload) == -1).all()
    unloads[0].result(60)


def test_slices_go_on_after_an_eviction(host, monkeypatch):
    async def evict():
        host.repository.workers.submit("m", lambda: admission.evict(servable, "evicted"))
        await asyncio.to_thread(until, lambda: not servable.copies)

    host.add("m", NEGATE, **TWO_ROWS)
    host.start(streams=1, load="on-demand").infer("m", **column(1))
    admission, servable = host.repository.manager.admission, host.repository.find("m")
    assert (sliced(host, monkeypatch, evict) == -1).all()
    assert (servable.stats["1"].loads, servable.stats["1"].batch_rows.total) == (2, 13)


def test_a_reload_between_two_slices_leaves_no_mixed_answer(host, monkeypatch):
    async def reload():
        host.add("m", DOUBLE, **TWO_ROWS)
        host.repository.load("m")
        await asyncio.to_thread(until, lambda: host.model("m") is not old)

    host.add("m", NEGATE, **TWO_ROWS)
    old = host.start(streams=1).model("m")
    assert (sliced(host, monkeypatch, reload) == 2).all()

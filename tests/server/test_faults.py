"""Runs that fail or never end, a device that is lost, and a server that is told to stop."""

import os
import platform
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support.callers import ALONE, ON_BOTH, SLOW, VECTOR, Runs, calling, listening, message
from tests.support.harness import SERVE, TRTSERVE, Server, serving, tensor, write_model
from tests.support.triton_tools import until
from trtserve.errors import InvalidRequestError, TrtserveError, UnsupportedModelError

TRAPS = (sys.platform, platform.machine()) == ("linux", "x86_64")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
OPERATORS = {"div": "Div", "mod": "Mod", "fmod": "Mod<fmod=1>"}
# It goes round as often as its largest value says.
LOOP = """g (float[N] x) => (float[N] y) {
    most = ReduceMax<keepdims=0>(x) count = Cast<to=7>(most) go = Constant<value=bool {1}>()
    z = Loop(count, go, x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
        d = Identity(c) w = Identity(v)}>
    y = Neg(x)}"""
ENDLESS = 1e15
HELD = {"batching": {"max_delay": "1h"}}
FAULT, HANG, FREEZE = 666, 667, 668
on_the_double = pytest.mark.parametrize("device", ["double"])


@pytest.fixture
def device():
    return "cpu"


@contextmanager
def failing(*arguments, program=TRTSERVE):
    """A server that has to end by itself, with status 1. Its log is whole afterwards."""
    command = [*program, *SERVE, *map(str, arguments), "--grpc-port", "0", "--log-format", "json"]
    command += ["--workers", "0"]  # with any, its core would be restarted
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            server.wait_for_log("ready")
            with server.http:
                yield server
            server.log += process.communicate(timeout=60)[1].splitlines()
            assert process.returncode == 1
        finally:
            process.kill()


def health(server):
    return [server.http.get(f"/v2/health/{name}").status_code for name in ("live", "ready")]


def start_running(server, callers, transport, model, value):
    call = callers.call(transport, model, value)
    until(lambda: server.memory(model)["in_flight"] and not callers.depth(model))
    return call


@pytest.mark.parametrize("name", INTEGERS)
def test_a_bad_division_fails_only_its_own_request(host, name):
    def divide(model, a, b, counts):
        return model, {"a": np.full(counts[0], a, name), "b": np.full(counts[1], b, name)}

    for model, operator in OPERATORS.items():
        graph = f"g ({name}[N] a, {name}[M] b) => ({name}[K] y) {{y = {operator}(a, b)}}"
        host.add(model, graph, **ALONE)
    host.start()
    least = np.iinfo(name).min
    for model in OPERATORS:
        for counts in ((1, 1), (40, 1), (1, 40), (40, 40)):  # each has a kernel of its own
            cases = [(7, 0), (least, -1 if least else 1), (7, 2)]
            zero, edge, sound = host.at_once([divide(model, *each, counts) for each in cases])
            assert isinstance(zero, InvalidRequestError)
            assert "by zero" in str(zero)
            assert set(sound.outputs["y"]) == {3 if model == "div" else 1}
            if isinstance(edge, InvalidRequestError):
                assert least <= -(2**31)
                assert "an integer division overflowed" in str(edge)
            else:  # where the processor doesn't trap, it wraps
                assert set(edge.outputs["y"]) == {least if model == "div" else 0}


@pytest.mark.skipif(not TRAPS, reason="only an x86 traps")
def test_a_division_that_traps_spares_the_rest_of_its_batch(host):
    graph = "g (int64[N] a, int64[N] b) => (int64[N] y) {y = Div(a, b)}"
    host.add("m", graph, max_batch_size=3, batching={"enabled": True, "max_delay": "1h"})
    pairs = [(8, 2), (-(2**63), -1), (9, -1)]
    requests = [("m", {"a": np.array([[a]]), "b": np.array([[b]])}) for a, b in pairs]
    first, bad, last = host.start().at_once(requests)
    assert (first.outputs["y"].item(), last.outputs["y"].item()) == (4, -9)
    assert "an integer division overflowed" in str(bad)


@pytest.mark.skipif(not TRAPS, reason="only an x86 traps")
def test_a_division_of_constants_that_traps_fails_only_its_load(host):
    constants = f"<int64 a = {{{-(2**63)}}}, int64 b = {{-1}}>"
    host.add("m", f"g (int64[N] x) => (int64[N] y) {constants} {{c = Div(a, b) y = Add(x, c)}}")
    with pytest.raises(UnsupportedModelError, match=r"model 'm'.*division .*overflowed"):
        host.start()


@pytest.mark.skipif(not TRAPS, reason="only an x86 traps")
def test_a_trap_outside_a_run_still_ends_the_process_and_says_where():
    program = """if True:
        import ctypes, faulthandler, resource
        from trtserve.backends.onnxruntime import c_api
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        c_api.create_allocator(None)
        c_api.begin_block(None, 0)
        ctypes.CDLL(None).div(1, 0)
        print(c_api.end_block().bad_divisions, flush=True)
        ctypes.CDLL(None).div(1, 0)"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout) == (-signal.SIGFPE, b"1\n")
    assert b"line 10 in <module>" in result.stderr


def test_a_bug_in_a_run_fails_one_request_and_not_its_stream(host, caplog):
    host.add("m", VECTOR, **ALONE)
    host.start(streams=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host.model("m").engine, "run", lambda *_: {}["secret"])
        with pytest.raises(TrtserveError, match=r"^the run failed; the server's log has the cause"):
            host.infer("m", x=np.ones(1, np.float32))
    assert "KeyError: 'secret'" in caplog.text
    assert host.infer("m", x=np.ones(1, np.float32)).outputs["y"] == -1


@pytest.mark.parametrize("strategy", ["static", "user_managed"])
def test_run_timeout_stops_one_request_of_a_batch(host, strategy):
    batching = {"enabled": True, "max_delay": "1h", "preferred_sizes": [2]}
    host.add("m", LOOP, strategy=strategy, batching=batching)
    with listening(host, streams=1, run_timeout="200ms") as server, calling(server) as callers:
        beside = callers.queue("grpc", "m", 1)
        stopped = server.post("m", tensor("x", "FP32", [1], [ENDLESS]))
        assert stopped.status_code == 400
        assert "longer than the server's run_timeout" in stopped.json()["error"]
        assert beside.result() == -1
        assert callers.call("http", "m", 2, 2).result() == -2
        assert health(server) == [200, 200]


@on_the_double
@pytest.mark.parametrize("cause", ["CUDA_ERROR_ILLEGAL_ADDRESS", "watchdog's limit of"])
def test_a_lost_device_answers_all_who_wait_and_ends_the_server(host, gpu, cause):
    gpu.fault_on_value, gpu.hang_on_value = FAULT, HANG
    host.add("m", VECTOR, contexts=1)
    host.add("held", VECTOR, **HELD)
    host.add("other", VECTOR)
    is_fault = cause.startswith("CUDA")
    flags = ["--device", "cuda:0", "--watchdog", "0" if is_fault else "2s"]
    with failing(host.folder, *flags) as server, calling(server) as callers:
        assert server.post("m", tensor("x", "FP32", [0], [])).status_code == 400
        assert health(server) == [200, 200]
        waiting = [callers.queue(each, "held", 1) for each in ON_BOTH]
        with callers.stream(message("held", 1)) as stream:
            until(lambda: callers.depth("held") == 3)
            waiting.append(start_running(server, callers, "grpc", "m", HANG))
            waiting += [callers.call(each, "m", 1) for each in ON_BOTH]
            if is_fault:
                until(lambda: callers.depth("m") == 2)
                waiting.append(callers.call("http", "other", FAULT))
            assert cause in next(stream).error_message
            assert health(server) == [503, 503]
            assert not callers.stub.ServerLive(service_pb2.ServerLiveRequest()).live
            waiting += [callers.call(each, "other", 1) for each in ON_BOTH]
            assert stream.code() is grpc.StatusCode.UNAVAILABLE
        for each in waiting:
            assert cause in each.result()
    assert cause in server.log[-1]
    assert "Traceback" not in "".join(server.log)


@on_the_double
def test_a_hung_run_that_freezes_the_interpreter_still_ends_the_server(host, gpu):
    gpu.freeze_on_value = FREEZE
    host.add("m", VECTOR)
    program = """if True:
        from trtserve.core import event_loop
        from trtserve.cli.main import main
        event_loop._FROZEN_S = 1
        main()"""
    flags = ["--device", "cuda:0", "--watchdog", "1s"]
    with (
        failing(host.folder, *flags, program=[sys.executable, "-c", program]) as server,
        calling(server) as callers,
    ):
        assert isinstance(callers.call("grpc", "m", FREEZE).result(), str)
    assert "in _run_job" in "".join(server.log)


def test_on_a_stop_accepted_work_finishes_and_new_work_is_refused(host, monkeypatch):
    host.add("m", VECTOR, **ALONE)
    with listening(host, streams=1) as server, calling(server) as callers:
        runs = Runs(monkeypatch)
        accepted = [callers.call("http", "m", SLOW)]
        runs.wait_for_slow()
        accepted += [callers.queue(each, "m", 1) for each in ON_BOTH]
        with callers.stream(message("m", 2)) as busy, callers.stream() as idle:
            until(lambda: callers.depth("m") == 3)
            server.front_end.stop()
            assert health(server) == [200, 503]
            assert idle.code() is grpc.StatusCode.UNAVAILABLE
            for each in ON_BOTH:
                assert callers.call(each, "m", 9).result() == "the server is stopping"
            assert server.http.post("/v2/repository/models/m/load").status_code == 503
            runs.release()
            assert next(busy).infer_response.raw_output_contents == [np.float32(-2).tobytes()]
            assert busy.code() is grpc.StatusCode.UNAVAILABLE
        assert [each.result() for each in accepted] == [-SLOW, -1, -1]


def test_on_a_stop_a_request_that_waited_for_a_load_waits_for_no_company(host):
    host.add("m", VECTOR, **HELD)
    can_load = threading.Event()
    with (
        listening(host, load="on-demand", grace_period="20s") as server,
        calling(server) as callers,
        callers.stream() as idle,
    ):
        host.repository.workers.submit("m", lambda: can_load.wait(60))
        accepted = callers.queue("http", "m", 1)
        server.front_end.stop()
        assert idle.code() is grpc.StatusCode.UNAVAILABLE
        can_load.set()
        assert accepted.result() == -1


def test_sigterm_ends_with_the_grace_period(tmp_path):
    write_model(tmp_path, "held", VECTOR, HELD)
    write_model(tmp_path, "loop", LOOP, ALONE | {"contexts": 1})
    write_model(tmp_path, "div", "g (int64[1] a, int64[1] b) => (int64[1] y) {y = Div(a, b)}")
    (config := tmp_path / ".server.yaml").write_text("{grace_period: 1s, grpc_port: 0}")
    with (
        serving(tmp_path, "--config", config, "--streams", 2) as server,
        calling(server) as callers,
    ):
        # Here too, where faulthandler has asked for the same signal.
        a, b = tensor("a", "INT64", [1], [-(2**63)]), tensor("b", "INT64", [1], [-1])
        assert server.post("div", a, b).status_code == (400 if TRAPS else 200)

        unfinished = [start_running(server, callers, "http", "loop", ENDLESS)]
        unfinished += [callers.queue(each, "loop", 1) for each in ON_BOTH]
        accepted = [callers.queue(each, "held", 1) for each in ON_BOTH]
        server.process.terminate()
        assert [each.result() for each in accepted] == [-1, -1]
        for each in unfinished:
            assert "the server has stopped" in each.result()
        assert server.process.wait(60) == 0


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_it_takes_requests_through_shutdown_delay_until_a_second_ctrl_c(tmp_path):
    write_model(tmp_path, "loop", LOOP, ALONE)
    (config := tmp_path / ".server.yaml").write_text("{shutdown_delay: 1h, grpc_port: 0}")
    with serving(tmp_path, "--config", config) as server, calling(server) as callers:
        server.process.send_signal(signal.SIGINT)
        until(lambda: health(server) == [200, 503])
        server.process.terminate()  # only Ctrl-C hurries it
        assert not callers.stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert [callers.call(each, "loop", 1).result() for each in ON_BOTH] == [-1, -1]

        unfinished = start_running(server, callers, "grpc", "loop", ENDLESS)
        server.process.send_signal(signal.SIGINT)
        assert "the server has stopped" in unfinished.result()
        assert server.process.wait(60) == 0

"""Connections with nothing under way don't hold up a stop, and answers still get out."""

import queue
from contextlib import ExitStack

import grpc
import numpy as np
from tritonclient.grpc import service_pb2_grpc

from tests.support.grpc_links import EMPTY_SETTINGS, PREFACE, connect, relayed
from tests.support.harness import serving, write_model
from tests.support.listening import EXPAND, NO_PROXY, Wire, grpc_request, head
from tests.support.triton_tools import NEGATE, statistics, until

# With these, nothing but the stop itself ends a connection.
PATIENT = "--grpc-port=0", "--metrics-port=0", "--grace-period=1h", "--read-timeout=0"


def test_idle_and_half_open_connections_do_not_use_up_the_grace_period(tmp_path):
    write_model(tmp_path, "negate", NEGATE)
    with serving(tmp_path, *PATIENT) as server, ExitStack() as stack:
        for port, sent in [
            *(("grpc", each) for each in (b"", PREFACE[:5], PREFACE, PREFACE + EMPTY_SETTINGS)),
            *((port, each) for port in ("url", "metrics_url") for each in (b"", b"GET /v")),
        ]:
            stack.enter_context(connect(server, port)).sendall(sent)

        stalled = [stack.enter_context(Wire(server)) for _ in range(2)]
        for wire, path in zip(stalled, (b"models/negate/infer", b"repository/index"), strict=True):
            line = b"POST /v2/%s HTTP/1.1" % path
            wire.send(head(b"content-length: 99", b"expect: 100-continue", line=line))
            assert wire.head()[0] == 100

        channel = stack.enter_context(grpc.insecure_channel(server.addresses["grpc"], NO_PROXY))
        never, calls = queue.Queue(), []
        for name in ("ModelInfer", "ModelStreamInfer"):
            method = channel.stream_stream(f"/inference.GRPCInferenceService/{name}")
            calls.append(method(iter(never.get, None)))
            stack.callback(never.put, None)
        request = grpc_request("negate", ("x", "FP32", [1, 4], bytes(16)))
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=60)

        server.process.terminate()
        assert server.process.wait(60) == 0
        for wire in stalled:
            status, message = wire.refusal()
            assert (status, "the server is stopping" in message) == (503, True)
        assert grpc.StatusCode.OK not in [each.code() for each in calls]


def test_a_slow_grpc_reader_gets_all_of_its_answer(tmp_path):
    write_model(tmp_path, "expand", EXPAND)
    count = np.int64([1 << 20])
    request = grpc_request(
        "expand", ("x", "FP32", [1], bytes(4)), ("n", "INT64", [1], count.tobytes())
    )
    with (
        serving(tmp_path, *PATIENT) as server,
        connect(server, "grpc"),  # so that gRPC's own stop never ends
        relayed(server, request, pause_s=0.04) as (answer, _),
    ):
        until(lambda: statistics(server, "expand")["execution_count"])
        server.process.terminate()
        assert answer.result().raw_output_contents[0] == bytes(4 << 20)
        assert server.process.wait(60) == 0

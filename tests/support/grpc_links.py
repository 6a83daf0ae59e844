"""Raw and slow connections to a gRPC port."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

import grpc
from tritonclient.grpc import service_pb2_grpc

from tests.support.listening import NO_PROXY

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
EMPTY_SETTINGS = b"\0\0\0\4\0\0\0\0\0"


def connect(server, port):
    return socket.create_connection(("127.0.0.1", int(server.addresses[port].rpartition(":")[2])))


@contextmanager
def relayed(server, request, pause_s=0):
    """Makes a gRPC call through a slow link. Gives its future, and the sizes of what came back."""

    def relay(source, target, pause_s, sizes):
        with suppress(OSError):  # either end may close first
            while data := source.recv(1 << 16):
                sizes.append(len(data))
                target.sendall(data)
                time.sleep(pause_s)

    options, sizes = [*NO_PROXY, ("grpc.max_receive_message_length", -1)], []
    with (
        connect(server, "grpc") as upstream,
        socket.create_server(("127.0.0.1", 0)) as link,
        grpc.insecure_channel(f"127.0.0.1:{link.getsockname()[1]}", options) as channel,
    ):
        answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(request, 60)
        with link.accept()[0] as downstream:
            for each in ((downstream, upstream, 0, []), (upstream, downstream, pause_s, sizes)):
                threading.Thread(target=relay, args=each, daemon=True).start()
            yield answer, sizes

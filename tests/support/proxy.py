"""The shipped HAProxy config under the real program, with a name server that lists its replicas.

Each replica has a loopback address of its own, and all have the proxy's ports, as pods do.
"""

import random
import socket
import struct
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from socketserver import BaseRequestHandler, UDPServer

from tests.support.paths import ROOT

CONFIG = ROOT / "deploy/kubernetes/fleet/haproxy.cfg"
BACKENDS = ("http", "grpc", "http_bounded", "grpc_bounded")


def address_of(number):
    return f"127.0.0.{number + 2}"


class _Names(BaseRequestHandler):
    """Answers any question for IPv4 addresses with the replicas', in a new order each time."""

    def handle(self):
        query, own = self.request
        end = query.index(0, 12) + 5
        addresses = list(self.server.addresses) if query[end - 4 : end - 2] == b"\0\1" else []
        random.shuffle(addresses)
        head = query[:2] + struct.pack(">5H", 0x8180, 1, len(addresses), 0, 0)
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 1, 4)
        answers = b"".join(record + socket.inet_aton(each) for each in addresses)
        own.sendto(head + query[12:end] + answers, self.client_address)


def free_ports():
    """Two that no outgoing connection can take while a replica restarts."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000, 2)
        try:
            with ExitStack() as stack:
                for each in (port, port + 1):
                    stack.enter_context(socket.create_server(("127.0.0.1", each)))
                return port, port + 1
        except OSError:
            continue


class Proxy:
    def __init__(self, process, names, control, ports):
        self.process, self.addresses, self._control = process, names.addresses, control
        self.http, self.grpc = (f"127.0.0.1:{each}" for each in ports)

    def ready(self):
        """For each backend, the addresses that get requests. None if one's state is unsure."""
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(self._control)
            link.sendall(b"show stat -1 4 -1\n")
            head, *lines = link.makefile().read().removeprefix("# ").strip().splitlines()
        rows = [dict(zip(head.split(","), line.split(","), strict=True)) for line in lines]
        up = [each for each in rows if each["status"].startswith("UP")]
        if any(x["status"] != "UP" or not x["check_status"].endswith("L7OK") for x in up):
            return None
        return [{x["addr"].split(":")[0] for x in up if x["pxname"] == name} for name in BACKENDS]

    def await_ready(self, addresses):
        addresses = set(addresses)
        give_up_s = time.monotonic() + 30
        while True:
            assert self.process.poll() is None, "HAProxy has ended"
            try:
                if (found := self.ready()) == [addresses] * len(BACKENDS):
                    return
            except (FileNotFoundError, ConnectionRefusedError) as error:
                found = error
            assert time.monotonic() < give_up_s, found
            time.sleep(0.05)


@contextmanager
def proxying(haproxy, ports, addresses, **variables):
    """Change its `addresses` to change what DNS says."""
    with (
        UDPServer(("127.0.0.1", 0), _Names) as names,
        tempfile.TemporaryDirectory() as folder,  # short, for the socket
    ):
        names.addresses = list(addresses)
        threading.Thread(target=names.serve_forever, args=(0.05,), daemon=True).start()
        with open(more := f"{folder}/control.cfg", "w") as file:  # noqa: PTH123
            file.write(f"global\n    stats socket {folder}/control\n")
        variables |= {"HTTP_PORT": ports[0], "GRPC_PORT": ports[1], "REPLICAS": "replicas.test"}
        variables["NAMESERVER"] = f"127.0.0.1:{names.server_address[1]}"
        process = subprocess.Popen(
            [haproxy, "-q", "-db", "-f", CONFIG, "-f", more],
            env={name: str(value) for name, value in variables.items()},
            stdout=subprocess.DEVNULL,
        )
        try:
            yield Proxy(process, names, f"{folder}/control", ports)
        finally:
            process.kill()
            process.wait()
            names.shutdown()

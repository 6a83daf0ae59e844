"""A server's tree of processes: pinned, watched, and stopped however the benchmark ends."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

STOP_LIMIT_S, CHILDREN_S = 10, 0.1
# No telemetry, and no GPU for `--device auto` to find.
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CUDA_VISIBLE_DEVICES": ""}


class Tree:
    def __init__(self, process, log, spawned_s):
        self.spawned_s = spawned_s
        self._process = process
        self._log = log

    def has_ended(self):
        return self._process.poll() is not None

    def output(self):
        return self._log.read_text(errors="replace")[-4000:]

    def cpu_s(self):
        return sum(self._of_each(lambda each: sum(each.cpu_times()[:2])))

    def resident_bytes(self):
        """Pages that the processes share count once for each."""
        return sum(self._of_each(lambda each: each.memory_info().rss))

    def public_addresses(self):
        """Where it listens, other than on loopback. A socket with no peer is a listener."""
        return [
            f"{each.laddr.ip} port {each.laddr.port}"
            for sockets in self._of_each(lambda process: process.net_connections("inet"))
            for each in sockets
            if not each.raddr and not _is_loopback(each.laddr.ip)
        ]

    def _of_each(self, read):
        values = []
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            for each in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    values.append(read(each))
        return values


def _is_loopback(address):
    """gRPC listens on 127.0.0.1 through an IPv6 socket, as ::ffff:127.0.0.1."""
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def pinned(command, cores):
    """The kernel also sends it SIGTERM if the benchmark is killed."""
    prefix = ["setpriv", "--pdeathsig=TERM", "taskset", "--cpu-list", ",".join(map(str, cores))]
    return [*prefix, *map(str, command)]


@contextmanager
def spawned(command, environment, cores, folder):
    log, spawned_s = folder / "server.log", time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            pinned(command, cores),
            env=environment | ENVIRONMENT,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Tree(process, log, spawned_s)
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_LIMIT_S)
            # Its children may still be removing their shared memory.
            time.sleep(CHILDREN_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def exit_on_signals():
    """So that each `spawned` gets to stop its tree."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

"""A simulation: how many requests find their model cold, with 10,000 models on 100 replicas.

No model is loaded, loads take no time, and requests come one by one, so none spills. What is real
is the placement and the eviction: the shipped HAProxy config under the real program, Ray Serve's
`Placement`, and the server's `choose_victims`.
"""

import argparse
import asyncio
import shutil
import sys

import numpy as np

from benchmarks.common import raw_http
from tests.support.proxy import address_of, free_ports, proxying
from trtserve.memory.budget import Span
from trtserve.ray_serve.placement import Placement
from trtserve.repository.eviction import Resident, choose_victims

MIB = 1 << 20
MEDIAN_BYTES, LARGEST_BYTES = 300 * MIB, 8192 * MIB
RUN_SHARE = 0.25  # a model's largest run, of its weights
REQUESTS_PER_S = 1000  # for Ray's claims, which lapse
SEED = 0


class SaysWho(asyncio.Protocol):
    """Stands for a replica, and answers each GET with its own address."""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        own = self.transport.get_extra_info("sockname")[0].encode()
        answer = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(own), own)
        self.transport.write(answer * data.count(b"\r\n\r\n"))


async def homes_by_haproxy(haproxy, names, replica_count):
    ports, addresses = free_ports(), list(map(address_of, range(replica_count)))
    async with await asyncio.get_running_loop().create_server(SaysWho, addresses, ports[0]):
        with proxying(haproxy, ports, addresses) as proxy:
            await asyncio.to_thread(proxy.await_ready, addresses)
            with await raw_http.connect(ports[0]) as link:
                answers = [await link.send(raw_http.get(f"/v2/models/{x}")) for x in names]
    return {name: addresses.index(x.body.decode()) for name, x in zip(names, answers, strict=True)}


class Replica:
    def __init__(self, budget_bytes):
        self.room_bytes, self.residents = budget_bytes, {}

    def serve(self, name, size_bytes, now):
        """Returns whether the model had to be loaded."""
        run_bytes, is_cold = int(size_bytes * RUN_SHARE), name not in self.residents
        if is_cold:
            residents = list(self.residents.values())
            verdict = choose_victims(
                residents, self.room_bytes, size_bytes, Span.KEPT, run_bytes=run_bytes
            )
            self.room_bytes += sum(self.residents.pop(x).kept_bytes for x in verdict.victims)
            self.room_bytes -= size_bytes
        self.residents[name] = Resident(name, size_bytes, run_bytes, run_bytes, False, now, True)
        return is_cold


def cold_share(requests, sizes, options, choose, on_load=lambda *_: None):
    """Of the second half of the requests, by when the replicas are full."""
    replicas = [Replica(options.budget_gib << 30) for _ in range(options.replicas)]
    cold = []
    for now, name in enumerate(requests):
        number = choose(name, now)
        cold.append(replicas[number].serve(name, sizes[name], now))
        if cold[-1]:
            on_load(number, replicas[number])
    return np.mean(cold[len(cold) // 2 :])


def on_ray(requests, sizes, options):
    """Its reports come at once, and count an idle model in full."""
    placement, names, budget_bytes = Placement(), frozenset(sizes), options.budget_gib << 30

    def report(number, replica):
        held = {name: each.kept_bytes / budget_bytes for name, each in replica.residents.items()}
        placement.report(str(number), names, held)

    def choose(name, now):
        return int(placement.choose(name, now / REQUESTS_PER_S))

    for number in range(options.replicas):
        report(number, Replica(budget_bytes))
    return cold_share(requests, sizes, options, choose, report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10_000)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--budget-gib", type=int, default=22)
    parser.add_argument("--requests", type=int, default=400_000)
    parser.add_argument("--exponents", type=float, nargs="+", default=[0.8, 1.0, 1.2])
    parser.add_argument("--haproxy", default=shutil.which("haproxy"))
    if not (options := parser.parse_args()).haproxy:
        sys.exit("haproxy isn't installed. It is in Debian's haproxy")
    random, names = np.random.default_rng(SEED), [f"model-{x}" for x in range(options.models)]
    drawn = np.minimum(MEDIAN_BYTES * random.lognormal(size=len(names)), LARGEST_BYTES)
    sizes = dict(zip(names, map(int, drawn), strict=True))
    homes = asyncio.run(homes_by_haproxy(options.haproxy, names, options.replicas))
    counts = np.bincount(list(homes.values()), minlength=options.replicas)
    room = options.replicas * (options.budget_gib << 30) / drawn.sum()
    print(f"SIMULATED. The budgets add up to {room:.0%} of the models' bytes.")
    print(f"HAProxy gives a replica {counts.min()} to {counts.max()} models.")
    for exponent in options.exponents:
        weights = np.arange(1, len(names) + 1) ** -exponent
        requests = random.choice(names, options.requests, p=weights / weights.sum()).tolist()
        shares = {
            "any replica": cold_share(requests, sizes, options, lambda _, x: x % options.replicas),
            "HAProxy": cold_share(requests, sizes, options, lambda name, _: homes[name]),
            "Ray Serve": on_ray(requests, sizes, options),
        }
        found = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        print(f"Zipf's exponent {exponent}, cold requests: {found}")


if __name__ == "__main__":
    main()

"""Eight models under each strategy: memory held, CPU time, and how near `plan` comes."""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

from benchmarks.common.minilm import MIB, Traffic, connect, plan, write_copies
from benchmarks.common.servers import require, running

MODELS, STREAMS, CLIENTS, ROUNDS = 8, 2, 4, 5
STRATEGIES = ("static", "on_profile_change", "user_managed")
MIXED = [(1, 12), (8, 32), (4, 100), (1, 12), (8, 256)]
LARGEST = [(8, 32), (8, 256)]


def send_all(url, traffic, requests):
    def client_loop(start):
        with connect(url) as client:
            for index, shape in requests[start::CLIENTS]:
                traffic.send(client, index, shape)

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(client_loop, range(CLIENTS)))


def ledger(url):
    return httpx.get(f"{url}/v2/memory").json()["devices"][0]


def measure(folder):
    write_copies(folder / "models", MODELS)
    traffic, rows = Traffic(MIXED), {strategy: {"cpu_ms": []} for strategy in STRATEGIES}
    mixed = [(index, shape) for shape in MIXED for index in range(MODELS)]
    with ExitStack() as stack:
        servers = {}
        for strategy, row in rows.items():
            flags = folder / "models", "--strategy", strategy, "--streams", STREAMS
            flags += "--device", "cpu", "--cache-dir", folder / "cache"
            row["planned"] = plan(*flags)["total_bytes"]
            url, pid = stack.enter_context(running("trtserve", "serve", *flags))
            servers[strategy] = url, psutil.Process(pid)
            send_all(url, traffic, mixed)

        for _ in range(ROUNDS):  # interleaved, since the machine's speed drifts
            for strategy, (url, process) in servers.items():
                before_s = sum(process.cpu_times()[:2])
                send_all(url, traffic, mixed)
                spent_s = sum(process.cpu_times()[:2]) - before_s
                rows[strategy]["cpu_ms"].append(1000 * spent_s / len(mixed))

        for strategy, (url, process) in servers.items():
            rows[strategy] |= ledger(url)["by_kind"] | {"resident": process.memory_info().rss}
            # Every profile at its largest, on both streams at once.
            for shape in LARGEST:
                for index in range(MODELS):
                    send_all(url, traffic, [(index, shape)] * CLIENTS)
            rows[strategy]["peak"] = ledger(url)["peak_committed_bytes"]
    return rows


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes, names = figure.subplots(), list(rows)[::-1]
    weights, activations, resident = (
        [rows[name][key] / MIB for name in names] for key in ("weights", "activation", "resident")
    )
    axes.barh(names, weights, label="weights", color="#9aa5b1")
    bars = axes.barh(names, activations, left=weights, label="activations", color="#2f6fb7")
    axes.bar_label(bars, fmt="%.0f", label_type="center", color="white")
    axes.plot(resident, names, "k|", markersize=22, label="resident, whole process")
    axes.set(xlabel="MiB", title=f"{MODELS} copies of all-MiniLM-L6-v2 on {STREAMS} streams (CPU)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the result into this PNG file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(Path(folder))
    if options.plot:
        draw(rows, options.plot)

    keys = "activation", "resident", "planned", "peak"
    print(f"{'MiB':19}{''.join(f'{key:>12}' for key in keys)}  CPU ms a request")
    for strategy, row in rows.items():
        sizes = "".join(f"{row[key] / MIB:12.1f}" for key in keys)
        print(f"{strategy:19}{sizes}  {statistics.median(row['cpu_ms']):.1f}")
    static, pooled = rows["static"], rows["user_managed"]
    share = pooled["activation"] / static["activation"]
    shown = (static["resident"] - pooled["resident"]) / (
        static["activation"] - pooled["activation"]
    )
    costs = [ours / theirs for ours, theirs in zip(pooled["cpu_ms"], static["cpu_ms"], strict=True)]
    cost = statistics.median(costs)
    forecasts = [row["planned"] / row["peak"] for row in rows.values()]
    require(
        (f"user_managed holds 1/{1 / share:.1f} of static's activations", share <= 1 / 7),
        (f"{shown:.1%} of the saving shows in resident memory", shown >= 0.9),
        (f"its CPU time is {cost:.3f}x ({min(costs):.3f} to {max(costs):.3f})", cost <= 1.05),
        (
            f"plan is {min(forecasts):.3f}x to {max(forecasts):.3f}x the peak",
            min(forecasts) >= 1 and max(forecasts) <= 1.15,
        ),
    )


if __name__ == "__main__":
    main()

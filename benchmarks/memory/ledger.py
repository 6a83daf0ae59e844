"""The ledger against resident memory, with all-MiniLM-L6-v2 under each strategy.

Resident memory is read from outside the server, and set against that of a server with no models.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import tritonclient.http as triton

from benchmarks.common.servers import running

TOLERANCE = 0.10
CLIENTS = 4
STRATEGIES = ("static", "on_profile_change", "user_managed")
CONFIG = {
    "source": "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "profiles": [
        {"name": "short", "dims": {"batch_size": [1, 4, 8], "sequence_length": [1, 16, 32]}},
        {"name": "long", "dims": {"batch_size": [1, 4, 8], "sequence_length": [33, 128, 256]}},
    ],
}
MIXED = [(1, 12), (8, 256), (4, 100), (8, 32), (8, 256)]
# One after the other, on one server.
TRAFFIC = {"short": [(1, 12), (8, 32)], "mixed": MIXED, "JSON": MIXED}


def send(url, traffic):
    random = np.random.default_rng(0)
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        for shape in TRAFFIC[traffic] * 2:
            arrays = {
                "input_ids": random.integers(1000, 30000, shape),
                "attention_mask": np.ones(shape, np.int64),
                "token_type_ids": np.zeros(shape, np.int64),
            }
            inputs = [
                triton.InferInput(name, list(shape), "INT64").set_data_from_numpy(array)
                for name, array in arrays.items()
            ]
            output = triton.InferRequestedOutput("last_hidden_state", traffic != "JSON")
            client.infer("minilm", inputs, outputs=[output])


def sample(url, pid):
    """Committed and resident bytes."""
    (device,) = httpx.get(f"{url}/v2/memory").json()["devices"]
    return device["committed_bytes"], psutil.Process(pid).memory_info().rss


def measure(repository):
    with running("trtserve", "serve", repository) as server:
        _, empty_bytes = sample(*server)
    (repository / "minilm").mkdir()
    (repository / "minilm/config.yaml").write_text(json.dumps(CONFIG))
    for strategy in STRATEGIES:
        with running("trtserve", "serve", repository, "--strategy", strategy) as (url, pid):
            for traffic in TRAFFIC:
                with ThreadPoolExecutor(CLIENTS) as clients:
                    list(clients.map(send, [url] * CLIENTS, [traffic] * CLIENTS))
                committed_bytes, resident_bytes = sample(url, pid)
                yield strategy, traffic, committed_bytes, resident_bytes - empty_bytes


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure(Path(folder)))
    print(
        f"{'strategy':19}{'traffic':9}{'committed MiB':>14}{'resident growth MiB':>21}{'ratio':>7}"
    )
    for strategy, traffic, committed, growth in rows:
        print(
            f"{strategy:19}{traffic:9}{committed / 2**20:14.1f}{growth / 2**20:21.1f}"
            f"{committed / growth:7.2f}"
        )
    if any(abs(committed / growth - 1) > TOLERANCE for *_, committed, growth in rows):
        sys.exit(f"the ledger is more than {TOLERANCE:.0%} away from resident memory")


if __name__ == "__main__":
    main()

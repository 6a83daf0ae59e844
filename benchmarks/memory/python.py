"""The private memory of an idle Python model's process, after it has answered a picture."""

import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.common.servers import require, running
from benchmarks.speed.peers import pipelines, wire

MOST_BYTES = 40e6
IDLE_S = 7  # by when the blocks of its tensors have been freed


def main():
    with tempfile.TemporaryDirectory() as name:
        workload = pipelines.ensemble(Path(name))
        workload.write_repository(Path(name))
        with running("trtserve", "serve", name, "--device", "cpu") as (url, pid):
            headers, body = wire.encode(workload.requests[0], "binary")
            for _ in range(20):
                httpx.post(url + workload.route, headers=headers, content=body).raise_for_status()
            time.sleep(IDLE_S)
            used = [each.memory_full_info() for each in psutil.Process(pid).children()]
    private_bytes, resident_bytes = max(x.uss for x in used), max(x.rss for x in used)
    text = f"{private_bytes / 1e6:.1f} MB private and {resident_bytes / 1e6:.1f} MB resident"
    require((f"the largest of {len(used)} idle processes: {text}", private_bytes < MOST_BYTES))


if __name__ == "__main__":
    main()

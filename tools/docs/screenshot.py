"""Takes the README's picture of the status page, from a real server under real traffic.

It needs Chromium on the PATH.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import orjson
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "engines/all-MiniLM-L6-v2"
TRAFFIC_S = 8
# Beside the example, copies of it with one profile each.
STRATEGIES = {"minilm-pooled": "user_managed", "minilm-static": "static", "minilm-spare": "static"}
WORD_COUNTS = {
    EXAMPLE.name: [5, 5, 5, 40, 90, 250],
    "minilm-pooled": [20, 100],
    "minilm-static": [9],
}


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    copies = {
        name: {
            "source": "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
            "text": {"task": "embed", "max_length": 128, "pooling": "mean"},
            "strategy": strategy,
            "profiles": [
                {"name": "text", "dims": {"batch_size": [1, 1, 8], "sequence_length": [1, 32, 128]}}
            ],
        }
        for name, strategy in STRATEGIES.items()
    }
    (config := folder / "server.yaml").write_bytes(orjson.dumps({"models": copies}))
    command = [sys.executable, "-m", "trtserve", "serve", EXAMPLE, "--config", config]
    command += ["--port=0", "--load=on-demand", "--memory-budget=768MiB", "--log-format=json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr
            yield next(orjson.loads(x)["url"] for x in server.stderr if b'"listening' in x)
        finally:
            server.terminate()


def send_to_each(client: httpx.Client) -> None:
    for model, counts in WORD_COUNTS.items():
        for count in counts:
            body = {"model": model, "input": "cat " * count}
            client.post("/v1/embeddings", json=body).raise_for_status()


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as url,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
        sync_playwright() as playwright,
    ):
        send_to_each(client)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 600}, device_scale_factor=1.5)
        page.goto(url)
        until_s = time.monotonic() + TRAFFIC_S
        while time.monotonic() < until_s:
            send_to_each(client)
        page.screenshot(path=ROOT / "docs/images/status-page.png", full_page=True)


if __name__ == "__main__":
    main()

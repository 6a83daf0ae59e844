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
PHASE_S = 15
# Beside the example, copies of it with one profile each.
STRATEGIES = {"minilm-pooled": "user_managed", "minilm-static": "static", "minilm-spare": "static"}
WORD_COUNTS = {
    EXAMPLE.name: [5, 5, 5, 40, 90, 250],
    "minilm-pooled": [20, 100],
    "minilm-static": [9],
    "minilm-spare": [12],
}
# The models that have traffic, in turn. They don't all fit, so the last brings an eviction.
PHASES = [
    [EXAMPLE.name],
    [EXAMPLE.name, "minilm-spare"],
    [EXAMPLE.name, "minilm-spare", "minilm-pooled"],
    [EXAMPLE.name, "minilm-pooled", "minilm-static"],
]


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
    trtserve = [sys.executable, "-m", "trtserve"]
    models = [str(EXAMPLE), f"--config={config}", "--device=cpu"]
    # Compiled first, so that the timeline shows loads and not builds.
    subprocess.run([*trtserve, "build", *models], check=True)
    command = [*trtserve, "serve", *models, "--port=0", "--log-format=json"]
    command += ["--load=on-demand", "--memory-budget=768MiB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr
            yield next(orjson.loads(x)["url"] for x in server.stderr if b'"listening' in x)
        finally:
            server.terminate()


def send_to_each(client: httpx.Client, names: list[str]) -> None:
    for model in names:
        for count in WORD_COUNTS[model]:
            body = {"model": model, "input": "cat " * count}
            client.post("/v1/embeddings", json=body).raise_for_status()


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as url,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1240, "height": 600}, device_scale_factor=1.25)
        page.goto(url)
        for names in PHASES:
            until_s = time.monotonic() + PHASE_S
            while time.monotonic() < until_s:
                send_to_each(client, names)
        page.screenshot(path=ROOT / "docs/images/status-page.png", full_page=True)


if __name__ == "__main__":
    main()

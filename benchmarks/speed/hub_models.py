"""Hub models by their names: the time to a second start's first answer, and five in room for two.

An environment with PyTorch exports them, and this one, which needn't have it, then serves them.
"""

import argparse
import base64
import io
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.minilm import MIB, plan
from benchmarks.common.servers import require, running
from benchmarks.speed.embeddings import make_sentences, spread

# Of about one size, so that "room for two" is plain.
FIVE = {
    "sentence-transformers/all-MiniLM-L6-v2": "embeddings",
    "sentence-transformers/all-MiniLM-L12-v2": "embeddings",
    "intfloat/e5-small-v2": "embeddings",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "microsoft/resnet-50": "classify",
}
MODELS = FIVE | {"sentence-transformers/all-mpnet-base-v2": "embeddings"}
START_TARGET_S, START_LIMIT_S, CLIENTS = 2, 60, 8
SENTENCES = make_sentences(8)


def ask(client, name, index=0):
    """Returns the numbers in a model's answer."""
    route, sentence = MODELS[name], SENTENCES[index]
    body = (
        {"query": "Who paid?", "documents": [sentence]}
        if route == "rerank"
        else {"input": sentence}
    )
    if route == "classify":
        Image.linear_gradient("L").rotate(40 * index).save(file := io.BytesIO(), "JPEG")
        body = {"input": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    answer = client.post(f"/v1/{route}", json=body | {"model": name}).raise_for_status().json()
    (item,) = answer.get("data") or answer["results"]
    return item.get("embedding") or item.get("probs") or item["relevance_score"]


def seconds_to_first_answer(name, flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "trtserve", "serve", f"hf://{name}", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        started_s = time.monotonic()
        with subprocess.Popen(command) as server:
            try:
                while server.poll() is None and time.monotonic() < started_s + START_LIMIT_S:
                    try:
                        ask(client, name)
                        return time.monotonic() - started_s
                    except httpx.HTTPError:
                        time.sleep(0.02)
            finally:
                server.terminate()
    sys.exit(f"{name} didn't answer")


def share_a_budget(flags, seconds):
    flags = *(f"hf://{each}" for each in FIVE), *flags, "--load", "on-demand"
    with (
        running("trtserve", "serve", *flags) as (url, _),
        httpx.Client(base_url=url, timeout=120) as client,
    ):
        expected = {x: [ask(client, x, index) for index in range(len(SENTENCES))] for x in FIVE}
    planned = plan(*flags)
    weights = sorted(each["weights_bytes"] for each in planned["models"])
    # The largest, with its runs, and the next. No third model fits beside those two.
    budget_bytes = planned["least_bytes"] + weights[-2]

    def call_until(seed):
        choices, count, faults = random.Random(seed), 0, []
        while time.monotonic() < deadline_s:
            name, index = choices.choice(list(FIVE)), choices.randrange(len(SENTENCES))
            count += 1
            try:
                np.testing.assert_allclose(
                    ask(client, name, index), expected[name][index], atol=1e-5
                )
            except (httpx.HTTPError, AssertionError) as error:
                faults.append(f"{name}: {error}")
        return count, faults

    with (
        running("trtserve", "serve", *flags, "--memory-budget", budget_bytes) as (url, _),
        httpx.Client(base_url=url, timeout=120) as client,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        deadline_s = time.monotonic() + seconds
        counts, faults = zip(*threads.map(call_until, range(CLIENTS)), strict=True)
        families = text_string_to_metric_families(client.get("/metrics").text)
        (loads,) = (each for each in families if each.name == "trtserve_model_loads")
        (ledger,) = client.get("/v2/memory").json()["devices"]
    faults, peak_bytes = [x for each in faults for x in each], ledger["peak_committed_bytes"]
    print(f"weights of {', '.join(f'{each / MIB:.0f}' for each in weights)} MiB")
    print(f"{sum(each.value for each in loads.samples):.0f} loads in {seconds} s")
    return (
        (f"{len(faults)} of {sum(counts)} requests failed or were wrong {faults[:1]}", not faults),
        (
            f"peak {peak_bytes / MIB:.0f} MiB of {budget_bytes / MIB:.0f}",
            peak_bytes <= budget_bytes,
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torch-python", default=".venv-torch/bin/python")
    parser.add_argument("--cache-dir", default="exports")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=60)
    arguments = parser.parse_args()
    flags = "--device", "cpu", "--cache-dir", arguments.cache_dir
    build = [arguments.torch_python, "-m", "trtserve", "build", *(f"hf://{x}" for x in MODELS)]
    subprocess.run([*build, *flags], check=True, stdout=subprocess.DEVNULL)
    os.environ["HF_HUB_OFFLINE"] = "1"

    findings = []
    for name in MODELS:
        _, *seconds = (seconds_to_first_answer(name, flags) for _ in range(1 + arguments.rounds))
        text = f"{name} answers {spread(seconds)} s after a later start, of {START_TARGET_S}"
        findings.append((text, statistics.median(seconds) <= START_TARGET_S))
    require(*findings, *share_a_budget(flags, arguments.seconds))


if __name__ == "__main__":
    main()

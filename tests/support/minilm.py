"""The example model: its place on the hub, its inputs, and the README's call to it."""

import json
import re
import subprocess

import numpy as np

from tests.support.paths import ROOT

MODEL = "all-MiniLM-L6-v2"
HUB = f"hf://Xenova/{MODEL}/onnx"


def tokens(length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def run_readme_curl_line(server):
    command = re.search(
        r"^curl .*?embeddings.*?\}'$", (ROOT / "README.md").read_text(), re.M | re.S
    )[0]
    command = command.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    (item,) = json.loads(subprocess.check_output(command, shell=True))["data"]
    return item["embedding"]

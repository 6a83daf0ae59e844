"""One small model from the hub, exported with the real PyTorch and served without it."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import snapshot_download

from tests.support import harness
from tests.support.harness import run_command, serving
from tests.support.paths import ROOT
from tests.support.reference_texts import TEXTS

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# The `export` extra at its oldest PyTorch, without timm and its torchvision.
PACKAGES = ["torch==2.13.0", "transformers>=5,<6", "onnxscript>=0.7"]


@pytest.fixture(scope="module")
def with_torch(package_index, tmp_path_factory):
    """The command line of an environment that has this one's packages, and those above."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    python = str(folder / "bin/python")
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True
    )
    yield [python, "-m", "trtserve"]
    shutil.rmtree(folder)


def embed(server, name):
    answer = server.http.post("/v1/embeddings", json={"model": name, "input": [*TEXTS.values()]})
    return np.array([each["embedding"] for each in answer.raise_for_status().json()["data"]])


@pytest.mark.timeout(900)
def test_it_is_exported_once_and_then_needs_neither_pytorch_nor_the_hub(with_torch, monkeypatch):
    # The example serves an export of the same model by others.
    sources = f"hf://{NAME}", f"theirs={ROOT / 'engines/all-MiniLM-L6-v2'}"
    with monkeypatch.context() as patch:
        patch.setattr(harness, "TRTSERVE", with_torch)
        with serving(*sources) as server:
            first, expected = embed(server, NAME), embed(server, "theirs")
            libraries = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    np.testing.assert_allclose(first, expected, atol=1e-5)
    assert not [each for each in libraries if "/torch/" in each]
    assert "step 3 of 3, comparing it with the original" in "".join(server.log)
    assert all(line.startswith("{") for line in server.log)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with serving(sources[0]) as server:
        np.testing.assert_allclose(embed(server, NAME), first, atol=1e-6)
    (report,) = json.loads(run_command("check", sources[0], "--json").stdout)["models"]
    assert float(report["model"]["facts"]["error"]["value"]) < 1e-5


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, ["--max-export-memory", "100MiB"], "stopped at 100.0 MiB of memory. Raise"),
        ({}, ["--load-timeout", "1s"], "its export took longer than 1 s, and was stopped"),
        ({"num_hidden_layers": 7}, [], "its weights lack 16 of those that a BertModel needs"),
    ],
)
def test_an_export_that_fails_says_why_and_leaves_nothing(
    with_torch, monkeypatch, tmp_path, cache, change, flags, message
):
    saved = snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    folder = Path(shutil.copytree(saved, tmp_path / "m"))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | change))
    monkeypatch.setattr(harness, "TRTSERVE", with_torch)
    result = run_command("build", folder, "--device", "cpu", *flags)
    assert result.returncode
    assert message in result.stderr
    assert not [each for each in cache.iterdir() if each.is_dir()]

"""Real models, served by their names alone, against their own libraries."""

import subprocess

import numpy as np
import pytest

from tests.support import libraries
from tests.support.paths import ROOT

TOLERANCE = 1e-4
MODELS = {
    "sentence-transformers/all-MiniLM-L12-v2": libraries.embeddings,
    "sentence-transformers/all-mpnet-base-v2": libraries.embeddings,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": libraries.embeddings,
    "intfloat/e5-small-v2": libraries.embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": libraries.relevance,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": libraries.text_classes,
    "microsoft/resnet-50": libraries.picture_classes,
    "google/vit-base-patch16-224": libraries.picture_classes,
    "timm/resnet18.a1_in1k": libraries.timm_classes,
}
CONVERSION = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def hub_server(serve, pytestconfig):
    sources = (f"hf://{each}" for each in (*MODELS, CONVERSION))
    with serve(*sources, cache=pytestconfig.getoption("--exports")) as server:
        yield server


@pytest.mark.parametrize("name", MODELS)
def test_it_answers_as_its_own_library_does(hub_server, note_worst, name):
    got, expected = MODELS[name](hub_server, name, name)
    note_worst(f"{name}: difference", np.abs(got - expected).max())
    np.testing.assert_allclose(got, expected, atol=TOLERANCE, rtol=0)


def test_a_conversion_to_onnx_answers_as_its_original_does(hub_server, note_worst):
    original = "sentence-transformers/all-MiniLM-L6-v2"
    got, expected = libraries.embeddings(hub_server, CONVERSION, original)
    note_worst(f"{CONVERSION}: difference", np.abs(got - expected).max())
    np.testing.assert_allclose(got, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_real_tensorrt_rtx_builds_it_with_no_pytorch(hub_server, pytestconfig, name):
    """The development environment has that builder, and takes the export from the cache."""
    command = [ROOT / ".venv/bin/trtserve", "build", f"hf://{name}", "--backend", "tensorrt-rtx"]
    command += ["--cache-dir", pytestconfig.getoption("--exports")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "built with tensorrt-rtx" in done.stdout

"""The example repository, the README's curl line and the example script, on the real model."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.harness import at_once, serving
from tests.support.minilm import HUB, MODEL, run_readme_curl_line, tokens
from tests.support.paths import ROOT
from trtserve.repository.discovery.hub import HubFile


@pytest.fixture(scope="module")
def server():
    with serving(
        ROOT / "engines", f"quantised={HUB}/model_quantized.onnx", "--streams", 2
    ) as server:
        yield server


def test_memory_moves_as_traffic_moves_between_profiles(server):
    held = {}
    for length, profile, strategy in [
        (8, "query", "static"),
        (100, "paragraph", "on_profile_change"),
        (30, "sentence", "on_profile_change"),
        (300, "document", "user_managed"),
    ]:
        _, explanation = server.infer(MODEL, tokens(length))
        assert (explanation["profile"], explanation["strategy"]) == (profile, strategy)
        assert server.metric("profile_memory_peak_requested_bytes", profile=profile) > 0
        held[profile] = server.metric("model_memory_committed_bytes", model=MODEL)
    assert held["query"] < held["paragraph"] == held["sentence"] == held["document"]
    assert (
        server.metric("profile_switches_total", model=MODEL) == 1
    )  # the other stayed where it was
    assert server.metric("device_memory_pool_bytes") > 0


def test_answers_equal_direct_ones_under_concurrent_traffic(server):
    session = onnxruntime.InferenceSession(HubFile.parse(f"{HUB}/model.onnx").fetch())
    requests = [tokens(length, seed) for seed in range(4) for length in (8, 30, 100, 200)]
    answers = at_once(lambda inputs: server.infer(MODEL, inputs)[0], requests)
    for inputs, answer in zip(requests, answers, strict=True):
        np.testing.assert_allclose(
            answer["last_hidden_state"], session.run(None, inputs)[0], atol=1e-4
        )


def test_batching_is_off_where_activations_are_quantised_over_the_batch(server):
    assert server.metadata(MODEL)["batching"]["enabled"]
    batching = server.metadata("quantised")["batching"]
    assert not batching["enabled"]
    assert "whole batch" in batching["reason"]


def test_texts_get_the_normalised_mean_of_their_tokens_vectors(server):
    texts = [
        "A cat.",
        "",
        "猫がソファで寝ている",
        "many words " * 30,
        "long " * 200,
        "longer " * 9000,
    ]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        answer = client.embeddings.create(model=MODEL, input=texts)
        with pytest.raises(openai.BadRequestError, match="9002 tokens, and the limit is 256"):
            client.embeddings.create(model=MODEL, input=texts, extra_body={"truncate": False})
    settings = json.loads(HubFile.parse(f"hf://Xenova/{MODEL}/tokenizer.json").fetch().read_bytes())
    settings["padding"], settings["truncation"]["max_length"] = None, 256
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    encodings = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode_batch(
        texts
    )
    for encoding, item in zip(encodings, answer.data, strict=True):
        inputs = tokens(len(encoding)) | {"input_ids": np.array([encoding.ids])}
        mean = server.infer(MODEL, inputs)[0]["last_hidden_state"][0].mean(axis=0)
        np.testing.assert_allclose(item.embedding, mean / np.linalg.norm(mean), atol=1e-5)


def test_the_readme_curl_line(server):
    assert len(run_readme_curl_line(server)) == 384


def test_a_request_with_tensors_gets_only_the_models_own_output(server):
    outputs, _ = server.infer(MODEL, tokens(4))
    assert {name: each.shape for name, each in outputs.items()} == {
        "last_hidden_state": (1, 4, 384)
    }


def test_the_example_finds_the_sentences_that_are_alike(server):
    command = [sys.executable, ROOT / "examples/similarity.py", "--url", server.url]
    lines = subprocess.check_output(command, text=True).splitlines()
    similarities = np.array([line.split()[:4] for line in lines], float)
    assert (similarities - np.eye(4)).argmax(axis=1).tolist() == [1, 0, 3, 2]

"""The example model through the TensorRT adapter, where its answers have rounding noise."""

import json
import shutil
from functools import cache

import numpy as np
import onnxruntime
import pytest
from ruamel.yaml import YAML
from tokenizers import Tokenizer

from tests.support.devices import ON_CUDA, available
from tests.support.harness import at_once, run_command, serving
from tests.support.minilm import HUB, MODEL, run_readme_curl_line, tokens
from tests.support.paths import ROOT
from trtserve.repository.discovery.hub import HubFile

pytestmark = [pytest.mark.parametrize("device", ON_CUDA), pytest.mark.timeout(1800)]  # real builds

OUTPUT = "last_hidden_state"
TOKENIZER = f"hf://Xenova/{MODEL}/tokenizer.json"
WORDS = "rain fell on the old stone bridge while two dogs ran home past a red door"


@cache
def session():
    return onnxruntime.InferenceSession(HubFile.parse(f"{HUB}/model.onnx").fetch())


@cache
def vector_of(text):
    settings = json.loads(HubFile.parse(TOKENIZER).fetch().read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    encoding = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode(text)
    inputs = tokens(len(encoding)) | {"input_ids": np.array([encoding.ids])}
    mean = session().run(None, inputs)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def assert_near(got, expected):
    """Rounding moves it by a few thousandths. One more word in a long text moves it by more."""
    assert np.shape(got) == expected.shape
    assert np.linalg.norm(got - expected) < 5e-3 * np.linalg.norm(expected)


def rows_of_tokens(count, length):
    rows = [tokens(length, seed) for seed in range(count)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def make_padding_pay(cache_dir):
    """The double's timings are those of a busy CPU, on which padding may never pay."""
    (path,) = cache_dir.rglob("measured-*.json")
    measured = json.loads(path.read_text())
    measured["timings"] = [[[1, 10**9, 1]] for _ in measured["timings"]]
    path.write_text(json.dumps(measured))


def share_a_run(server, profile, least_length):
    """Sends texts at once, no two of one length, and returns whether any were batched."""
    counts = range(least_length - 2, least_length + 4)  # two tokens are the tokenizer's own
    texts = [
        " ".join(np.random.default_rng(count).choice(WORDS.split(), count)) for count in counts
    ]

    def embed(text):
        response = server.http.post("/v1/embeddings", json={"model": MODEL, "input": text})
        return response.raise_for_status().json()["data"][0]["embedding"]

    before = server.metric("runs_total", model=MODEL, profile=profile)
    for text, vector in zip(texts, at_once(embed, texts), strict=True):
        assert_near(vector, vector_of(text))
    return 0 < server.metric("runs_total", model=MODEL, profile=profile) - before < len(texts)


def test_the_example_answers_the_readme_padded_and_batched_under_each_strategy(device, tmp_path):
    with available(device) as flag:
        command = [ROOT / "engines", "--device", flag, "--cache-dir", tmp_path, "--streams", 1]
        command += ["--backend", "tensorrt-rtx"] if device == "double" else []
        with serving(*command) as server:
            assert_near(run_readme_curl_line(server), vector_of("A cat is sleeping on the sofa."))
            metadata = server.metadata(MODEL)
            assert metadata["platform"] == "tensorrt_plan"
            assert metadata["batching"]["enabled"], metadata["batching"]
            assert metadata["padding"]["enabled"], metadata["padding"]
            inputs = rows_of_tokens(9, 17)  # its profile holds 8
            outputs, explanation = server.infer(MODEL, inputs)
            assert_near(outputs[OUTPUT], session().run(None, inputs)[0])
            assert explanation["batch_rows"] < 9

        make_padding_pay(tmp_path)
        with serving(*command) as server:
            for length, profile, strategy in [
                (6, "query", "static"),
                (17, "sentence", "on_profile_change"),
                (129, "document", "user_managed"),
            ]:
                _, explanation = server.infer(MODEL, tokens(length))
                assert (explanation["profile"], explanation["strategy"]) == (profile, strategy)
                assert any(share_a_run(server, profile, length) for _ in range(20)), profile


def assert_padded_batched_and_split(host, **settings):
    model = host.start(**settings).model("m")
    assert model.batching.enabled, model.batching.reason
    assert model.padding
    for inputs in (tokens(4), rows_of_tokens(6, 17)):  # too short for a profile, and too many
        assert_near(host.infer("m", **inputs).outputs[OUTPUT], session().run(None, inputs)[0])
    host.close()


@pytest.mark.parametrize("precision", ["native", "fp16"])
def test_it_keeps_padding_batching_and_splitting_as_a_plan_too(host, tmp_path, precision):
    """A plan doesn't say that it computes in FP16, and has no graph to read."""
    config = YAML(typ="safe").load(ROOT / "engines" / MODEL / "config.yaml")
    folder, cache_dir = host.folder / "m", tmp_path / "cache"
    (folder / "1").mkdir(parents=True)
    samples = (ROOT / "engines" / MODEL / config["samples"]).read_text().splitlines()
    (folder / config["samples"]).write_text("\n".join(samples[:5]))
    # Smaller than its own, since the double computes on the CPU.
    lengths = ([6, 8, 16], [17, 20, 24])
    profiles = [{"dims": {"batch_size": [1, 1, 4], "sequence_length": each}} for each in lengths]
    config["text"] |= {"max_length": 24, "tokenizer": TOKENIZER}
    own = config | {"profiles": profiles, "precision": precision}
    (folder / "config.yaml").write_text(json.dumps(own))
    if precision == "fp16":
        assert_padded_batched_and_split(host, cache_dir=cache_dir)
    else:  # which the example's own test has served
        result = run_command("build", host.folder, "--device", "cuda:0", "--cache-dir", cache_dir)
        assert result.returncode == 0, result.stderr

    shutil.move(next(cache_dir.rglob("model.plan")), folder / "1")
    (folder / "config.yaml").write_text(json.dumps({x: config[x] for x in ("text", "samples")}))
    assert_padded_batched_and_split(host, cache_dir=cache_dir)

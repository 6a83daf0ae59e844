"""Models that are served by their names on the hub, and all that can go wrong in fetching them."""

import os
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import openai
import pytest
from huggingface_hub import scan_cache_dir

from tests.support import pictures, pretrained, text_models
from tests.support.harness import TRTSERVE, run_command, serving
from tests.support.local_hub import local_hub
from tests.support.pretrained import embedder, text_files, with_weights, without
from tests.support.text_models import tokens, unit
from trtserve.repository.discovery.hub_cache import cache_folder

GRAPH = "onnx/model.onnx"
UNNEEDED = dict.fromkeys(
    ("onnx/model_qint8.onnx", "model.safetensors", "pytorch_model.bin", "vocab.txt", "README.md"),
    b"?",
)
TOKEN = "hf_aSecretThatNoLogMayShow"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "hf") as hub:
        hub.add("one/vectors", embedder() | UNNEEDED)
        yield hub
        if cache_folder().exists():
            assert not scan_cache_dir(cache_folder()).warnings
            assert not list(cache_folder().rglob("*.incomplete"))


def embed(server, name="one/vectors", text="a b c"):
    answer = server.http.post("/v1/embeddings", json={"model": name, "input": text})
    return answer.raise_for_status().json()["data"][0]["embedding"]


def assert_embeds(server, name="one/vectors"):
    np.testing.assert_allclose(embed(server, name), unit(tokens("a b c")[0]), atol=1e-6)


def test_each_task_is_served_by_name_and_then_with_no_network(hub, monkeypatch):
    hub.add("two/scores", pretrained.reranker())
    commit = hub.add("two/colours", pretrained.picture_classifier())
    sources = "hf://one/vectors", "hf://two/scores/", f"mine=hf://two/colours@{commit}"
    for is_first in (True, False):
        with serving(*sources) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
            assert [(x.id, x.root, x.task) for x in client.models.list()] == [
                ("mine", "two/colours", "classify"),
                ("scores", "two/scores", "rerank"),
                ("vectors", "one/vectors", "embed"),
            ]
            assert client.models.retrieve("one/vectors").id == "vectors"
            assert client.embeddings.create(model="one/vectors", input="a").model == "one/vectors"
            assert_embeds(server)
            assert_embeds(server, "vectors")
            body = {"model": "two/scores", "query": "a", "documents": ["b c"], "raw_scores": True}
            (result,) = server.http.post("/v2/rerank", json=body).json()["results"]
            assert result["relevance_score"] == pytest.approx(text_models.logits("a", "b c")[0])
            body = {"model": "two/colours", "input": pretrained.data_url(pictures.plain())}
            assert server.http.post("/v1/classify", json=body).json()["data"][0]["label"] == "red"
            assert server.metadata("mine")["commit"] == commit
            body = {"model": "two/vectors", "input": "a"}
            assert server.http.post("/v1/embeddings", json=body).status_code == 404
        assert (GRAPH in hub.downloads) == is_first
        assert not UNNEEDED.keys() & hub.downloads
        hub.downloads, hub.commits = [], {}


def test_a_full_name_that_two_models_have_is_refused(hub):
    with serving("a=hf://one/vectors", "b=hf://one/vectors", "--load", "on-demand") as server:
        answer = server.http.post("/v1/embeddings", json={"model": "one/vectors", "input": "a"})
        assert "served as a and as b" in answer.json()["error"]["message"]


def test_a_config_can_name_it_and_override_its_files(hub, tmp_path):
    (path := tmp_path / "server.yaml").write_text(
        "models: {m: {source: 'hf://one/vectors', text: {pooling: mean}, "
        "profiles: [{dims: {L: [1, 4, 8]}}]}}"
    )
    with serving("--config", path) as server:
        np.testing.assert_allclose(embed(server), text_models.embedding("a b c"), atol=1e-6)
        # Its library would cut it at 12 tokens, so it is not cut at 8.
        answer = server.http.post("/v1/embeddings", json={"model": "m", "input": "a " * 9})
        assert answer.status_code == 400


def test_a_conversion_pools_as_the_model_that_it_was_made_from(hub, tmp_path):
    def conversion(entries, architecture="BertModel"):
        card = f"\ufeff---\r\nlicense: mit\r\n{entries}\r\n---\r\nbase_model: not/this"
        return text_files(architecture) | {"README.md": card.encode()}

    hub.add("web/listed", conversion("base_model:\r\n- one/vectors"))
    hub.add("web/decoder", conversion("base_model: ['one/vectors']", "Qwen3ForCausalLM"))
    hub.add("web/tuned", conversion("base_model: one/vectors\nbase_model_relation: finetune"))
    text_models.write_files(tmp_path / "copy", conversion("base_model: one/vectors # it"))
    with serving(
        *(f"hf://web/{x}" for x in ("listed", "decoder", "tuned")), tmp_path / "copy"
    ) as server:
        for name in ("listed", "decoder", "copy"):
            assert_embeds(server, name)
    assert "it differs from its base_model, hf://one/vectors" in "".join(server.log)
    assert hub.downloads.count(GRAPH) == 2


FAULTS = {
    "bad/gated": "the repository is gated. Accept its terms at http://127.0.0.1:",
    "bad/missing": "the hub has no such repository, or doesn't show it (HTTP 401)",
    "bad/mirrored": "the hub has no such repository, or doesn't show it (HTTP 403)",
    "bad/revised@v9": "the repository has no revision 'v9'",
    "bad/writer": "is a GPT2LMHeadModel, for text generation",
    "bad/pickled": "has its weights only in pytorch_model.bin",
    "bad/coded": "it needs the repository's own code (trust_remote_code), which is never run",
    "bad/empty": "has no config.json",
    "bad/cut": "onnx/cut.onnx: can't be downloaded: peer closed connection",
    "bad/a--b": "that is no repository's name",
}


def test_each_fault_has_its_message_and_fails_only_its_model(hub):
    hub.push(dict.fromkeys(["config.json"], b"{}"))
    hub.refusals = {"bad/gated": (401, "GatedRepo"), "bad/missing": (401, "RepoNotFound")}
    hub.refusals |= {"bad/mirrored": (403, None)}
    hub.add("bad/writer", with_weights(text_files("GPT2LMHeadModel")))
    hub.add("bad/pickled", with_weights(embedder(), "pytorch_model.bin"))
    hub.add("bad/coded", with_weights(text_files("BertModel", auto_map={"AutoModel": "a.B"})))
    hub.add("bad/empty", {"notes.txt": b""})
    hub.add("bad/cut", without(embedder(), GRAPH) | {"onnx/cut.onnx": embedder()[GRAPH]})
    hub.cut_paths = {"onnx/cut.onnx"}
    with serving(*(f"hf://{each}" for each in FAULTS), "hf://one/vectors") as server:
        assert_embeds(server)
        for name, message in FAULTS.items():
            assert message in "".join(server.log)
            body = {"model": name.partition("@")[0], "input": "a"}
            assert (
                message in server.http.post("/v1/embeddings", json=body).json()["error"]["message"]
            )
        hub.cut_paths = hub.refusals = {}
        server.http.post("/v2/repository/models/cut/load").raise_for_status()
        assert_embeds(server, "bad/cut")
    assert not {"model.safetensors", "pytorch_model.bin"} & set(hub.downloads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hf://bad/missing"], "no such repository"),
        (["hf://bad/missing", "hf://one/vectors", "--exit-on-error", "true"], "no such repository"),
        (["hf://bad/broken"], "onnx/model.onnx"),
        (["hf://bad/broken", "hf://bad/missing"], "every model has failed to load"),
    ],
)
def test_the_server_stops_if_nothing_serves_or_it_is_told_to(hub, arguments, message):
    hub.refusals = {"bad/missing": (404, "RepoNotFound")}
    hub.add("bad/broken", embedder() | {GRAPH: b"no graph"})
    result = run_command("serve", "--port", 0, *arguments)
    assert result.returncode
    assert message in result.stderr


def test_the_token_opens_a_gate_and_is_never_logged(hub, monkeypatch):
    hub.refusals, hub.token = {"one/vectors": (403, "GatedRepo")}, TOKEN
    for more, message in [("2", "is gated"), ("é", "token can't be"), ("\v!", "token can't be")]:
        monkeypatch.setenv("HF_TOKEN", TOKEN + more)
        result = run_command("serve", "--port", 0, "hf://one/vectors", "--log-level", "debug")
        assert message in result.stderr
        assert TOKEN not in result.stderr
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with serving("hf://one/vectors", "--log-level", "debug") as server:
        assert_embeds(server)
    assert TOKEN not in "".join(server.log)


def test_a_download_that_is_killed_leaves_nothing_after_the_next(hub):
    hub.cut_paths, hub.stall = {GRAPH}, threading.Event()
    with subprocess.Popen([*TRTSERVE, "build", "hf://one/vectors"]) as build:
        deadline_s = time.monotonic() + 60
        while GRAPH not in hub.downloads and time.monotonic() < deadline_s:
            time.sleep(0.05)
        build.kill()
    assert list(cache_folder().rglob("*.incomplete"))
    hub.cut_paths = set()
    hub.stall.set()
    with serving("hf://one/vectors") as server:
        assert_embeds(server)


def test_a_disk_with_no_room_is_named(hub):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    result = run_command("build", "hf://one/vectors", preexec_fn=limit)
    assert result.returncode == 1
    assert f"the disk that holds {cache_folder()} has no room" in result.stderr


@pytest.mark.parametrize("asks_for_modules", [True, False])
def test_offline_it_takes_what_another_program_has_cached(hub, monkeypatch, asks_for_modules):
    names = [*embedder(), "sentence_bert_config.json", "config_sentence_transformers.json"]
    names = [each for each in names if asks_for_modules or each != "modules.json"]
    code = f"""import contextlib, huggingface_hub as hub, huggingface_hub.errors
for name in {names}:
    with contextlib.suppress(hub.errors.EntryNotFoundError):
        hub.hf_hub_download("one/vectors", name)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if asks_for_modules:
        with serving("hf://one/vectors") as server:
            assert_embeds(server)
    else:
        assert (
            "modules.json: if the repository has" in run_command("build", "hf://one/vectors").stderr
        )
    assert "HF_HUB_OFFLINE is set, and the hub's cache" in run_command("build", "hf://a/b").stderr


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "/a"},
        {"XDG_CACHE_HOME": "/a", "HF_HOME": "~/b"},
        {"HF_HOME": "/b", "HUGGINGFACE_HUB_CACHE": "$HOME/c"},
        {"HUGGINGFACE_HUB_CACHE": "/c", "HF_HUB_CACHE": "d"},
    ],
)
def test_the_cache_is_where_the_hubs_library_has_it(monkeypatch, variables):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE, end='')"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert str(cache_folder()) == os.path.realpath(theirs)

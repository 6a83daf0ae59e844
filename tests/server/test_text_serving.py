"""Text models through loads, reloads, full queues and shutdown, on servers in this process."""

import codecs
import json
import os
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.callers import listening
from tests.support.devices import Host
from tests.support.harness import parse_model, write_model
from tests.support.text_models import (
    TABLE,
    WORDS,
    embedding,
    module_files,
    sentences,
    text_model,
    write_files,
    write_text_model,
    write_tokenizer,
)
from tests.support.triton_tools import until
from trtserve.backends.onnxruntime.engine import OnnxRuntimeEngine
from trtserve.cli.check import check
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.repository.placement import Placer
from trtserve.tasks.text import tokens

SWAPPED = [*WORDS[:4], *reversed(WORDS[4:])]  # "l" gets the id of "a"
ALONE = {"batching": {"enabled": False}}


@pytest.fixture
def device():
    return "cpu"


class HeldRuns:
    """From its making on, runs wait until they are released. It notes their rows' first words."""

    def __init__(self, monkeypatch):
        self.seen, self.error, self.released = [], None, threading.Event()
        real_run = OnnxRuntimeEngine.run

        def run(engine, shapes, parts, *rest):
            if threading.current_thread().name.startswith("stream"):
                self.seen += [WORDS[row[1]] for part in parts["input_ids"] for row in part]
                assert self.released.wait(60)
                if self.error:
                    raise self.error
            return real_run(engine, shapes, parts, *rest)

        monkeypatch.setattr(OnnxRuntimeEngine, "run", run)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def post(server, texts):
    return server.http.post("/v1/embeddings", json={"model": "m", "input": texts})


def assert_embeds(response, texts):
    vectors = [each["embedding"] for each in response.raise_for_status().json()["data"]]
    np.testing.assert_allclose(vectors, list(map(embedding, texts)), atol=1e-5)


def outcomes(host):
    stats = host.repository.servables["m"].stats["1"]
    return {name: count for name, count in stats.outcomes.items() if count}


def checked(folder, capsys):
    check(str(folder), {}, os.environ, as_json=True)
    (model,) = json.loads(capsys.readouterr().out)["models"]
    return model


def test_another_caller_gets_in_ahead_of_most_of_a_long_list(host, monkeypatch, threads):
    write_text_model(host.folder, "m", config=ALONE)
    with listening(host, streams=2) as server:
        runs = HeldRuns(monkeypatch)
        long = threads.submit(post, server, ["a"] * 100)
        until(lambda: len(runs.seen) == 2 == host.model("m").queue.depth)
        short = threads.submit(post, server, "b")
        until(lambda: host.model("m").queue.depth == 3)
        runs.released.set()
        assert_embeds(short.result(), ["b"])
        assert_embeds(long.result(), ["a"] * 100)
        assert runs.seen.index("b") < 50


def test_after_an_eviction_a_list_fills_half_the_queue_for_the_next_load(
    host, monkeypatch, threads
):
    def evict():
        host.repository.manager.admission.evict(servable, "evicted")
        until(lambda: len(servable.waiting) == 20)

    write_text_model(host.folder, "m", config=ALONE | {"queue": {"max_size": 40}})
    with listening(host, streams=1, load="on-demand") as server:
        assert_embeds(post(server, "a"), ["a"])
        runs, servable = HeldRuns(monkeypatch), host.repository.servables["m"]
        call = threads.submit(post, server, texts := sentences(100))
        until(lambda: runs.seen)
        eviction = host.repository.workers.submit("m", evict)
        until(lambda: not servable.copies)
        runs.released.set()
        eviction.result()
        assert_embeds(call.result(), texts)


def test_a_list_is_never_run_in_a_larger_batch_than_was_tried(host):
    model = text_model()
    model.graph.node[-1].output[0] = "sound"
    wrong_past_32 = parse_model("""g () => () <int64 zero = {0}, int64 one = {1}, int64 most = {32},
        int64[2] axes = {1, 2}> {shape = Shape(input_ids) count = Gather(shape, zero)
        rows = Range(zero, count, one) is_early = Less(rows, most) mask = Unsqueeze(is_early, axes)
        wrong = Neg(sound) hidden = Where(mask, sound, wrong)}""")
    model.graph.node.extend(wrong_past_32.graph.node)
    model.graph.initializer.extend(wrong_past_32.graph.initializer)
    write_text_model(host.folder, "m", model)
    with listening(host) as server:
        assert_embeds(post(server, ["a"] * 80), ["a"] * 80)


def test_a_hang_up_withdraws_the_rest(host, monkeypatch):
    write_text_model(host.folder, "m", config=ALONE)
    with listening(host, streams=1) as server:
        runs, body = HeldRuns(monkeypatch), json.dumps({"model": "m", "input": ["a"] * 50})
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as caller:
            head = f"POST /v1/embeddings HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
            caller.sendall((head + body).encode())
            until(lambda: runs.seen and host.model("m").queue.depth)
        until(lambda: not host.model("m").queue.depth)
        runs.released.set()
        assert_embeds(post(server, "b"), ["b"])
        assert runs.seen == ["a", "b"]
        until(lambda: outcomes(host) == {"cancelled": 1, "success": 1})


def test_a_part_that_fails_ends_the_call(host, monkeypatch):
    write_text_model(host.folder, "m", config=ALONE)
    with listening(host, streams=1) as server:
        runs = HeldRuns(monkeypatch)
        runs.error = InvalidRequestError("it won't")
        runs.released.set()
        assert post(server, ["a"] * 50).json()["error"]["message"] == "model 'm': it won't"
        until(lambda: not host.model("m").in_flight)
        assert len(runs.seen) <= 2
        until(lambda: outcomes(host) == {"invalid": 1})


def test_the_queues_timeout_applies(host, monkeypatch):
    write_text_model(host.folder, "m", config=ALONE | {"queue": {"timeout": "200ms"}})
    with listening(host, streams=1) as server:
        runs = HeldRuns(monkeypatch)
        response = post(server, ["a"] * 5)
        runs.released.set()
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["type"] == "server_error"
        until(lambda: outcomes(host) == {"timeout": 1})


def test_a_call_under_way_is_finished_when_the_server_stops(host, monkeypatch, threads):
    write_text_model(host.folder, "m", config=ALONE)
    with listening(host, streams=1) as server:
        runs, texts = HeldRuns(monkeypatch), sentences(50)
        call = threads.submit(post, server, texts)
        until(lambda: runs.seen)
        server.front_end.stop()
        until(lambda: post(server, []).status_code == 503)
        runs.released.set()
        assert_embeds(call.result(), texts)


def test_a_reload_under_a_call_leaves_no_mixed_answer(host, monkeypatch, threads):
    tokenizer = write_text_model(host.folder, "m", config=ALONE)
    with listening(host, streams=1) as server:
        runs, servable = HeldRuns(monkeypatch), host.repository.servables["m"]
        call, old = threads.submit(post, server, ["l"] * 20), servable.text
        until(lambda: runs.seen)
        write_tokenizer(tokenizer, SWAPPED)
        load = host.repository.load("m")
        until(lambda: servable.text not in (None, old))
        runs.released.set()
        load.result()
        assert_embeds(call.result(), ["a"] * 20)


def test_polling_follows_the_tokenizer_and_a_broken_one_leaves_the_old(host):
    tokenizer = write_text_model(host.folder, "m")
    with listening(host, poll_interval="20ms") as server:
        servable = host.repository.servables["m"]
        tokenizer.write_text("[1]")
        until(lambda: "is not a valid tokenizer.json" in servable.status.reason)
        assert_embeds(post(server, "a"), ["a"])
        old = servable.text
        write_tokenizer(tokenizer, SWAPPED)
        until(lambda: servable.text not in (None, old))
        assert_embeds(post(server, "l"), ["a"])


def test_the_tokenizer_comes_on_demand_and_goes_with_its_model(host):
    write_text_model(host.folder, "m")
    with listening(host, load="on-demand") as server:
        servable = host.repository.servables["m"]
        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["m"]
        assert servable.text is None
        assert_embeds(post(server, sentences(30)), sentences(30))
        text = weakref.ref(servable.text)
        host.repository.unload("m").result()
        until(lambda: text() is None)
        assert post(server, "a").json()["error"]["code"] == "model_not_found"
        assert server.http.get("/v1/models").json()["data"] == []


def write_swapped(folder):
    """A new model and a new tokenizer, which only together give the old answers."""
    model = text_model()
    table = TABLE[[WORDS.index(word) for word in SWAPPED]]
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(table, "table"))
    write_model(folder, "m", model)
    write_tokenizer(folder / "m/tokenizer.json", SWAPPED)


def test_an_evicted_model_does_not_come_back_with_its_successors_tokenizer(host):
    write_text_model(host.folder, "m")
    with listening(host, load="on-demand", idle_timeout="50ms") as server:
        servable = host.repository.servables["m"]
        assert_embeds(post(server, "a b"), ["a b"])
        until(
            lambda: not servable.copies and not any(x.text() for x in servable.artifacts.values())
        )
        write_swapped(host.folder)
        assert_embeds(post(server, "a b"), ["a b"])


def test_a_swap_that_fails_brings_back_the_old_tokenizer_too(host, monkeypatch):
    def fail_once_the_old_has_gone(*_, **__):
        monkeypatch.undo()
        host.repository.manager.admission.evict(host.repository.servables["m"], "swapped")
        raise OutOfMemoryError("it doesn't fit")

    write_text_model(host.folder, "m")
    with listening(host) as server:
        write_tokenizer(host.folder / "m/tokenizer.json", SWAPPED)
        monkeypatch.setattr(Placer, "load", fail_once_the_old_has_gone)
        with pytest.raises(OutOfMemoryError):
            host.repository.load("m").result()
        assert_embeds(post(server, "a b"), ["a b"])


def test_what_a_call_makes_counts_against_the_allowance(host, monkeypatch, threads):
    write_text_model(host.folder, "m", text_model(1), task="rerank")
    small = {"query": "a", "documents": ["b"]}
    swelling = {"query": "a " * 200, "documents": ["b"] * 200}  # 1 kB gives 200 kB of tokens
    with listening(host, streams=1, max_pending_size="64KiB") as server:
        runs = HeldRuns(monkeypatch)
        first = threads.submit(server.http.post, "/v1/rerank", json=small)
        until(lambda: runs.seen)
        try:
            refused = server.http.post("/v1/rerank", json=swelling, timeout=10)
        finally:
            runs.released.set()
        assert (first.result().status_code, refused.status_code) == (200, 503)
        assert "the server is full" in refused.text
        assert server.http.post("/v1/rerank", json=swelling).status_code == 200  # alone


def test_long_texts_leave_threads_for_short_ones(host, monkeypatch):
    def encode(encoder, items, first):
        assert items == ["b"] or released.wait(60)
        return real_encode(encoder, items, first)

    def chunks(items, query_size):
        begun.append(items)
        return real_chunks(items, query_size)

    real_encode, real_chunks = tokens._Encoder.encode, tokens._chunks
    released, begun, count = threading.Event(), [], 32  # the most threads that asyncio has
    monkeypatch.setattr(tokens._Encoder, "encode", encode)
    monkeypatch.setattr(tokens, "_chunks", chunks)
    write_text_model(host.folder, "m")
    with listening(host) as server, ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(post, server, "a" + " " * 10_000) for _ in range(count)]
        try:
            until(lambda: len(begun) == count)
            assert_embeds(post(server, "b"), ["b"])
        finally:
            released.set()
        for call in calls:
            assert_embeds(call.result(), ["a"])


def test_a_load_on_demand_that_fails_shows_no_path(host):
    write_text_model(host.folder, "m").unlink()
    with listening(host, load="on-demand") as server:
        response = post(server, "a")
        assert response.status_code == 503
        assert "tokenizer.json" in response.text
        assert str(host.folder.parent) not in response.text


@pytest.mark.parametrize("device", ["double"])
def test_a_prebuilt_plan_is_pooled_on_the_host(host, tmp_path):
    profiles = [{"dims": {"N": [1, 4, 32], "L": x}} for x in (8, [100, 200, 300])]
    with closing(Host(tmp_path / "source", "cuda:0", tmp_path / "cache")) as builder:
        builder.add("m", text_model(ids="int32"), profiles=profiles)
        builder.plans()
    write_text_model(host.folder, "m")
    (host.folder / "m/1/model.onnx").unlink()
    shutil.move(next((tmp_path / "cache").rglob("model.plan")), host.folder / "m/1")
    with listening(host) as server:
        texts = sentences(200, most_words=20)
        assert not host.repository.servables["m"].text.vectors.embedding.is_pooled
        assert_embeds(post(server, texts), texts)


@pytest.mark.parametrize(
    ("files", "config", "max_length"),
    [
        ({}, {}, 512),
        ({"tokenizer_config.json": '{"model_max_length": 100}'}, {}, 100),
        ({"tokenizer_config.json": json.dumps({"model_max_length": 10**30})}, {}, 512),
        (
            {
                "tokenizer_config.json": '{"model_max_length": 100}',
                "sentence_bert_config.json": '{"max_seq_length": 50}',
            },
            {},
            50,
        ),
        ({}, {"profiles": [{"dims": {"N": 1, "L": [1, 8, 40]}}]}, 40),
    ],
)
def test_the_default_limit_is_the_models_own(tmp_path, capsys, files, config, max_length):
    write_text_model(tmp_path, "m", config=config)
    for name, content in files.items():
        (tmp_path / "m" / name).write_text(content)
    assert checked(tmp_path, capsys)["text"]["max_length"] == max_length


def test_a_named_tokenizer_is_found_from_its_config_and_may_have_a_bom(tmp_path, capsys):
    usual = write_text_model(tmp_path, "m", tokenizer="words.json")
    usual.with_name("words.json").write_bytes(codecs.BOM_UTF8 + usual.read_bytes())
    assert checked(tmp_path, capsys)["text"]["tokenizer"] == str(tmp_path / "m/words.json")


def test_check_says_which_file_gave_each_setting(tmp_path, capsys):
    write_text_model(tmp_path, "m", max_length=9)
    write_files(tmp_path / "m", module_files("mean", "Normalize"))
    assert checked(tmp_path, capsys)["text"]["facts"] == {
        "max_length": {"value": "9", "origin": "the config"},
        "pooling": {"value": "mean", "origin": str(tmp_path / "m/1_Pooling/config.json")},
        "normalize": {"value": "true", "origin": str(tmp_path / "m/modules.json")},
    }


def passing_on(inputs):
    return parse_model(f"g ({inputs}) => (float[N,L] y) {{y = Cast<to = 1>(input_ids)}}")


@pytest.mark.parametrize(
    ("text", "model", "content", "words"),
    [
        ("tokenizer: gone.json", None, None, "config.yaml:3: text.tokenizer: there is no"),
        ("tokenizer: hf://nothing", None, None, "config.yaml:3: text.tokenizer: hf://nothing"),
        ("", None, "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("", None, "{}", "is not a valid tokenizer.json"),
        ("max_length: 3", None, None, "config.yaml:3: text.max_length: a limit of 3 leaves no"),
        ("", text_model(), None, "`rerank` needs one or two logits"),
        ("", passing_on("float[N,L] input_ids"), None, "is FP32, expected INT32 or INT64"),
        ("", passing_on("int64[N,L] input_ids, int64[N] z"), None, "has an input 'z'"),
        ("", passing_on("int64[N,L] input_ids, int64[N] attention_mask"), None, "[batch, length]"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_check_says_why_a_model_cannot_take_text(tmp_path, capsys, text, model, content, words):
    tokenizer = write_text_model(tmp_path, "m", model or text_model(1))
    (tmp_path / "m/config.yaml").write_text(f"text:\n  task: rerank\n  {text}\n")
    if content:
        tokenizer.write_text(content)
    report = checked(tmp_path, capsys)
    assert report["status"] == "invalid"
    assert words in report["error"]

"""Nothing that is written in a polled repository ends the server, or touches another model."""

import io
import json
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

from tests.support.harness import parse_model, serving, tensor, write_model
from tests.support.listening import listening
from tests.support.properties import EFFORT
from tests.support.triton_tools import adding, index, until
from trtserve.repository.writes import Probe

BODY = {"inputs": [tensor("x", "FP32", [1, 4], [0, 0, 0, 0])]}
WEIGHTED = "g (float[N, 4] x) => (float[N, 4] y) <float[4] w = {1, 2, 3, 4}> {y = Add(x, w)}"
BOMB = "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
NOT_UTF8 = os.fsdecode(b"caf\xe9")
YAMLS = [
    "text: {task: embed, normalise: true}",
    "batching: {pad: {axs: N}}",
    f"text: {{task: embed, tokenizer: {'a' * 5000}}}",
    'text: {task: embed, tokenizer: "a\\0b"}',
    "text: {task: embed}",
    'samples: "a\\0b"',
    'filename: "a\\0b"',
    'source: "~\\0"',
    'plugins: ["a\\0b"]',
    f"filename: {'a' * 5000}",
    "source: .",
    "samples: .",
    "samples: samples.npz",
    "outputs: {y: {labels: ~nobody-at-all/labels}}",
    'profiles: [{name: "\\udce9"}]',
    'profiles: [{name: "a\\"\\n\\0"}]',
    f"max_batch_size: {10**30}",
    f"profiles: [{{dims: {{N: {10**30}}}}}]",
    f"contexts: {10**12}",
    f"warmup: [{{count: {10**12}, inputs: {{x: {{dims: [4]}}}}}}]",
    f"batching: {{max_delay: {10**30}s}}",
    f"max_batch_size: {2**63 - 1}",
    f"profiles: [{{dims: {{N: {2**63 - 1}}}}}]",
    "versions: all",
    "device: cuda:7",
    "axes: " + "[" * 300,
    BOMB,
]
PBTXTS = [
    'name: "\\xff"',
    'metric_tags {key: "" value: "\\n"} metric_tags {key: "model" value: "x"}',
    'input {name: "x" data_type: 99}',
    'default_model_filename: "../../bystander"',
    "version_policy {specific {versions: -1}}",
    "instance_group {count: -1}",
    "a {" * 300,
]
NAMES = [NOT_UTF8, NOT_UTF8 + ".onnx", "a" * 255, "a\nb", " ", "(unknown)", "0", "2", "9" * 200]
NAMES += ["config.yaml", "config.yml", "config.pbtxt", "model.onnx", "model.plan", "model.py"]
NAMES += ["model.onnx.part", "bystander.onnx", "tokenizer.json", "samples.npz", "configs"]


def sound_files():
    """Returns the files of a model that uses every kind, by path."""
    model, archive = parse_model(WEIGHTED), io.BytesIO()
    weights = onnx.numpy_helper.from_array(np.float32([1, 2, 3, 4]), "w")
    content = weights.raw_data
    set_external_data(weights, "weights.bin")
    weights.ClearField("raw_data")
    model.graph.initializer[0].CopyFrom(weights)
    np.savez(archive, x=np.ones((2, 4), np.float32))
    config = {
        "samples": "samples.jsonl",
        "warmup": [{"inputs": {"x": {"dims": [4], "file": "row"}}}],
    }
    return {
        "1/model.onnx": model.SerializeToString(),
        "1/weights.bin": content,
        "config.yaml": json.dumps(config).encode(),
        "config.pbtxt": b'max_batch_size: 4 output {name: "y" label_filename: "labels"}',
        "labels": b"a\nb\nc\nd\n",
        "samples.jsonl": json.dumps(BODY).encode(),
        "samples.npz": archive.getvalue(),
        "row": content,
    }


SOUND = sound_files()


def clear(path):
    if not path.is_symlink() and path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def restore(folder):
    (clear(folder) / "1").mkdir(parents=True)
    for name, content in SOUND.items():
        (folder / name).write_bytes(content)


def make_huge(path):
    with path.open("wb") as file:
        file.truncate(1 << 40 if path.name != "weights.bin" else 1 << 20)


def scribble(root, draw):
    """Does one thing to the repository, anywhere but in the bystander's own folder."""
    victim = root / draw.choice(["a", "b"])
    if draw.random() < 0.7:  # or one fault would hide all later ones
        restore(victim)
    name = draw.choice(list(SOUND))
    path, sound = victim / name, SOUND[name]
    if draw.random() < 0.3:
        path = draw.choice([root, victim, victim / "1"]) / draw.choice(NAMES)
    cut = draw.randrange(len(sound))
    actions = {
        "config": lambda: clear(victim / "config.yaml").write_text(draw.choice(YAMLS)),
        "pbtxt": lambda: clear(victim / "config.pbtxt").write_text(draw.choice(PBTXTS)),
        "copy": lambda: clear(path).write_bytes(sound),
        "cut": lambda: clear(path).write_bytes(sound[:cut]),
        "sized": lambda: clear(path).write_bytes(sound[:cut].ljust(1 << 20, b"\0")),
        "flip": lambda: clear(path).write_bytes(sound[:cut] + draw.randbytes(1) + sound[cut + 1 :]),
        "noise": lambda: clear(path).write_bytes(draw.randbytes(200)),
        "huge": lambda: make_huge(clear(path)),
        "fifo": lambda: os.mkfifo(clear(path)),
        "folder": lambda: clear(path).mkdir(),
        "model": lambda: restore(path),
        "loop": lambda: clear(path).symlink_to(path.name),
        "link": lambda: clear(path).symlink_to(draw.choice([".", "..", "absent", "a" * 300])),
        "delete": lambda: clear(draw.choice([path, victim / "1", victim])),
    }
    action = draw.choice(["config", "config", *actions])
    print(action, ascii(path.relative_to(root)))
    with suppress(OSError):  # an earlier one may have taken its folder away
        actions[action]()


@contextmanager
def bystander_answering(url):
    is_done = threading.Event()

    def call():
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            while not is_done.wait(0.05):
                response = http.post("/v2/models/bystander/infer", json=BODY).raise_for_status()
                assert response.json()["outputs"][0]["data"] == [7] * 4

    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(call)
        try:
            yield
        finally:
            is_done.set()
        calls.result()


def check_reports(http):
    rows = http.post("/v2/repository/index").raise_for_status().json()
    assert [row["state"] for row in rows if row["name"] == "bystander"] == ["READY"]
    metrics = http.get("/metrics").raise_for_status().text
    assert 'trtserve_model_loads_total{model="bystander",version="1"} 1.0' in metrics
    for path in ("status", "memory", "models/stats", "health/ready"):
        http.get(f"/v2/{path}").raise_for_status()
    for path in ("a", "a/config", "b", "b/config"):
        assert http.get(f"/v2/models/{path}").status_code in (200, 404)


@pytest.mark.parametrize("seed", range(EFFORT))
def test_any_scribble_leaves_the_bystander_and_the_reports_working(tmp_path, monkeypatch, seed):
    """The waits for files to rest are taken away, so that every half-written state is loaded."""
    root, draw = tmp_path / "models", random.Random(seed)
    monkeypatch.setattr("trtserve.repository.watch.probe", lambda _: Probe())
    for module in ("watch", "polling"):
        monkeypatch.setattr(f"trtserve.repository.{module}.QUIET_S", 0)
    write_model(root, "bystander", adding(7))
    settings = {"poll_interval": "1h", "triton_metrics": "inference", "memory_budget": "64MiB"}
    with listening(root, tmp_path / "cache", **settings) as server, bystander_answering(server.url):

        def poll():
            server.repository.poll()
            assert server.repository.workers.wait_until_idle(60)

        for _ in range(100):
            scribble(root, draw)
            poll()
            check_reports(server.http)

        for path in set(root.iterdir()) - {root / "bystander"}:
            clear(path)
        restore(root / "a")
        poll()
        answer = server.http.post("/v2/models/a/infer", json=BODY).json()
        assert answer["outputs"][0]["data"] == [1, 2, 3, 4]


def test_each_such_fault_fails_only_its_model_and_names_the_cause(tmp_path):
    write_model(tmp_path, "bystander", adding(7))
    configs = {
        YAMLS[0]: "Did you mean 'normalize'?",
        YAMLS[1]: "Did you mean 'axis'?",
        YAMLS[2]: "File name too long",
        'samples: "a\\0b"': "its name holds a NUL character",
        f"contexts: {10**12}": "config.yaml:1: contexts: got 1000000000000, expected at most 1024",
        BOMB: "aliases expand to millions",
    }
    files = {
        ("config.yaml", os.mkfifo): "config.yaml: can't be read: it is not a regular file",
        ("config.pbtxt", os.mkfifo): "config.pbtxt: can't be read: it is not a regular file",
        ("1/model.onnx", os.mkfifo): "model.onnx: can't be read: it is not a regular file",
        ("labels", os.mkfifo): "labels: can't be read: it is not a regular file",
        ("config.yaml", lambda x: x.symlink_to(x.name)): "Too many levels of symbolic links",
        ("config.yaml", lambda x: x.symlink_to("absent")): "No such file",
        ("config.yaml", make_huge): "the most for such a file is 1.0 MiB",
        ("1/model.onnx", make_huge): "the most for such a file is 2.0 GiB",
    }
    (config := tmp_path / "server.yaml").write_text("poll_interval: 100ms")
    with serving(tmp_path, "--config", config) as server, bystander_answering(server.url):
        expected = {r"caf\xe9": "its name isn't UTF-8"}
        restore(tmp_path / NOT_UTF8)
        for number, (text, cause) in enumerate(configs.items()):
            write_model(tmp_path, f"config{number}", adding(1), text)
            expected[f"config{number}"] = cause
        for number, ((name, make), cause) in enumerate(files.items()):
            restore(tmp_path / f"file{number}")
            make(clear(tmp_path / f"file{number}" / name))
            expected[f"file{number}"] = cause
        until(lambda: all(index(server).get(x, {}).get("state") == "UNAVAILABLE" for x in expected))
        rows = index(server)
        for name, cause in expected.items():
            assert cause in rows[name]["reason"]
        check_reports(server.http)

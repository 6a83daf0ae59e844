"""A hub model's files all come from the commit that was first resolved, online and offline."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, run_command, serving, tensor
from tests.support.local_hub import forget_hub, local_hub
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.hub import HubFile

MODEL = HubFile.parse("hf://owner/name/onnx/model.onnx")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "hf") as hub:
        yield hub


def as_another_program(code):
    subprocess.run([sys.executable, "-c", f"from huggingface_hub import *; {code}"], check=True)


def test_main_moves_and_another_program_follows_it(hub, monkeypatch, caplog):
    caplog.set_level("INFO")
    first = hub.push({"onnx/model.onnx": b"old", "config.json": b"old config"})
    assert MODEL.fetch().read_bytes() == b"old"
    assert f"hf://owner/name@main is pinned to commit {first}" in caplog.text

    second = hub.push({"onnx/model.onnx": b"new", "config.json": b"new config", "added": b"!"})
    as_another_program(
        "hf_hub_download('owner/name', 'config.json'); assert not scan_cache_dir().warnings"
    )
    for is_offline in "01":
        forget_hub(monkeypatch)
        monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
        assert MODEL.at("config.json").fetch().read_bytes() == b"old config"
        assert MODEL.fetch().read_bytes() == b"old"
        assert MODEL.at("added").find() is None
        assert MODEL.commit == first

    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    with pytest.raises(ConfigError, match=f"no such file in commit {first}.*name@COMMIT/added"):
        MODEL.at("added").fetch()
    assert HubFile.parse(f"hf://owner/name@{second}/onnx/model.onnx").fetch().read_bytes() == b"new"


def test_a_file_that_was_cached_before_it_had_a_pin_stays(hub, monkeypatch):
    first = hub.push({"onnx/model.onnx": b"old"})
    as_another_program("hf_hub_download('owner/name', 'onnx/model.onnx')")
    hub.push({"onnx/model.onnx": b"new"})
    assert (MODEL.fetch().read_bytes(), MODEL.commit) == (b"old", first)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(TrtserveError, match=r"modules\.json: can't be downloaded"):
        MODEL.at("modules.json").find()


@pytest.mark.parametrize(("absent_status", "has_api"), [(403, True), (404, False)])
def test_absence_is_told_from_failure(hub, monkeypatch, absent_status, has_api):
    hub.absent_status, hub.has_api, hub.broken_paths = absent_status, has_api, {"config.json"}
    hub.push({"onnx/model.onnx": b"model", "config.json": b"{}"})
    for is_offline in "01":
        forget_hub(monkeypatch)
        monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
        assert MODEL.at("modules.json").find() is None
        assert MODEL.find().read_bytes() == b"model"
        with pytest.raises(TrtserveError, match=r"config\.json: can't be downloaded"):
            MODEL.beside("../config.json").find()


def push_scaling(hub, folder, factor):
    model = parse_model("g (float[N, 512] x) => (float[N, 512] y) {y = Mul(x, w)}")
    weights = np.full(512, factor, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    (folder := folder / str(factor)).mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.bin")
    return hub.push({f"onnx/{path.name}": path.read_bytes() for path in folder.iterdir()})


def test_a_model_is_checked_with_a_config_and_served_from_its_commit(hub, tmp_path, monkeypatch):
    first = push_scaling(hub, tmp_path, 2)
    (config := tmp_path / "server.yaml").write_text("models: {name: {profiles: [{name: mine}]}}")
    (checked,) = json.loads(run_command("check", MODEL, "--config", config, "--json").stdout)[
        "models"
    ]
    assert (checked["status"], checked["profiles"][0]["name"]) == ("serves", "mine")

    push_scaling(hub, tmp_path, 4)
    as_another_program("hf_hub_download('owner/name', 'onnx/w.bin')")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with serving(MODEL) as server:
        answer = server.post("name", tensor("x", "FP32", [1, 512], [1] * 512)).json()
        assert (answer["outputs"][0]["data"][0], server.metadata("name")["commit"]) == (2, first)


def test_removing_a_repository_from_the_hubs_cache_moves_its_pin(hub, monkeypatch):
    hub.push({"onnx/model.onnx": b"old"})
    MODEL.fetch()
    hub.push({"onnx/model.onnx": b"new"})
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", "cache", "rm", "model/owner/name"]
    subprocess.run([*command, "--yes"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    forget_hub(monkeypatch)
    assert MODEL.fetch().read_bytes() == b"new"


@pytest.mark.parametrize("name", ["../../refs/main", "/model.onnx", "a\0b"])
def test_a_path_outside_the_repository(name):
    with pytest.raises(ConfigError, match="isn't inside the repository"):
        MODEL.beside(name).find()

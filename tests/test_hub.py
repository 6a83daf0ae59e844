"""A hub model's files all come from the commit that was first resolved, online and offline."""

import subprocess
import sys

import pytest

from local_hub import forget_hub, local_hub
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.hub import HubFile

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


@pytest.mark.parametrize("name", ["../../refs/main", "/model.onnx", "a\0b"])
def test_a_path_outside_the_repository(name):
    with pytest.raises(ConfigError, match="isn't inside the repository"):
        MODEL.beside(name).find()

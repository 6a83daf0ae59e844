"""Finding models."""

import pytest

from trtserve.config.flags import load_server_config
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog
from trtserve.repository.discovery.hub import HubFile


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("repo", [("loose", "1"), ("a", "10"), ("b", "1"), ("c", "2")]),
        ("repo/a", [("a", "10")]),
        ("repo/b/", [("b", "1")]),
        ("flat", [("model", "1"), ("y", "1")]),
        ("flat/y.ONNX", [("y", "1")]),
        ("z=repo/a", [("z", "10")]),
        ("k=v.onnx", [("k=v", "1")]),
        ("hf://owner/name@v1/onnx/model.onnx", [("name", "1")]),
    ],
)
def test_sources(tmp_path, source, expected):
    make_files(tmp_path / "repo", "a/9/model.onnx", "a/10/model.onnx", "a/011/model.onnx")
    make_files(
        tmp_path / "repo", "b/model.onnx", "c/2/net.onnx", "loose.onnx", ".git/x.onnx", "doc/x"
    )
    make_files(tmp_path, "flat/model.onnx", "flat/y.ONNX", "flat/._y.onnx", "k=v.onnx")
    found = Catalog([], ServerConfig(sources=source), tmp_path / "server.yaml").read_all()
    assert [(each.name, each.version) for each in found] == expected


@pytest.mark.parametrize("again", ["repo", "./repo/", "link"])
def test_a_repository_may_be_named_twice(tmp_path, monkeypatch, again):
    make_files(tmp_path, "repo/a/1/model.onnx")
    (tmp_path / "link").symlink_to("repo")
    monkeypatch.chdir(tmp_path)
    (found,) = Catalog(["repo", again], ServerConfig(), None).read_all()
    assert str(found.location) == "repo/a/1/model.onnx"


@pytest.mark.parametrize("old", ["m/1/model.onnx", "m/model.onnx", "other.onnx"])
def test_a_version_that_lacks_its_model_is_an_error_that_names_it(tmp_path, old):
    make_files(tmp_path, old, "m/2/model.onnx.part")
    with pytest.raises(ConfigError, match=r"version 2: .* found none, only model.onnx.part"):
        Catalog([str(tmp_path)], ServerConfig(), None).read_all()


def test_a_version_that_is_not_picked_may_lack_its_model(tmp_path):
    make_files(tmp_path, "m/1/notes.txt", "m/2/model.onnx", "n/model.onnx", "n/2024/notes.txt")
    found = Catalog([str(tmp_path)], ServerConfig(), None).read_all()
    assert [(each.name, each.version) for each in found] == [("m", "2"), ("n", "1")]


def test_a_config_may_be_required(tmp_path):
    make_files(tmp_path, "bare/1/model.onnx", "a/1/model.onnx", "a/config.yaml")
    found = Catalog([str(tmp_path)], ServerConfig(triton_require_config=True), None).read_each()
    assert "has no config.pbtxt or config.yaml" in str(found["bare"])
    assert found["a"][0].version == "1"


def test_a_server_configs_plugins_are_relative_to_it(tmp_path):
    (path := tmp_path / "server.yaml").write_text("plugins: [a.so, /b.so]")
    assert list(map(str, load_server_config(path, {}, {}).plugins)) == [f"{tmp_path}/a.so", "/b.so"]


def test_a_hub_source():
    file = HubFile.parse("hf://owner/name@v1/onnx/model.onnx")
    assert (file.owner, file.repo, file.revision) == ("owner", "name", "v1")
    assert str(file.beside("w.data")) == "hf://owner/name@v1/onnx/w.data"


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["absent"], "doesn't exist"),
        (["hf://name"], "expected hf://OWNER/REPO"),
        (["notes.txt"], "is not a model file"),
        (["n=flat"], "holds 2"),
        (["=flat/a.onnx"], "can't be a model's name"),
        (["flat", "flat/a.onnx"], "would both be served as 'a'"),
        (["bare"], "expected one model file, found none"),
    ],
)
def test_bad_sources(tmp_path, monkeypatch, sources, message):
    make_files(tmp_path, "notes.txt", "flat/a.onnx", "flat/b.onnx", "bare/config.yaml")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Catalog(sources, ServerConfig(), None).read_all()


def test_a_server_config_lays_its_models_over_the_repository(tmp_path):
    make_files(tmp_path, "repo/a/model.onnx", "b.onnx")
    (tmp_path / "repo/a/config.yaml").write_text("contexts: 3\nstrategy: static")
    path = tmp_path / "server.yaml"
    path.write_text("sources: [repo]\nmodels: {a: {contexts: 1}, new: {source: b.onnx}}")
    a, new = Catalog([], load_server_config(path, {}, {}), path).read_all()
    assert (a.config.contexts, a.config.strategy) == (1, "static")
    assert new.location == tmp_path / "b.onnx"

    path.write_text("sources: [repo]\nmodels: {aa: {contexts: 1}}")
    with pytest.raises(ConfigError, match="Did you mean 'a'"):
        Catalog([], load_server_config(path, {}, {}), path).read_all()

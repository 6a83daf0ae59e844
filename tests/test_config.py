"""Settings, their files, and finding models."""

from pathlib import Path

import pytest

from trtserve.config.files import read_settings
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig, load_server_config
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog
from trtserve.repository.hub import HubFile

CLEAN = """\
strategy: on_profile_change
profiles:
  - name: short
    dims: {N: [1, 2, 8]}
batching: {max_delay: 1.5ms}
"""


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings(path, ModelConfig)


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.replace("on_profile_change", "kON_PROFILE_CHANGE"),
        CLEAN.replace("8]", "'8']").replace("1.5ms", "1500 us"),
        CLEAN + "queue:\n  # max_size: 5\n",
    ],
    ids=["clean", "bom", "utf-16", "crlf", "no-break", "tensorrt", "quoted", "empty-section"],
)
def test_files_as_people_save_them(tmp_path, content):
    config = read(tmp_path, content)
    assert config.strategy == "on_profile_change"
    assert config.profiles[0].dims == {"N": (1, 2, 8)}
    assert (config.batching.max_delay_ns, config.queue.max_size) == (1_500_000, 1024)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("contexts: 1\nstratgy: static", ":2: stratgy: unknown key. Did you mean 'strategy'?"),
        (CLEAN.replace("dims", "dim"), ":4: profiles[0].dim: unknown key. Did you mean 'dims'?"),
        ("queue: {zzz: }", "queue.zzz: unknown key. Choose from: max_size, timeout"),
        ("strategy: fast", "got 'fast', expected 'static', 'on_profile_change' or 'user_managed'"),
        (CLEAN.replace("1, 2, 8", "9, 2, 8"), ":4: profiles[0].dims.N: got min 9, opt 2, max 8"),
        (CLEAN.replace("1, 2, 8", "1, 8"), "expected [min, opt, max]"),
        (CLEAN.replace("1.5ms", "5"), "batching.max_delay: got '5', expected a duration with"),
        ("profiles: [{shapes: {x: {min: [1], max: [2]}}}]", "shapes.x.opt: is missing"),
        ("profiles: [{name: a}, {name: a}]", "two are named 'a'"),
        ("profiles: [{index: 1, name: a}, {name: b}]", "two have the index 1"),
        ("profiles: [{values: {x: {min: [2], opt: [1], max: [3]}}}]", "min <= opt <= max"),
        ("weight_streaming: half", "weight_streaming: got 'half', expected a size"),
        ("weight_streaming: 150%", "expected at most 100%"),
        ("options: {cuda_graph: true}", "Did you mean 'cuda_graphs'?"),
        ("profiles: {name: a}", "expected a list"),
        ("contexts: 0", "contexts: got 0, expected greater than or equal to 1"),
        ("contexts: true", "expected a whole number"),
        ("contexts: 1\ncontexts: 2", ":2: contexts: repeated key, first given on line 1"),
        ("queue:\n\tmax_size: 1", ":2: is not valid YAML: found a tab"),
        ("- a", "expected lines of `key: value`"),
        (b"\n# caf\xe9", ":2: is not UTF-8"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_remedy(tmp_path, content, message):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, content)
    assert str(raised.value).startswith(str(tmp_path / "config.yaml"))
    assert message in str(raised.value)


def test_all_faults_are_reported_at_once(tmp_path):
    with pytest.raises(ConfigError, match=r"(?s):1: contexts.*:2: pined"):
        read(tmp_path, "contexts: many\npined: true")


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text("port: 1\nhost: file\nstrategy: static\ndevice: {batch_size: 7}\ncache_dir: c")
    flags = {"port": "3", "host": None, "strategy": None, "streams": "5", "device": "CPU"}
    config = load_server_config(path, flags, {"TRTSERVE_PORT": "2", "TRTSERVE_HOST": "variable"})
    assert (config.port, config.host, config.strategy) == (3, "variable", "static")
    assert (config.device.kind, config.device.stream_count, config.device.batch_size) == (
        "cpu",
        5,
        7,
    )
    assert config.cache_dir == tmp_path / "c"


def test_kubernetes_service_variables_are_ignored():
    environ = {"TRTSERVE_PORT": "tcp://127.0.0.1:80", "TRTSERVE_SERVICE_PORT": "80"}
    assert load_server_config(None, {"port": None}, environ).port == 8000
    with pytest.raises(ConfigError, match="TRTSERVE_PORT: got 'eighty'"):
        load_server_config(None, {"port": None}, {"TRTSERVE_PORT": "eighty"})


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("2GB", 2 * 10**9),
        ("2GiB", 2 << 30),
        ("2g", 2 << 30),
        ("1.5 kb", 1500),
        ("80%", 800),
        (None, 90),
    ],
)
def test_the_budget(text, size_bytes):
    config = load_server_config(None, {"memory_budget": text}, {})
    assert config.budget_bytes(total_bytes=1000, free_bytes=100) == size_bytes


@pytest.mark.parametrize("text", ["0", "-1g", "101%", "2 apples", "1,5GB"])
def test_a_bad_budget(text):
    with pytest.raises(ConfigError, match="--memory-budget: got"):
        load_server_config(None, {"memory_budget": text}, {})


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


def test_a_hub_source():
    file = HubFile.parse("hf://owner/name@v1/onnx/model.onnx")
    assert (file.owner, file.repo, file.revision) == ("owner", "name", "v1")
    assert str(file.beside("w.data")) == "hf://owner/name@v1/onnx/w.data"


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["absent"], "doesn't exist"),
        (["hf://owner/name"], "expected hf://OWNER/REPO"),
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


def test_the_example_server_config_finds_the_example_model():
    path = Path(__file__).parents[1] / "configs/default.yaml"
    (model,) = Catalog([], load_server_config(path, {}, {}), path).read_all()
    assert model.name == "all-MiniLM-L6-v2"
